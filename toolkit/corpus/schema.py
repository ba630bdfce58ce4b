"""Parquet from rows that have no schema. Each column gets a type that holds all its values exactly, or else is text."""

import datetime
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from toolkit.corpus.inputs import Fields, Row, as_text, in_groups
from toolkit.corpus.parquet import with_answers, write_batches

log = logging.getLogger(__name__)

# An object beyond these limits is written as JSON text, and not as a struct.
_MOST_KEYS = 1000
_MOST_LEVELS = 20
_WHOLE = "an integer that a double holds exactly"
_LONG = "an integer that needs 64 bits"
_MIXED = "mixed"
_TYPES: dict[Any, Any] = {
    None: pa.null(),
    str: pa.string(),
    bool: pa.bool_(),
    float: pa.float64(),
    bytes: pa.binary(),
    _WHOLE: pa.int64(),
    _LONG: pa.int64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}
_JOINED: dict[frozenset[Any], Any] = {frozenset({_WHOLE, float}): float, frozenset({_WHOLE, _LONG}): _LONG}


def _widen(shape: Any, value: Any, level: int = 0) -> Any:
    """Widen a shape to hold `value`. A shape is a key of _TYPES, a dict of shapes, a list of one shape, or _MIXED."""
    kind: Any = type(value)
    if value is None or shape is _MIXED:
        return shape
    if kind in (dict, list):
        if level > _MOST_LEVELS or type(shape := kind() if shape is None else shape) is not kind:
            return _MIXED
        if kind is dict:
            shape.update({key: _widen(shape.get(key), inner, level + 1) for key, inner in value.items()})
            return _MIXED if len(shape) > _MOST_KEYS or any(key != as_text(key) for key in value) else shape
        inner = shape[0] if shape else None
        for item in value:
            inner = _widen(inner, item, level + 1)
        return [inner]
    if kind is int:
        kind = _WHOLE if abs(value) <= 2**53 else _LONG if -(2**63) <= value < 2**63 else _MIXED
    if kind not in _TYPES or isinstance(shape, dict | list) or (kind is str and value != as_text(value)):
        return _MIXED
    return kind if shape in (None, kind) else _JOINED.get(frozenset({shape, kind}), _MIXED)


def _type(shape: Any) -> Any:
    """Return a shape's Arrow type, or None where Parquet has no such type."""
    if isinstance(shape, dict):
        types = {key: _type(inner) for key, inner in shape.items()}
        return pa.struct(types) if types and all(kind is not None for kind in types.values()) else None
    if isinstance(shape, list):
        return None if (inner := _type(shape[0])) is None else pa.list_(inner)
    return _TYPES.get(shape)


def write(
    path: Path,
    rows: Iterable[Fields],
    answered: Iterable[tuple[Row, Fields]],
    keep: Sequence[str] | None,
    columns: Fields,
) -> None:
    """Write rows as Parquet, with a warning for each column that becomes text.

    Args:
        path: The file to write.
        rows: The fields of every row, which decide the columns' types.
        answered: The rows to write, each with the fields that were added to it.
        keep: The input fields to write, or None for all.
        columns: An example value for each added column.
    """
    shapes: dict[str, Any] = dict.fromkeys(keep or ())
    for fields in rows:
        for name in fields if keep is None else keep:
            shapes[name] = _widen(shapes.get(name), fields.get(name))
    types = {name: _type(shape) for name, shape in shapes.items()}
    if mixed := [repr(name) for name, kind in types.items() if kind is None]:
        log.warning("%s: writing %s as text, since no Parquet type holds all the values.", path.name, ", ".join(mixed))

    def batch(pairs: list[tuple[Row, Fields]]) -> Any:
        arrays = {}
        for name, kind in types.items():
            values = [row.fields.get(name) if row.fields else None for row, _ in pairs]
            if kind is None:
                kind = pa.string()
                values = [None if value is None else as_text(value) for value in values]
            arrays[as_text(name)] = pa.array(values, kind)
        return with_answers(pa.table(arrays), [added for _, added in pairs], columns)

    write_batches(path, map(batch, in_groups(answered, lambda pair: len(pair[0].raw))))
