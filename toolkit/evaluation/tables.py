"""Tables of text, which the terminal and the report both show."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1  # They come first. The others hold figures.


def _lines(table: Table) -> list[str]:
    rows = [table.header, *table.rows] if table.rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    body = [
        "  ".join(
            text.ljust(width) if at < table.text_columns else text.rjust(width)
            for at, (text, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    return [line for line in (table.title, *body, table.note) if line]


def as_text(tables: Iterable[Table]) -> str:
    return "\n\n".join("\n".join(_lines(table)) for table in tables)
