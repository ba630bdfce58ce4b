"""What CSV and xlsx share: finding the header among a table's first lines, and naming the columns."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from statistics import median_high
from typing import Any

from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import Fields
from toolkit.errors import ToolkitError

MOST_COLUMNS = 16_384  # a spreadsheet's
HEAD_ROWS = 20
_MOST_TITLES = 5

_FORMULA = re.compile(r"'*(?![+-][\d.]+$)[=+\-@\t\r]")

Cells = Sequence[Any]


def defused(value: object) -> object:
    """CSV has no types, and a spreadsheet would run such a text as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def restored(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def width(cells: Cells) -> int:
    """Up to the last cell that holds something."""
    return next((at for at in range(len(cells), 0, -1) if not blank(cells[at - 1])), 0)


def names_text(cells: Cells) -> bool:
    return any(isinstance(cell, str) and cell.strip().lower() == "text" for cell in cells)


def header_at(rows: Sequence[Cells]) -> int:
    """Which of a table's first rows is its header. A title above it is narrower, with a cell or two."""
    needed = max(median_high(map(width, rows[:HEAD_ROWS])), 2)
    for at, cells in enumerate(rows[: _MOST_TITLES + 1]):
        if names_text(cells):
            return at
        if width(cells) >= needed or sum(not blank(cell) for cell in cells) > 2:
            # Headings that each span several columns have gaps between them.
            return at + (any(map(blank, cells[1 : width(cells)])) and any(map(names_text, rows[at + 1 : at + 2])))
    return 0


class Table:
    def __init__(self, file: Input, lines: Iterable[tuple[int, Cells]]) -> None:
        """`lines` are the cells of each row, with its number. Empty rows are passed over."""
        filled = (line for line in lines if width(line[1]))
        head = list(islice(filled, HEAD_ROWS))
        self.header: list[str] = []
        if head and file.reading.no_header:
            self.header = [f"column{at + 1}" for at in range(len(head[0][1]))]
        elif head:
            at = header_at([cells for _, cells in head])
            if at:
                file.notice(f"line {head[at][0]}: taking this as the header, and leaving out the title above it.")
            self.header = ["" if cell is None else str(cell) for cell in head[at][1]]
            del head[: at + 1]
        if len(self.header) > MOST_COLUMNS:
            raise ToolkitError(f"{file.name} has more columns than the limit of {MOST_COLUMNS:,}. Check --delimiter.")
        self.body = chain(head, filled)
        self._file, self._names = file, list[str]()
        self._unnamed, self._taken = list[str](), set(self.header)
        self._name_up_to(len(self.header))

    def _name_up_to(self, count: int) -> None:
        if count <= len(self._names):
            return
        used = set(self._names)
        for at in range(len(self._names), count):
            name = given = self.header[at] if at < len(self.header) else ""
            if blank(given) or given in used:
                name = f"column{at + 1}" if blank(given) else f"{given}_{at + 1}"
                while name in self._taken:
                    name += "_"
                if blank(given):
                    self._unnamed.append(name)
                else:
                    self._file.notice(f"column {at + 1}: {given!r} is there twice, so this one is read as {name!r}.")
            self._names.append(name)
            used.add(name)

    def fields(self, cells: Cells) -> Fields:
        """A column without a name is a field only where it holds something."""
        self._name_up_to(len(cells))
        fields = dict(zip(self._names, chain(cells, [None] * (len(self._names) - len(cells))), strict=True))
        for name in self._unnamed:
            if fields[name] in (None, ""):
                del fields[name]
        return fields

    def kept(self, keep: Sequence[str] | None, count: int) -> dict[int, str]:
        """The places and headings of the columns to copy, of a table that has `count`."""
        self._name_up_to(count)
        headings = self.header + [""] * count
        places = range(count) if keep is None else [self._names.index(name) for name in keep if name in self._names]
        return {at: headings[at] for at in places}
