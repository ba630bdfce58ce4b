"""Two entities in a text, given by character offsets.

`{text}` becomes six fields: the two marked entities, and the context before, between and after them. A prompt that is
too long then loses the context that is furthest from an entity.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.task.template import Field, FieldReader, MissingField, Part, Unusable, Values, find_field

_TEXT_FIELDS = (
    Field("text/before", keeps_end=True),
    Field("text/first", shrinks=False),
    Field("text/after first"),
    Field("text/before second", keeps_end=True),
    Field("text/second", shrinks=False),
    Field("text/after"),
)
_ENTITY_NAMES = ("head", "tail")
_MARKERS = ("@", "#")

_Span = tuple[int, int]


def around_entities(parts: tuple[Part, ...]) -> Iterator[Part]:
    """Rewrite a parsed template for a task with `spans`.

    Args:
        parts: The template.

    Yields:
        Its parts, with `{text}` split around the entities, and with entities that are never truncated.

    Raises:
        ToolkitError: If `{text}` has filters.
    """
    for part in parts:
        if isinstance(part, Field) and part.name == "text":
            if part.filters:
                raise ToolkitError("With `spans`, {text} takes no filters. Remove them.")
            yield from _TEXT_FIELDS
        elif isinstance(part, Field) and part.name in _ENTITY_NAMES:
            yield replace(part, shrinks=False)
        else:
            yield part


def _read_span(row: Mapping[Any, Any], key: str, text: str) -> _Span | Unusable:
    if isinstance(value := find_field(row, key), MissingField):
        return value
    # A table holds the pair as text.
    if pair := re.fullmatch(r"[\[( ]*(\d{1,12})[,; ]+(\d{1,12})[\]) ]*", str(value)):
        start, end = map(int, pair.groups())
        if end <= len(text) and text[start:end].strip():
            return start, end
    return Unusable(f"{key!r} is {str(value)[:40]}, and must be [start, end] around some of the text's characters")


def _split_around(text: str, spans: list[_Span]) -> dict[str, str]:
    """Return the values of the six text fields, and of `head` and `tail`."""
    entities = [text[start:end] for start, end in spans]
    marked = [f"{marker} {entity} {marker}" for marker, entity in zip(_MARKERS, entities, strict=True)]
    ((first_start, first_end), first), ((second_start, second_end), second) = sorted(zip(spans, marked, strict=True))
    between = text[first_end:second_start]  # This is empty where the entities overlap, and each is then shown whole.
    last_space = between.rfind(" ", 0, len(between) // 2 + 1)
    middle = last_space if last_space > 0 else len(between) // 2
    texts = (text[:first_start], first, between[:middle], between[middle:], second, text[max(first_end, second_end) :])
    names = (*(field.name for field in _TEXT_FIELDS), *_ENTITY_NAMES)
    return dict(zip(names, (*texts, *entities), strict=True))


class EntityReader(FieldReader):
    """Reads a text and two entities in it from each row.

    Args:
        fields: The fields of the rewritten templates.
        text_field: The row's name or path for the text.
        spans: The two fields that hold the offsets of the head and the tail.
    """

    def __init__(self, fields: tuple[str, ...], text_field: str | None, spans: tuple[str, str]) -> None:
        super().__init__(("text",), text_field)
        self._span_keys = spans
        self._read_fields = FieldReader(fields)

    def __call__(self, row: object) -> Values | Unusable:
        if not isinstance(row, Mapping):
            return Unusable(f"the row must be a mapping with a text, {' and '.join(self._span_keys)}")
        if isinstance(values := super().__call__(row), Unusable):
            return values
        (text,) = values
        spans = []
        for key in self._span_keys:
            if isinstance(span := _read_span(row, key, text), Unusable):
                return span
            spans.append(span)
        return self._read_fields({**row, **_split_around(text, spans)})
