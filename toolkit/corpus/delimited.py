"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from toolkit.corpus.formats import Name, write_pieces
from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import ROW_BYTES, Row, as_text, to_json, too_large
from toolkit.corpus.spool import Spool
from toolkit.corpus.tables import Cells, Table, header_at, names_text, restored, width
from toolkit.errors import ToolkitError

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\uffff"  # for a single column, whose commas a spreadsheet may have left unquoted
_HEAD_CHARACTERS, _HEAD_LINES = 1 << 18, 500


class _Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'
    spaced: bool = False  # whether spaces follow the delimiters

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), ROW_BYTES))
        quoting: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if self.quote == "none" else {"quotechar": self.quote}
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=strict, **quoting)


class _Fit(NamedTuple):
    """How well a dialect reads a file's first lines. Earlier fields count for more."""

    splits: bool  # the header
    names_text: bool
    even: float  # the share of rows that are as wide as the header
    sound: bool  # whether every quote is closed where a cell ends
    usual: bool  # whether most lines open a cell with this quote


def _fit(dialect: _Dialect, head: list[str], has_header: bool) -> _Fit:
    rows = [cells for cells in dialect.reader(head, strict=False) if width(cells)] or [[""]]
    at = header_at(rows) if has_header else 0
    try:
        sound = list(dialect.reader(head)) is not None
    except csv.Error as error:
        sound = "end of data" in str(error) and len(rows) > 1 and not _is_whole(head)
    opening = re.compile(f"(^|{re.escape(dialect.delimiter)}){dialect.quote}")
    # Under a lone heading, a line with a space after its commas is a text, and no header.
    prose = at > 0 and not names_text(rows[at]) and any(cell.startswith(" ") for cell in rows[at])
    return _Fit(
        len(rows[at]) > 1 and not prose,
        has_header and names_text(rows[at]),
        sum(len(cells) == len(rows[at]) for cells in rows[at:]) / len(rows),
        sound,
        2 * sum(bool(opening.search(line)) for line in head) > len(head),
    )


def _is_whole(head: list[str]) -> bool:
    return len(head) < _HEAD_LINES and sum(map(len, head)) < _HEAD_CHARACTERS


def _candidates(file: Input, start: str) -> Iterator[_Dialect]:
    """The usual ones first. An unusual one needs a sign in the text, or else it would win by ignoring broken quotes."""
    given = file.reading
    for delimiter in given.delimiter or [mark for mark in _DELIMITERS if mark in start]:
        single = re.search(f"(^|{re.escape(delimiter)})'", start, re.MULTILINE)
        quotes = [given.quote] if given.quote else ['"', *["none"] * (delimiter == "\t"), *["'"] * bool(single)]
        spacings = [False, *[True] * (f'{delimiter} "' in start and delimiter not in "\t ")]
        yield from (_Dialect(delimiter, *rest) for rest in product(quotes, spacings))


def _dialect(file: Input, head: list[str]) -> _Dialect:
    fits = {dialect: _fit(dialect, head, not file.reading.no_header) for dialect in _candidates(file, "".join(head))}
    best = max(fits, key=fits.__getitem__, default=None)
    if best and file.reading.delimiter:
        return best
    if best and fits[best].splits:
        rivals = {dialect.delimiter for dialect, fit in fits.items() if fit[:3] == fits[best][:3]}
        if file.format == "tsv" and "\t" in rivals:
            return max((dialect for dialect in fits if dialect.delimiter == "\t"), key=fits.__getitem__)
        if len(rivals) == 1 and (fits[best].names_text or fits[best].even >= 0.5):
            return best
        if len(rivals) > 1 or best.delimiter in next(line for line in head if line.strip()):
            raise ToolkitError(
                f"{file.name}: it is not clear what separates the columns ({' or '.join(map(repr, sorted(rivals)))}?). "
                "Say so with --delimiter, or add --format txt if each line is one text."
            )
    return _Dialect(_NO_DELIMITER, file.reading.quote or '"')


class _Opened:
    def __init__(self, file: Input, binary: Any) -> None:
        self._file = file
        self.marked = binary.peek(3).startswith(BOM_UTF8)
        lines, head = file.text(binary), list[str]()
        while _is_whole(head) and (line := next(lines, "")):
            head.append(line)
        self.ending = "\r\n" if head and head[0].endswith("\r\n") else "\n"
        self.dialect = _dialect(file, head)
        self.table = Table(file, self._records(chain(head, lines)))

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, Cells]]:
        start, held = 1, 0

        def counted(line: str) -> str:
            nonlocal held
            if (held := held + len(line)) > ROW_BYTES:
                raise too_large(self._file.name, start)
            return line

        reader = self.dialect.reader(map(counted, lines))
        try:
            for cells in reader:
                yield start, cells
                start, held = reader.line_num + 1, 0
        except csv.Error:
            raise ToolkitError(
                f"{self._file.name}, line {start}: a cell opens with {self.dialect.quote} and is not closed where it "
                "ends. Double any quote inside a cell, or add --quote none if quotes are ordinary text in this file."
            ) from None

    def fits(self, cells: Cells) -> bool:
        return len(cells) <= len(self.table.header) or width(cells) <= len(self.table.header)


def read(file: Input, binary: Any) -> Iterator[Row]:
    opened = _Opened(file, binary)
    count, is_sample = len(opened.table.header), "sample_stratum" in opened.table.header
    for line, cells in opened.table.body:
        if opened.fits(cells):
            yield Row.of(line, opened.table.fields([*map(restored, cells[:count])] if is_sample else cells[:count]))
        else:
            problem = f"the row has {width(cells)} cells, and the table {count} columns; quote a text that holds "
            yield Row(line, to_json(cells), None, f"{problem}{opened.dialect.delimiter!r}")


def write(path: Path, rows: Iterable[Sequence[object]], delimiter: str, ending: str, marked: bool) -> None:
    """UTF-8 with standard quoting. Without the BOM that `marked` asks for, Excel misreads it."""
    # Python quotes only the line breaks that its terminator holds, so that is always both, and is then swapped.
    writer = csv.writer(SimpleNamespace(write=lambda line: line[:-2] + ending), delimiter=delimiter)
    lines = (writer.writerow(map(as_text, cells)).encode() for cells in rows)
    write_pieces(path, chain([BOM_UTF8] * marked, lines))


def extend(file: Input, answers: Spool, path: Path) -> None:
    """The file's own cells, with the answers beside them."""
    with file.open() as binary:
        opened = _Opened(file, binary)
        kept = opened.table.kept(answers.keep, len(opened.table.header))

        def rows() -> Iterator[Sequence[object]]:
            yield [*kept.values(), *answers.columns]
            for (_, cells), added in answers.beside(opened.table.body):
                own = cells if opened.fits(cells) else ()
                yield [*(own[at] if at < len(own) else "" for at in kept), *map(added.get, answers.columns)]

        delimiter, wanted = opened.dialect.delimiter, Name.of(path).format
        if wanted != file.format or delimiter == _NO_DELIMITER:
            delimiter = "\t" if wanted == "tsv" else ","
        write(path, rows(), delimiter, opened.ending, opened.marked or bool(file.reading.encoding))
