"""Match a task with a model: the model decides how `{label}` is scored, and the task how to decide."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.runtime.export import Export
from toolkit.scoring.classifier import Classifier
from toolkit.scoring.cloze import Cloze
from toolkit.scoring.decisions import Best, BestOrNone, Decision, Number, Several
from toolkit.scoring.entailment import Entailment
from toolkit.scoring.scorer import Scorer
from toolkit.task.spec import Calibration, Task
from toolkit.tokens import Array


@dataclass(frozen=True)
class Method:
    scorer: Scorer
    decision: Decision
    calibration: Calibration
    log_prior: Array

    @classmethod
    def of(cls, task: Task, export: Export, min_score: float | None = None) -> Self:
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"The minimum score is {min_score}. It is a probability: give a number from 0 to 1.")
        scorer = _scorer(task, export)
        calibration = task.calibration or scorer.default_calibration
        decision = _decision(task, export, scorer, min_score)
        if (scorer.independent or len(scorer.names) == 1) and (calibration != "none" or task.prior):
            raise ToolkitError(
                "`calibration` and `prior` weigh labels against each other, and here each is judged on its own. "
                "Remove them."
            )
        return cls(scorer, decision, calibration, _log_prior(task, scorer.names))


def _scorer(task: Task, export: Export) -> Scorer:
    if export.manifest.head == "classifier":
        return Entailment(task, export) if task.labels else Classifier(task, export)
    if not task.labels:
        raise ToolkitError(f"{task.model} is a language model with no labels of its own. Give it labels.")
    return Cloze(task, export)


def _decision(task: Task, export: Export, scorer: Scorer, min_score: float | None) -> Decision:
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
                "Use an NLI model for `multi_label` and `none_label`."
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
