"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from toolkit.corpus import tables
from toolkit.corpus.inputs import ROW_BYTES, FileName, Input, Row, as_text, in_groups, to_json, too_large, write_pieces
from toolkit.corpus.spool import TemporaryRows
from toolkit.errors import ToolkitError

_NO_DELIMITER = "\uffff"  # for a single column, whose commas a spreadsheet may have left unquoted
_FORMULA = re.compile(r"'*(?![+-][\d.]+$)[=+\-@\t\r]")
_BACKSLASHED = re.compile(r'\\(["\\])')


def escape_formula(value: object) -> object:
    """Put `'` before a text that a spreadsheet would run as a formula. `_unescape_formula` undoes it."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _unescape_formula(cell: Any) -> Any:
    return cell.removeprefix("'") if cell and _FORMULA.match(cell) else cell


class _Dialect(NamedTuple):
    delimiter: str
    quote: str  # as --quote takes it
    spaced: bool = False  # whether spaces follow the delimiters

    @property
    def quote_character(self) -> str:
        return "'" if self.quote == "'" else '"'

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), ROW_BYTES))
        if self.quote == "backslash":  # The csv module's own escape would also drop the backslash of `C:\docs`.
            lines = (_BACKSLASHED.sub(lambda match: match[1].replace('"', '""'), line) for line in lines)
        quoting: dict[str, Any] = {"quotechar": None if self.quote == "none" else self.quote_character}
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=strict, **quoting)

    def delimiters_in(self, line: str, within_quotes: bool) -> int:
        """Count a line's delimiters up to just over the limit on columns, without building its cells."""
        quote = self.quote_character
        delimiter = re.escape(self.delimiter)
        quoted = "" if self.quote == "none" else f"(?: *+{quote}(?:[^{quote}]++|{quote}{quote})*+)?"
        cells = re.finditer(f"{quoted}[^{delimiter}]*+({delimiter}?)", quote + line if within_quotes else line)
        return sum(len(cell[1]) for cell in islice(cells, tables.MOST_COLUMNS))


class _Fit(NamedTuple):
    """How well a dialect reads a file's first lines. Earlier fields count for more."""

    splits: bool  # whether it gives the header several cells
    names_text: bool
    even: float  # the share of rows that are as wide as the header
    sound: bool  # whether every quote is closed where a cell ends
    usual: bool  # whether most lines open a cell with this quote


def _fit(file: Input, dialect: _Dialect, head: list[str]) -> _Fit:
    rows = [cells for cells in dialect.reader(head, strict=False) if tables.width(cells)] or [[""]]
    titles = 0 if file.reading.no_header or file.reading.header_line else tables.MOST_TITLES
    header = next(
        (cells for cells in rows[: titles + 1] if tables.width(cells) > 1 or tables.names_text(cells)), rows[0]
    )
    below = rows[rows.index(header) :]
    try:
        sound = list(dialect.reader(head)) is not None
    except csv.Error as error:  # The head may end within a cell.
        sound = "end of data" in str(error) and sum(map(len, head)) >= tables.HEAD_CHARACTERS
    names_text = tables.names_text(header) and not file.reading.no_header
    even = sum(len(cells) == len(header) for cells in below) / len(rows)
    # Under a lone heading, a line with a space after its commas is a text, and so is a rare line with a comma.
    is_prose = len(rows[0]) == 1 and (even < 0.5 or any(cell.startswith(" ") for cell in header))
    opening = re.compile(f"(^|{re.escape(dialect.delimiter)}){dialect.quote}")
    usual = 2 * sum(bool(opening.search(line)) for line in head) > len(head)
    return _Fit(len(header) > 1 and (names_text or not is_prose), names_text, even, sound, usual)


def _candidates(file: Input, start: str) -> Iterator[_Dialect]:
    """Yield the usual dialects first. An unusual one needs a sign in the text, or it would win by ignoring quotes."""
    for delimiter in file.reading.delimiter or [mark for mark in ",\t;|" if mark in start]:
        quotes = ['"']
        if delimiter == "\t" and '\\"' not in start:
            quotes.append("none")
        if re.search(f"(^|{re.escape(delimiter)})'", start, re.MULTILINE):
            quotes.append("'")
        spacings = [False, True] if f'{delimiter} "' in start and delimiter not in "\t " else [False]
        for quote, spaced in product([file.reading.quote] if file.reading.quote else quotes, spacings):
            yield _Dialect(delimiter, quote, spaced)


def _dialect(file: Input, head: list[str]) -> _Dialect:
    fits = {dialect: _fit(file, dialect, head) for dialect in _candidates(file, "".join(head))}
    ranked = sorted(
        (dialect for dialect in fits if fits[dialect].splits or file.reading.delimiter),
        key=fits.__getitem__,
        reverse=True,
    )
    if not ranked:
        return _Dialect(_NO_DELIMITER, file.reading.quote or '"')
    best = fits[ranked[0]]
    tied = {dialect.delimiter for dialect in ranked if fits[dialect][:3] == best[:3]}
    if file.format == "tsv" and "\t" in tied:
        return next(dialect for dialect in ranked if dialect.delimiter == "\t")
    if file.reading.delimiter or (len(tied) == 1 and (best.names_text or best.even >= 0.5)):
        return ranked[0]
    raise ToolkitError(
        f"{file.name}: it is not clear what separates the columns ({' or '.join(map(repr, sorted(tied)))}?). Say so "
        "with --delimiter, give the header's line with --header-line, or add --format txt if each line is one text."
    )


