"""Take from a row the texts that a task reads."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from toolkit.errors import UsageError, suggest

Values = tuple[str, ...]


def row_key(values: Values) -> bytes:
    """A hash of the row's texts, joined by a lone surrogate, which no text holds."""
    return hashlib.blake2b("\udcff".join(values).encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Unusable(str):
    """Why a row cannot be scored."""

    __slots__ = ()


class MissingField(Unusable):
    __slots__ = ()


def spellings(row: Mapping[Any, Any], name: str) -> list[Any]:
    """The row's key of that name, or else those that differ from it only in letter case and outer spaces."""
    return [name] if name in row else [key for key in row if str(key).strip().casefold() == name.casefold()]


def filled(value: Any) -> Any:
    """A cell's value as a plain Python one, or None where it is null, blank or NaN."""
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        value = value.tolist()
    return None if value != value or (isinstance(value, str) and not value.strip()) else value


def find_field(row: Mapping[Any, Any], key: str) -> Any:
    """The value under that name, or else under its only other spelling; or else a MissingField."""
    matches = spellings(row, key)
    if len(matches) != 1:
        return MissingField(f"there is no field {key!r}; the row has {', '.join(map(repr, list(row)[:20])) or 'none'}")
    return row[matches[0]]


class FieldReader:
    def __init__(
        self, fields: tuple[str, ...], text_field: str | None = None, needs: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """With `needs`, the last field picks a template, and only the fields that this one needs are read."""
        self._needs = {value: [name in own for name in fields[:-1]] for value, own in (needs or {}).items()}
        texts = fields[:-1] if needs else fields
        text = texts[0] if len(texts) == 1 else "text"
        if text_field is not None and text not in texts:
            raise UsageError(f"--text-field renames {{text}}, but the template reads {', '.join(texts)}.")
        self._keys = tuple(text_field if name == text and text_field is not None else name for name in fields)

    def __call__(self, row: object) -> Values | Unusable:
        if type(row) is not dict and not isinstance(row, Mapping):
            if isinstance(row, str) and len(self._keys) == 1:
                row = {self._keys[0]: row}
            else:
                kind = "text or a mapping" if len(self._keys) == 1 else f"a mapping with {', '.join(self._keys)}"
                return Unusable(f"the row is of type {type(row).__name__}, and must be {kind}")
        keys: Sequence[str | None] = self._keys
        chosen: Values = ()
        if self._needs:
            if isinstance(choice := self._as_text(row, self._keys[-1]), Unusable):
                return choice
            if choice not in self._needs:
                shown = choice[:80]
                return Unusable(f"there is no template for {self._keys[-1]} {shown!r}. {suggest(shown, self._needs)}")
            keys = [key if needed else None for key, needed in zip(self._keys, self._needs[choice], strict=False)]
            chosen = (choice,)
        values = []
        for key in keys:
            value = "" if key is None else row.get(key)
            if key is not None and (type(value) is not str or not value.isascii()):
                value = self._as_text(row, key)
                if isinstance(value, Unusable):
                    return value
            values.append(str(value))
        if "".join(values).strip():
            return (*values, *chosen)
        return Unusable(f"{' and '.join(map(repr, filter(None, keys)))} holds no text")

    def _as_text(self, row: Mapping[Any, Any], key: str) -> str:
        if isinstance(value := find_field(row, key), MissingField):
            return value
        if isinstance(value, str):
            # A lone surrogate is valid in JSON, but no tokenizer takes it.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if isinstance(value, int | float):
            return str(value) if value == value else ""  # NaN is a data frame's empty cell.
        return "" if value is None else Unusable(f"{key!r} holds a {type(value).__name__}, not text")
