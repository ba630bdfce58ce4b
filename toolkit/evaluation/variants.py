"""Rewordings of a task, each of which changes one factor."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from toolkit.errors import UsageError
from toolkit.evaluation.lexicon import PARTS_OF_SPEECH, POLES, cased_like, other_number, sense_of
from toolkit.scoring.scorer import Scorer
from toolkit.task.spec import OwnWords, Task
from toolkit.task.template import escape

FACTORS = ("template", "position", "words", "form", "classes")

_FEELING_CLAUSES = (
    "It was {label}.",
    "This is {label}.",
    "All in all, it was {label}.",
    "In a word: {label}.",
    "The sentiment is {label}.",
    "It feels {label}.",
)
_TOPIC_CLAUSES = (
    "Category: {label}.",
    "This is about {label}.",
    "Topic: {label}.",
    "The subject is {label}.",
    "In short: {label}.",
    "Filed under {label}.",
)
_INSTRUCTIONS = (
    "Which of these labels fits the text best?",
    "Read the text, and answer with one of these labels.",
    "You label texts. The possible labels are:",
    "Choose the best category for the text from this list.",
)
_FIELD = r"(?<!\{)\{(?!label\}|sep\}|soft[:}])[^{}]+\}"
_RETOUCHES: dict[str, Callable[[str], str]] = {
    "no final full stop": lambda text: text.rstrip(". "),
    "a final exclamation mark": lambda text: text.rstrip(". ") + "!",
    "the label in quotes": lambda text: text.replace("{label}", '"{label}"'),
    "the fields in quotes": lambda text: re.sub(_FIELD, r'"\g<0>"', text),
    "spaces before punctuation": lambda text: re.sub(r"(?<=\S)([.,?!])(?=\s|$)", r" \1", text),
}
_CASES: dict[str, Callable[[str], str]] = {"lower case": str.lower, "Capitalised": str.title, "UPPER CASE": str.upper}
_SYNONYM_SETS = 3
_FURTHER_CLASSES = ("other", "general", "unknown", "misc", "various", "else")


class Inapplicable(Exception):
    """Why a factor cannot be varied for this task."""


@dataclass(frozen=True)
class Variant:
    """One rewording of a task."""

    name: str
    task: Task
    against: Task | None = None  # the task that differs in this factor alone, if that is not the task itself
    counts_as: Mapping[str, str] = field(default_factory=dict)  # added classes that are shades of one of the task's


def _first_few(names: Sequence[str]) -> str:
    return ", ".join([*names[:5], "…"] if len(names) > 5 else names)


class Rewriter:
    """`templates` and `word_sets` are the user's variants, which come before the built-in ones."""

    def __init__(
        self, task: Task, scorer: Scorer, templates: Sequence[str], word_sets: Sequence[Sequence[str]]
    ) -> None:
        self._task = task
        self._scorer = scorer
        self._templates = templates
        self._word_sets = word_sets
        patterns = scorer.prompts.patterns
        self._sources = [pattern.source for group in patterns for pattern in group]
        if not any("{label}" in source for source in self._sources):
            raise UsageError(f"{task.model} is a tuned classifier, with no wording to vary. Use `toolkit evaluate`.")
        for words in word_sets:
            if isinstance(words, str) or len(words) != len(task.labels):
                raise UsageError(
                    f"--try-words has {words!r}. Give one word for each label, in their order: "
                    f"{', '.join(task.labels) or 'the task has none'}."
                )
        # Where a chat prompt lists the labels, the words to vary are their descriptions.
        parsed = (task.all_patterns() if task.lists_labels else patterns[0])[0].words
        is_plain = all(isinstance(part, str) for words in parsed.values() for word in words for part in word)
        self._words = {name: [str(word[0]) for word in words] for name, words in parsed.items()} if is_plain else {}
        self._first = [words[0] for words in self._words.values()]
        self._senses = [sense_of(words[0]) or sense_of(name) for name, words in self._words.items()]
        fields = {name for source in self._sources for name in re.findall(_FIELD, source)}
        # Built-in templates suit a single text and labels that describe it.
        self._text = min(fields) if len(task.fields) == 1 and self._words else None

    def variants(self, factor: str) -> list[Variant]:
        """Return the variants of one factor.

        Raises:
            Inapplicable: The factor cannot be varied for this task.
        """
        makers = (self._paraphrases, self._positions, self._synonyms, self._forms, self._class_counts)
        return list(makers[FACTORS.index(factor)]())

    def _with_template(self, template: str) -> Task:
        return structs.replace(self._task, template=template, template_by=None)

    def _with_words(self, words: Sequence[str | list[str]]) -> Task:
        labels = {
            name: [escape(word) for word in ([given] if isinstance(given, str) else given)]
            for name, given in zip(self._task.labels, words, strict=True)
        }
        template: Any = self._sources if isinstance(self._task.template, list) else self._task.template
        return structs.replace(self._task, labels=labels, template=template)

    def _clauses(self) -> Sequence[str]:
        feelings = sum(bool(sense and sense.is_feeling) for sense in self._senses)
        return _FEELING_CLAUSES if 2 * feelings > len(self._senses) else _TOPIC_CLAUSES

    def _after(self, clause: str) -> str:
        joint = "{sep}" if self._scorer.reads_pairs else "\n" if self._scorer.prompts.causal else " "
        return f"{self._text}{joint}{clause}"

    def _paraphrases(self) -> Iterator[Variant]:
        task = self._task
        built_in = [self._after(clause) for clause in self._clauses()] if self._text else []
        if task.lists_labels:  # A template would replace the list of labels, so the instruction is reworded instead.
            built_in = []
            yield from (Variant(text, structs.replace(task, instruction=text)) for text in _INSTRUCTIONS)
        for template in [*self._templates, *built_in]:
            yield Variant(template, self._with_template(template))
        for entry in task.template if isinstance(task.template, list) else ():
            yield Variant(entry if isinstance(entry, str) else entry.text, structs.replace(task, template=[entry]))
        for name, change in () if self._text else _RETOUCHES.items():
            yield Variant(name, self._retouched(change))

    def _retouched(self, change: Callable[[str], str]) -> Task:
        template = self._task.template
        if isinstance(template, dict):
            return structs.replace(self._task, template={key: change(text) for key, text in template.items()})
        if isinstance(template, list):
            entries = self._task.templates("")
            return structs.replace(self._task, template=[OwnWords(change(item.text), item.labels) for item in entries])
        return self._with_template(change(self._sources[0]))

    def _positions(self) -> Iterator[Variant]:
        if self._scorer.reads_pairs or self._scorer.prompts.causal:
            raise Inapplicable("this kind of model must read the text before the label")
        if not self._text:
            raise Inapplicable("only a single text can change places with its prompt")
        for template in [*self._sources, *self._templates, *map(self._after, self._clauses())]:
            if text_first := re.fullmatch(rf"({_FIELD})[.\s]*([^{{}}]*\{{label\}}[^{{}}]*)", template):
                moved = f"{text_first[2]} {text_first[1]}"
            elif text_last := re.fullmatch(rf"([^{{}}]*\{{label\}}[^{{}}]*?)[:\s-]*({_FIELD})", template):
                moved = f"{text_last[2]} {text_last[1].rstrip('.')}."
            else:
                continue
            yield Variant(moved, self._with_template(moved), against=self._with_template(template))

    def _worded(self, words: Sequence[str], how: str = "") -> Variant:
        listed = _first_few([word.strip() for word in words])
        return Variant(f"{how}: {listed}" if how else listed, self._with_words(words))

    def _need_words(self) -> None:
        if not self._words:
            raise Inapplicable("the task has no fixed label words")

    def _synonyms(self) -> Iterator[Variant]:
        yield from map(self._worded, self._word_sets)
        if not self._word_sets:
            self._need_words()
        lists = list(self._words.values())
        for turn in range(min(max(map(len, lists), default=0), _SYNONYM_SETS)):
            yield self._worded([words[turn % len(words)] for words in lists])
        if lists:
            yield self._worded([name.replace("_", " ").strip() for name in self._words])
        used = {word.strip().lower() for word in self._first}
        for turn in range(_SYNONYM_SETS if any(self._senses) else 0):
            taken = set(used)
            words = []
            for word, sense in zip(self._first, self._senses, strict=True):
                free = [other for other in (sense.synonyms if sense else []) if other not in taken]
                taken.add(chosen := free[turn % len(free)] if free else word)
                words.append(cased_like(chosen, word) if free else word)
            yield self._worded(words)

    def _forms(self) -> Iterator[Variant]:
        self._need_words()
        if self._task.lists_labels:
            raise Inapplicable("a chat model answers with the labels' own names")
        changes = dict(_CASES)
        if any(source.startswith("{label}") for source in self._sources):
            spaced = self._first[0].startswith(" ")
            changes["no leading space" if spaced else "a leading space"] = str.strip if spaced else " ".__add__
        if self._clauses() is _TOPIC_CLAUSES:
            changes["singular and plural swapped"] = other_number
        for how, change in changes.items():
            changed = [list(map(change, words)) for words in self._words.values()]
            yield Variant(self._worded([words[0] for words in changed], how).name, self._with_words(changed))
        for part in PARTS_OF_SPEECH:
            forms = [sense.forms.get(part) if sense else None for sense in self._senses]
            words = [cased_like(form, word) if form else word for form, word in zip(forms, self._first, strict=True)]
            if any(forms) and len(set(words)) == len(words):
                yield self._worded(words, f"{part}s")

    def _class_counts(self) -> Iterator[Variant]:
        self._need_words()
        task = self._task
        names = list(self._words)
        if task.range or self._scorer.independent:
            raise Inapplicable("the labels do not compete as classes")
        if task.demonstrations:
            raise Inapplicable("the demonstrations fix the classes")
        for count in sorted({2, 3, 5, len(names) // 2} & {*range(2, len(names))}):
            # Evenly spaced, which keeps the ends and the middle of a scale.
            kept = [names[at] for at in np.linspace(0, len(names) - 1, count).round().astype(int)]
            yield self._with_classes(f"only {_first_few(kept)}", kept, {})
        further = self._further_classes()
        for count in (1, 3):
            added = dict(list(further.items())[:count])
            yield self._with_classes(f"with {', '.join(added)}", names, added)

    def _further_classes(self) -> dict[str, str]:
        """Words for new classes, each with the class that it counts as. Two sentiments become three, then five."""
        used = {word.strip().lower() for word in [*self._words, *self._first]}
        further = {word: word for word in _FURTHER_CLASSES}
        if sorted(sense.synonyms[0] if sense else "" for sense in self._senses) == sorted(POLES):
            shades = zip(self._words, filter(None, self._senses), strict=True)
            further = {"okay": "okay"} | {next(w for w in s.synonyms[1:] if w not in used): name for name, s in shades}
        cased = {word: cased_like(word, self._first[0]).strip() for word in further if word not in used}
        return {name: name if further[word] == word else further[word] for word, name in cased.items()}

    def _with_classes(self, how: str, kept: list[str], added: dict[str, str]) -> Variant:
        task = self._task
        labels = {name: task.label_words[name] for name in kept} | {word: word for word in added}
        template = task.template
        if isinstance(template, list):
            template = [
                item
                if isinstance(item, str)
                else OwnWords(item.text, {n: w for n, w in item.labels.items() if n in kept})
                for item in template
            ]
        prior = task.prior and {name: task.prior.get(name, min(task.prior.values())) for name in labels}
        changed = structs.replace(task, labels=labels, template=template, prior=prior)
        return Variant(f"{len(labels)} classes: {how}", changed, counts_as=added)
