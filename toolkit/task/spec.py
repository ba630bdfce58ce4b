"""What a task says: a model, templates, labels with their words, and how to decide."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.task.entities import EntityReader, around_entities
from toolkit.task.fields import FieldReader
from toolkit.task.template import Field, Part, Slot, Soft, escape, field_names, merge_text, parse

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
_RELATION_TEMPLATE = "{text}{sep}{head} {label} {tail}."
_MOST_LABELS = 10_000
_LONGEST_TEMPLATE = 100_000

Words = dict[str, str | list[str]]
Calibration = Literal["content-free", "batch", "none"]
Decoding = Literal["max-first", "left-to-right", "one-pass"]


class OwnWords(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A template that replaces some labels' words."""

    text: str
    labels: Words = {}


class Demonstrations(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Labelled examples to show the model beside each row."""

    examples: str
    select: Literal["sample", "nearest", "random", "fixed"] = "sample"
    per_class: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    sets: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    candidates: Annotated[int, msgspec.Meta(ge=1)] = 64
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    gold: str = "label"
    class_names: list[str] | None = None  # of the gold class numbers 0, 1, 2 and so on

    def __post_init__(self) -> None:
        if self.select in ("nearest", "fixed") and (self.sets or 1) > 1:
            raise ToolkitError(f'With select = "{self.select}", every set would be the same. Remove `sets`.')
        if self.select == "fixed" and self.per_class > 1:
            raise ToolkitError('With select = "fixed", every example in the file is shown. Remove `per_class`.')

    @property
    def retrieves(self) -> bool:
        return self.select in ("sample", "nearest")

    @property
    def set_count(self) -> int:
        return self.sets or (16 if self.select == "sample" else 1)


@dataclass(frozen=True)
class Pattern:
    """A parsed template, with each label's parsed words."""

    source: str
    parts: tuple[Part, ...]
    words: dict[str, list[tuple[Part, ...]]]

    @property
    def candidates(self) -> list[tuple[Part, ...]]:
        return [word for words in self.words.values() for word in words]

    def filled(self, word: tuple[Part, ...]) -> tuple[Part, ...]:
        """The template with a word in the label's slot."""
        spaced = isinstance(word[0], str) and word[0].startswith(" ")
        pieces: list[Part] = []
        for part in self.parts:
            if part is Slot.LABEL and spaced and pieces and isinstance(pieces[-1], str):
                pieces[-1] = pieces[-1].removesuffix(" ")
            pieces += word if part is Slot.LABEL else (part,)
        return merge_text(pieces)


class Task(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    """The keys of a task file. Its `__dict__` holds only cached properties, which are neither stored nor compared."""

    model: str = DEFAULT_MODEL
    template: str | list[str | OwnWords] | dict[str, str] | None = None
    template_by: str | None = None
    instruction: str | None = None
    labels: list[str] | Words = []
    calibration: Calibration | None = None
    max_tokens: int | None = None
    multi_label: bool = False
    none_label: str | None = None
    range: tuple[float, float] | None = None
    prior: dict[str, float] | None = None
    entailment: str | int | None = None
    contradiction: str | int | None = None
    decoding: Decoding = "max-first"
    masks: Literal["own", "longest"] = "own"
    demonstrations: Demonstrations | None = None
    spans: tuple[str, str] | None = None
    long_text: Literal["truncate", "windows"] | None = None

    def __post_init__(self) -> None:
        names = list(self.labels)
        if len(names) > _MOST_LABELS:
            raise ToolkitError(f"There are {len(names):,} labels, and the limit is {_MOST_LABELS:,}. Merge some.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ToolkitError(f"The label {repeated[0]!r} is given twice. Give each label once.")
        if not all(name.strip() for name in [*names, "x" if self.none_label is None else self.none_label]):
            raise ToolkitError("A label's name is empty. Name it, or remove it.")
        if self.none_label in names:
            raise ToolkitError(f"{self.none_label!r} is both a label and `none_label`. Remove it from the labels.")
        if self.template is not None and not self.template:
            raise ToolkitError("`template` is empty. Give at least one, or leave the key out.")
        if bool(self.template_by) != isinstance(self.template, dict):
            raise ToolkitError(
                "`template_by` names a field, and [template] has one for each of its values. Give both or neither."
            )
        if self.demonstrations and (self.template_by or not names):
            raise ToolkitError("[demonstrations] needs `labels`, and cannot be combined with `template_by`.")
        if self.spans and self.template_by:
            raise ToolkitError("`spans` cannot be combined with `template_by`. Remove one of them.")
        if self.spans and self.long_text == "windows":
            raise ToolkitError("With `spans`, a long text is cut around its entities. Remove `long_text`.")
        if self.range and not -math.inf < self.range[0] < self.range[1] < math.inf:
            raise ToolkitError(f"`range` is {list(self.range)}. Give the lowest value, then the highest.")
        if self.range and (self.multi_label or self.none_label):
            raise ToolkitError(
                "`range` asks for a number, so `multi_label` and `none_label` do not apply. Remove them."
            )
        if self.prior and not all(0 < share < math.inf for share in self.prior.values()):
            raise ToolkitError("Every share in `prior` must be above zero.")
        if self.template_by in self.fields[:-1]:
            raise ToolkitError(
                f"{self.template_by!r} picks the template, so write its value in place of {{{self.template_by}}}."
            )

    @property
    def given(self) -> list[str]:
        """The keys that differ from their defaults."""
        return [key.name for key in msgspec.structs.fields(self) if getattr(self, key.name) not in (key.default, [])]

    @property
    def choices(self) -> list[str]:
        return list(self.template) if isinstance(self.template, dict) else []

    @cached_property
    def label_words(self) -> Words:
        """Each label's words, which in a plain list of labels are their names."""
        return self.labels if isinstance(self.labels, dict) else {name: as_word(name) for name in self.labels}

    @cached_property
    def _groups(self) -> list[list[Pattern]]:
        return self._parsed("{text} {label}")

    def all_patterns(self) -> list[Pattern]:
        return [pattern for group in self._groups for pattern in group]

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """What is read from each row. The field that picks the template comes last."""
        return fields_of(self.all_patterns()) + ((self.template_by,) if self.template_by else ())

    @cached_property
    def has_row_words(self) -> bool:
        return any(field_names(pattern.candidates) for pattern in self.all_patterns())

    def reader(self, text_field: str | None = None) -> FieldReader:
        if self.spans:
            return EntityReader(self.fields, text_field, self.spans)
        needs = zip(self.choices, map(fields_of, self._groups), strict=False)
        return FieldReader(self.fields, text_field, dict(needs))

    def patterns(self, default_template: str) -> list[list[Pattern]]:
        """For each value of `template_by`, or else just once: the templates whose logits are averaged."""
        return self._groups if self.template else self._parsed(default_template)

    def _parsed(self, default_template: str) -> list[list[Pattern]]:
        if isinstance(self.template, dict):
            return [[self._pattern(at, OwnWords(text))] for at, text in enumerate(self.template.values())]
        return [[self._pattern(at, template) for at, template in enumerate(self.templates(default_template))]]

    def templates(self, default: str) -> list[OwnWords]:
        """Those of a task that has no `template_by`."""
        if isinstance(self.template, list):
            return [OwnWords(item) if isinstance(item, str) else item for item in self.template]
        return [OwnWords(str(self.template or (_RELATION_TEMPLATE if self.spans and self.labels else default)))]

    def _pattern(self, number: int, template: OwnWords) -> Pattern:
        if len(template.text) > _LONGEST_TEMPLATE:
            raise ToolkitError(
                f"A template has {len(template.text):,} characters, and the limit is {_LONGEST_TEMPLATE:,}. Shorten it."
            )
        parts = _placed(parse(template.text), str(number))
        if self.labels and Slot.LABEL not in parts:
            raise ToolkitError(f"The template {template.text!r} has no {{label}}. Put it where the answer belongs.")
        if not any(isinstance(part, Field) for part in parts):
            raise ToolkitError(
                f"The template {template.text!r} reads nothing from the row. Add a field, such as {{text}}."
            )
        for name in template.labels:
            if name not in self.labels:
                raise ToolkitError(
                    f"A template gives words to {name!r}, which is no label. {suggest(name, self.labels)}"
                )
        given = enumerate((self.label_words | template.labels).items())
        words = {name: _parse_words(name, own, f"label{at}") for at, (name, own) in given}
        return Pattern(template.text, tuple(around_entities(parts)) if self.spans else parts, words)


def _placed(parts: tuple[Part, ...], place: str) -> tuple[Part, ...]:
    return tuple(replace(p, place=f"{place}.{at}") if isinstance(p, Soft) else p for at, p in enumerate(parts))


def fields_of(patterns: list[Pattern]) -> tuple[str, ...]:
    return field_names(parts for pattern in patterns for parts in (pattern.parts, *pattern.candidates))


def as_word(name: str) -> str:
    """A label's name as it reads in a prompt."""
    return escape(name.replace("_", " ").strip())


def _parse_words(label: str, given: str | list[str], place: str) -> list[tuple[Part, ...]]:
    words = [given] if isinstance(given, str) else given
    if not words or not all(word.strip() for word in words):
        raise ToolkitError(f"The label {label!r} has an empty word. Give it at least one word, and no blank ones.")
    parsed = [_placed(parse(word), f"{place}.{at}") for at, word in enumerate(dict.fromkeys(words))]
    if any(isinstance(part, Slot) or (isinstance(part, Soft) and len(word) > 1) for word in parsed for part in word):
        raise ToolkitError(
            f"A word of the label {label!r} holds {{label}}, {{sep}}, or {{soft}} beside something else. "
            "Use text and fields, or {soft} alone."
        )
    return [
        tuple(replace(part, shrinks=False) if isinstance(part, Field) else part for part in word) for word in parsed
    ]
