"""Parquet. The input's columns are copied as Arrow arrays, so every type comes back as it was."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.corpus.inputs import BLOCK_BYTES, ROW_BYTES, Fields, Input, Row, as_text, in_groups, too_large
from toolkit.corpus.spool import TemporaryRows
from toolkit.errors import ToolkitError
from toolkit.storage import will_read

# The footer does not tell how large a row is once decoded, so only this many rows are decoded at a time.
_DECODED_ROWS = 16
_SMALL_ROW_BYTES = 1 << 16  # After larger rows, one row is decoded at a time.
_OUTPUT_GROUP_BYTES = 16 << 20
_INPUT_GROUP_BYTES = 416 << 20  # A larger row group needs pages within `_PAGE_BYTES`, since pages are read whole.
_PAGE_BYTES = 128 << 20
_FETCHED_GROUP_BYTES = 16 << 20  # From a URL, a row group up to this size is fetched at once, and a larger by pages.
# Metadata under these keys lists the input's columns, and its readers would not see the new ones.
_STALE_METADATA = re.compile(
    rb"ARROW:schema|.*spark\.sql\.parquet\.row.*|.*(avro|iceberg)\.schema|parquet\.(proto|thrift)\..*"
)
# How the datasets library describes a new column, by its Arrow type.
_FEATURES: Fields = {name: {"dtype": name, "_type": "Value"} for name in ("string", "bool", "double")}
_FEATURES["list<item: string>"] = {"feature": _FEATURES["string"], "_type": "Sequence"}
_REGISTRY_LOCK = threading.Lock()


class _Geometry(pa.ExtensionType):
    """GeoArrow's type. pyarrow reads and writes GEOMETRY and GEOGRAPHY columns as such only while it is registered."""

    def __init__(self, storage_type: Any, parameters: bytes) -> None:
        self._parameters = parameters
        super().__init__(storage_type, "geoarrow.wkb")

    def __arrow_ext_serialize__(self) -> bytes:
        return self._parameters

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, parameters: bytes) -> "_Geometry":
        return cls(storage_type, parameters)


@contextmanager
def _reading(file: Input) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ToolkitError(
            f"{file.name} cannot be read as Parquet ({cause}). Copy it again, or name its real format with --format."
        ) from None


def row_groups(file: Input) -> list[tuple[int, int]]:
    """Return the rows and the uncompressed bytes of each row group, reading only the file's footer.

    Raises:
        ToolkitError: The file is not Parquet.
    """
    with file.open() as binary, _reading(file):
        footer = pq.read_metadata(binary)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _open(binary: Any, int96_unit: str) -> Any:
    options = {"buffer_size": 1 << 14, "pre_buffer": False, "arrow_extensions_enabled": True}
    with _REGISTRY_LOCK, ExitStack() as stack:
        with suppress(pa.ArrowKeyError):  # The geoarrow package has registered its type, which serves as well.
            pa.register_extension_type(_Geometry(pa.binary(), b""))
            stack.callback(pa.unregister_extension_type, "geoarrow.wkb")
        return pq.ParquetFile(binary, coerce_int96_timestamp_unit=int96_unit, **options)


