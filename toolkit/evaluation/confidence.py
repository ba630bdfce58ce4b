"""What the scores are worth: calibration, and the precision that each minimum score buys."""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from toolkit.evaluation.cells import folded
from toolkit.evaluation.classes import (
    FALSE_POSITIVE,
    OUTCOMES,
    TRUE_NEGATIVE,
    TRUE_POSITIVE,
    LabelComparison,
    assumed_codes,
)
from toolkit.evaluation.comparison import Assumption
from toolkit.evaluation.design import Design, widened
from toolkit.evaluation.entries import Entries
from toolkit.evaluation.results import Bin, Confidence, Cut, Estimate, WorstClass
from toolkit.scoring.decisions import DECIMALS, Prediction
from toolkit.task.answers import Answers
from toolkit.tokens import Array

_BINS = 10
_CURVE_POINTS = 100
_MOST_THRESHOLDS = 100_000
_SCALE = 10**DECIMALS  # Scores are kept as whole numbers of their last decimal place.
_CANDIDATE = np.dtype([("score", "<u4"), ("code", "<u2")])  # with a code as in `LabelComparison`
_pack_candidate = struct.Struct("<IH").pack

Chooser = Callable[[Array], Array]  # maps [entries] candidates to a mask


@dataclass(frozen=True)
class Candidates:
    """The labels that the rows would get with no minimum score: one each, or for multi-label all above one half.

    Attributes:
        entries: Each row's candidates, with their scores and whether they are right.
        names: The labels. Filling has none.
    """

    entries: Entries
    names: Sequence[str]

    def among(self, rows: Array) -> Self:
        """Return the candidates of the rows that a [rows] mask marks."""
        return replace(self, entries=self.entries.among(rows))

    def assuming(self, skipped: Array, assumption: Assumption) -> Self:
        """Return a copy in which the candidates of the rows that a [rows] mask marks are right or wrong as assumed."""
        values = self.entries.values.copy()
        values["code"] = assumed_codes(values["code"], self.entries.spread(skipped), assumption)
        return replace(self, entries=replace(self.entries, values=values))

    def precision(self, chosen: Chooser, design: Design) -> Estimate | None:
        """Estimate the share of the chosen candidates that are right."""
        hits = self.entries.row_sums(lambda values: chosen(values) & _is_right(values))
        return design.share(hits, self.entries.row_sums(chosen))

    def class_precisions(self, chosen: Chooser, design: Design) -> dict[str, Estimate]:
        """Estimate the precision of each label that has a chosen candidate."""
        codes = self.entries.values["code"].copy()
        codes[~chosen(self.entries.values)] |= TRUE_NEGATIVE
        classes = LabelComparison(replace(self.entries, values=codes), self.names).classes(design)
        return {name: found.figures["precision"] for name, found in classes.items() if "precision" in found.figures}

    def sums(self, key: Callable[[Array], Array], design: Design, size: int) -> tuple[Array, Array]:
        """Return the [size] weights of the right candidates under each key, and of all the candidates."""
        counts = self.entries.weighted_counts(
            lambda values: 2 * key(values) + _is_right(values), design.weights, 2 * size
        ).reshape(size, 2)
        return counts[:, 1], counts.sum(axis=1)


