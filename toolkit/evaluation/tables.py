"""Tables of text, which the terminal and the report both show."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

from toolkit.errors import printable

_UNLIMITED_WIDTH = 1_000_000


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are ready to show."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1  # They come first, and are aligned left. The others hold figures.
    first_rows: int | None = None  # If given, a terminal shows only so many rows, and a report folds the others away.


def as_text(tables: Iterable[TextTable]) -> str:
    """Lay tables out for a terminal, with an empty line between them, and control characters spelled out."""
    return "\n\n".join("\n".join(filter(None, _lines(table))) for table in tables)


def _lines(table: TextTable) -> list[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for at, name in enumerate(table.header):
        grid.add_column(Text(printable(name)), justify="left" if at < table.text_columns else "right")
    for row in table.rows[: table.first_rows]:
        grid.add_row(*(Text(printable(text)) for text in row))
    output = io.StringIO()
    if table.rows:
        Console(file=output, width=_UNLIMITED_WIDTH, height=1, color_system=None, force_jupyter=False).print(grid)
    body = [line.rstrip() for line in output.getvalue().split("\n")]
    if table.first_rows:
        body.append(f"The other {len(table.rows) - table.first_rows:,} are in --json and --report.")
    return [printable(table.title), *body, printable(table.note)]
