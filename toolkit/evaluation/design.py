"""The sampling design: how the checked rows stand for the corpus, and the 95% intervals that follow.

Sampling has two phases. A labelled file is taken as a simple random sample of a far larger corpus, as the output of
`label --limit` is, and the checked rows are a stratified sample of that file. So the strata's sizes are estimates
themselves, and there is no finite-population correction.

Intervals are Korn and Graubard's: Clopper and Pearson's exact interval, at the number of rows that a simple random
sample would need for the same variance. For a share of rows that were not stratified, the two are the same.

- The effective size is never taken to be above Kish's, because a stratum with no mistake in it shows no variance.
- An empty or deleted row that was drawn before the last checked one was skipped. Estimates leave it out, and each
  interval holds the results of all such rows being right, fitting no label, or having their next best label. Without
  `sample_order`, the rows' present order is taken as the order of drawing.
- For recall and F1, the lower end also allows for one missed row in the stratum of greatest weight.
- Where most classes have under five rows, macro and weighted F1 are biased, so their intervals hold micro F1's too.
- While a stratum has no checked row, the intervals allow for any result in it.
- In a file that `sample` did not write, the rows with a gold label are taken as a simple random sample.
- Correlations have Fisher's interval. Calibration error, a regression's errors and filling's macro F1 have none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv, stdtrit

from toolkit.evaluation.check_file import Stratum
from toolkit.evaluation.results import Estimate, Metrics
from toolkit.tokens import Array

_TAIL = 0.025
_EPSILON = 1e-12


def divide(numerators: Any, denominators: Any) -> Array:
    """Divide elementwise, with 0 wherever the denominator is 0."""
    return numerators / np.where(denominators == 0, np.inf, denominators)


@dataclass(frozen=True)
class Design:
    """The weights of a sample's rows.

    Attributes:
        strata: [rows], each row's stratum.
        sizes: [strata], the rows of the labelled file in each.
        counts: [strata], the rows of the sample in each.
        covered: The share of the corpus whose strata have a row in the sample.
        present: The share of the drawn rows that were not deleted from the file.
    """

    strata: Array
    sizes: Array
    counts: Array
    covered: float = 1.0
    present: float = 1.0

    @classmethod
    def of(cls, strata: Array, known: Sequence[Stratum], present: float = 1.0) -> Self:
        """Make the design of a sample.

        Args:
            strata: [rows], each row's index in `known`, or zeros.
            known: The strata that `toolkit sample` recorded. Without any, the rows are a simple random sample.
            present: The share of the drawn rows that were not deleted from the file.
        """
        counts = np.bincount(strata, minlength=len(known))
        if not known:
            return cls(strata, counts.astype(float), counts)
        sizes = np.array([stratum.rows for stratum in known], float)
        return cls(strata, sizes, counts, sizes[counts > 0].sum() / known[0].corpus_rows, present)

    def among(self, rows: Array) -> Self:
        """Return the design for figures about the rows that a mask marks. The others still count in their strata."""
        return replace(self, strata=self.strata[rows])

    @cached_property
    def stratum_weights(self) -> Array:
        """[strata], how many rows of the labelled file each row of the sample stands for."""
        return divide(self.sizes, self.counts)

    @cached_property
    def weights(self) -> Array:
        """[rows], how many rows of the labelled file each stands for."""
        return self.stratum_weights[self.strata]

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    def share(self, hits: Array, trials: Array | None = None) -> Estimate | None:
        """Estimate the share of trials that are hits.

        Args:
            hits: [rows], how many hits each has.
            trials: [rows], how many trials each has. By default, one.

        Returns:
            The estimate, or None if there is no trial.
        """
        weighted_trials = self.weights if trials is None else self.weights * trials
        if not (total := weighted_trials.sum()):
            return None
        value = self.weights @ hits / total
        influence = hits - value * (1 if trials is None else trials)
        influence /= total
        return self.estimate(value, influence, weighted_trials @ weighted_trials / total**2)

    def estimate(self, value: float, influence: Array, least_variance: float, error_budget: float = 0.0) -> Estimate:
        """Give a figure from 0 to 1 its interval, by linearisation.

        Args:
            value: The figure.
            influence: [rows], the figure's derivative by each row's weight.
            least_variance: The inverse of Kish's effective size for the figure's denominator.
            allowance: What `missed_row_allowance` takes off the lower end.
        """
        terms = self.weights * influence
        sums = np.bincount(self.strata, terms, len(self.sizes))
        squares = np.bincount(self.strata, np.square(terms, out=terms), len(self.sizes))
        variance = self._variance(sums, squares)
        return self._intervals(np.array([value]), variance, least_variance, error_budget)[0]

    def ratios(
        self, counts: Array, numerator: Sequence[int], denominator: Sequence[int], *, can_miss: bool = False
    ) -> list[Estimate | None]:
        """Estimate one ratio for each of many classes, from the counts of their outcomes.

        Args:
            counts: [classes, strata, outcomes], the sample's rows with each outcome.
            numerator: [outcomes], what a row with each adds to the numerator.
            denominator: [outcomes], what it adds to the denominator.
            can_miss: Whether to make the `missed_row_allowance`.

        Returns:
            Each class's estimate, or None where its denominator is 0.
        """
        tops, bottoms = np.array(numerator), np.array(denominator)
        weighted = counts * self.stratum_weights[:, None]  # [classes, strata, outcomes]
        squared = weighted * self.stratum_weights[:, None]
        totals = weighted.sum(axis=1) @ bottoms  # [classes]
        values = divide(weighted.sum(axis=1) @ tops, totals)
        influence = divide(tops - values[:, None] * bottoms, totals[:, None])[:, None]  # [classes, 1, outcomes]
        variances = self._variance((weighted * influence).sum(axis=2), (squared * influence**2).sum(axis=2))
        least_variances = divide(squared.sum(axis=1) @ bottoms**2, totals**2)
        allowances = self.missed_row_allowance(values, totals, squared.sum(axis=1) @ bottoms) if can_miss else 0.0
        estimates = self._intervals(values, variances, least_variances, allowances)
        return [estimate if total else None for estimate, total in zip(estimates, totals, strict=True)]

    def missed_row_allowance(self, values: Array, totals: Array, squared_totals: Array) -> Array:
        """Return how far one more missed row of the heaviest stratum would lower each of some ratios.

        Recall and F1 fall when a class's row turns up under another prediction. Where such a row would weigh more than
        the rows that were seen, their variance knows nothing of it.

        Args:
            values: [ratios]
            totals: [ratios], the weighted sums of their denominators.
            squared_totals: [ratios], the same sums with squared weights.
        """
        excess = np.maximum(self.stratum_weights.max() - divide(squared_totals, totals), 0)
        return values * divide(excess, totals + excess)

    def _variance(self, sums: Array, squares: Array) -> Array:
        """Combine [..., strata] sums of weighted influences, and of their squares.

        The result is scaled so that a share of n unstratified rows has p(1 - p) / n.
        """
        counts = self.counts
        # A stratum's only row is measured from the corpus's mean, which covers both phases and errs on the wide side.
        within = np.where(counts > 1, (counts * squares - sums**2) / np.maximum(counts - 1, 1), squares)
        between = np.where(counts > 1, divide(sums**2, self.sizes), 0)  # from estimating the strata's shares
        return (within + between).sum(axis=-1) * (1 - 1 / counts.sum())

    @cached_property
    def _size_correction(self) -> float:
        """The factor on the effective size for the degrees of freedom that the strata's means use up."""
        rows = self.counts.sum()
        freedom = [rows - 1, rows - max((self.counts > 1).sum(), 1)]
        unstratified, stratified = stdtrit(np.maximum(freedom, 1), 1 - _TAIL)
        return float((unstratified / stratified) ** 2)

    def _intervals(self, values: Array, variances: Any, least_variances: Any, allowances: Any) -> list[Estimate]:
        values = np.clip(values, 0, 1)
        spreads = values * (1 - values)
        # A stratum with no mistake in it shows no variance, so the size is never taken to be above Kish's.
        inverse_sizes = np.maximum(divide(variances, np.where(spreads > _EPSILON, spreads, 0)), least_variances)
        # Deleted rows count as misses for the lower end, and as hits for the upper.
        sizes = divide(self._size_correction, inverse_sizes) / self.present
        lowered = np.maximum(values - allowances, 0) * self.present
        raised = 1 - (1 - values) * self.present
        lows = np.where(lowered > _EPSILON, betaincinv(sizes * lowered, sizes * (1 - lowered) + 1, _TAIL), 0)
        highs = np.where(raised < 1 - _EPSILON, betaincinv(sizes * raised + 1, sizes * (1 - raised), 1 - _TAIL), 1)
        ends = (lows * self.covered).tolist(), (1 - (1 - highs) * self.covered).tolist()
        return list(map(Estimate, values.tolist(), *ends))


def widened(estimate: Estimate, others: Sequence[Estimate | None]) -> Estimate:
    """Return an estimate whose interval also holds the intervals of the others."""
    if estimate.low is None or estimate.high is None:
        return estimate
    ends = [end for other in others if other for end in (other.low, other.high) if end is not None]
    return Estimate(estimate.value, min([estimate.low, *ends]), max([estimate.high, *ends]))


def all_widened(metrics: Metrics, others: Sequence[Mapping[str, Estimate]]) -> Metrics:
    """Widen each figure by the figures of the same name among the others."""
    return {name: widened(estimate, [other.get(name) for other in others]) for name, estimate in metrics.items()}


def mean_of_independent(estimates: Sequence[Estimate]) -> Estimate:
    """Return the unweighted mean. The longer arms add in squares, as a small group's short arm says little."""
    mean = float(np.mean([estimate.value for estimate in estimates]))
    if any(estimate.low is None for estimate in estimates):
        return Estimate(mean)
    values, lows, highs = np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).T
    arm = np.linalg.norm(np.maximum(values - lows, highs - values)) / len(values)
    return Estimate(mean, float(max(mean - arm, lows.mean())), float(min(mean + arm, highs.mean())))
