"""Parquet. Its own columns are copied as Arrow arrays, so every type comes back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import BLOCK_BYTES, Fields, Row, as_text
from toolkit.corpus.spool import Spool
from toolkit.errors import ToolkitError

_BATCH_ROWS = 256
_GROUP_BYTES = 32 << 20


@contextmanager
def _reading(file: Input) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ToolkitError(f"{file.name} cannot be read as Parquet ({cause}). Copy or export it again.") from None


def row_groups(file: Input) -> list[tuple[int, int]]:
    """Return the rows and the uncompressed bytes of each row group, reading only the file's footer.

    Raises:
        ToolkitError: The file is not Parquet.
    """
    with file.open() as binary, _reading(file):
        footer = pq.read_metadata(binary)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _batches(file: Input, binary: Any, groups: range | None = None) -> Iterator[Any]:
    """A first batch without rows, which has the schema, and then the rest."""
    with _reading(file):
        opened = pq.ParquetFile(binary, buffer_size=BLOCK_BYTES, pre_buffer=False)
        if len(set(opened.schema_arrow.names)) < len(opened.schema_arrow):
            raise ToolkitError(f"{file.name} has two columns of one name. Rename one.")
        yield opened.schema_arrow.empty_table()
        for at in range(opened.num_row_groups) if groups is None else groups:
            group = opened.metadata.row_group(at)
            rows = min(4 * BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), _BATCH_ROWS)
            yield from opened.iter_batches(max(rows, 1), row_groups=[at], use_threads=False)


def _readable(kind: Any) -> Any:
    """The type with its times as text. Python's own have no nanoseconds, and fewer years."""
    if pa.types.is_temporal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_readable(kind.key_type), _readable(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return kind if (inner := _readable(kind.value_type)) == kind.value_type else pa.large_list(inner)
    return kind


def read(file: Input, binary: Any, groups: range | None = None) -> Iterator[Row]:
    """Yield the rows of consecutive row groups, or of all. `Row.line` is the row's number in the whole file."""
    skipped = row_groups(file)[: groups.start] if groups else []
    numbers = count(1 + sum(rows for rows, _ in skipped))
    for batch in _batches(file, binary, groups):
        with _reading(file):
            rows = batch.cast(pa.schema(_readable(pa.struct(batch.schema)))).to_pylist()
        yield from (Row.of(next(numbers), fields) for fields in rows)


def write_batches(path: Path, batches: Iterator[Any]) -> None:
    """The first batch gives the schema."""
    held = [next(batches)]
    size = held[0].nbytes
    with path.open("wb") as binary, pq.ParquetWriter(binary, held[0].schema, compression="zstd") as writer:
        for batch in batches:
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(map(pa.table, held)))
                held, size = [], 0
            held.append(batch)
            size += batch.nbytes
        writer.write_table(pa.concat_tables(map(pa.table, held)))


def with_answers(batch: Any, added: list[Fields], columns: Fields) -> Any:
    for name, example in columns.items():
        values = [fields.get(name) for fields in added]
        if isinstance(example, float):
            kind = pa.float64()
        elif isinstance(example, list) and all(isinstance(label, str) for label in example):
            kind = pa.list_(pa.string())
        else:
            kind, values = pa.string(), [None if value is None else as_text(value) for value in values]
        array = pa.array(values, kind)
        batch = batch.append_column(name, array) if batch.num_columns else pa.table({name: array})
    return batch


def extend(file: Input, answers: Spool, path: Path) -> None:
    """The file's own columns, with the answers beside them."""

    def extended(batch: Any) -> Any:
        pairs = list(answers.beside(range(len(batch))))
        if len(pairs) < len(batch):
            batch = batch.take(pa.array([at for at, _ in pairs], pa.int64()))
        metadata = batch.schema.metadata or {}
        if answers.keep is not None:
            batch, metadata = batch.select([name for name in answers.keep if name in batch.schema.names]), {}
        batch = with_answers(batch, [added for _, added in pairs], answers.columns)
        # pandas finds its index there, and reads the new columns all the same. Other programs' notes would be stale.
        return batch.replace_schema_metadata({key: value for key, value in metadata.items() if key == b"pandas"})

    with file.open() as binary:
        write_batches(path, map(extended, _batches(file, binary)))
