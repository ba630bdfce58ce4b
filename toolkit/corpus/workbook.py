"""xlsx. Text is written as text, never as a formula or a link."""

import datetime
import logging
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
import xlsxwriter
from openpyxl.utils.escape import unescape

from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import Fields, Row, as_text
from toolkit.corpus.spool import Spool
from toolkit.corpus.tables import HEAD_ROWS, MOST_COLUMNS, Table, header_at, names_text, width
from toolkit.errors import ToolkitError, suggest

log = logging.getLogger(__name__)

_UNPACKED_BYTES = 1 << 30
_MOST_ROWS, _CELL_CHARACTERS = 1 << 20, 32_767
_MOMENTS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


class _Shown(NamedTuple):
    """A value with its number format, which is all that tells 7 from 007, or 0.5 from 50%."""

    value: Any
    number_format: str


class _Exact(float):
    """XlsxWriter formats a number to 16 digits, and some need 17."""

    def __format__(self, _: str) -> str:
        return repr(self).removesuffix(".0")


def _value(cell: Any) -> Any:
    if isinstance(value := getattr(cell.value, "text", cell.value), str):  # An array formula wraps its text.
        return as_text(unescape(value))
    if (
        isinstance(value, datetime.datetime)
        and value.time() == datetime.time()
        and "h" not in cell.number_format.lower()
    ):
        return value.date()
    return value


def _sheet(file: Input, book: Any) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs record too few rows, and the rest would be lost.
    if (name := file.reading.sheet) is not None:
        if name not in sheets:
            raise ToolkitError(f"{file.name} has no sheet {name!r}. {suggest(name, sheets)}")
        return sheets[name]
    shown = (name for name, sheet in sheets.items() if sheet.sheet_state == "visible")
    heads = {name: head for name in shown if (head := list(islice(filter(width, sheets[name].values), HEAD_ROWS)))}
    if len(heads) < 2:
        return sheets[next(iter(heads or sheets))]
    with_text = [name for name, head in heads.items() if names_text(head[header_at(head)])]
    if len(with_text) != 1:
        raise ToolkitError(f"{file.name} has the sheets {', '.join(map(repr, heads))}. Choose one with --sheet.")
    file.notice(f"sheet {with_text[0]!r}: reading only this one, since no other has a `text` column.")
    return sheets[with_text[0]]


class _Line(list[Any]):
    """A row's values, which remember their cells."""

    cells: Sequence[Any]


def _lines(sheet: Any) -> Iterator[tuple[int, _Line]]:
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:
            raise ValueError("it has more rows than a sheet can")
        line = _Line(map(_value, cells))
        del line[width(line) :]
        line.cells = cells
        yield number, line


@contextmanager
def _reading(file: Input) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that we do not read
            yield
    except (ToolkitError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises whatever its parsers meet.
        raise ToolkitError(
            f"{file.name} cannot be read as xlsx ({error}). Save it again as a workbook without a password."
        ) from None


def _read_lines(file: Input, binary: Any) -> Iterator[tuple[int, _Line]]:
    with _reading(file):
        archive = zipfile.ZipFile(binary)
        if sum(part.file_size for part in archive.infolist()) > _UNPACKED_BYTES:
            raise ToolkitError(f"{file.name} unpacks to over the limit of {_UNPACKED_BYTES >> 30} GiB. Save it as CSV.")
        # Programs such as pandas save any text that starts with = as a formula, and leave it to be calculated.
        settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
        calculated = b'fullCalcOnLoad="1"' not in settings
        book = openpyxl.load_workbook(binary, read_only=True, data_only=calculated, keep_links=False)
        lines = _lines(_sheet(file, book))
    with closing(book):
        while True:
            with _reading(file):
                some = list(islice(lines, 100))
            if not some:
                return
            yield from some


def read(file: Input, binary: Any) -> Iterator[Row]:
    table = Table(file, _read_lines(file, binary))
    return (Row.of(line, table.fields(cells)) for line, cells in table.body)


class _Writer:
    def __init__(self, path: Path) -> None:
        self.book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True})
        self.book.set_properties({"created": datetime.datetime(2000, 1, 1)})  # The same rows give the same bytes.
        self.cut, self._styles = 0, dict[str, Any]()

    def style(self, number_format: str) -> Any:
        if number_format not in self._styles:
            self._styles[number_format] = self.book.add_format({"num_format": number_format})
        return self._styles[number_format]

    def put(self, sheet: Any, row: int, column: int, given: Any) -> None:
        value, shown = given if type(given) is _Shown else (given, None)
        if type(value) is bool:
            sheet.write_boolean(row, column, value)
        elif type(value) in _MOMENTS:
            sheet.write_datetime(row, column, value, self.style(shown or _MOMENTS[type(value)]))
        # A spreadsheet keeps 15 digits, so longer whole numbers, such as ids, are safe only as text.
        elif (type(value) is float and math.isfinite(value)) or (type(value) is int and (shown or abs(value) < 1e15)):
            sheet.write_number(row, column, _Exact(value), self.style(shown or "General"))
        elif text := as_text(value):
            self.cut += len(text) > _CELL_CHARACTERS
            text = text[:_CELL_CHARACTERS]
            if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup.
                sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
            else:
                sheet.write_string(row, column, text)


def write(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], choices: Mapping[str, Sequence[str]]
) -> None:
    """`choices` gives columns a drop-down list."""
    writer = _Writer(path)
    sheet, last = writer.book.add_worksheet(), 0
    sheet.freeze_panes(1, 0)
    for last, cells in enumerate(chain([header], rows)):
        if last >= _MOST_ROWS or len(cells) > MOST_COLUMNS:
            raise ToolkitError(f"{path.name} would have more rows or columns than xlsx allows. Use another format.")
        for column, value in enumerate(cells):
            writer.put(sheet, last, column, value)
    for number, (name, options) in enumerate(choices.items(), 1):
        # A list given in the rule itself can hold no commas, and only 255 characters.
        hidden, column = writer.book.add_worksheet(f"choices{number}"), header.index(name)
        hidden.hide()
        for at, option in enumerate(options):
            writer.put(hidden, at, 0, option)
        rule = {"validate": "list", "source": f"=choices{number}!$A$1:$A${len(options)}", "error_type": "warning"}
        sheet.data_validation(1, column, max(last, 1), column, rule)
    try:
        writer.book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None
    if writer.cut:
        log.warning("%s: %s cells were cut to xlsx's %s characters.", path.name, writer.cut, f"{_CELL_CHARACTERS:,}")


def extend(file: Input, answers: Spool, path: Path) -> None:
    """The sheet's own values and number formats, with the answers beside them."""
    with file.open() as binary:
        count = max((len(line) for _, line in _read_lines(file, binary)), default=0)
        table = Table(file, _read_lines(file, binary))
        kept = table.kept(answers.keep, count)

        def cells(line: Any, added: Fields) -> list[Any]:
            own = (_Shown(line[at], line.cells[at].number_format) if at < len(line) else None for at in kept)
            return [*own, *map(added.get, answers.columns)]

        rows = (cells(line, added) for (_, line), added in answers.beside(table.body))
        write(path, [*kept.values(), *answers.columns], rows, {})
