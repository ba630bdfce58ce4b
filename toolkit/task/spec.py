"""What a task says: a model, templates, labels with their words, and how to decide."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.task.template import Field, Part, Slot, Soft, escape, merge_text, parse

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"

Words = dict[str, str | list[str]]
Calibration = Literal["content-free", "batch", "none"]


class OwnWords(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A template that replaces some labels' words."""

    text: str
    labels: Words = {}


@dataclass(frozen=True)
class Pattern:
    """A parsed template, with each label's parsed words."""

    source: str
    parts: tuple[Part, ...]
    words: dict[str, list[tuple[Part, ...]]]

    def filled(self, word: tuple[Part, ...]) -> tuple[Part, ...]:
        """The template with a word in the label's slot."""
        return merge_text(piece for part in self.parts for piece in (word if part is Slot.LABEL else (part,)))


class Task(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The keys of a task file."""

    model: str = DEFAULT_MODEL
    template: str | list[str | OwnWords] | None = None
    labels: list[str] | Words = []
    calibration: Calibration | None = None
    max_tokens: int | None = None
    multi_label: bool = False
    none_label: str | None = None
    range: tuple[float, float] | None = None
    prior: dict[str, float] | None = None
    entailment: str | int | None = None
    contradiction: str | int | None = None

    def __post_init__(self) -> None:
        names = list(self.labels)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ToolkitError(f"The label {repeated[0]!r} is given twice. Give each label once.")
        if not all(name.strip() for name in [*names, "x" if self.none_label is None else self.none_label]):
            raise ToolkitError("A label's name is empty. Name it, or remove it.")
        if self.none_label in names:
            raise ToolkitError(f"{self.none_label!r} is both a label and `none_label`. Remove it from the labels.")
        if self.template == []:
            raise ToolkitError("`template` is an empty list. Give at least one, or leave the key out.")
        if self.range and not -math.inf < self.range[0] < self.range[1] < math.inf:
            raise ToolkitError(f"`range` is {list(self.range)}. Give the lowest value, then the highest.")
        if self.range and (self.multi_label or self.none_label):
            raise ToolkitError(
                "`range` asks for a number, so `multi_label` and `none_label` do not apply. Remove them."
            )
        if self.prior and not all(0 < share < math.inf for share in self.prior.values()):
            raise ToolkitError("Every share in `prior` must be above zero.")
        self.patterns("{text} {label}" if names else "{text}")

    def patterns(self, default_template: str) -> list[Pattern]:
        templates = self.template if isinstance(self.template, list) else [self.template or default_template]
        return [self._pattern(item if isinstance(item, OwnWords) else OwnWords(item)) for item in templates]

    def _pattern(self, template: OwnWords) -> Pattern:
        parts = parse(template.text)
        slots = parts.count(Slot.LABEL)
        if self.labels and not slots:
            raise ToolkitError(f"The template {template.text!r} has no {{label}}. Put it where the answer belongs.")
        if slots and not self.labels:
            raise ToolkitError(
                f"The template {template.text!r} has a {{label}}, but the task has no `labels`. Add them."
            )
        if not any(isinstance(part, Field) for part in parts):
            raise ToolkitError(
                f"The template {template.text!r} reads nothing from the row. Add a field, such as {{text}}."
            )
        if any(isinstance(part, Soft) for part in parts):
            raise ToolkitError(f"The template {template.text!r} has {{soft}}, which needs learned vectors. Use words.")
        for name in template.labels:
            if name not in self.labels:
                raise ToolkitError(
                    f"A template gives words to {name!r}, which is no label. {suggest(name, self.labels)}"
                )
        shared = self.labels if isinstance(self.labels, dict) else {name: as_word(name) for name in self.labels}
        words = {name: _parse_words(name, given) for name, given in (shared | template.labels).items()}
        return Pattern(template.text, parts, words)


def as_word(name: str) -> str:
    """A label's name as it reads in a prompt."""
    return escape(name.replace("_", " ").strip())


def _parse_words(label: str, given: str | list[str]) -> list[tuple[Part, ...]]:
    words = [given] if isinstance(given, str) else given
    if not words or not all(word.strip() for word in words):
        raise ToolkitError(f"The label {label!r} has an empty word. Give it at least one word, and no blank ones.")
    parsed = [parse(word) for word in dict.fromkeys(words)]
    if any(isinstance(part, Slot | Soft) for word in parsed for part in word):
        raise ToolkitError(f"A word of the label {label!r} holds {{label}}, {{sep}} or {{soft}}. Use text and fields.")
    return [
        tuple(replace(part, shrinks=False) if isinstance(part, Field) else part for part in word) for word in parsed
    ]
