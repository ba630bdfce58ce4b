"""The template grammar: literal text, `{label}`, `{sep}`, `{soft}`, and fields with filters."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum

from toolkit.errors import ToolkitError, suggest


def _trim_end(text: str) -> str:
    end = len(text)
    while (
        end
        and (text[end - 1].isspace() or unicodedata.category(text[end - 1]) == "Po")
        and text[end - 1] not in "\"'%#"
    ):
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
    LABEL = "label"
    SEP = "sep"


@dataclass(frozen=True)
class Field:
    name: str
    filters: tuple[str, ...] = ()
    shrinks: bool = True  # A field within a label word is never shortened.
    keeps_end: bool = False  # when it is shortened

    def apply(self, text: str) -> str:
        for name in self.filters:
            text = FILTERS[name](text)
        return text


@dataclass(frozen=True)
class Soft:
    """One learned vector, or a run of them that starts from the given words. Each is a token of a trained model."""

    words: str | None
    place: str = ""  # within its task

    def token(self, number: int = 0) -> str:
        return f"<soft:{self.place}.{number}>"


Part = str | Slot | Field | Soft

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")


def escape(text: str) -> str:
    """Text as a template that renders to exactly itself."""
    return text.replace("{", "{{").replace("}", "}}")


def parse(template: str) -> tuple[Part, ...]:
    parts: list[Part] = []
    for match in _TOKEN.finditer(template):
        token, inside = match.group(0, 1)
        try:
            if token in ("{", "}"):
                raise ValueError(f"this {token!r} has no partner. Write {token * 2!r} for a literal brace.")
            parts.append(_placeholder(inside) if inside is not None else token[0] if token in ("{{", "}}") else token)
        except ValueError as error:
            raise ToolkitError(f"In {template!r}, at character {match.start() + 1}: {error}") from None
    return merge_text(parts)


def unparse(parts: Iterable[Part]) -> str:
    """A template that parses to these parts."""

    def written(part: Part) -> str:
        if isinstance(part, Field):
            return "{" + "|".join([part.name, *part.filters]) + "}"
        if isinstance(part, Soft):
            return f"{{soft:{part.words}}}" if part.words else "{soft}"
        return escape(part) if isinstance(part, str) else f"{{{part.value}}}"

    return "".join(map(written, parts))


def merge_text(parts: Iterable[Part]) -> tuple[Part, ...]:
    """The same parts with neighbouring texts joined."""
    merged: list[Part] = []
    for part in parts:
        if isinstance(part, str) and merged and isinstance(merged[-1], str):
            merged[-1] += part
        elif part != "":
            merged.append(part)
    return tuple(merged)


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
    return tuple(dict.fromkeys(part.name for parts in templates for part in parts if isinstance(part, Field)))
