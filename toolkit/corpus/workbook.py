"""xlsx as a corpus and as an output. Text is written as text, never as a formula or a link."""

import datetime
import logging
import math
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast
from xml.parsers.expat import ExpatError
from xml.sax.saxutils import escape
from zipfile import BadZipFile, ZipFile

import xlsxwriter
from openpyxl.styles import numbers
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel
from xlsxwriter.utility import xl_rowcol_to_cell_fast

from toolkit.corpus.inputs import Input, Row, as_text
from toolkit.corpus.sheets import MOST_ROWS, Cell, Workbook
from toolkit.corpus.spool import TemporaryRows
from toolkit.corpus.tables import MOST_COLUMNS, MOST_TITLES, Table, names_text
from toolkit.corpus.writing import Column
from toolkit.errors import ToolkitError, suggest

log = logging.getLogger(__name__)

_DAMAGE = (BadZipFile, zlib.error, EOFError, ExpatError, ValueError, LookupError, TypeError, RuntimeError)
_UNPACKED_BYTES = 1 << 30
_CELL_CHARACTERS = 32_767
_LIKE_ESCAPE = re.compile(r"(?<=_)(?=x[0-9a-fA-F]{4})")  # Between these two characters, a text may look like an escape.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_LAST_DAY = 2_957_003  # the end of the year 9999, counted from 1904
_EAST_ASIAN_DATES = dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")  # built-in formats, by id
_TEXT_FORMAT = "@"  # A spreadsheet leaves what is typed under it as it is, so that a label such as 1-2 is no date.
_PLAIN_WIDTH = 12  # in characters
_LOOKS: dict[str, dict[str, Any]] = {
    "plain": {},
    "heading": {"bold": True, "bottom": 1},
    "top": {"valign": "top"},
    "wrapped": {"valign": "top", "text_wrap": True},
    "input": {"valign": "top", "text_wrap": True, "bg_color": "#FFF8DC", "border": 1, "border_color": "#D0D0D0"},
}
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


class _Exact(float):
    """XlsxWriter formats a number to 16 digits, and some need 17."""

    def __format__(self, _: str) -> str:
        return repr(self).removesuffix(".0")


class _Sheet(xlsxwriter.worksheet.Worksheet):
    """Writes a text so that every reader gets it back.

    Excel decodes `_x0020_` in an inline string and openpyxl does not, so no way of escaping that text suits both. It is
    split over two runs, which they all join. XlsxWriter would also take a text in `<r>` for its own markup.
    """

    def _write_cell(self, row: int, column: int, cell: Any) -> None:
        if type(cell).__name__ != "String":
            return super()._write_cell(row, column, cell)
        runs = [
            _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", escape(run, {"\r": "&#13;"}))
            for run in _LIKE_ESCAPE.split(cell.string)
        ]
        texts = [f'<t xml:space="preserve">{run}</t>' for run in runs]
        markup = texts[0] if len(texts) == 1 else "".join(f"<r>{text}</r>" for text in texts)
        attributes = [("r", xl_rowcol_to_cell_fast(row, column)), ("s", cell.format._get_xf_index())]
        return self._xml_rich_inline_string(markup, attributes)


@lru_cache(1024)
def _time_type(number_format: str | int) -> type | None:
    """Return the type of time that a number format shows, if it shows one."""
    code = (numbers.BUILTIN_FORMATS | _EAST_ASIAN_DATES).get(number_format, str(number_format)).lower()
    if not numbers.is_date_format(code):
        return None
    if numbers.is_timedelta_format(code):
        return datetime.timedelta
    letters = set(numbers.STRIP_RE.sub("", code))
    if letters.isdisjoint("dy"):
        return datetime.time
    return datetime.datetime if "h" in letters else datetime.date


