"""Metrics for answers that are no classes: numbers, and words from the whole vocabulary."""

import hashlib
import math
from array import array
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from toolkit.evaluation.cells import folded
from toolkit.evaluation.comparison import Assumption
from toolkit.evaluation.design import Design, divide
from toolkit.evaluation.results import Estimate, Metrics
from toolkit.scoring.decisions import Prediction
from toolkit.tokens import Array

_DEPTHS = (1, 5, 10, 100)
_RANK_VARIANCE = 1.06  # Fieller, Hartley and Pearson's, for Spearman's coefficient
_NO_WORD = 0


def _correlation(one: Array, other: Array, design: Design, variance: float = 1.0) -> Estimate:
    """Return the weighted correlation of two [rows] arrays, with Fisher's interval."""
    weights = design.weights
    one = one - weights @ one / weights.sum()
    other = other - weights @ other / weights.sum()
    scale = math.sqrt(weights @ one**2) * math.sqrt(weights @ other**2)
    value = float(np.clip(weights @ (one * other) / scale, -1, 1))
    if design.effective_rows <= 3:
        return Estimate(value, -1.0, 1.0)
    arm = np.tanh(ndtri(0.975) * np.sqrt(variance / (design.effective_rows - 3)))
    return Estimate(value, float((value - arm) / (1 - value * arm)), float((value + arm) / (1 + value * arm)))


