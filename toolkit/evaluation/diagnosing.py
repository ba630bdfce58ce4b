"""Answer the same rows under each rewording of a task, and compare."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.evaluation.design import Design
from toolkit.evaluation.diagnosis import TITLES, Diagnosis, Factor, Spread, Trial, Unstable
from toolkit.evaluation.judging import Judge, compare
from toolkit.evaluation.results import NO_LABEL, Estimate, Figures, LeftOut, written
from toolkit.evaluation.rows import Case, scored
from toolkit.evaluation.variants import Inapplicable, Rewriter, Variant
from toolkit.jobs.model import Model
from toolkit.jobs.progress import Progress
from toolkit.runtime.workers import Workers
from toolkit.scoring.decisions import Number, Prediction
from toolkit.storage import digest
from toolkit.task.spec import Task
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_COMPARED = {"regression": ("pearson",), "fill": ("accuracy",)}
_NUMBER_FLIP = 0.1  # of the range
_UNSTABLE_SHOWN = 15
_NOTHING_NEW = "no built-in variant differs from the task; give your own with --try-template or --try-words"


@dataclass(frozen=True)
class _Run:
    predictions: list[Prediction]
    content_free: dict[str, float]


def _content_free(model: Model, task: Task) -> dict[str, float]:
    if not task.labels or task.has_row_words:
        return {}
    with Workers(model.engine) as workers:
        logs = model.method.scorer.content_free(partial(workers.run, precision="fp32"))
    return dict(zip(model.method.scorer.names, np.exp(logs).mean(axis=0).tolist(), strict=True))


def _wording(task: Task, default_template: str) -> str:
    """Equal for tasks that spell the same prompts in different ways."""
    patterns = [(own.parts, list(own.words.items())) for group in task.patterns(default_template) for own in group]
    return digest(repr(patterns))


class Diagnoser:
    """`load` gives the model under any wording, and `model` is what it gave for the task itself."""

    def __init__(
        self, task: Task, model: Model, load: Callable[[Task], Model], judge: Judge, text_field: str | None
    ) -> None:
        self._task, self._model, self._load, self._judge, self._text_field = task, model, load, judge, text_field
        self._key = partial(_wording, default_template=model.method.scorer.prompts.patterns[0][0].source)
        self._runs: dict[str, _Run] = {}
        self._skipped: dict[str, str] = {}

    def diagnose(
        self, cases: list[Case], left_out: LeftOut, rewriter: Rewriter, factors: Sequence[str], progress: bool
    ) -> Diagnosis:
        planned = {factor: variants for factor in factors if (variants := self._plan(rewriter, factor))}
        own = self._run(self._task, self._model, cases)
        self._cases, predictions = scored(cases, own.predictions, left_out, self._judge.source)
        checked = self._checked = [at for at, case in enumerate(self._cases) if case.gold is not None]
        self._runs[self._key(self._task)] = replace(own, predictions=predictions)
        self._run_all([variant for variants in planned.values() for variant in variants], progress)
        ran = {
            factor: usable
            for factor, variants in planned.items()
            if (usable := [own for own in variants if {self._key(own.task), self._twin(own)} <= self._runs.keys()])
        }
        itself = Variant("(the task itself)", self._task)
        trial = self._trial(itself)
        rewordings = [variant for factor, variants in ran.items() if factor != "classes" for variant in variants]
        flips = self._flips([replace(variant, against=None) for variant in rewordings])
        with_gold = [self._cases[at] for at in checked], [predictions[at] for at in checked]
        return Diagnosis(
            source=self._judge.source,
            kind=self._judge.scheme.kind,
            rows=len(self._cases),
            left_out=left_out,
            own=trial,
            factors={factor: self._factor(factor, variants, trial) for factor, variants in ran.items()},
            skipped=self._skipped,
            flips=float((flips > 0).mean()),
            unstable=self._unstable(flips, [itself, *rewordings]),
            evaluation=self._judge.evaluate(*with_gold, LeftOut()) if checked else None,
        )

    def _plan(self, rewriter: Rewriter, factor: str) -> list[Variant]:
        try:
            distinct: dict[str, Variant] = {}
            for variant in rewriter.variants(factor):
                distinct.setdefault(self._key(variant.task), variant)
            distinct.pop(self._key(self._task), None)
            if not distinct:
                raise Inapplicable(_NOTHING_NEW)
        except Inapplicable as reason:
            self._skipped[TITLES[factor].lower()] = str(reason)
            return []
        return list(distinct.values())

    def _twin(self, variant: Variant) -> str:
        return self._key(variant.against or self._task)

    def _run(self, task: Task, model: Model, cases: Sequence[Case]) -> _Run:
        predictions = list(model.label([case.fields for case in cases], self._text_field, None))
        return _Run(predictions, _content_free(model, task))

    def _run_all(self, variants: list[Variant], progress: bool) -> None:
        tasks = {self._key(task): (own.name, task) for own in variants for task in (own.against, own.task) if task}
        pending = {key: named for key, named in tasks.items() if key not in self._runs}
        log.info("Trying %s wordings on %s rows.", len(pending), f"{len(self._cases):,}")
        with Progress(len(pending) * len(self._cases), 0, progress and bool(pending)) as bar:
            for key, (name, task) in pending.items():
                try:
                    run = self._run(task, self._load(task), self._cases)
                    if error := next((own.error for own in run.predictions if own.error), None):
                        raise ToolkitError(error)
                    self._runs[key] = run
                except ToolkitError as error:  # such as a word that this tokenizer cannot spell
                    self._skipped[repr(name)] = str(error).rstrip(".")
                bar.advance(len(self._cases))

    def _answers(self, variant: Variant) -> list[Any]:
        labels = [own.label for own in self._runs[self._key(variant.task)].predictions]
        return [variant.counts_as.get(label, label) for label in labels] if variant.counts_as else labels

    def _flips(self, variants: Sequence[Variant]) -> Array:
        """For each row, how many of the variants change its answer."""
        flips, decision = np.zeros(len(self._cases), int), self._model.method.decision
        for variant in variants:
            pairs = zip(self._answers(variant), self._runs[self._twin(variant)].predictions, strict=True)
            if isinstance(decision, Number):
                flips += [
                    abs(one - other.label) > _NUMBER_FLIP * (decision.high - decision.low) for one, other in pairs
                ]
            else:
                flips += [one != other.label for one, other in pairs]
        return flips

    def _trial(self, variant: Variant) -> Trial:
        run = self._runs[self._key(variant.task)]
        labels = [own.label for own in run.predictions]
        if self._judge.scheme.kind == "regression":
            shares = {"mean": float(np.mean(labels))}
        else:
            counts = Counter(dict.fromkeys(variant.task.labels, 0))
            counts.update(
                name for own in labels for name in (own if own and isinstance(own, list) else [own or NO_LABEL])
            )
            shares = {name: count / len(labels) for name, count in counts.items()}
        flips = float(self._flips([variant]).mean())
        return Trial(variant.name, variant.task, flips, shares, run.content_free, self._figures(variant))

    def _figures(self, variant: Variant) -> Figures:
        """Against the gold labels. A variant with fewer classes is judged on the rows of those."""
        scheme, source, checked = self._judge.scheme, self._judge.source, self._checked
        if not checked:
            return {}
        cases, answers = [self._cases[at] for at in checked], self._answers(variant)
        gold, dropped = scheme.read_gold(cases, source), {*self._task.labels} - {*variant.task.labels}
        offered = np.array([not dropped or dropped.isdisjoint(own) for own in gold])
        if not offered.any():
            return {}
        added, run = [*variant.counts_as], self._runs[self._key(variant.task)]
        predictions = [
            Prediction(None if answers[at] in added else answers[at], None, run.predictions[at].scores)
            for at in checked
        ]
        compared = compare(scheme, gold, scheme.read_predictions(cases, predictions, source), predictions)
        found = compared.among(offered).figures(Design.of([case.stratum for case in cases]).among(offered))
        figures = {name: found[name] for name in _COMPARED.get(scheme.kind, ("accuracy", "macro_f1")) if name in found}
        if scheme.kind == "single-label" and not self._model.method.scorer.independent:
            # A gold class with two shades among five is guessed two times in five.
            shades = Counter(variant.counts_as.get(name, name) for name in variant.task.labels)
            chance = max(shades.values()) / shades.total()
            figures["above_chance"] = Estimate(*((end - chance) / (1 - chance) for end in astuple(figures["accuracy"])))
        return figures

    def _factor(self, factor: str, variants: list[Variant], own: Trial) -> Factor:
        trials = [self._trial(variant) for variant in variants]
        names = [name for name in own.figures if name != "above_chance" or factor == "classes"]
        spread = {
            name: Spread.of([trial.figures[name] for trial in [own, *trials] if name in trial.figures])
            for name in names
        }
        return Factor(trials, float((self._flips(variants) > 0).mean()), spread)

    def _unstable(self, flips: Array, variants: list[Variant]) -> list[Unstable]:
        answers = list({self._key(variant.task): self._answers(variant) for variant in variants}.values())
        return [
            Unstable(
                self._cases[at].line,
                self._judge.text_of(self._cases[at]),
                dict(Counter(written(own[at]) for own in answers).most_common()),
            )
            for at in np.argsort(-flips, kind="stable")[:_UNSTABLE_SHOWN]
            if flips[at]
        ]
