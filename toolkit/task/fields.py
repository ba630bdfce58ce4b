"""Take from a row the texts that a task reads."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from toolkit.errors import UsageError, suggest
from toolkit.task.nested import NOT_FOUND, follow_path, joined_text, path_steps, text_paths
from toolkit.task.nested import spellings as spellings

Values = tuple[str, ...]  # a row's texts, in the order of the task's fields

_MOST_FIELDS_SHOWN = 20


def row_key(values: Values) -> bytes:
    """Return a hash of the row's texts. They are joined by a lone surrogate, which no text holds."""
    return hashlib.blake2b("\udcff".join(values).encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Unusable(str):
    """Why a row cannot be scored."""

    __slots__ = ()


class MissingField(Unusable):
    """The row lacks a field that is needed."""

    __slots__ = ()


def filled(value: Any) -> Any:
    """Return a cell's value as a plain Python one, or None where it is null, blank or NaN."""
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        value = value.tolist()
    return None if value != value or (isinstance(value, str) and not value.strip()) else value


def find_field(row: Mapping[Any, Any], key: str) -> Any:
    """Look up a field of a row.

    Args:
        row: The row.
        key: The field's name, or a path such as `data.text`. Letter case counts only where it tells two keys apart.

    Returns:
        The value, or else a `MissingField` that lists what the row has.
    """
    if key in row:
        return row[key]
    steps = path_steps(key)
    if (value := follow_path(row, steps)) is not NOT_FOUND:
        return value
    names = list(islice(row, _MOST_FIELDS_SHOWN))
    if len(steps) > 1:
        if len(flat_keys := spellings(row, key)) == 1:  # A key such as `notes[1]` in another letter case.
            return row[flat_keys[0]]
        names = list(islice(text_paths(row), _MOST_FIELDS_SHOWN)) or names
    return MissingField(f"there is no field {key!r}; the row has {', '.join(map(repr, names)) or 'none'}")


def _field_text(row: Mapping[Any, Any], key: str) -> str:
    """Return a field as text, or else an `Unusable`."""
    value = find_field(row, key)
    if not isinstance(value, str):
        if value is None:
            return ""
        if isinstance(value, int | float):
            return str(value) if value == value else ""  # NaN is a data frame's empty cell.
        if (text := joined_text(value)) is None:
            return _not_text(key, value)
        value = text
    elif isinstance(value, MissingField):
        return value
    # A lone surrogate is valid in JSON, but no tokenizer takes it.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _not_text(key: str, value: object) -> Unusable:
    cause = f"{key!r} holds a {type(value).__name__}, not text"
    path = next(text_paths({key: value}), None)
    return Unusable(f"{cause}; name a text inside it, such as {path!r}" if path else cause)


class FieldReader:
    """Reads the texts that a task needs from each row.

    Args:
        fields: The fields that the task reads. With `needs`, the last one picks the row's template.
        text_field: The row's name or path for `{text}`, or for the template's only field.
        needs: For each value that picks a template, the fields that this template reads.

    Raises:
        UsageError: If `text_field` is given, but the template has several fields and none is `{text}`.
    """

    def __init__(
        self, fields: tuple[str, ...], text_field: str | None = None, needs: Mapping[str, Collection[str]] | None = None
    ) -> None:
        text_fields = fields[:-1] if needs else fields
        renamed = text_fields[0] if len(text_fields) == 1 else "text"
        if text_field is not None and renamed not in text_fields:
            raise UsageError(f"--text-field renames {{text}}, but the template reads {', '.join(text_fields)}.")
        self._keys = tuple(text_field if name == renamed and text_field is not None else name for name in fields)
        # None stands for a field that the chosen template does not read.
        self._keys_by_choice = {
            choice: [key if name in needed else None for name, key in zip(text_fields, self._keys, strict=False)]
            for choice, needed in (needs or {}).items()
        }

    def __call__(self, row: object) -> Values | Unusable:
        """Return the row's texts, or why it has none. A plain string is a row whose only field is that text."""
        if type(row) is not dict and not isinstance(row, Mapping):
            if isinstance(row, str) and len(self._keys) == 1:
                row = {self._keys[0]: row}
            else:
                kind = "text or a mapping" if len(self._keys) == 1 else f"a mapping with {', '.join(self._keys)}"
                return Unusable(f"the row is of type {type(row).__name__}, and must be {kind}")
        keys: Sequence[str | None] = self._keys
        chosen: Values = ()
        if self._keys_by_choice:
            if isinstance(choice := self._read_choice(row), Unusable):
                return choice
            keys = self._keys_by_choice[choice]
            chosen = (choice,)
        values = []
        for key in keys:
            value = "" if key is None else row.get(key)
            # ASCII text under its exact key is by far the commonest case, and needs no further work.
            if key is not None and (type(value) is not str or not value.isascii()):
                value = _field_text(row, key)
                if isinstance(value, Unusable):
                    return value
            values.append(str(value))
        if "".join(values).strip():
            return (*values, *chosen)
        return Unusable(f"{' and '.join(map(repr, filter(None, keys)))} holds no text")

    def _read_choice(self, row: Mapping[Any, Any]) -> str:
        """Return the value that picks the row's template, or else an `Unusable`."""
        choice = _field_text(row, self._keys[-1])
        if isinstance(choice, Unusable) or choice in self._keys_by_choice:
            return choice
        shown = choice[:80]
        return Unusable(f"there is no template for {self._keys[-1]} {shown!r}. {suggest(shown, self._keys_by_choice)}")
