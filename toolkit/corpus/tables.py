"""What CSV and xlsx share: finding a table's header, naming its columns, and telling which lines are rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from statistics import median_low
from typing import Any

from toolkit.corpus.inputs import Fields, Input, in_groups
from toolkit.errors import ToolkitError

MOST_COLUMNS = 16_384  # a spreadsheet's limit
MOST_TITLES = 5
HEAD_CHARACTERS = 1 << 16  # how much of a table is looked at to tell its form

# A heading that nobody would write as a text to label. Scripts without spaces get only a few characters.
_NAME = re.compile(r"\s*((?:(?![\u0e00-\u0eff\u3040-\u9fff])[\w.#/-]){0,30}[^\W\u0e00-\u9fff]|\w{1,4})\s*")
# Above a single column, a plain word such as `thanks` could be a text. An identifier, or a word for texts, is not.
_TEXT_HEADING = re.compile(
    r"\w[_.\d]|(?-i:[a-z][A-Z])|abstract|answer|article|body|caption|claim|column|[ck]omm?ent|complaint|conten|data"
    r"|descri|doc|e?mail|feedback|headline|input|item|line|mensa|message|name|note|opinion|paragraph|passage|phrase"
    r"|post|prompt|query|question|remark|reply|request|response|review|sentence|snippet|statement|subject|summary"
    r"|te(x|ks|s)t|ticket|title|transcript|tweet|utterance|value|verbatim|avis|bewertung|nachricht|评论|文本|内容",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W*\d[\d\WTZ]*")  # or a date
_MISSING = ("", "na", "n/a", "nan", "null", "none", r"\n")

Cells = Sequence[Any]
Line = tuple[int, Cells]  # a line's number and its cells


def width(cells: Cells) -> int:
    """Count the cells up to the last one that holds something."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1] not in (None, "")), 0)


def names_text(cells: Cells) -> bool:
    """Tell whether a cell is the heading `text`, in any letter case."""
    return any(isinstance(cell, str) and cell.strip().lower() == "text" for cell in cells)


def too_wide(name: str, line: int) -> ToolkitError:
    """Return the refusal of a line that has more than `MOST_COLUMNS` cells."""
    return ToolkitError(
        f"{name}, line {line}: there are more columns than the limit of {MOST_COLUMNS:,}. Check --delimiter."
    )


def _as_texts(cells: Cells) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _header_index(file: Input, head: list[Line]) -> int:
    """Return the index of the header in `head`: the first line, or one with `text` below titles of one cell each."""
    rows = [_as_texts(cells)[: width(cells)] for _, cells in head]
    if file.reading.header_line or names_text(rows[0]):
        return 0
    index = next((index for index, cells in enumerate(rows[: MOST_TITLES + 1]) if len(cells) > 1), 0)
    if index and names_text(rows[index]):
        file.notice(f"line {head[index][0]}: taking this as the header, and leaving out the title above it.")
        return index
    usual_width = max(median_low(map(len, rows[1:] or rows)), 1)
    is_title = len(rows[0]) < usual_width and sum(map(bool, rows[0])) <= 2
    # Headings that each span several columns stand above a line of plain names.
    names_below = [all(map(_NAME.fullmatch, cells)) and not any(map(_NUMBER.fullmatch, cells)) for cells in rows[:2]]
    if is_title or (names_below == [False, True] and names_text(rows[1]) and len(rows[1]) > 1):
        likely = next(line for line, cells in head[1:] if width(cells) >= usual_width)
        raise ToolkitError(
            f"{file.name}: it is not clear whether line {head[0][0]} or line {likely} is the header. Give its number "
            "with --header-line, or add --no-header if there is none."
        )
    return 0


