"""What the scores are worth: calibration, and the precision that each minimum score buys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.evaluation.cells import folded, number
from toolkit.evaluation.design import Design
from toolkit.evaluation.results import Bin, Confidence, Cut, Estimate, Kind
from toolkit.scoring.decisions import DECIMALS, Prediction
from toolkit.tokens import Array

_BINS = 10
_CURVE_POINTS = 100


@dataclass(frozen=True)
class Claims:
    """The labels that the rows would get with no minimum score: one each, or for multi-label all above one half."""

    rows: Array
    scores: Array
    right: Array
    design: Design

    @classmethod
    def of(
        cls, kind: Kind, predictions: Sequence[Prediction], gold: Sequence[list[str]], design: Design
    ) -> Self | None:
        found: list[tuple[int, float, bool]] = []
        spelled = folded if kind == "fill" else str
        for row, (own, right) in enumerate(zip(predictions, gold, strict=True)):
            scores = {name: number(score) or 0.0 for name, score in (own.scores or {}).items()}
            if kind == "multi-label":
                claimed = {name: score for name, score in scores.items() if score > 0.5}
            else:
                name = max(scores, key=scores.__getitem__, default=None) if own.label is None else own.label
                score = scores.get(str(name), own.score)
                claimed = {} if name is None or score is None else {str(name): score}
            found += [(row, score, spelled(name) in map(spelled, right)) for name, score in claimed.items()]
        if not found:
            return None
        rows, claimed_scores, hits = map(np.array, zip(*found, strict=True))
        return cls(rows, claimed_scores, hits, design)

    def _by_row(self, chosen: Array) -> Array:
        return np.bincount(self.rows[chosen], minlength=len(self.design.weights))

    def _precision(self, chosen: Array) -> Estimate:
        return self.design.share(self._by_row(chosen & self.right), self._by_row(chosen)) or Estimate(0.0)

    def _cut(self, score: float) -> Cut:
        chosen = self.scores >= score
        kept = float(np.average(self._by_row(chosen) > 0, weights=self.design.weights))
        below = self.scores.max(initial=-1, where=~chosen)
        return Cut(_shortest_between(below, score) if below >= 0 else 0.0, self._precision(chosen), kept)

    def _bins(self) -> list[Array]:
        places = np.minimum(self.scores * _BINS, _BINS - 1).astype(int)
        return [places == place for place in np.unique(places)]

    def calibration_error(self) -> Estimate:
        gaps = self.design.weights[self.rows] * (self.right - self.scores)
        return Estimate(float(sum(abs(gaps[own].sum()) for own in self._bins()) / self.design.weights[self.rows].sum()))

    def confidence(self, wanted: float) -> Confidence:
        weights = self.design.weights[self.rows]
        distinct, places = np.unique(self.scores, return_inverse=True)
        hits, given = (np.bincount(places, own)[::-1].cumsum()[::-1] for own in (weights * self.right, weights))
        enough = distinct[hits >= (wanted - 1e-12) * given]
        curve = [self._cut(score) for score in _spread(distinct)]
        assured = (cut for cut in map(self._cut, _spread(enough)) if (cut.precision.low or 0) >= wanted)
        reliability = [
            Bin(float(np.average(self.scores[own], weights=weights[own])), self._precision(own), int(own.sum()))
            for own in self._bins()
        ]
        return Confidence(
            wanted, self._cut(enough[0]) if len(enough) else None, next(assured, None), curve, reliability
        )


def _spread(scores: Array) -> Array:
    return scores[np.unique(np.linspace(0, len(scores) - 1, min(len(scores), _CURVE_POINTS)).round().astype(int))]


def _shortest_between(below: float, score: float) -> float:
    """A cut that is easy to type, and clear of both scores, which were rounded."""
    for digits in range(1, DECIMALS + 1):
        if below < (cut := (math.ceil(score * 10**digits) - 1) / 10**digits) < score:
            return cut
    return float(score)