def _records(file: Input, dialect: _Dialect, lines: Iterator[str]) -> Iterator[tables.Line]:
    """Yield the cells of each record with its first line's number. A line with nothing on it is no record."""
    start = file.reading.header_line or 1
    record: list[str] = []
    # Quotes are in doubt until --quote is given, or a cell has needed them.
    in_doubt = not file.reading.quote and dialect.delimiter != _NO_DELIMITER
    separator = re.compile("\t" if dialect.delimiter == "\t" else f"{re.escape(dialect.delimiter)}(?! )")

    def within_limits() -> Iterator[str]:
        size = delimiters = 0
        for line in lines:
            if not record:
                size = delimiters = 0
            size += len(line)
            if size >= tables.MOST_COLUMNS:
                delimiters += dialect.delimiters_in(line, within_quotes=bool(record))
            if delimiters >= tables.MOST_COLUMNS:
                raise tables.too_wide(file.name, start)
            if size > ROW_BYTES:
                raise too_large(file.name, start)
            record.append(line)
            yield line

    try:
        for cells in dialect.reader(within_limits()):
            if in_doubt and len(record) > 1 and len(cells) > 1:
                if all(len(separator.findall(line)) == len(cells) - 1 for line in record if line.strip()):
                    raise ToolkitError(
                        f"{file.name}, line {start}: quotes join {len(record)} lines that could each be a row. Add "
                        f"--quote none if quotes are ordinary text in this file, or --quote {dialect.quote!r} if not."
                    )
                in_doubt = False
            if len(cells) > 1 or record[0].strip():
                yield start, cells
            start += len(record)
            record.clear()
    except csv.Error:
        raise ToolkitError(
            f"{file.name}, line {start}: a cell opens with {dialect.quote_character} and is not closed where it ends. "
            'Add --quote none if quotes are ordinary text in this file, or --quote backslash if they are written \\".'
        ) from None


def _open(file: Input, binary: Any) -> tuple[tables.Table, _Dialect, str]:
    """Return the table, its dialect and its line ending."""
    lines = islice(file.text(binary, ROW_BYTES + 2), (file.reading.header_line or 1) - 1, None)
    head = next(in_groups(lines, len, tables.HEAD_CHARACTERS))
    dialect = _dialect(file, [line[: tables.HEAD_CHARACTERS] for line in head])
    ending = "\r\n" if head and head[0].endswith("\r\n") else "\n"
    return tables.Table(file, _records(file, dialect, chain(head, lines))), dialect, ending


def _escaped_columns(names: list[str]) -> set[str]:
    """Return the columns that toolkit wrote with `escape_formula`: a check file's, and those that a run added."""
    keys = {name.strip().lower() for name in names}
    if "sample_stratum" in keys:
        return set(names)
    prefixes = {name: name.strip().lower().rpartition("_")[0] for name in names}
    return {name for name, prefix in prefixes.items() if {f"{prefix}_label", f"{prefix}_score"} <= keys}


def read(file: Input, binary: Any) -> Iterator[Row]:
    """Yield the rows of an opened file. A row with more cells than the header is an error row.

    Raises:
        ToolkitError: The file is past a limit, or its delimiter, quotes or header are ambiguous.
    """
    table, dialect, _ = _open(file, binary)
    count = len(table.header)
    escaped = _escaped_columns(list(table.names))
    for line, cells in table.body:
        if tables.width(cells) > count:
            problem = f"the row has {tables.width(cells)} cells, and the table {count} columns; quote a text that holds"
            yield Row(line, to_json(cells), None, f"{problem} {dialect.delimiter!r}")
            continue
        fields = table.fields(cells[:count])
        if escaped:
            fields = dict(map(_unescape_formula, pair) if pair[0] in escaped else pair for pair in fields.items())  # type: ignore[misc]
        yield Row.of(line, fields)


def write(path: Path, rows: Iterable[Iterable[object]], delimiter: str, ending: str, marked: bool) -> None:
    """Write rows in UTF-8 with standard quoting. Without the BOM that `marked` asks for, Excel misreads them."""
    # Python quotes only the line breaks that its terminator holds, so that is always both, and is then swapped.
    writer = csv.writer(SimpleNamespace(write=lambda line: line[:-2] + ending), delimiter=delimiter)
    lines = (writer.writerow(map(as_text, cells)).encode() for cells in rows)
    write_pieces(path, chain([BOM_UTF8] if marked else [], lines))


def extend(file: Input, answers: TemporaryRows, path: Path) -> None:
    """Write the file's cells unchanged to `path`, with the answers beside them. No answer is a formula."""
    with file.open() as binary:
        marked = binary.peek(3).startswith(BOM_UTF8) or bool(file.reading.encoding)
        table, dialect, ending = _open(file, binary)
        kept = table.kept(answers.keep, len(table.header))

        def rows() -> Iterator[Sequence[object]]:
            yield [*kept.values(), *map(escape_formula, answers.columns)]
            for (_, cells), added in answers.beside(table.body):
                count = len(cells) if tables.width(cells) <= len(table.header) else 0
                copied = (cells[index] if index < count else "" for index in kept)
                yield [*copied, *(escape_formula(added.get(name)) for name in answers.columns)]

        delimiter = dialect.delimiter
        if FileName.of(path).format != file.format or delimiter == _NO_DELIMITER:
            delimiter = "\t" if FileName.of(path).format == "tsv" else ","
        write(path, rows(), delimiter, ending, marked)
