"""Entailment scoring: an NLI model judges the template with each label's words filled in.

Each label word costs a pass. The default template is `{text}{sep}This example is {label}.` The scores are the softmax
of the entailment logits over the labels. With `multi_label` or `none_label`, each label's score is entailment against
contradiction, and that of "none" is 1 less the highest. A multi-label row with no label above 0.5 gets `[]` or the none
label. A minimum score takes the place of 0.5, and a row where nothing reaches it gets null.
"""

import re
from typing import Any

import numpy as np

from toolkit.backends.export import ModelDescription
from toolkit.errors import ToolkitError, suggest
from toolkit.scoring.cloze import check_label_words
from toolkit.scoring.scorer import Logits, Prompts, RunModel, Scorer, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Part, Slot
from toolkit.tokens import Array

DEFAULT_TEMPLATE = "{text}{sep}This example is {label}."


def _find_class(classes: list[str], key: str, stated: str | int | None, name_pattern: str) -> int | None:
    """Return the index of the class that the task's `key` states, or else of the first whose name matches."""
    if stated is None:
        matches = (index for index, name in enumerate(classes) if re.match(name_pattern, name.strip(), re.IGNORECASE))
        return next(matches, None)
    if isinstance(stated, int) and 0 <= stated < len(classes):
        return stated
    if stated not in classes:
        raise ToolkitError(f"`{key}` is {stated!r}, which is no class of the model. {suggest(str(stated), classes)}")
    return classes.index(str(stated))


def is_nli_model(export: ModelDescription) -> bool:
    """Return whether a model has a class that is named entailment."""
    return _find_class(export.manifest.classes, "entailment", None, "entail") is not None


def _hypotheses(pattern: Pattern) -> list[tuple[Part, ...]]:
    """Return the template once with each label word."""
    if Slot.SEP not in pattern.parts:
        raise ToolkitError(
            f"The template {pattern.source!r} has no {{sep}}. An NLI model reads a text and then a "
            f"hypothesis, as in {DEFAULT_TEMPLATE!r}."
        )
    return [pattern.filled(word) for word in pattern.candidates]


class Entailment(Scorer):
    """Gives each label the entailment logit of its best word, averaged over the task's templates.

    For independent labels, the contradiction logit is subtracted.

    Args:
        task: A task with labels.
        export: An NLI model.

    Attributes:
        yes: The index of the model's entailment class.
        no: The index of its contradiction class.
        word_counts: The number of words of each label in each template: [templates * labels].
        first_words: The pass that holds the first of those words: [templates * labels].

    Raises:
        ToolkitError: If those classes cannot be found, or the template or a label word does not suit the model.
    """

    logit_kind = "entailment"
    separable = True
    reads_pairs = True

    def __init__(self, task: Task, export: ModelDescription) -> None:
        self.names = list(task.labels)
        self.independent = task.multi_label or task.none_label is not None
        self._gives_log_odds = self.independent
        self.yes, self.no = self._find_classes(task, export.manifest.classes)
        patterns = task.patterns(DEFAULT_TEMPLATE)
        self.prompts = Prompts(task, export, patterns, _hypotheses)
        check_label_words(self.prompts, allow_unknown_tokens=True)
        self.word_counts = np.array([len(words) for pattern in patterns[0] for words in pattern.words.values()])
        self.first_words = np.cumsum(self.word_counts) - self.word_counts
        self._label_of_pass = np.repeat(np.arange(len(self.word_counts)) % len(self.names), self.word_counts)

    def _find_classes(self, task: Task, classes: list[str]) -> tuple[int, int]:
        entailment = _find_class(classes, "entailment", task.entailment, "entail")
        if entailment is None or len(classes) < 2:
            raise ToolkitError(
                f"{task.model} has the classes {', '.join(classes[:10])}, and none is named entailment. If it is an "
                f'NLI model, state the column in a task file, as in `entailment = "{classes[-1]}"`. '
                "To use it as a classifier with its own labels, give it no labels."
            )
        contradiction = _find_class(classes, "contradiction", task.contradiction, r"contradict|(not|non)[-_ ]?entail")
        if contradiction == entailment:
            raise ToolkitError("`entailment` and `contradiction` name the same class. Give each its own.")
        if contradiction is not None:
            return entailment, contradiction
        if self.independent and len(classes) > 2:
            raise ToolkitError(
                f"Judging each label on its own needs the contradiction column, and none of {', '.join(classes)} is "
                f'named so. State it in a task file, as in `contradiction = "{classes[entailment - 1]}"`.'
            )
        return entailment, (entailment + 1) % len(classes)

    def support(self, class_logits: Any) -> Any:
        """Reduce the model's logits [..., classes] to its support for each hypothesis, in numpy or in torch."""
        return class_logits[..., self.yes] - (class_logits[..., self.no] if self._gives_log_odds else 0)

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        class_logits = self._run_passes(rendered, wanted.T[self._label_of_pass], run)  # [passes, rows, classes]
        support = self.support(class_logits)
        best_words = np.maximum.reduceat(support, self.first_words, axis=0)  # [templates * labels, rows]
        return Logits(mean_of(best_words.reshape(-1, len(self.names), len(wanted))).T)