def _field_value(cell: Cell, from_1904: bool) -> Any:
    """Return a number as the time that its format shows. A number that no such time stands for stays a number."""
    kind = _time_type(cell.number_format) if type(cell.value) in (int, float) else None
    first_day = 1 if from_1904 else 61  # Excel's calendar is wrong before March 1900.
    bounds = {datetime.time: (0, 1), datetime.timedelta: (-_LAST_DAY, _LAST_DAY)}
    low, high = bounds.get(kind, (first_day, _LAST_DAY if from_1904 else _LAST_DAY + 1463))  # type: ignore[arg-type]
    if kind is None or not low <= cell.value < high - 1e-8:
        return cell.value
    time = from_excel(cell.value, MAC_EPOCH if from_1904 else WINDOWS_EPOCH, timedelta=kind is datetime.timedelta)
    return time.date() if kind is datetime.date and cell.value % 1 == 0 else time


def _sheet(file: Input, book: Workbook) -> str:
    if file.reading.sheet is not None:
        if file.reading.sheet not in book.parts:
            raise ToolkitError(
                f"{file.name} has no sheet {file.reading.sheet!r}. {suggest(file.reading.sheet, book.parts)}"
            )
        return file.reading.sheet
    has_text = {}
    for name in book.visible:
        filled = ([cell.value for cell in cells] for _, cells in book.rows(name) if cells)
        if head := list(map(names_text, islice(filled, MOST_TITLES + 1))):
            has_text[name] = any(head)
    if len(has_text) < 2:
        return [*has_text, *book.parts][0]
    if sum(has_text.values()) != 1:
        raise ToolkitError(f"{file.name} has the sheets {', '.join(map(repr, has_text))}. Choose one with --sheet.")
    name = max(has_text, key=has_text.__getitem__)
    file.notice(f"sheet {name!r}: reading only this one, since no other has a `text` column.")
    return name


class _Values(list[Any]):
    """A row's values as fields hold them, with the stored cells that they came from."""

    def __init__(self, cells: list[Cell], from_1904: bool) -> None:
        super().__init__(_field_value(cell, from_1904) for cell in cells)
        self.cells = cells


@contextmanager
def _open(file: Input, binary: Any) -> Iterator[tuple[Table, Workbook, str]]:
    """Give the table, its workbook and its sheet's name. Errors in reading them become refusals."""
    try:
        # A database without a name is a temporary file, so a workbook's strings need not fit in memory.
        with ZipFile(binary) as archive, closing(sqlite3.connect("", check_same_thread=False)) as strings:
            if sum(part.file_size for part in archive.infolist()) > _UNPACKED_BYTES:
                raise ToolkitError(
                    f"{file.name} unpacks to over the limit of {_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
                )
            book = Workbook(archive, strings)
            sheet = _sheet(file, book)
            rows = islice(book.rows(sheet), (file.reading.header_line or 1) - 1, None)
            yield Table(file, ((number, _Values(cells, book.from_1904)) for number, cells in rows)), book, sheet
    except _DAMAGE as error:
        raise ToolkitError(
            f"{file.name} cannot be read as xlsx ({error}). Save it again as a workbook without a password, or name "
            "its real format with --format."
        ) from None


def read(file: Input, binary: Any) -> Iterator[Row]:
    """Yield the rows of an opened workbook's sheet.

    Raises:
        ToolkitError: The file is damaged or past a limit, or its sheet or header is ambiguous.
    """
    with _open(file, binary) as (table, _, _):
        yield from (Row.of(line, table.fields(cells)) for line, cells in table.body)


def _lay_out(sheet: Any, header: Sequence[str], columns: Mapping[str, Column]) -> dict[int, str]:
    """Set the columns' widths, and return each one's key in `_LOOKS`.

    Rows get no height, so a spreadsheet fits each to its wrapped text when it opens the file.
    """
    looks = {}
    for index, name in enumerate(header if columns else ()):
        if (shown := columns.get(name)) is None:
            sheet.set_column(index, index, max(len(name) + 2, _PLAIN_WIDTH))
            looks[index] = "top"
            continue
        sheet.set_column(index, index, shown.width)
        looks[index] = "input" if shown.is_input else "wrapped"
        if shown.is_input:
            sheet.set_selection(1, index, 1, index)
    return looks


