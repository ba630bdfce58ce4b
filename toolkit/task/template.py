"""The template grammar: literal text, `{label}`, `{sep}`, `{soft}`, and fields with filters."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum

from toolkit.errors import ToolkitError, suggest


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


Part = str | Slot | Field | Soft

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
        return escape(part) if isinstance(part, str) else f"{{{part.value}}}"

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
