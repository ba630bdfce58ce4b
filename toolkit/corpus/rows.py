"""A row, whatever its file's format, and the limits on it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from toolkit.errors import ToolkitError

ROW_BYTES = 16 << 20
NESTING = 500
BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 24_000_000  # the most JSON that a sample holds in memory; its parsed fields take several times that

Fields = dict[str, Any]
Item = TypeVar("Item")

to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


class Row(msgspec.Struct, gc=False):  # Millions pass through, and the collector would walk each several times.
    line: int  # where it starts; in Parquet and xlsx, the row's number
    raw: bytes  # as JSON, on one line
    fields: Fields | None = None
    problem: str = ""  # why there are no fields. With neither, `raw` is still to be parsed.
    file: str = ""  # where the corpus has several

    @classmethod
    def of(cls, line: int, fields: Fields) -> "Row":
        return cls(line, to_json(fields), fields)

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


class Block(NamedTuple):
    """Consecutive rows, with the bytes that they came from."""

    content: bytes
    rows: list[Row]


def too_large(name: str, line: int) -> ToolkitError:
    return ToolkitError(
        f"{name}, line {line}: the row is over the limit of {ROW_BYTES >> 20} MiB. Shorten or split it. If it is many "
        "rows, look for an unclosed quote or for missing line breaks, or name their list in JSON with --rows-field."
    )


def in_groups(
    items: Iterable[Item], size_of: Callable[[Item], float], most: float = BLOCK_BYTES
) -> Iterator[list[Item]]:
    """Consecutive items, about `most` in size. There is always a last group, even if it is empty."""
    held: list[Item] = []
    size: float = 0
    for item in items:
        held.append(item)
        if (size := size + size_of(item)) >= most:
            yield held
            held, size = [], 0
    yield held


def in_blocks(rows: Iterable[Row], name: str) -> Iterator[Block]:
    for group in in_groups(rows, lambda row: len(row.raw)):
        if group and len(group[-1].raw) > ROW_BYTES:
            raise too_large(name, group[-1].line)
        yield Block(b"".join([row.raw for row in group]), group)


def as_text(value: object) -> str:
    """A value as a table's cell holds it: a list or an object becomes JSON."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()  # for lone surrogates
    try:
        return "" if value is None else to_json(value).decode().strip('"')
    except UnicodeEncodeError:
        return as_text(json.dumps(value, ensure_ascii=False))


def numbered(rows: Iterable[object], text_field: str) -> Iterator[Row]:
    """Rows that were given in Python."""
    for line, row in enumerate(rows, 1):
        fields = {text_field: row} if isinstance(row, str) else dict(row) if isinstance(row, Mapping) else None
        yield Row(line, b"", fields, f"the row is of type {type(row).__name__}, and must be text or a mapping")
