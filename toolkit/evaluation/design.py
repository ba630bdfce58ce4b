"""How the checked rows stand for the corpus, and the 95% intervals that follow.

Intervals are Korn and Graubard's: Clopper and Pearson's exact interval, at the number of rows that a simple random
sample would need for the same variance. For a share of rows that were not stratified, the two are the same.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv, stdtrit

from toolkit.evaluation.results import Estimate
from toolkit.evaluation.sampling import Stratum
from toolkit.tokens import Array

_TAIL = 0.025


class Ratio(NamedTuple):
    """The weighted sum of `tops` over that of `bottoms`, as a part of a figure."""

    tops: Array
    bottoms: Array
    part: float = 1.0


@dataclass(frozen=True)
class Design:
    weights: Array  # for each row, how many of the corpus's it stands for
    strata: Array  # for each row
    checked: Array  # for each stratum, its checked rows
    unchecked: Array  # for each stratum, the share of its rows that was not checked
    covered: float = 1.0  # the share of the corpus whose strata have a checked row

    @classmethod
    def of(cls, strata: Sequence[Stratum | None]) -> Self:
        """Rows that `toolkit sample` did not draw are taken as a random sample of an endless corpus."""
        drawn = [stratum for stratum in strata if stratum]
        if not drawn:
            return cls(np.ones(len(strata)), np.zeros(len(strata), int), np.array([len(strata)]), np.ones(1))
        distinct, places, checked = np.unique(drawn, axis=0, return_inverse=True, return_counts=True)
        sizes, places = distinct[:, 1], places.ravel()
        return cls((sizes / checked)[places], places, checked, 1 - checked / sizes, sizes.sum() / drawn[0].corpus_rows)

    def among(self, rows: Array) -> Self:
        """For figures about some of the rows. The others still count towards their strata's sizes."""
        return replace(self, weights=self.weights[rows], strata=self.strata[rows])

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size."""
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    def share(self, hits: Array, among: Array | None = None) -> Estimate | None:
        """The share of rows that are hits. For several judgements a row, both are counts."""
        among = np.ones(len(hits)) if among is None else among
        if not among.any():
            return None
        return self.around(self.weights @ hits / (self.weights @ among), [Ratio(hits, among)])

    def around(
        self, value: float, ratios: Iterable[Ratio], *, drift: Array | float = 0, missed: bool = False
    ) -> Estimate:
        """The interval of a figure from 0 to 1 that is a sum of ratios, by linearising it.

        `drift` is each row's influence through the ratios' parts, where those are estimates too. `missed` is for
        figures such as recall, which fall when a class's row turns up under another prediction. Where that would weigh
        more than the rows seen, their variance knows nothing of it, so the lower end allows for one such row.
        """
        weights, influence, floor, shift = self.weights, np.zeros(len(self.weights)) + drift, 0.0, 0.0
        heaviest = weights.max(initial=0, where=self.unchecked[self.strata] > 0)
        for tops, bottoms, part in ratios:
            if total := weights @ bottoms:
                ratio = weights @ tops / total
                influence += part * (tops - ratio * bottoms) / total
                floor += part**2 * self.unchecked[self.strata] @ (weights * bottoms / total) ** 2
                excess = max(heaviest - weights**2 @ bottoms / total, 0) * missed
                shift += part * ratio * excess / (total + excess)
        value = float(np.clip(value, 0, 1))
        spread = value * (1 - value)
        # A stratum with no mistake in it shows no variance, so the size is never taken to be above Kish's.
        inverse_size = max(self._variance(influence) / spread if spread > 1e-12 else 0, floor)
        low, high = max(value - shift, 0), value
        if inverse_size:
            size = self._correction() / inverse_size
            low = betaincinv(size * low, size * (1 - low) + 1, _TAIL) if low > 1e-12 else 0
            high = betaincinv(size * high + 1, size * (1 - high), 1 - _TAIL) if high < 1 - 1e-12 else 1
        return Estimate(value, float(low * self.covered), float(1 - (1 - high) * self.covered))

    def _variance(self, influence: Array) -> float:
        """Scaled so that a share of n unstratified rows has p(1 - p) / n."""
        terms, counts = self.weights * influence, self.checked
        sums, squares = (np.bincount(self.strata, values, len(counts)) for values in (terms, terms**2))
        # A stratum's only row is measured from the corpus's mean, which errs on the wide side.
        within = np.where(counts > 1, (counts * squares - sums**2) / np.maximum(counts - 1, 1), squares)
        return float(self.unchecked @ within * (1 - 1 / counts.sum()))

    def _correction(self) -> float:
        """For the degrees of freedom that the strata's means use up."""
        rows = self.checked.sum()
        plain, own = stdtrit(np.maximum([rows - 1, rows - max((self.checked > 1).sum(), 1)], 1), 1 - _TAIL)
        return float((plain / own) ** 2)


def mean_of_independent(estimates: Sequence[Estimate]) -> Estimate:
    """The unweighted mean. The intervals' longer arms add in squares, as a small group's short arm says little."""
    mean = float(np.mean([own.value for own in estimates]))
    if any(own.low is None for own in estimates):
        return Estimate(mean)
    values, lows, highs = np.array([(own.value, own.low, own.high) for own in estimates]).T
    arm = np.linalg.norm(np.maximum(values - lows, highs - values)) / len(values)
    return Estimate(mean, float(max(mean - arm, lows.mean())), float(min(mean + arm, highs.mean())))
