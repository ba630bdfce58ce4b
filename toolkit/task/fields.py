"""Take from a row the texts that a task reads."""

from collections.abc import Mapping
from typing import Any

from toolkit.errors import UsageError

Values = tuple[str, ...]


class Unusable(str):
    """Why a row cannot be scored."""

    __slots__ = ()


class MissingField(Unusable):
    __slots__ = ()


class FieldReader:
    def __init__(self, fields: tuple[str, ...], text_field: str | None = None) -> None:
        self._text = fields[0] if len(fields) == 1 else "text"
        if text_field is not None and self._text not in fields:
            raise UsageError(f"--text-field renames {{text}}, but the template reads {', '.join(fields)}.")
        self._keys = tuple(text_field if name == self._text and text_field is not None else name for name in fields)

    def __call__(self, row: object) -> Values | Unusable:
        if type(row) is not dict and not isinstance(row, Mapping):
            if isinstance(row, str) and len(self._keys) == 1:
                row = {self._keys[0]: row}
            else:
                kind = "text or a mapping" if len(self._keys) == 1 else f"a mapping with {', '.join(self._keys)}"
                return Unusable(f"the row is of type {type(row).__name__}, and must be {kind}")
        values, blank = [], True
        for key in self._keys:
            value = row.get(key)
            if type(value) is not str or not value.isascii():
                value = self._as_text(row, key)
                if isinstance(value, Unusable):
                    return value
            blank = blank and (not value or value.isspace())
            values.append(value)
        return Unusable(f"{' and '.join(map(repr, self._keys))} holds no text") if blank else tuple(values)

    def _as_text(self, row: Mapping[Any, Any], key: str) -> str:
        matches = [key] if key in row else [name for name in row if str(name).strip().casefold() == key.casefold()]
        if len(matches) != 1:
            return MissingField(
                f"there is no field {key!r}; the row has {', '.join(map(repr, list(row)[:20])) or 'none'}"
            )
        value = row[matches[0]]
        if isinstance(value, str):
            # A lone surrogate is valid in JSON, but no tokenizer takes it.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if isinstance(value, int | float):
            return str(value) if value == value else ""  # NaN is a data frame's empty cell.
        return "" if value is None else Unusable(f"{key!r} holds a {type(value).__name__}, not text")
