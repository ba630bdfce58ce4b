"""From gold labels and predictions to an evaluation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError, suggest
from toolkit.evaluation.cells import cell, key_of, number, printable
from toolkit.evaluation.classes import Labelled
from toolkit.evaluation.confidence import Claims
from toolkit.evaluation.design import Design, mean_of_independent
from toolkit.evaluation.results import Evaluation, Figures, LeftOut, Mistake, Part
from toolkit.evaluation.rows import Case
from toolkit.evaluation.scheme import Scheme
from toolkit.evaluation.values import Numbers, Words
from toolkit.scoring.decisions import Prediction
from toolkit.tokens import Array

_MISTAKES = 25
_POINTS = 1500
_MOST_GROUPS = 1000

Compared = Labelled | Numbers | Words


def compare(
    scheme: Scheme, gold: list[Any], given: list[Any], predictions: Sequence[Prediction], ignored: Sequence[str] = ()
) -> Compared:
    if scheme.kind == "regression":
        return Numbers(np.array(gold), np.array(given))
    if scheme.kind == "fill":
        return Words.of(gold, predictions)
    return Labelled.of(list(scheme.names), gold, given, ignored)


def group_rows(cases: Sequence[Case], field: str, source: str) -> dict[str, Array]:
    if not any(key_of(case.fields, field) for case in cases):
        known = list(map(str, cases[0].fields))
        raise ToolkitError(f"--group-by names {field!r}, a field not seen in {source}. {suggest(field, known)}")
    groups: dict[str, list[int]] = {}
    for at, case in enumerate(cases):
        value = cell(case.fields, field)
        groups.setdefault("(empty)" if value is None else printable(value), []).append(at)
    if len(groups) > _MOST_GROUPS:
        raise ToolkitError(
            f"{field!r} has {len(groups):,} values in {source}, and the limit is {_MOST_GROUPS:,} groups. Group by a "
            "field that many rows share."
        )
    return {name: np.array(groups[name]) for name in sorted(groups)}


@dataclass(frozen=True)
class Judge:
    """An evaluation's settings."""

    source: str
    scheme: Scheme
    text_of: Callable[[Case], str]
    ignore: Sequence[str] = ()
    group_by: str | None = None
    precision: float = 0.9

    def check(self, cases: Sequence[Case]) -> None:
        """Find the faults that need no predictions, and so need not wait for a model."""
        self.scheme.admitting(self.ignore, cases)[0].read_gold(cases, self.source)
        if self.group_by:
            group_rows(cases, self.group_by, self.source)

    def evaluate(self, cases: Sequence[Case], predictions: Sequence[Prediction], left_out: LeftOut) -> Evaluation:
        scheme, ignored = self.scheme.admitting(self.ignore, cases)
        given = scheme.read_predictions(cases, predictions, self.source)
        gold, design = scheme.read_gold(cases, self.source), Design.of([case.stratum for case in cases])
        compared = compare(scheme, gold, given, predictions, ignored)
        figures = compared.figures(design)
        result = Evaluation(
            source=self.source,
            kind=scheme.kind,
            rows=len(cases),
            left_out=left_out,
            corpus_rows=cases[0].stratum.corpus_rows if cases[0].stratum else None,
            figures=figures,
            mistakes=self._mistakes(cases, predictions, compared, gold, given),
            notes=list(self._notes(design, figures, gold, ignored)),
        )
        if self.group_by:
            result = _with_groups(
                result, self.group_by, group_rows(cases, self.group_by, self.source), compared, design
            )
        if isinstance(compared, Numbers):
            chosen = np.random.default_rng(0).permutation(len(cases))[:_POINTS]
            return replace(result, points=[(gold[at], given[at]) for at in chosen])
        if isinstance(compared, Labelled) and compared.names:
            result = replace(result, classes=compared.classes(design), confusion=compared.confusion(design))
        answered = np.array([own.label is not None for own in predictions])
        if not answered.all():
            shares = {"answered": design.share(answered)}
            shares["accuracy_where_answered"] = design.share(compared.right & answered, answered)
            figures = figures | {name: share for name, share in shares.items() if share}
        if claims := Claims.of(scheme.kind, predictions, gold, design):
            figures = figures | {"calibration_error": claims.calibration_error()}
            result = replace(result, confidence=claims.confidence(self.precision))
        return replace(result, figures=figures)

    def _mistakes(
        self,
        cases: Sequence[Case],
        predictions: Sequence[Prediction],
        compared: Compared,
        gold: list[Any],
        given: list[Any],
    ) -> list[Mistake]:
        if isinstance(compared, Numbers):
            sizes = np.abs(compared.gold - compared.predicted)
        elif self.scheme.kind == "multi-label":
            sizes = np.array([_surest_fault(*row) for row in zip(predictions, gold, given, strict=True)])
        else:
            sizes = np.array([own.score or 0 for own in predictions])
        order = np.argsort(-sizes, kind="stable")
        wrong = [at for at in order[~compared.right[order]] if predictions[at].label is not None]
        return [
            Mistake(
                cases[at].line,
                self.text_of(cases[at]),
                gold[at],
                given[at],
                None if predictions[at].score is None else float(sizes[at]),
            )
            for at in wrong[:_MISTAKES]
        ]

    def _notes(self, design: Design, figures: Figures, gold: list[Any], ignored: Sequence[str]) -> Iterator[str]:
        kind = self.scheme.kind
        if design.covered < 1:
            yield (
                f"No row is checked yet in the predicted classes that make up {1 - design.covered:.1%} of the corpus. "
                "The estimates leave those out, and the intervals allow for any result there."
            )
        if kind == "multi-label":
            yield "Accuracy is the share of rows whose whole set of labels is right."
        if kind == "single-label" and any(len(own) != 1 for own in gold):
            yield "Some rows do not have exactly one gold label, so no single label is right for them."
        if kind == "regression" and "pearson" not in figures:
            yield "There is no correlation, as the gold or the predicted values are all the same."
        if self.scheme.guessed:
            yield "The file has no scores to tell the labels by, so a mistyped gold label counts as a class."
        if ignored:
            yield f"The F1 averages ignore {', '.join(ignored)}."


def _surest_fault(prediction: Prediction, gold: list[str], given: list[str]) -> float:
    """How sure the model was of a label that it added wrongly, or that a label it left out did not apply."""
    scores = prediction.scores or {}
    faults = [abs((name in gold) - (number(scores.get(name)) or 0)) for name in {*gold} ^ {*given}]
    return max(faults, default=0.0)


def _with_groups(
    result: Evaluation, field: str, rows: dict[str, Array], compared: Compared, design: Design
) -> Evaluation:
    groups = {name: Part(len(own), compared.among(own).figures(design.among(own))) for name, own in rows.items()}
    found = {name: [own.figures[name] for own in groups.values() if name in own.figures] for name in result.figures}
    means = {name: mean_of_independent(estimates) for name, estimates in found.items() if estimates}
    return replace(result, group_by=field, groups=groups, group_mean=means)