def write(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    columns: Mapping[str, Column],
    from_1904: bool = False,
) -> None:
    """Write a workbook of one visible sheet.

    Args:
        path: The file to write.
        header: The headings.
        rows: Each row's values. A `Cell` keeps its number format.
        columns: How to show the columns that a person works in, by heading. With none, the sheet has no styles.
        from_1904: Whether the numbers under date formats count from 1904.

    Raises:
        ToolkitError: There are more rows or columns than xlsx allows.
    """
    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True, "date_1904": from_1904}
    book = xlsxwriter.Workbook(path, options)
    book.set_properties({"created": datetime.datetime(2000, 1, 1)})  # The same rows give the same bytes.
    # XlsxWriter takes the id 0, which is "General", for the format "0", which would show a score of 0.3 as 0.
    style = cache(
        lambda number_format, look: book.add_format({"num_format": number_format or "General"} | _LOOKS[look])
    )
    cut = 0

    def put(sheet: Any, row: int, column: int, given: Any, look: str = "plain") -> None:
        nonlocal cut
        value, number_format = given if type(given) is Cell else Cell(given)
        # A spreadsheet keeps 15 digits, so longer whole numbers that we add, such as ids, are safe only as text.
        is_whole = type(value) is int and (type(given) is Cell or abs(value) < 1e15)
        if type(value) is bool:
            sheet.write_boolean(row, column, value, style(0, look))
        elif type(value) in _TIME_FORMATS:
            sheet.write_datetime(row, column, value, style(number_format or _TIME_FORMATS[type(value)], look))
        elif is_whole or (type(value) is float and math.isfinite(value)):
            sheet.write_number(row, column, _Exact(value), style(number_format, look))
        elif text := as_text(value):
            cut += len(text) > _CELL_CHARACTERS
            sheet.write_string(row, column, text[:_CELL_CHARACTERS], style(number_format, look))
        elif look == "input":
            sheet.write_blank(row, column, None, style(_TEXT_FORMAT, look))

    sheet = book.add_worksheet(worksheet_class=_Sheet)
    sheet.freeze_panes(1, 0)
    looks = _lay_out(sheet, header, columns)
    for row, cells in enumerate(chain([header], rows)):
        if row >= MOST_ROWS or len(cells) > MOST_COLUMNS:
            raise ToolkitError(f"{path.name} would have more rows or columns than xlsx allows. Use another format.")
        for column, value in enumerate(cells):
            put(sheet, row, column, value, "heading" if columns and not row else looks.get(column, "plain"))
    choices = {name: shown.choices for name, shown in columns.items() if shown.choices}
    for number, (name, labels) in enumerate(choices.items(), 1):
        # A list given in the rule itself can hold no commas, and only 255 characters.
        hidden = book.add_worksheet(f"choices{number}", _Sheet)
        hidden.hide()
        for index, label in enumerate(labels):
            put(hidden, index, 0, label)
        rule = {"validate": "list", "source": f"=choices{number}!$A$1:$A${len(labels)}", "error_type": "warning"}
        rule["input_message"] = columns[name].hint
        sheet.data_validation(1, header.index(name), max(row, 1), header.index(name), rule)
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None
    if cut:
        log.warning("%s: %s cells were cut to xlsx's %s characters.", path.name, cut, f"{_CELL_CHARACTERS:,}")


def extend(file: Input, answers: TemporaryRows, path: Path) -> None:
    """Write the sheet's stored values and number formats to `path`, with the answers beside them."""
    with file.open() as binary, _open(file, binary) as (table, book, sheet):
        kept = table.kept(answers.keep, max((len(cells) for _, cells in book.rows(sheet)), default=0))

        def rows() -> Iterator[list[Any]]:
            for (_, values), added in answers.beside(table.body):
                cells = cast(_Values, values).cells
                copied = (cells[index] if index < len(cells) else None for index in kept)
                yield [*copied, *map(added.get, answers.columns)]

        write(path, [*kept.values(), *answers.columns], rows(), {}, book.from_1904)
