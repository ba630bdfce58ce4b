"""Figures for answers that are no classes: numbers, and words from the whole vocabulary."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.metrics import f1_score, mean_absolute_error, root_mean_squared_error

from toolkit.evaluation.cells import folded
from toolkit.evaluation.design import Design
from toolkit.evaluation.pairs import Pairs
from toolkit.evaluation.results import Estimate, Figures
from toolkit.scoring.decisions import Prediction
from toolkit.tokens import Array

_DEPTHS = (1, 5, 10, 100)
_RANK_VARIANCE = 1.06  # Fieller, Hartley and Pearson's, for Spearman's coefficient


def _correlation(one: Array, other: Array, design: Design, variance: float = 1.0) -> Estimate:
    """With Fisher's interval."""
    covariance = np.cov(one, other, aweights=design.weights)
    value = float(np.clip(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]), -1, 1))
    if design.effective_rows <= 3:
        return Estimate(value, -1.0, 1.0)
    arm = np.tanh(ndtri(0.975) * np.sqrt(variance / (design.effective_rows - 3)))
    return Estimate(value, float((value - arm) / (1 - value * arm)), float((value + arm) / (1 + value * arm)))


class Numbers(Pairs):
    def figures(self, design: Design) -> Figures:
        figures = {}
        if np.ptp(self.gold) and np.ptp(self.predicted):
            figures["pearson"] = _correlation(self.gold, self.predicted, design)
            figures["spearman"] = _correlation(rankdata(self.gold), rankdata(self.predicted), design, _RANK_VARIANCE)
        for error in (mean_absolute_error, root_mean_squared_error):
            figures[error.__name__] = Estimate(float(error(self.gold, self.predicted, sample_weight=design.weights)))
        return figures


@dataclass(frozen=True)
class Words(Pairs):
    """Of several right answers, `gold` has the one that was given, or else the first."""

    ranks: Array  # of the best right answer in each row's list, from 1; infinite where there is none
    depth: int  # the length of the lists

    @classmethod
    def of(cls, gold: Sequence[list[str]], predictions: Sequence[Prediction]) -> Self:
        rights = [list(map(folded, own)) for own in gold]
        given = ["" if own.label is None else folded(own.label) for own in predictions]
        ranks = [
            next((rank for rank, word in enumerate(own.scores or (), 1) if folded(word) in right), np.inf)
            for own, right in zip(predictions, rights, strict=True)
        ]
        nearest = [word if word in right else next(iter(right), "") for word, right in zip(given, rights, strict=True)]
        depth = max(len(own.scores or ()) for own in predictions)
        return cls(np.array(nearest, object), np.array(given, object), np.array(ranks), depth)

    def figures(self, design: Design) -> Figures:
        depths = sorted({self.depth, *(depth for depth in _DEPTHS if depth < self.depth)})
        hits = {"accuracy": self.right} | {f"p_at_{depth}": self.ranks <= depth for depth in depths}
        figures = {name: share for name, own in hits.items() if (share := design.share(own))}
        if words := sorted({*self.gold, *self.predicted} - {""}):
            with warnings.catch_warnings(action="ignore"):  # It takes so many classes for a mistaken regression.
                macro = f1_score(self.gold, self.predicted, labels=words, average="macro", sample_weight=design.weights)
            figures["macro_f1"] = Estimate(float(macro))
        return figures