def _ranks(values: Array) -> Array:
    """Return [rows] ranks, in which ties share their mean. Importing scipy.stats for this would take about 50 MB."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


@dataclass(frozen=True)
class NumberComparison:
    """Each row's gold and predicted number, as [rows] arrays. A skipped row's gold number is NaN."""

    gold: Array
    predicted: Array

    @property
    def right(self) -> Array:
        """[rows], whether the numbers are equal."""
        return self.gold == self.predicted

    def among(self, rows: Array) -> Self:
        """Return the comparison of the rows that a [rows] mask marks."""
        return replace(self, gold=self.gold[rows], predicted=self.predicted[rows])

    def assuming(self, skipped: Array, assumption: Assumption) -> Self:
        """Return a copy in which the marked rows are right, or else lie at the far end of the gold numbers."""
        lowest, highest = np.nanmin(self.gold), np.nanmax(self.gold)
        farthest = np.where(self.predicted > (lowest + highest) / 2, lowest, highest)
        assumed = self.predicted if assumption is Assumption.RIGHT else farthest
        return replace(self, gold=np.where(skipped, assumed, self.gold))

    def metrics(self, design: Design) -> Metrics:
        """Return the correlations, where the numbers vary, and the mean errors."""
        metrics = {}
        if np.ptp(self.gold) and np.ptp(self.predicted):
            metrics["pearson"] = _correlation(self.gold, self.predicted, design)
            metrics["spearman"] = _correlation(_ranks(self.gold), _ranks(self.predicted), design, _RANK_VARIANCE)
        errors = np.abs(self.gold - self.predicted)
        metrics["mean_absolute_error"] = Estimate(float(np.average(errors, weights=design.weights)))
        metrics["root_mean_squared_error"] = Estimate(math.sqrt(np.average(errors**2, weights=design.weights)))
        return metrics


class NumberComparisonBuilder:
    """Collects a `NumberComparison`."""

    def __init__(self) -> None:
        self._gold = array("d")
        self._predicted = array("d")

    def add(self, gold: float | None, predicted: float, prediction: Prediction) -> float | None:
        """Add a row, as `ComparisonBuilder.add` describes."""
        self._gold.append(math.nan if gold is None else gold)
        self._predicted.append(predicted)
        return None if gold is None or gold == predicted else abs(gold - predicted)

    def build(self) -> NumberComparison:
        """Return the comparison of the rows added."""
        return NumberComparison(np.asarray(self._gold), np.asarray(self._predicted))


@dataclass(frozen=True)
class WordComparison:
    """Each row's gold and predicted word.

    Attributes:
        gold: [rows] hashes. Of several right answers, this is the one that was given, or else the first.
        predicted: [rows] hashes.
        ranks: [rows], the place of the best right answer in each row's list, from 1. Infinite where it has none.
        depth: The length of the lists.
    """

    gold: Array
    predicted: Array
    ranks: Array
    depth: int

    @property
    def right(self) -> Array:
        """[rows], whether the best answer is right."""
        return self.gold == self.predicted

    def among(self, rows: Array) -> Self:
        """Return the comparison of the rows that a [rows] mask marks."""
        return replace(self, gold=self.gold[rows], predicted=self.predicted[rows], ranks=self.ranks[rows])

    def assuming(self, skipped: Array, assumption: Assumption) -> Self:
        """Return a copy in which the marked rows are right, or else as they are stored: with no right answer."""
        if assumption is not Assumption.RIGHT:
            return self
        return replace(self, gold=np.where(skipped, self.predicted, self.gold), ranks=np.where(skipped, 1, self.ranks))

    def precisions_at_depths(self, design: Design) -> Metrics:
        """Return P@k: the share of the rows that have a right answer among their first k."""
        depths = sorted({self.depth, *(depth for depth in _DEPTHS if depth < self.depth)})
        return {f"p_at_{depth}": share for depth in depths if (share := design.share(self.ranks <= depth))}

    def metrics(self, design: Design) -> Metrics:
        """Return accuracy, P@k, and macro F1 over the words."""
        metrics = {"accuracy": design.share(self.right) or Estimate(0.0)} | self.precisions_at_depths(design)

        # Only a word that was rightly predicted somewhere has an F1 above zero.
        found = np.unique(self.gold[self.right & (self.gold != _NO_WORD)])
        if words := _count_distinct_words(self.gold, self.predicted):
            true_positives = _weight_of_each(found, self.gold, design.weights * self.right)
            denominators = _weight_of_each(found, self.gold, design.weights)
            denominators += _weight_of_each(found, self.predicted, design.weights)
            metrics["macro_f1"] = Estimate(float(divide(2 * true_positives, denominators).sum() / words))
        return metrics


def _count_distinct_words(gold: Array, predicted: Array) -> int:
    words = np.concatenate([gold, predicted, [np.uint64(_NO_WORD)]])
    words.sort()
    return int(np.count_nonzero(words[1:] != words[:-1]))


def _weight_of_each(words: Array, column: Array, weights: Array) -> Array:
    """Return, for each of the sorted words, the sum of the weights of the rows whose `column` holds it."""
    if not len(words):
        return np.zeros(0)
    places = np.searchsorted(words, column).clip(max=len(words) - 1)
    return np.bincount(places, weights * (words[places] == column), len(words))


def _hash(word: str) -> int:
    if not word:
        return _NO_WORD
    return int.from_bytes(hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=8).digest())


class WordComparisonBuilder:
    """Collects a `WordComparison`. Words are kept as hashes, since an open vocabulary has no bound."""

    def __init__(self) -> None:
        self._gold = array("Q")
        self._predicted = array("Q")
        self._ranks = array("f")
        self._depth = 0

    def add(self, gold: list[str] | None, predicted: Any, prediction: Prediction) -> float | None:
        """Add a row, as `ComparisonBuilder.add` describes."""
        right_words = [folded(word) for word in gold or ()]
        word = "" if predicted is None else folded(predicted)
        listed = prediction.scores or {}
        ranks = (rank for rank, answer in enumerate(listed, 1) if folded(answer) in right_words)
        self._gold.append(_hash(word if word in right_words else next(iter(right_words), "")))
        self._predicted.append(_hash(word))
        self._ranks.append(next(ranks, math.inf))
        self._depth = max(self._depth, len(listed))
        return None if gold is None or word in right_words else prediction.score or 0.0

    def build(self) -> WordComparison:
        """Return the comparison of the rows added."""
        gold, predicted = (np.frombuffer(hashes, np.uint64) for hashes in (self._gold, self._predicted))
        return WordComparison(gold, predicted, np.asarray(self._ranks), self._depth)
