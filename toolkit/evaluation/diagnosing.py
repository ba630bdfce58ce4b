"""Answer the same rows under each rewording of a task, and compare."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.evaluation.cases import Case, without_errors
from toolkit.evaluation.diagnosis import TITLES, Diagnosis, Factor, Spread, Trial, Unstable
from toolkit.evaluation.evaluator import Evaluator
from toolkit.evaluation.results import NO_LABEL, Estimate, LeftOut, Metrics, written
from toolkit.evaluation.selection import Selection
from toolkit.evaluation.variants import Inapplicable, Rewriter, Variant
from toolkit.reporting import Progress
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.scorer import Scorer
from toolkit.storage import digest
from toolkit.task.spec import Task
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_COMPARED_METRICS = {"regression": ("pearson",), "fill": ("accuracy",)}
_NUMBER_FLIP = 0.1  # of the range
_UNSTABLE_SHOWN = 15
_NOTHING_NEW = "no built-in variant differs from the task; give your own with --try-template or --try-words"


class RewordableModel(Protocol):
    """What a diagnosis needs of a model that is loaded with one wording."""

    @property
    def task(self) -> Task:
        """The wording."""

    @property
    def scorer(self) -> Scorer:
        """The scorer of that wording."""

    def predict(self, rows: Sequence[Mapping[str, Any]], text_field: str | None) -> Iterable[Prediction]:
        """Answer the rows, in order."""

    def content_free(self) -> dict[str, float]:
        """Return the labels' probabilities for an empty text, before calibration."""

    def reworded(self, task: Task) -> "RewordableModel":
        """Return the same model under another wording."""


@dataclass(frozen=True)
class _WordingResult:
    predictions: list[Prediction]
    content_free: dict[str, float]


