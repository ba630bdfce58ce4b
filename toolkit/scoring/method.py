"""Match a task with a model: the model decides how `{label}` is scored, and the task how to decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.runtime.export import Described, Facts
from toolkit.scoring.decisions import Best, BestOrNone, Decision, Number, Several, SingleOutput
from toolkit.scoring.fill import Fill, FillOptions
from toolkit.scoring.pool import Pool
from toolkit.scoring.registry import find_scorer, get_scorer
from toolkit.scoring.scorer import Run, Scorer
from toolkit.scoring.task_keys import check_calibration, check_task_keys
from toolkit.scoring.top_answers import TopAnswers
from toolkit.task.render import Rendered
from toolkit.task.spec import Calibration, Task
from toolkit.tokens import Array


@dataclass(frozen=True)
class Method:
    """All that turns a row into an answer, except the device and the plan."""

    scorer: Scorer
    decision: Decision
    calibration: Calibration
    log_prior: Array  # [labels], added to the logits
    windows: bool = False  # whether a text that is too long is scored in windows, or else truncated
    shows_demonstrations: bool = False

    @classmethod
    def filling(cls, task: Task, export: Described, options: FillOptions, min_score: float | None = None) -> Self:
        """Build the method that fills a template's slot from a masked LM's vocabulary.

        Args:
            task: A task with no labels.
            export: The masked LM.
            options: How many answers to give, and which are allowed.
            min_score: The probability below which a row gets no answer.

        Returns:
            The method.

        Raises:
            ToolkitError: If the model is no masked LM, or the task has a key that filling does not read.
        """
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
        """Build the method that labels rows with this task and model.

        Args:
            task: The task.
            export: The model.
            min_score: The score below which a row gets no label.
            pool: The examples, if the task has demonstrations.
            offsets: A learned bias for each label's logit. With them a masked LM can judge each label on its own.

        Returns:
            The method.

        Raises:
            ToolkitError: If the task asks for something that the model cannot give.
        """
        spec = find_scorer(task, export.manifest)
        if spec is get_scorer("fill"):
            raise ToolkitError(
                f"{task.model} is a language model with no labels of its own. Give it labels, or use `toolkit fill`."
            )
        check_task_keys(task, spec)
        scorer = spec.build(task, export, pool)
        scorer.independent |= _takes_sigmoid(task, scorer, min_score, has_offsets=offsets is not None)
        decision = _build_decision(task, scorer, min_score)
        calibration = task.calibration or scorer.default_calibration
        check_calibration(task, scorer, calibration)
        log_prior = _log_prior(task, scorer.names) + np.array(offsets or 0)
        return cls(scorer, decision, calibration, log_prior, windows=task.long_text != "truncate" and not task.spans)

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
    """Return the template that this model uses for the task if the task gives none."""
    return find_scorer(task, facts).default_template


def _takes_sigmoid(task: Task, scorer: Scorer, min_score: float | None, *, has_offsets: bool) -> bool:
    """Whether logits that would be ranked, or given as a number, are each to be read as a yes-or-no."""
    asks_yes_or_no = task.multi_label or task.none_label is not None
    if scorer.problem == "regression" and not scorer.allows_sigmoid and asks_yes_or_no:
        raise ToolkitError(
            f"{task.model} is a regression model, so `multi_label` and `none_label` do not apply. Remove them, or "
            "correct `problem_type` in its config.json."
        )
    if scorer.allows_sigmoid:
        # A single output is a number unless a probability is asked for.
        return not task.range and (asks_yes_or_no or min_score is not None)
    return has_offsets and asks_yes_or_no


def _build_decision(task: Task, scorer: Scorer, min_score: float | None) -> Decision:
    if task.range or (scorer.problem == "regression" and not scorer.independent):
        return _regression_decision(task, scorer, min_score)
    if not scorer.independent:
        return _ranking_decision(task, scorer.names, min_score)
    if task.none_label in scorer.names:
        raise ToolkitError(f"{task.none_label!r} is both a class of {task.model} and `none_label`. Give another name.")
    names = [*scorer.names, task.none_label] if task.none_label else scorer.names
    if task.multi_label or scorer.problem == "multi-label":
        return Several(names, min_score)
    return BestOrNone(names, min_score) if task.none_label else SingleOutput(names, min_score)


def _regression_decision(task: Task, scorer: Scorer, min_score: float | None) -> Decision:
    if min_score is not None:
        raise UsageError("A regression task gives numbers, which have no score. Leave out the minimum score.")
    if len(scorer.names) != 2 and scorer.problem != "regression":
        raise ToolkitError(
            f"`range` needs two labels, the low pole and then the high one; there are {len(scorer.names)}."
        )
    return Number(scorer.names, task.range)


def _ranking_decision(task: Task, names: list[str], min_score: float | None) -> Decision:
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


def _log_prior(task: Task, names: list[str]) -> Array:
    if not task.prior:
        return np.zeros(len(names))
    for name in task.prior:
        if name not in names:
            raise ToolkitError(f"`prior` names {name!r}, which is no label. {suggest(name, names)}")
    if missing := [name for name in names if name not in task.prior]:
        raise ToolkitError(f"`prior` has no share for {', '.join(map(repr, missing))}. Give one for every label.")
    return np.log([task.prior[name] for name in names])
