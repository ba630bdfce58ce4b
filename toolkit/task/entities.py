"""Two entities in a text, given by character offsets.

`{text}` becomes the stretches around them. Each stretch gives way at the end that is far from an entity.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.task.fields import FieldReader, MissingField, Unusable, Values, find_field
from toolkit.task.template import Field, Part

_STRETCHES = (
    Field("text/before", keeps_end=True),
    Field("text/first", shrinks=False),
    Field("text/after first"),
    Field("text/before second", keeps_end=True),
    Field("text/second", shrinks=False),
    Field("text/after"),
)
_ENTITIES = ("head", "tail")
_MARKERS = ("@", "#")


def around_entities(parts: tuple[Part, ...]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Field) and part.name == "text":
            if part.filters:
                raise ToolkitError("With `spans`, {text} takes no filters. Remove them.")
            yield from _STRETCHES
        else:
            yield replace(part, shrinks=False) if isinstance(part, Field) and part.name in _ENTITIES else part


def _span(row: Mapping[Any, Any], key: str, text: str) -> tuple[int, int] | Unusable:
    if isinstance(value := find_field(row, key), MissingField):
        return value
    # A table holds the pair as text.
    pair = re.fullmatch(r"[\[( ]*(\d{1,12})[,; ]+(\d{1,12})[\]) ]*", str(value))
    if not pair or not text[int(pair[1]) : int(pair[2])].strip() or int(pair[2]) > len(text):
        return Unusable(f"{key!r} is {str(value)[:40]}, and must be [start, end] around some of the text's characters")
    return int(pair[1]), int(pair[2])


class EntityReader(FieldReader):
    def __init__(self, fields: tuple[str, ...], text_field: str | None, spans: tuple[str, str]) -> None:
        super().__init__(("text",), text_field)
        self._spans, self._rest = spans, FieldReader(fields)

    def __call__(self, row: object) -> Values | Unusable:
        if not isinstance(row, Mapping):
            return Unusable(f"the row must be a mapping with a text, {' and '.join(self._spans)}")
        if isinstance(found := super().__call__(row), Unusable):
            return found
        (text,), spans = found, []
        for key in self._spans:
            if isinstance(span := _span(row, key, text), Unusable):
                return span
            spans.append(span)
        entities = [text[start:end] for start, end in spans]
        marked = [f"{marker} {entity} {marker}" for marker, entity in zip(_MARKERS, entities, strict=True)]
        (first, one), (second, other) = sorted(zip(spans, marked, strict=True))
        between = text[first[1] : second[0]]  # empty where they overlap; each is then shown whole
        middle = max(between.rfind(" ", 0, len(between) // 2 + 1), 0) or len(between) // 2
        pieces = (text[: first[0]], one, between[:middle], between[middle:], other, text[max(first[1], second[1]) :])
        names = (*(field.name for field in _STRETCHES), *_ENTITIES)
        return self._rest({**row, **dict(zip(names, (*pieces, *entities), strict=True))})
