"""Entailment scoring: an NLI model judges the template with each label's words filled in."""

import re

import numpy as np

from toolkit.errors import ToolkitError, suggest
from toolkit.runtime.export import Described
from toolkit.scoring.label_words import check_label_words
from toolkit.scoring.prompts import Prompts
from toolkit.scoring.scorer import Logits, Run, Scorer, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Part, Slot
from toolkit.tokens import Array

DEFAULT_TEMPLATE = "{text}{sep}This example is {label}."


def _column(classes: list[str], key: str, stated: str | int | None, pattern: str) -> int | None:
    if stated is None:
        return next((at for at, name in enumerate(classes) if re.match(pattern, name.strip(), re.IGNORECASE)), None)
    if isinstance(stated, int) and 0 <= stated < len(classes):
        return stated
    if stated not in classes:
        raise ToolkitError(f"`{key}` is {stated!r}, which is no class of the model. {suggest(str(stated), classes)}")
    return classes.index(str(stated))


def _hypotheses(pattern: Pattern) -> list[tuple[Part, ...]]:
    if Slot.SEP not in pattern.parts:
        raise ToolkitError(
            f"The template {pattern.source!r} has no {{sep}}. An NLI model reads a text and then a "
            f"hypothesis, as in {DEFAULT_TEMPLATE!r}."
        )
    return [pattern.filled(word) for word in pattern.candidates]


class Entailment(Scorer):
    logit_kind = "entailment"
    separable = True
    reads_pairs = True

    def __init__(self, task: Task, export: Described) -> None:
        self.names = list(task.labels)
        self.independent = task.multi_label or task.none_label is not None
        self.yes, self.no = self._columns(task, export.manifest.classes)
        patterns = task.patterns(DEFAULT_TEMPLATE)
        self.prompts = Prompts(task, export, patterns, _hypotheses)
        check_label_words(self.prompts, allow_unknown_tokens=True)
        counts = [len(words) for pattern in patterns[0] for words in pattern.words.values()]
        self._owners = np.repeat(np.arange(len(counts)) % len(self.names), counts)
        self.word_counts, self.first_words = np.array(counts), np.cumsum(counts) - counts  # templates by labels

    def _columns(self, task: Task, classes: list[str]) -> tuple[int, int]:
        yes = _column(classes, "entailment", task.entailment, "entail")
        if yes is None or len(classes) < 2:
            raise ToolkitError(
                f"{task.model} has the classes {', '.join(classes[:10])}, and none is named entailment. If it is an "
                f'NLI model, state the column in a task file, as in `entailment = "{classes[-1]}"`. '
                "To use it as a classifier with its own labels, give it no labels."
            )
        no = _column(classes, "contradiction", task.contradiction, r"contradict|(not|non)[-_ ]?entail")
        if no == yes:
            raise ToolkitError("`entailment` and `contradiction` name the same class. Give each its own.")
        if no is None and self.independent and len(classes) > 2:
            raise ToolkitError(
                f"Judging each label on its own needs the contradiction column, and none of {', '.join(classes)} is "
                f'named so. State it in a task file, as in `contradiction = "{classes[yes - 1]}"`.'
            )
        return yes, (yes + 1) % len(classes) if no is None else no

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        grid = self._run_passes(rendered, wanted.T[self._owners], run)
        support = grid[..., self.yes] - (grid[..., self.no] if self.independent else 0)
        best_words = np.maximum.reduceat(support, self.first_words, axis=0)
        return Logits(mean_of(best_words.reshape(-1, len(self.names), len(wanted))).T)
