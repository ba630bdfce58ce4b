"""Match a task with a model: the model decides how `{label}` is scored, and the task how to decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.runtime.export import Described, Facts
from toolkit.scoring import classifier, entailment, fill
from toolkit.scoring.classifier import Classifier
from toolkit.scoring.cloze import Cloze
from toolkit.scoring.decisions import Best, BestOrNone, Decision, Number, Several
from toolkit.scoring.entailment import Entailment
from toolkit.scoring.fill import Fill, FillOptions
from toolkit.scoring.phrases import Phrases
from toolkit.scoring.pool import Pool
from toolkit.scoring.prompts import Prompts, up_to_label
from toolkit.scoring.scorer import Run, Scorer
from toolkit.scoring.top_answers import TopAnswers
from toolkit.scoring.verbalizer import Verbalizer
from toolkit.task.render import Rendered
from toolkit.task.spec import Calibration, Task
from toolkit.tokens import Array

DEFAULT_TEMPLATES = {"masked-lm": "{text} Category: {label}.", "causal-lm": "Text: {text}\nCategory: {label}"}


@dataclass(frozen=True)
class Method:
    scorer: Scorer
    decision: Decision
    calibration: Calibration
    log_prior: Array
    windows: bool = False  # for texts that are too long
    shows_demonstrations: bool = False

    @classmethod
    def filling(cls, task: Task, export: Described, options: FillOptions, min_score: float | None = None) -> Self:
        scorer = Fill(task, export, options)
        return cls(scorer, TopAnswers(scorer, options.top_k, min_score), "none", np.zeros(len(scorer.names)))

    @classmethod
    def of(
        cls,
        task: Task,
        export: Described,
        min_score: float | None = None,
        pool: Pool | None = None,
        offsets: Sequence[float] | None = None,
    ) -> Self:
        """`offsets` are learned, and added to the logits. With them a masked LM can judge each label on its own."""
        scorer = _scorer(task, export, pool)
        scorer.independent |= offsets is not None and (task.multi_label or task.none_label is not None)
        calibration = task.calibration or scorer.default_calibration
        decision = _decision(task, export, scorer, min_score)
        windows = task.long_text != "truncate" and not task.spans
        if calibration != "none" and task.has_row_words:
            raise ToolkitError(
                "The labels' words come from each row, so they have no bias to calibrate. Remove `calibration`."
            )
        if calibration == "batch" and task.template_by:
            raise ToolkitError('Batch calibration cannot tell templates apart. With `template_by`, use "content-free".')
        if (scorer.independent or len(scorer.names) == 1) and (calibration != "none" or task.prior):
            raise ToolkitError(
                "`calibration` and `prior` weigh labels against each other, and here each is judged on its own. "
                "Remove them."
            )
        return cls(scorer, decision, calibration, _log_prior(task, scorer.names) + np.array(offsets or 0), windows)

    def calibration_shift(self, rendered: Rendered, run: Run) -> Array | float:
        """Return what to add to the logits of rows that have no room for demonstrations.

        A plan's offsets subtract the content-free bias of prompts with demonstrations. Adding the demonstrations' part
        back leaves the bias of the bare prompt, which is what a long row and its windows are scored in.

        Args:
            rendered: The rows.
            run: Runs sequences in fp32.

        Returns:
            An array of shape [rows, labels], or 0 if no row needs a shift.
        """
        if self.calibration != "content-free" or rendered.demonstrations is None:
            return 0.0
        is_bare = (rendered.demonstrations < 0).all(axis=(1, 2))
        return np.outer(is_bare, self.scorer.demonstration_bias(run)) if is_bare.any() else 0.0


def default_template(task: Task, facts: Facts) -> str:
    if facts.head == "classifier":
        return entailment.DEFAULT_TEMPLATE if task.labels else classifier.DEFAULT_TEMPLATE
    return DEFAULT_TEMPLATES[facts.head] if task.labels else fill.DEFAULT_TEMPLATE


def _scorer(task: Task, export: Described, pool: Pool | None) -> Scorer:
    head = export.manifest.head
    for key in ("decoding", "masks", *["demonstrations"] * (head == "classifier")):
        if key in task.given and head != "masked-lm":
            raise ToolkitError(f"`{key}` does not apply to {task.model}, which is no masked language model. Remove it.")
    if head == "classifier":
        return Entailment(task, export) if task.labels else Classifier(task, export)
    if not task.labels:
        raise ToolkitError(
            f"{task.model} is a language model with no labels of its own. Give it labels, or use `toolkit fill`."
        )
    prompts = Prompts(task, export, task.patterns(DEFAULT_TEMPLATES[head]), up_to_label(export), pool)
    verbalizer = Verbalizer(prompts, task.has_row_words)
    if verbalizer.longest > 1 or verbalizer.per_row:
        return Phrases(prompts, verbalizer, task)
    return Cloze(prompts, verbalizer, export.manifest.vocabulary_size)


def _decision(task: Task, export: Described, scorer: Scorer, min_score: float | None) -> Decision:
    names = scorer.names
    own_number = isinstance(scorer, Classifier) and export.manifest.problem == "regression"
    if task.range or own_number:
        if min_score:
            raise UsageError("A regression task gives numbers, which have no score. Leave out the minimum score.")
        if len(names) != 2 and not own_number:
            raise ToolkitError(f"`range` needs two labels, the low pole and then the high one; there are {len(names)}.")
        return Number(names, task.range)
    if not scorer.independent:
        if task.multi_label or task.none_label:
            raise ToolkitError(
                f"{task.model} only ranks labels against each other, so it cannot say that several apply, or none. "
                "For `multi_label` and `none_label`, use an NLI model, or tune this one with `toolkit train`."
            )
        if len(names) < 2:
            raise ToolkitError(
                f"With {names[0]!r} as the only label, every row would get it. Add a second label, or name the "
                "alternative with --none-label (`none_label` in a task)."
            )
        return Best(names, min_score)
    names = [*names, task.none_label] if task.none_label else names
    several = task.multi_label or isinstance(scorer, Classifier)
    return Several(names, min_score) if several else BestOrNone(names, min_score)


def _log_prior(task: Task, names: list[str]) -> Array:
    if not task.prior:
        return np.zeros(len(names))
    for name in task.prior:
        if name not in names:
            raise ToolkitError(f"`prior` names {name!r}, which is no label. {suggest(name, names)}")
    if missing := [name for name in names if name not in task.prior]:
        raise ToolkitError(f"`prior` has no share for {', '.join(map(repr, missing))}. Give one for every label.")
    return np.log([task.prior[name] for name in names])
