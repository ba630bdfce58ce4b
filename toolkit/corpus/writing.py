"""Outputs that are small enough to write in one go: a short list of rows in any format, or a page."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from toolkit.corpus import delimited, jsonl
from toolkit.corpus.inputs import TABLES, Fields, FileName, Row, as_text, is_stream, open_stream
from toolkit.corpus.source import Source, module_for
from toolkit.errors import ToolkitError, UsageError
from toolkit.storage import atomic_file, check_free, check_parent, lies_in, write_bytes


class Column(NamedTuple):
    """How a workbook shows a column that a person reads or fills in. Its text is wrapped.

    Attributes:
        width: The width in characters.
        choices: The drop-down list, if it has one.
        is_input: Whether its cells are shaded, as cells to fill in, and keep what is typed as text.
        hint: What a spreadsheet shows beside a selected cell that has the drop-down list.
    """

    width: int
    choices: Sequence[str] = ()
    is_input: bool = False
    hint: str = ""


def check_output(path: Path, source: Source | None, overwrite: bool, option: str) -> None:
    """Refuse before the work what could not be written after it."""
    if is_stream(path):
        return
    if path.is_dir():
        raise ToolkitError(f"{path} is a folder. Name a file with {option}.")
    check_parent(path, f"name another file with {option}")
    places = [*(file.path for file in source.files), *source.folders] if source else []
    if any(lies_in(path, place) for place in places):
        raise UsageError(f"{path} is the input, or lies in it. Name another file with {option}.")
    if not overwrite:
        check_free([path], option)


def write_whole(path: Path, content: bytes) -> None:
    if is_stream(path):
        with open_stream(path) as file:
            file.write(content)
    else:
        write_bytes(path.resolve(), content)


def write_rows(
    path: Path,
    rows: Sequence[Fields],
    *,
    columns: Mapping[str, Column] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a few rows for a person, in the format of the extension; to a stream, or for any other, as JSON Lines.

    In a table, the fields in `columns` come first, and xlsx shows them as they say. In CSV, a text that a spreadsheet
    would run gets a `'` before it.
    """
    lines = (f"{as_text(row)}\n".encode() for row in rows)
    if is_stream(path):
        with open_stream(path) as file:
            file.writelines(lines)
        return
    (name := FileName.of(path)).check()
    header = list(dict.fromkeys(chain(columns or (), *rows)))
    table: list[Sequence[object]] = [[row.get(column) for column in header] for row in rows]
    check_free([] if overwrite else [path])
    with atomic_file(path) as staged:
        if name.format == "xlsx":
            module_for("xlsx").write(staged, header, table, columns or {})
        elif name.format in TABLES:
            cells = (map(delimited.escape_formula, row) for row in [header, *table])
            delimited.write(staged, cells, "," if name.format == "csv" else "\t", "\r\n", marked=True)
        elif name.format == "parquet":
            from toolkit.corpus import schema

            schema.write(staged, rows, [(Row(0, b"", row), {}) for row in rows], None, {})
        else:
            jsonl.write(staged, name.format == "json", lines)
