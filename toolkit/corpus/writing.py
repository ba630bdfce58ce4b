"""Write a short list of rows in any format."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from toolkit.corpus import jsonl
from toolkit.corpus.formats import TABLES, Name, is_stream
from toolkit.corpus.rows import Fields, Row, as_text
from toolkit.corpus.sink import check_free, open_stream, staging, sync
from toolkit.corpus.source import module_for
from toolkit.corpus.tables import defused
from toolkit.storage import sole_writer


def write_rows(
    path: Path,
    rows: Sequence[Fields],
    *,
    choices: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a few rows for a person, in the format of the extension; to a stream, or for any other, as JSON Lines.

    In xlsx, `choices` gives columns a drop-down list. In CSV, a text that a spreadsheet would run gets a `'` before it.
    """
    lines = (f"{as_text(row)}\n".encode() for row in rows)
    if is_stream(path):
        with open_stream(path) as file:
            file.writelines(lines)
        return
    (name := Name.of(path)).check()
    header = list(dict.fromkeys(chain(*rows, choices or ())))
    table: list[Sequence[object]] = [[row.get(column) for column in header] for row in rows]
    check_free([] if overwrite else [path])
    with sole_writer(path), staging(path) as folder:
        staged = folder / path.name
        if name.format == "xlsx":
            module_for("xlsx").write(staged, header, table, choices or {})
        elif name.format in TABLES:
            cells = (list(map(defused, row)) for row in [header, *table])
            module_for("csv").write(staged, cells, "," if name.format == "csv" else "\t", "\r\n", marked=True)
        elif name.format == "parquet":
            from toolkit.corpus import schema

            schema.write(staged, rows, [(Row(0, b"", row), {}) for row in rows], None, {})
        else:
            jsonl.write(staged, name.format == "json", lines)
        sync(staged)
        staged.replace(path)
        shutil.rmtree(folder)
