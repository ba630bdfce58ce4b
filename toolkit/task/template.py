"""Templates, and what fills them: a row's fields and the labels' words."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.nested import NOT_FOUND, follow_path, joined_text, path_steps, text_paths
from toolkit.nested import spellings as spellings

Values = tuple[str, ...]  # a row's texts, in the order of the task's fields

_MOST_FIELDS_SHOWN = 20


def _is_trimmed(character: str) -> bool:
    """Whitespace and final punctuation go. Quotes, % and # are part of what the text says."""
    return (character.isspace() or unicodedata.category(character) == "Po") and character not in "\"'%#"


def _trim_end(text: str) -> str:
    end = len(text)
    while end and _is_trimmed(text[end - 1]):
        end -= 1
    return text[:end]


FILTERS: dict[str, Callable[[str], str]] = {
    "trim_end": _trim_end,
    "lower_first": lambda text: text[:1].lower() + text[1:],
    "upper_first": lambda text: text[:1].upper() + text[1:],
    "lower": str.lower,
    "strip": str.strip,
}


class Slot(Enum):
    """A placeholder that becomes special tokens."""

    LABEL = "label"
    SEP = "sep"


@dataclass(frozen=True)
class Field:
    """A placeholder for one of a row's values.

    Attributes:
        name: The field's name or path.
        filters: Keys of `FILTERS`, in the order in which they apply.
        shrinks: Whether it may be truncated. A field within a label word, and an entity, may not.
        keeps_end: Whether truncating takes tokens from its start.
    """

    name: str
    filters: tuple[str, ...] = ()
    shrinks: bool = True
    keeps_end: bool = False

    def apply(self, text: str) -> str:
        """Return the text after the field's filters."""
        for name in self.filters:
            text = FILTERS[name](text)
        return text


@dataclass(frozen=True)
class Soft:
    """One learned vector, or a run of them that starts from the given words. Each is a token of a trained model."""

    words: str | None
    place: str = ""  # tells it apart from the task's other learned vectors

    def token(self, number: int = 0) -> str:
        """Return the name of the token for one of the vectors."""
        return f"<soft:{self.place}.{number}>"


@dataclass(frozen=True)
class TokenIds:
    """Tokens that are spliced in by id, such as those that end a chat's message. No template can spell them."""

    ids: tuple[int, ...]


Part = str | Slot | Field | Soft | TokenIds

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")


def escape(text: str) -> str:
    """Return a template that renders to exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


def parse(template: str) -> tuple[Part, ...]:
    """Parse a template.

    Args:
        template: Text such as `{text} It was {label}.`

    Returns:
        Its literal texts and placeholders, in order.

    Raises:
        ToolkitError: If a brace has no partner or a placeholder is malformed. The message gives the position.
    """
    parts: list[Part] = []
    for match in _TOKEN.finditer(template):
        try:
            parts.append(_parse_token(match))
        except ValueError as error:
            raise ToolkitError(f"In {template!r}, at character {match.start() + 1}: {error}") from None
    return merge_text(parts)


def unparse(parts: Iterable[Part]) -> str:
    """Return a template that parses to these parts."""

    def written(part: Part) -> str:
        if isinstance(part, Field):
            return "{" + "|".join([part.name, *part.filters]) + "}"
        if isinstance(part, Soft):
            return f"{{soft:{part.words}}}" if part.words else "{soft}"
        return f"{{{part.value}}}" if isinstance(part, Slot) else escape(str(part))

    return "".join(map(written, parts))


def merge_text(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Return the same parts with neighbouring texts joined."""
    merged: list[Part] = []
    for part in parts:
        if isinstance(part, str) and merged and isinstance(merged[-1], str):
            merged[-1] += part
        elif part != "":
            merged.append(part)
    return tuple(merged)


def _parse_token(match: re.Match[str]) -> Part:
    token, inside_braces = match.group(0, 1)
    if inside_braces is not None:
        return _placeholder(inside_braces)
    if token in ("{", "}"):
        raise ValueError(f"this {token!r} has no partner. Write {token * 2!r} for a literal brace.")
    return token[0] if token in ("{{", "}}") else token


def _placeholder(inside: str) -> Part:
    if inside.strip() == "soft" or inside.startswith("soft:"):
        return Soft(inside.partition(":")[2] or None)
    name, *filters = (word.strip() for word in inside.split("|"))
    if not name:
        raise ValueError("the braces are empty. Write {label} for the answer, or a field's name such as {text}.")
    if name in ("label", "sep"):
        if filters:
            raise ValueError(f"{{{name}}} takes no filters.")
        return Slot(name)
    for chosen in filters:
        if chosen not in FILTERS:
            raise ValueError(f"there is no filter {chosen!r}. {suggest(chosen, FILTERS)}")
    return Field(name, tuple(filters))


def field_names(templates: Iterable[Iterable[Part]]) -> tuple[str, ...]:
    """Return the names of the fields in some parsed templates, each once and in order."""
    return tuple(dict.fromkeys(part.name for parts in templates for part in parts if isinstance(part, Field)))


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
            elif hasattr(row, "as_py"):  # An Arrow column gives such scalars.
                return self(row.as_py())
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


def absorbed_blanks(tokenizer: Tokenizer) -> str | None:
    """Return the characters before a slot that belong to the label's word, as an argument for `rstrip`.

    That is all whitespace (None) if the tokenizer reads a line break as a space, and otherwise spaces alone.
    """
    with_break, with_space = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("a\nb", "a b"))
    return None if with_break == with_space else " "


def soft_ids(soft: Soft, tokenizer: Tokenizer) -> list[int]:
    """Look up the tokens that stand for learned vectors.

    Args:
        soft: A `{soft}` of a template or a label word.
        tokenizer: The trained model's tokenizer.

    Returns:
        One token id for each vector.

    Raises:
        ToolkitError: If the model was not trained with these vectors.
    """
    ids: list[int] = []
    while (token := tokenizer.token_to_id(soft.token(len(ids)))) is not None:
        ids.append(token)
    if not ids:
        raise ToolkitError(
            "The task has {soft}, which needs learned vectors. Learn them with `toolkit train --method soft`, and use "
            "the bundle that it writes."
        )
    return ids


def word_ids(parts: Sequence[Part], words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Tokenise words in a template's slot.

    Args:
        parts: A parsed template with a `{label}`.
        words: The words. One that is typed with a leading space keeps it, whatever precedes the slot.
        tokenizer: The model's tokenizer.

    Returns:
        For each word, the token ids that it adds to the text before the slot. A word that would merge with that text
        is tokenised alone.
    """
    before = _text_before_slot(parts)
    context = before.rstrip(absorbed_blanks(tokenizer))
    spaced_words = [_with_leading_space(word, follows_space=context != before) for word in words]
    texts = [context, *(context + word for word in spaced_words)]
    context_ids, *whole_ids = (found.ids for found in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
    start = len(context_ids)
    return [
        ids[start:] if ids[:start] == context_ids else tokenizer.encode(word, add_special_tokens=False).ids
        for word, ids in zip(spaced_words, whole_ids, strict=True)
    ]


def _text_before_slot(parts: Sequence[Part]) -> str:
    """Return the text from the last special token up to the slot, with a full stop for each field or learned vector."""
    text = ""
    for part in parts[: parts.index(Slot.LABEL)]:
        if part is Slot.SEP or isinstance(part, TokenIds):
            text = ""
        else:
            text += part if isinstance(part, str) else "."
    return text


def _with_leading_space(word: str, *, follows_space: bool) -> str:
    stripped = word.strip()
    return f" {stripped}" if stripped and (follows_space or word.startswith(" ")) else stripped