def _check_header(file: Input, header: list[str], body: list[Line]) -> None:
    """Refuse a header that is like the rows below it, and note the headings that could be texts."""
    if file.reading.header_line or names_text(header):
        return
    rows = [texts for _, cells in body if (texts := _as_texts(cells)) != header]
    like_data = []
    for index, heading in enumerate(header):
        if heading.strip().lower() in _MISSING:
            continue
        column = [cells[index] for cells in rows if index < len(cells) and cells[index]]
        is_numeric = bool(column) and all(map(_NUMBER.fullmatch, column))
        if is_numeric and not _NUMBER.fullmatch(heading):
            return  # A word above numbers is a heading.
        if is_numeric or heading in column:
            like_data.append(heading)
    if like_data:
        raise ToolkitError(
            f"{file.name}: the heading {like_data[0][:40]!r} is like the cells below it. Add --no-header if the first "
            "row is data, or give the header's line number with --header-line."
        )
    file.doubtful_headings = {heading for heading in header if not _NAME.fullmatch(heading)}
    if len(header) == 1 and not _TEXT_HEADING.search(header[0]):
        file.doubtful_headings = set(header)


def _without_empty_end(lines: Iterable[Line]) -> Iterator[Line]:
    """Leave out the empty rows after the last. Those before it stay, so that every row keeps its position."""
    held: list[tuple[Line, int]] = []  # the first of a run of empty rows, and the run's length
    for is_filled, run in groupby(lines, lambda line: width(line[1]) > 0):
        if is_filled:
            yield from ((line + offset, cells) for (line, cells), length in held for offset in range(length))
            yield from run
        else:
            held = [(next(run), 1 + sum(1 for _ in run))]


class Table:
    """A table's header and body.

    Args:
        file: The input, whose options may name the header's line or say that there is none.
        lines: The number and the cells of each line, from the header's line on if that was named.

    Attributes:
        header: The headings as the file spells them.
        names: The field name of each column. They are distinct, and each maps to whether the column has a heading.
        body: The lines below the header. They can be read once.

    Raises:
        ToolkitError: It is not clear which line is the header.
    """

    def __init__(self, file: Input, lines: Iterable[Line]) -> None:
        self._file = file
        lines = _without_empty_end(lines)
        first = next((line for line in lines if width(line[1])), None)
        if file.reading.header_line and (first is None or first[0] != file.reading.header_line):
            raise ToolkitError(f"{file.name}: line {file.reading.header_line} is empty. Check --header-line.")
        head = [first, *next(in_groups(lines, lambda line: len(str(line)), HEAD_CHARACTERS))] if first else []
        self.header: list[str] = []
        if first and file.reading.no_header:
            self.header = [f"column{number}" for number in range(1, len(first[1]) + 1)]
        elif filled := [line for line in head if width(line[1])]:
            header_line, cells = filled[_header_index(file, filled)]
            self.header = _as_texts(cells)
            head = [line for line in head if line[0] > header_line]
            _check_header(file, self.header, head)
        self.body = chain(head, lines)
        self.names: dict[str, bool] = {}
        self._headings = set(self.header)
        self._name_columns(len(self.header))

    def _name_columns(self, count: int) -> None:
        for index in range(len(self.names), count):
            heading = self.header[index] if index < len(self.header) else ""
            name = heading
            if not heading.strip() or heading in self.names:
                name = f"{heading}_{index + 1}" if heading.strip() else f"column{index + 1}"
                while name in self._headings:
                    name += "_"
                if heading.strip():
                    self._file.notice(f"column {index + 1}: {heading!r} is there twice, so it is read as {name!r}.")
            self.names[name] = bool(heading.strip())

    def fields(self, cells: Cells) -> Fields:
        """Name a row's cells. A column without a heading is a field only where it holds something."""
        self._name_columns(len(cells))
        padded = chain(cells, [None] * (len(self.names) - len(cells)))
        pairs = zip(self.names, padded, strict=True)
        return {name: cell for name, cell in pairs if self.names[name] or cell not in (None, "")}

    def kept(self, keep: Sequence[str] | None, count: int) -> dict[int, str]:
        """Return the index and heading of the columns named in `keep`, or else of the first `count` columns."""
        self._name_columns(count)
        names = list(self.names)
        headings = self.header + [""] * count
        indexes = range(len(names)) if keep is None else [names.index(name) for name in keep if name in self.names]
        return {index: headings[index] for index in indexes}
