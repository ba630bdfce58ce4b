"""Stratify a labelled file by one label's score, and share a sample's rows among those strata.

A threshold loses the rows below it, and no sample can vouch for rows that it has not looked at closely enough. To
assure a recall of 95%, the rows below the threshold must be drawn at the rate at which a uniform sample would find 59
rows of the label. The rows above it need only show roughly how many there are. So a sample takes some rows at every
score, and brings as many of the lowest strata to that rate as its size allows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.errors import UsageError
from toolkit.evaluation.cells import key_of
from toolkit.evaluation.check_file import Stratum
from toolkit.scoring.decisions import DECIMALS, Prediction, sigmoid
from toolkit.tokens import Array

RISK = 0.05  # that an assured recall is not reached
DEFAULT_RECALL = 0.95
_BINS_PER_LOGIT = 400

# The share of the rows below each border between strata: tenths, and then halves of what is left.
_BORDERS = np.concatenate([np.arange(1, 9) / 10, 1 - 0.1 / 2 ** np.arange(7)])
_FEWEST_TOP_ROWS = 20
_SPREAD_ROWS, _SPREAD_SHARE = 300, 0.2  # The larger of these goes to all the strata evenly.
_RATE_MARGIN = 1.3  # for the error in the label's estimated number of rows
_RARE_SHARE = 0.01
_LEAST_DROPPED = 0.15  # A threshold that drops a smaller share of the rows is not worth a sample's rows.


def check_recall(for_label: str | None, recall: float | None) -> float:
    """Return the wanted recall, or its default.

    Raises:
        UsageError: It is no fraction between 0 and 1, or no label is named.
    """
    if recall is None:
        return DEFAULT_RECALL
    if for_label is None:
        raise UsageError("--recall is about one label. Name it with --for-label.")
    if not 0 < recall < 1:
        raise UsageError(f"The recall is {recall:g}. Give a fraction above 0 and below 1, such as 0.95.")
    return recall


def label_score(prediction: Prediction, label: str) -> float | None:
    """Return a label's score, or None if the row's table lacks it."""
    scores = prediction.scores or {}
    key = key_of(scores, label)
    return None if key is None else scores[key]


def score_bin(score: float | None) -> int:
    """Return the number of a narrow range of scores, which rises with the score and is negative below one half."""
    least = 10**-DECIMALS / 2
    score = min(score, 1 - least) if score and score > least else least
    return math.floor(_BINS_PER_LOGIT * math.log(score / (1 - score)))


def score_range(lowest: int, highest: int) -> str:
    """Return, as text, the scores that some bins span."""
    low, high = sigmoid(np.array([lowest, highest + 1]) / _BINS_PER_LOGIT).round(DECIMALS - 1)
    return f"{low:.3g} to {high:.3g}"


def score_strata(counts: Mapping[int, int]) -> dict[Stratum, list[int]]:
    """Return the strata from the lowest scores upwards, each with its bins. They depend on the file alone.

    Args:
        counts: The number of rows in each `score_bin`.
    """
    bins = np.array(sorted(counts))
    rows = np.array([counts[number] for number in bins.tolist()])
    total = int(rows.sum())
    borders = _BORDERS[(1 - _BORDERS) * total >= _FEWEST_TOP_ROWS] * total
    places = np.searchsorted(borders.round(), rows.cumsum() - rows, "right")
    return {
        Stratum(number, int(rows[places == place].sum()), total): bins[places == place].tolist()
        for number, place in enumerate(np.unique(places), 1)
    }


@dataclass(frozen=True)
class Allocation:
    """What decides how many rows each stratum gets.

    Attributes:
        sizes: [strata], the rows of the labelled file in each, from the lowest scores upwards.
        checked: [strata], the rows of each that are checked already.
        label_rows: The estimated number of the file's rows that have the label, or 0 if nothing says.
        recall: The recall to assure.
        reach: How many of the lowest strata a threshold can hope to drop.
    """

    sizes: Array
    checked: Array
    label_rows: float
    recall: float
    reach: int

    def counts(self, size: int) -> Array:
        """Return the [strata] rows that are checked after a further sample of this size."""
        everywhere = np.ones(len(self.sizes))
        spread = min(size, int(max(_SPREAD_ROWS - self.checked.sum(), _SPREAD_SHARE * size)))
        counts = self._levelled(self.checked, everywhere, spread)
        if lowest := self._affordable_strata(counts, size - spread):
            counts = self._levelled(counts, self.sizes * (np.arange(len(self.sizes)) < lowest), size - spread)
        return self._levelled(counts, everywhere, size - int((counts - self.checked).sum()))

    def _affordable_strata(self, counts: Array, size: int) -> int:
        """Return how many of the lowest strata so many more rows bring to the rate that a bound needs."""
        if not self.label_rows:
            return 0
        rate = min(_RATE_MARGIN * rows_of_label_needed(self.recall) / self.label_rows, 1)
        costs = np.maximum(rate * self.sizes - counts, 0).cumsum()
        lowest = min(int(np.searchsorted(costs, size, "right")), self.reach)
        is_worthwhile = lowest == self.reach or self.sizes[:lowest].sum() >= _LEAST_DROPPED * self.sizes.sum()
        return lowest if is_worthwhile else 0

    def _levelled(self, counts: Array, shares: Array, size: int) -> Array:
        """Add rows to the strata that are furthest from being in proportion to the shares, while they have rows."""
        if not (used := shares > 0).any():
            return counts
        levels = np.unique(np.concatenate([counts[used] / shares[used], self.sizes[used] / shares[used]]))
        totals = np.clip(np.outer(levels, shares), counts, self.sizes).sum(axis=1)
        exact = np.clip(np.interp(counts.sum() + size, totals, levels) * shares, counts, self.sizes)
        whole = np.floor(exact + 1e-9).astype(int)
        largest_remainders = np.argsort(whole - exact, kind="stable")
        whole[largest_remainders[: round(exact.sum()) - whole.sum()]] += 1
        return whole


def first_allocation(counts: Mapping[int, int], strata: Sequence[Stratum], recall: float) -> Allocation:
    """Return the allocation of a first sample, which must guess the label's rows. A wrong guess only wastes rows.

    The guess is the rows that score above one half. Few do if the label is rare, so then it is the sum of the scores.
    """
    sizes = np.array([stratum.rows for stratum in strata], float)
    likely = sum(count for number, count in counts.items() if number >= 0)
    summed = float(sigmoid(np.array(list(counts)) / _BINS_PER_LOGIT) @ list(counts.values()))
    label_rows = max(likely, min(summed, _RARE_SHARE * sizes.sum()))
    return Allocation(sizes, np.zeros(len(sizes), int), label_rows, recall, len(sizes))


def rows_of_label_needed(recall: float) -> int:
    """Return how many rows of a label a uniform sample must hold before it assures this recall at any threshold."""
    return math.ceil(math.log(RISK) / math.log(recall))


@dataclass(frozen=True)
class EarlierSheets:
    """What a further sample needs to know of the sheets that are checked already.

    Attributes:
        strata: The strata that they record.
        allocation: Their numbers of checked rows, and what those show.
        rows: The numbers of their checked and skipped rows.
    """

    strata: frozenset[Stratum]
    allocation: Allocation
    rows: frozenset[int]