class Diagnoser:
    """Runs a task's rewordings on the same rows.

    Args:
        model: The model, with the task as it is.
        evaluator: Computes the figures against gold labels.
        text_field: The text's field, where that is not the template's.
    """

    def __init__(self, model: RewordableModel, evaluator: Evaluator, text_field: str | None) -> None:
        self._model = model
        self._task = model.task
        self._evaluator = evaluator
        self._kind = evaluator.label_space.answers.task_kind
        self._text_field = text_field
        self._default_template = model.scorer.prompts.patterns[0][0].source
        self._cases: list[Case] = []
        self._checked: list[int] = []  # the indices of the cases that have a gold label or were skipped
        self._results: dict[str, _WordingResult] = {}
        self._not_tried: dict[str, str] = {}

    def diagnose(
        self,
        cases: list[Case],
        selection: Selection | None,
        left_out: LeftOut,
        rewriter: Rewriter,
        factors: Sequence[str],
        progress: bool,
    ) -> Diagnosis:
        """Vary each factor, and compare the answers with the task's.

        Args:
            cases: The rows, each with its gold answer if it has one.
            selection: Tells the rows that a checker skipped, if gold labels are used.
            left_out: The rows that are not among the cases. Those with errors are added.
            rewriter: Makes the variants.
            factors: The factors to vary.
            progress: Whether to show a progress bar.

        Raises:
            ToolkitError: No row can be scored.
        """
        planned = {factor: variants for factor in factors if (variants := self._plan(rewriter, factor))}
        result = self._answer(self._model, cases)
        scored = list(without_errors(zip(cases, result.predictions, strict=True), left_out, self._evaluator.source))
        self._cases = [case for case, _ in scored]
        self._results[self._key(self._task)] = replace(result, predictions=[prediction for _, prediction in scored])
        if selection and any(case.answer is not None for case in self._cases):
            self._checked = [
                at for at, case in enumerate(self._cases) if case.answer is not None or selection.is_skipped(case)
            ]

        self._answer_all([variant for variants in planned.values() for variant in variants], progress)
        answered = {}
        for factor, variants in planned.items():
            if usable := list(filter(self._has_results, variants)):
                answered[factor] = usable

        itself = Variant("(the task itself)", self._task)
        baseline = self._trial(itself)
        rewordings = [variant for factor, variants in answered.items() if factor != "classes" for variant in variants]
        flips = self._flips([replace(variant, against=None) for variant in rewordings])
        with_gold = [scored[at] for at in self._checked]
        return Diagnosis(
            source=self._evaluator.source,
            kind=self._kind,
            rows=len(self._cases),
            left_out=left_out,
            baseline=baseline,
            factors={factor: self._factor(factor, variants, baseline) for factor, variants in answered.items()},
            skipped=self._not_tried,
            flips=float((flips > 0).mean()),
            unstable=self._unstable(flips, [itself, *rewordings]),
            evaluation=self._evaluator.evaluate(with_gold, LeftOut()) if with_gold else None,
        )

    def _key(self, task: Task) -> str:
        """Return a digest that is equal for tasks that spell the same prompts in different ways."""
        patterns = [pattern for group in task.patterns(self._default_template) for pattern in group]
        wordings = [(pattern.parts, list(pattern.words.items())) for pattern in patterns]
        return digest(repr([wordings, task.instruction, task.lists_labels]))

    def _reference_key(self, variant: Variant) -> str:
        """Return the key of the wording that a variant's flips are counted against."""
        return self._key(variant.against or self._task)

    def _has_results(self, variant: Variant) -> bool:
        return self._key(variant.task) in self._results and self._reference_key(variant) in self._results

    def _plan(self, rewriter: Rewriter, factor: str) -> list[Variant]:
        try:
            distinct: dict[str, Variant] = {}
            for variant in rewriter.variants(factor):
                distinct.setdefault(self._key(variant.task), variant)
            distinct.pop(self._key(self._task), None)
            if not distinct:
                raise Inapplicable(_NOTHING_NEW)
        except Inapplicable as reason:
            self._not_tried[TITLES[factor].lower()] = str(reason)
            return []
        return list(distinct.values())

    def _answer(self, model: RewordableModel, cases: Sequence[Case]) -> _WordingResult:
        predictions = list(model.predict([case.fields for case in cases], self._text_field))
        return _WordingResult(predictions, model.content_free())

    def _answer_all(self, variants: list[Variant], progress: bool) -> None:
        pending = {}
        for variant in variants:
            for task in filter(None, (variant.against, variant.task)):
                if (key := self._key(task)) not in self._results:
                    pending[key] = (variant.name, task)
        log.info("Trying %s wordings on %s rows.", len(pending), f"{len(self._cases):,}")
        with Progress(len(pending) * len(self._cases), 0, progress and bool(pending)) as bar:
            for key, (name, task) in pending.items():
                try:
                    result = self._answer(self._model.reworded(task), self._cases)
                    if error := next(filter(None, (prediction.error for prediction in result.predictions)), None):
                        raise ToolkitError(error)
                    self._results[key] = result
                except ToolkitError as error:  # such as a word that this tokenizer cannot spell
                    self._not_tried[repr(name)] = str(error).rstrip(".")
                bar.advance(len(self._cases))

    def _labels(self, variant: Variant) -> list[Any]:
        """Return each row's answer, with an added class as the task's class that it is a shade of."""
        labels = [prediction.label for prediction in self._results[self._key(variant.task)].predictions]
        return [variant.counts_as.get(label, label) for label in labels] if variant.counts_as else labels

    def _flips(self, variants: Sequence[Variant]) -> Array:
        """Return [rows] counts of the variants that change each row's answer."""
        flips = np.zeros(len(self._cases), int)
        low, high = self._task.range or (0, 1)
        for variant in variants:
            pairs = zip(self._labels(variant), self._results[self._reference_key(variant)].predictions, strict=True)
            if self._kind == "regression":
                flips += [abs(label - reference.label) > _NUMBER_FLIP * (high - low) for label, reference in pairs]
            else:
                flips += [label != reference.label for label, reference in pairs]
        return flips

    def _trial(self, variant: Variant) -> Trial:
        result = self._results[self._key(variant.task)]
        labels = [prediction.label for prediction in result.predictions]
        if self._kind == "regression":
            shares = {"mean": float(np.mean(labels))}
        else:
            counts = Counter(dict.fromkeys(variant.task.labels, 0))
            for label in labels:
                counts.update(label if label and isinstance(label, list) else [label or NO_LABEL])
            shares = {name: count / len(labels) for name, count in counts.items()}
        flips = float(self._flips([variant]).mean())
        return Trial(variant.name, variant.task, flips, shares, result.content_free, self._metrics(variant))

    def _metrics(self, variant: Variant) -> Metrics:
        """Compare a variant with the gold labels. One with fewer classes is evaluated on the rows of those."""
        dropped = {*self._task.labels} - {*variant.task.labels}
        labels = self._labels(variant)
        predictions = self._results[self._key(variant.task)].predictions
        predicted = []
        for at in self._checked:
            # A class that was added, and is no shade of another, counts as giving no label.
            is_added = bool(variant.counts_as) and labels[at] in variant.counts_as
            scores = predictions[at].scores if self._kind == "fill" else None
            predicted.append((self._cases[at], Prediction(None if is_added else labels[at], None, scores)))
        found = self._evaluator.overall_metrics(
            predicted, lambda case: not dropped or dropped.isdisjoint(case.answer or ())
        )
        names = _COMPARED_METRICS.get(self._kind, ("accuracy", "macro_f1"))
        metrics = {name: found[name] for name in names if name in found}
        if metrics and self._kind == "single-label" and not self._model.scorer.independent:
            # A gold class with two shades among five is guessed two times in five.
            shades = Counter(variant.counts_as.get(name, name) for name in variant.task.labels)
            chance = max(shades.values()) / shades.total()
            metrics["above_chance"] = Estimate(*((end - chance) / (1 - chance) for end in astuple(metrics["accuracy"])))
        return metrics

    def _factor(self, factor: str, variants: list[Variant], baseline: Trial) -> Factor:
        trials = [self._trial(variant) for variant in variants]
        names = [name for name in baseline.figures if name != "above_chance" or factor == "classes"]
        spread = {
            name: Spread.of([trial.figures[name] for trial in [baseline, *trials] if name in trial.figures])
            for name in names
        }
        return Factor(trials, float((self._flips(variants) > 0).mean()), spread)

    def _unstable(self, flips: Array, variants: list[Variant]) -> list[Unstable]:
        wordings = list({self._key(variant.task): self._labels(variant) for variant in variants}.values())
        unstable = []
        for at in np.argsort(-flips, kind="stable")[:_UNSTABLE_SHOWN]:
            if flips[at]:
                case = self._cases[at]
                answers = Counter(written(labels[at]) for labels in wordings)
                unstable.append(Unstable(case.line, self._evaluator.text_of(case), dict(answers.most_common())))
        return unstable