class CandidatesBuilder:
    """Collects `Candidates`, in six bytes for each."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._codes_of = {name: OUTCOMES * at for at, name in enumerate(answers.all_names)}
        self._packed = bytearray()
        self._lengths = array("H")

    def add(self, gold: list[str] | None, predicted: Any, prediction: Prediction) -> None:
        """Add a row. The arguments are those of `ComparisonBuilder.add`."""
        candidates = self._candidates(predicted, prediction)
        for name, score in candidates:
            if self._answers.task_kind == "fill":
                is_right = folded(name) in map(folded, gold or ())
            else:
                is_right = name in (gold or ())
            code = self._codes_of.get(name, 0) + (TRUE_POSITIVE if is_right else FALSE_POSITIVE)
            self._packed += _pack_candidate(round(min(score, 1) * _SCALE) if score > 0 else 0, code)
        self._lengths.append(len(candidates))

    def _candidates(self, predicted: Any, prediction: Prediction) -> list[tuple[str, float]]:
        kind = self._answers.task_kind
        scores = prediction.scores or {}
        if kind == "regression":
            return []
        if kind == "multi-label":
            return [(name, score) for name, score in scores.items() if score > 0.5]
        name = predicted if kind == "fill" else next(iter(predicted), None)
        if name is None:
            name = max(scores, key=scores.__getitem__, default=None)
        score = scores.get(str(name), prediction.score)
        return [] if name is None or score is None else [(str(name), score)]

    def build(self) -> Candidates:
        """Return the candidates of the rows added."""
        entries = Entries(np.frombuffer(self._packed, _CANDIDATE), np.asarray(self._lengths))
        return Candidates(entries, self._answers.all_names)


def _is_right(values: Array) -> Array:
    return values["code"] % OUTCOMES == TRUE_POSITIVE


def _bin_of(values: Array) -> Array:
    return np.minimum(values["score"] // (_SCALE // _BINS), _BINS - 1).astype(np.intp)


def _at_least(threshold: int) -> Chooser:
    return lambda values: values["score"] >= threshold


@dataclass(frozen=True)
class ScoreAnalysis:
    """Figures about the scores of the checked rows.

    Attributes:
        candidates: Those of the checked rows. There must be at least one.
        design: The weights of those rows.
        alternatives: The candidates and weights under each assumption about skipped rows, which widen the intervals.
        ignored: The labels that are never named as the worst class.
    """

    candidates: Candidates
    design: Design
    alternatives: Sequence[tuple[Candidates, Design]] = ()
    ignored: Sequence[str] = ()

    def calibration_error(self) -> Estimate:
        """Return the mean gap between score and accuracy, over bins of equal width."""
        hits, weights = self.candidates.sums(_bin_of, self.design, _BINS)
        return Estimate(float(np.abs(hits - self._score_sums()).sum() / weights.sum()))

    def confidence(self, wanted: float) -> Confidence:
        """Find the minimum scores that reach a precision, and the curves that a report shows."""
        thresholds = self._thresholds()
        hits, weights = self.candidates.sums(
            lambda values: np.searchsorted(thresholds, values["score"], "right") - 1, self.design, len(thresholds)
        )
        hits_above, weights_above = hits[::-1].cumsum()[::-1], weights[::-1].cumsum()[::-1]
        enough = thresholds[hits_above >= (wanted - 1e-12) * weights_above].tolist()
        assured = (score for score in evenly_spaced(enough) if (self._precision(_at_least(score)).low or 0) >= wanted)
        return Confidence(
            wanted_precision=wanted,
            reached=self._suggested_cut(next(iter(enough), None)),
            assured=self._suggested_cut(next(assured, None)),
            curve=[self._cut(score) for score in evenly_spaced(thresholds.tolist())],
            reliability=self._reliability(),
        )

    def _thresholds(self) -> Array:
        """Return the distinct scores in order. Of very many candidates, return an even selection, and the lowest."""
        scores = self.candidates.entries.values["score"]
        step = math.ceil(len(scores) / _MOST_THRESHOLDS)
        return np.unique(np.append(scores[::step], scores.min()))

    def _precision(self, chosen: Chooser) -> Estimate:
        estimate = self.candidates.precision(chosen, self.design) or Estimate(0.0)
        return widened(estimate, [candidates.precision(chosen, design) for candidates, design in self.alternatives])

    def _cut(self, threshold: int) -> Cut:
        chosen = _at_least(threshold)
        entries = self.candidates.entries
        kept = float(np.average(entries.row_sums(chosen) > 0, weights=self.design.weights))
        scores = entries.values["score"]
        lower = scores < threshold
        below = int(scores.max(initial=0, where=lower))
        min_score = shortest_between(below / _SCALE, threshold / _SCALE) if lower.any() else 0.0
        return Cut(min_score, self._precision(chosen), kept)

    def _suggested_cut(self, threshold: int | None) -> Cut | None:
        """Return a cut with its worst class, since a precision over all rows hides what happens to a rare class."""
        if threshold is None:
            return None
        if not self.candidates.names:
            return self._cut(threshold)
        chosen = _at_least(threshold)
        precisions = self.candidates.class_precisions(chosen, self.design)
        before = self.candidates.class_precisions(_at_least(0), self.design)
        emptied = [name for name in before if name not in precisions and name not in self.ignored]
        counted = [name for name in precisions if name not in self.ignored]
        worst = None
        if counted:
            name = min(counted, key=lambda name: (precisions[name].value, precisions[name].low))
            others = [candidates.class_precisions(chosen, design).get(name) for candidates, design in self.alternatives]
            worst = WorstClass(name, widened(precisions[name], others))
        return replace(self._cut(threshold), worst_class=worst, emptied_classes=emptied)

    def _score_sums(self) -> Array:
        """Return [bins] weighted sums of the scores."""
        sums = np.zeros(_BINS)
        for rows, values, owners in self.candidates.entries.blocks():
            sums += np.bincount(_bin_of(values), self.design.weights[rows][owners] * values["score"], _BINS)
        return sums / _SCALE

    def _reliability(self) -> list[Bin]:
        _, weights = self.candidates.sums(_bin_of, self.design, _BINS)
        counts = self.candidates.entries.weighted_counts(_bin_of, np.ones(len(self.design.strata)), _BINS)
        score_sums = self._score_sums()

        def bin_at(at: int) -> Bin:
            accuracy = self._precision(lambda values: _bin_of(values) == at)
            return Bin(float(score_sums[at] / weights[at]), accuracy, int(counts[at]))

        return [bin_at(at) for at in np.flatnonzero(counts).tolist()]


def evenly_spaced(scores: list[int]) -> list[int]:
    """Return evenly spaced scores, with the first and the last."""
    places = np.linspace(0, len(scores) - 1, min(len(scores), _CURVE_POINTS)).round().astype(int)
    return [scores[place] for place in np.unique(places)]


def shortest_between(below: float, score: float) -> float:
    """Return a cut that is easy to type, and clear of both scores, which were rounded."""
    for digits in range(1, DECIMALS + 1):
        if below < (cut := (math.ceil(score * 10**digits) - 1) / 10**digits) < score:
            return cut
    return score