def _open_exactly(file: Input, binary: Any, groups: Sequence[int] | None) -> Any:
    """Open the file with its INT96 times in microseconds, which reach the year 9999, unless they have nanoseconds."""
    coarse = _open(binary, "us")
    if len(set(coarse.schema_arrow.names)) < len(coarse.schema_arrow):
        raise ToolkitError(f"{file.name} has two columns of one name. Rename one.")
    paths = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if not paths:
        return coarse
    fine = _open(binary, "ns")
    has_nanoseconds = has_far_dates = False
    for path in paths:
        readers = (opened.iter_batches(4096, groups, [path], use_threads=False) for opened in (coarse, fine))
        for batches in zip(*readers, strict=True):
            microseconds, nanoseconds = (_ticks(batch.column(0)) for batch in batches)
            has_nanoseconds |= (microseconds * 1000 != nanoseconds).any()  # Both sides overflow alike.
            has_far_dates |= (abs(microseconds) > 2**63 // 1000).any()
    if has_nanoseconds and has_far_dates:
        raise ToolkitError(f"{file.name} has nanoseconds, and dates outside 1677 to 2262. Save it with microseconds.")
    return fine if has_nanoseconds else coarse


def _ticks(column: Any) -> Any:
    """Return the times in a column that has one leaf, at any depth, as a numpy array of integers."""
    while pa.types.is_nested(column.type):
        column = column.field(-1) if pa.types.is_struct(column.type) else column.values
    return column.drop_null().cast(pa.int64()).to_numpy()


def _first_page_bytes(binary: Any, chunk: Any) -> int:
    """Return the uncompressed size of a column chunk's first page: a zigzag varint, 3 bytes into its header."""
    binary.seek((chunk.dictionary_page_offset or chunk.data_page_offset) + 3)
    size = 0
    for place, byte in enumerate(binary.read(5)):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return size >> 1


def _byte_range(chunks: Sequence[Any]) -> range:
    """Return where a row group's column chunks lie in the file."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
    return range(start, start + sum(chunk.total_compressed_size for chunk in chunks))


def _batches(file: Input, binary: Any, opened: Any, groups: range | None) -> Iterator[Any]:
    """Yield a few rows at a time, after checking what the footer and the page headers tell about their size."""
    groups = range(opened.num_row_groups) if groups is None else groups
    line = 1 + sum(opened.metadata.row_group(index).num_rows for index in range(groups.start))
    categorical = [field.name for field in opened.schema_arrow if "dictionary<" in str(field.type)]
    for index in groups:
        group = opened.metadata.row_group(index)
        chunks = list(map(group.column, range(group.num_columns)))
        if sum(chunk.num_values for chunk in chunks) > group.num_rows * ROW_BYTES // 2:
            raise too_large(file.name, line)
        if (
            group.total_byte_size > _INPUT_GROUP_BYTES
            and sum(_first_page_bytes(binary, chunk) for chunk in chunks) > _PAGE_BYTES
        ):
            raise ToolkitError(
                f"{file.name}, row {line}: the row group is over the limit of {_INPUT_GROUP_BYTES >> 20} MiB, with "
                f"pages of over {_PAGE_BYTES >> 20} MiB. Save it with smaller row groups."
            )
        if chunks and sum(chunk.total_compressed_size for chunk in chunks) < _FETCHED_GROUP_BYTES:
            will_read(binary, [_byte_range(chunks)])
        # pyarrow copies a categorical column's whole dictionary into each batch, so those batches have more rows.
        most_rows = _DECODED_ROWS
        if categorical:
            most_rows = min(256, 1 + 4 * BLOCK_BYTES * group.num_rows // (group.total_byte_size + 1))
        with _reading(file):
            for batch in opened.iter_batches(1, [index], use_threads=False):
                size = (batch.drop_columns(categorical) if categorical else batch).get_total_buffer_size()
                if size > 4 * ROW_BYTES * len(batch):  # Arrow takes 8 bytes for a number that is 2 in JSON.
                    raise too_large(file.name, line)
                opened.reader.set_batch_size(most_rows if size < _SMALL_ROW_BYTES * len(batch) else 1)
                yield line, batch
                line += len(batch)
        pa.default_memory_pool().release_unused()  # Or else the next pass would hold its pages beside these.


def _readable(kind: Any) -> Any:
    """Return the type with its times as text. Python's times have no nanoseconds, and fewer years."""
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
    """Yield the rows of consecutive row groups, or of all. `Row.line` is the row's number in the whole file.

    Raises:
        ToolkitError: The file is damaged or past a limit.
    """
    with _reading(file):
        opened = _open_exactly(file, binary, groups)
        schema = pa.schema(_readable(pa.struct(opened.schema_arrow)))
        has_times = schema != opened.schema_arrow
        for line, batch in _batches(file, binary, opened, groups):
            # Python's objects take many times the memory of Arrow's, so large rows are converted one at a time.
            step = len(batch) if batch.get_total_buffer_size() < BLOCK_BYTES else 1
            for start in range(0, len(batch), step):
                rows = batch.slice(start, step)
                yield from map(Row.of, count(line + start), (rows.cast(schema) if has_times else rows).to_pylist())


def write_batches(path: Path, tables: Iterator[Any], **options: Any) -> None:
    """Write tables of one schema, joined into row groups. There must be a first table, though it may be empty."""
    first = next(tables)
    with path.open("wb") as binary, pq.ParquetWriter(binary, first.schema, compression="zstd", **options) as writer:
        for group in in_groups(chain([first], tables), lambda table: table.nbytes, _OUTPUT_GROUP_BYTES):
            if group:
                writer.write_table(pa.concat_tables(group))


def with_answers(table: Any, added: list[Fields], columns: Fields) -> Any:
    """Append `columns` to a table. Each has an example value that gives its type; `added` has each row's values."""
    for name, example in columns.items():
        values = [fields.get(name) for fields in added]
        if isinstance(example, bool | float):
            array = pa.array(values, pa.scalar(example).type)
        elif isinstance(example, list) and all(isinstance(label, str) for label in example):
            array = pa.array(values, pa.list_(pa.string()))
        else:
            array = pa.array([None if value is None else as_text(value) for value in values], pa.string())
        table = table.append_column(name, array) if table.num_columns else pa.table({name: array})
    return table


def _metadata(opened: Any, schema: Any) -> dict[bytes, Any]:
    """Return the input's metadata, made true of an output that has `schema`."""
    metadata = {
        key: value for key, value in (opened.metadata.metadata or {}).items() if not _STALE_METADATA.fullmatch(key)
    }
    with suppress(ValueError, LookupError, TypeError):  # It is absent, or not as GeoParquet has it.
        geo = json.loads(metadata.pop(b"geo"))
        geo["columns"] = {name: column for name, column in geo["columns"].items() if name in schema.names}
        geo["primary_column"] = (
            geo["primary_column"] if geo["primary_column"] in geo["columns"] else min(geo["columns"])
        )
        metadata[b"geo"] = json.dumps(geo)
    with suppress(ValueError, LookupError, TypeError):  # It is absent, or not as the datasets library writes it.
        known = json.loads(metadata.pop(b"huggingface"))["info"]["features"]
        known = {name: feature for name, feature in known.items() if name in opened.schema_arrow.names}
        features = {field.name: known.get(field.name) or _FEATURES[str(field.type)] for field in schema}
        metadata[b"huggingface"] = json.dumps({"info": {"features": features}})
    return metadata


def extend(file: Input, answers: TemporaryRows, path: Path) -> None:
    """Write the file's columns to `path` with their types and metadata, and the answers beside them."""

    def extended(table: Any) -> Any:
        pairs = list(answers.beside(range(len(table))))
        if len(pairs) < len(table):
            table = table.take(pa.array([index for index, _ in pairs], pa.int64()))
        return with_answers(table.select(names), [added for _, added in pairs], answers.columns)

    with file.open() as binary:
        with _reading(file):
            opened = _open_exactly(file, binary, None)
        schema = opened.read_row_groups([]).schema  # Unlike `schema_arrow`, this has the geometry types.
        names = schema.names if answers.keep is None else [name for name in answers.keep if name in schema.names]
        if kinds := set(re.findall(r"\((Interval|Variant|BSON)\b", str(opened.schema))):
            file.notice(
                f"{' and '.join(sorted(kinds))} columns: keeping their bytes, but pyarrow cannot write their type."
            )
        types = [(column.physical_type, json.loads(column.logical_type.to_json())) for column in opened.schema]
        # The writer takes these choices for the whole file, and not for each column.
        as_int96 = {
            physical for physical, logical in types if physical == "INT96" or logical["Type"] == "Timestamp"
        } == {"INT96"}
        in_utc = any(logical["Type"] == "Time" and logical["isAdjustedToUTC"] for _, logical in types)
        batches = (batch for _, batch in _batches(file, binary, opened, None))
        groups = in_groups(batches, lambda batch: batch.nbytes + 1000 * batch.num_columns)  # An array has overhead.
        tables = (extended(pa.Table.from_batches(group, schema).combine_chunks()) for group in groups)
        first = next(tables)
        first = first.replace_schema_metadata(_metadata(opened, first.schema))
        options = {"use_deprecated_int96_timestamps": as_int96} | (
            {"write_time_adjusted_to_utc": True} if in_utc else {}
        )
        write_batches(path, chain([first], tables), **options)
