"""Find the minimum score that assures a label's recall, from checked rows and their sampling design.

The lower bound is Fay's F interval for a ratio of weighted counts: the label's rows that a threshold keeps, against
those that it drops. The dropped ones count one row more, of the greatest weight that a dropped row could have, so the
bound assumes nothing about the scores. With equal weights it is Clopper and Pearson's exact bound.

Thresholds are tested from the lowest upwards until one fails. Recall only falls on the way, so the search adds no risk.

Skipped and deleted rows count as missed. Each further look at a growing sample adds a little risk.
"""

import bisect
import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import fdtri

from toolkit.evaluation.cases import Case
from toolkit.evaluation.check_file import Stratum
from toolkit.evaluation.confidence import evenly_spaced, shortest_between
from toolkit.evaluation.design import Design, divide, widened
from toolkit.evaluation.recall_results import MoreRows, RecallCut, StratumCounts
from toolkit.evaluation.results import Estimate, Mistake
from toolkit.evaluation.score_strata import RISK, Allocation, label_score
from toolkit.scoring.decisions import DECIMALS, Prediction
from toolkit.tokens import Array

_LOWEST_SHOWN = 25
_TARGET_MISSES = 1 / 3  # of those that the recall allows. A threshold with more takes very many rows to assure.
_FORECAST_MARGIN = 0.85  # A forecast counts on this share of the label's rows that the estimate has.
_WORTHWHILE_KEPT = 0.8  # More rows are asked for only if the threshold would then keep under this share of its rows.


def recall_bound(kept: Array, kept_variance: Array, dropped: Array, dropped_variance: Array, weight: Array) -> Array:
    """Return the one-sided 95% lower bound on recall at each of some thresholds.

    Args:
        kept: The summed weights of the label's checked rows that reach the threshold.
        kept_variance: The sum of their squares.
        dropped: The summed weights of those that do not.
        dropped_variance: The sum of their squares.
        weight: The greatest weight that a row below the threshold could have. It is infinite if some have no chance.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        dropped = dropped + weight
        freedom = 2 * kept**2 / kept_variance, 2 * dropped**2 / (dropped_variance + weight**2)
        odds = kept / dropped * fdtri(*freedom, RISK)
    return np.nan_to_num(odds / (1 + odds))


@dataclass(frozen=True)
class ScoredRows:
    """The checked and the skipped rows, in rising order of one label's score.

    Attributes:
        scores: [rows], the label's score, or 0 where the row's table lacks it.
        has_label: [rows], whether the gold answer has the label.
        is_skipped: [rows], whether the checker passed the row over.
        strata: [rows], each row's stratum, from 0.
        unscored: The number of rows whose table lacks the label.
        lowest: The label's rows with the lowest scores.
    """

    scores: Array
    has_label: Array
    is_skipped: Array
    strata: Array
    unscored: int = 0
    lowest: Sequence[Mistake] = ()

    @classmethod
    def collect(cls, predicted: Iterable[tuple[Case, Prediction]], label: str, text_of: Callable[[Case], str]) -> Self:
        """Read cases with their predictions, and hold 14 bytes for each."""
        scores, strata, has_label, is_skipped = array("d"), array("i"), bytearray(), bytearray()
        unscored = 0
        lowest: list[tuple[float, int, Mistake]] = []  # a heap, with the highest score on top
        for case, prediction in predicted:
            score = label_score(prediction, label)
            unscored += score is None
            scores.append(min(score, 1.0) if score and score > 0 else 0.0)
            strata.append(case.stratum.number - 1 if case.stratum else 0)
            has_label.append(label in (case.answer or ()))
            is_skipped.append(case.answer is None)
            if has_label[-1] and (len(lowest) < _LOWEST_SHOWN or scores[-1] < -lowest[0][0]):
                row = Mistake(case.line, text_of(case), case.answer, prediction.label, scores[-1])
                add = heapq.heappush if len(lowest) < _LOWEST_SHOWN else heapq.heapreplace
                add(lowest, (-scores[-1], -len(scores), row))
        order = np.lexsort((strata, scores))
        return cls(
            np.asarray(scores)[order],
            np.frombuffer(has_label, bool)[order],
            np.frombuffer(is_skipped, bool)[order],
            np.asarray(strata)[order],
            unscored,
            [row for _, _, row in sorted(lowest, reverse=True)],
        )


@dataclass(frozen=True)
class RecallAnalysis:
    """What each threshold on one label's score gives. A threshold is named by the first of the rows that it keeps.

    Attributes:
        rows: The checked and the skipped rows.
        strata: The strata by their numbers, with an empty one for each that no sheet records. Without any, the rows
            are a simple random sample.
        recall: The recall to assure.
        is_by_score: Whether the strata are ranges of these very scores.
        deleted: The number of rows that are missing from among the checked ones.
    """

    rows: ScoredRows
    strata: Sequence[Stratum]
    recall: float
    is_by_score: bool = False
    deleted: int = 0

    @cached_property
    def design(self) -> Design:
        """The design of the checked rows, which gives the estimates."""
        return Design.of(self.rows.strata[self._is_checked], self.strata)

    @cached_property
    def _whole_design(self) -> Design:
        """The design of the checked and the skipped rows, which gives the bounds."""
        present = len(self.rows.scores) / (len(self.rows.scores) + self.deleted)
        return Design.of(self.rows.strata, self.strata, present)

    @cached_property
    def _is_checked(self) -> Array:
        return ~self.rows.is_skipped

    @cached_property
    def _thresholds(self) -> Array:
        """The first row of each distinct score."""
        return np.unique(self.rows.scores, return_index=True)[1]

    @cached_property
    def _label_weights(self) -> Array:
        """[rows], how many of the file's rows of the label each stands for."""
        return self.rows.has_label * self.design.stratum_weights[self.rows.strata]

    @cached_property
    def _recalls(self) -> Array:
        """[rows], the estimated recall of the threshold at each."""
        kept = _sums_from(self._label_weights)
        return divide(kept, kept[0])

    @cached_property
    def _bounds(self) -> Array:
        """[rows], the lower bound on the recall of the threshold at each."""
        return self._bounds_with(self._whole_design.counts, slice(None))

    def _bounds_with(self, counts: Array, at: slice, kept_share: float = 1.0) -> Array:
        """Return the bounds at some rows if the strata had these [strata] counts, and the label's shares in them held.

        A skipped or deleted row counts as the label's if it is dropped, and as another's if it is kept.
        """
        rows = self.rows
        stratum_weights = np.where(counts > 0, divide(self._whole_design.sizes, counts), np.inf)
        if self.is_by_score:
            heaviest = np.maximum.accumulate(stratum_weights)[rows.strata[at]]
        else:
            heaviest = np.full_like(rows.scores[at], stratum_weights.max() if self._is_all_recorded else np.inf)
        kept = rows.has_label * self._whole_design.weights * kept_share
        dropped = (rows.has_label | rows.is_skipped) * self._whole_design.weights
        weights = stratum_weights[rows.strata]
        deleted = self.deleted * np.where(np.isfinite(heaviest), heaviest, 0)
        return recall_bound(
            _sums_from(kept)[at],
            _sums_from(kept * weights)[at],
            _sums_before(dropped)[at] + deleted,
            _sums_before(dropped * weights)[at] + divide(deleted**2, self.deleted),
            heaviest,
        )

    @property
    def _is_all_recorded(self) -> bool:
        return not self.strata or sum(stratum.rows for stratum in self.strata) == self.strata[0].corpus_rows

    @cached_property
    def _assured(self) -> int:
        """The highest threshold up to which every bound reaches the recall, or 0."""
        passed = np.logical_and.accumulate(self._bounds[self._thresholds] >= self.recall)
        return int(self._thresholds[passed].max(initial=0))

    def _highest_with(self, recall: float) -> int:
        """Return the highest threshold whose estimated recall is this or more."""
        return int(self._thresholds[self._recalls[self._thresholds] >= recall - 1e-12].max(initial=0))

    @cached_property
    def _target(self) -> int:
        """The threshold that more rows should assure."""
        return self._highest_with(1 - _TARGET_MISSES * (1 - self.recall))

    def assured(self) -> RecallCut | None:
        """Return the highest threshold whose recall is assured, unless it would keep every checked row."""
        return self._cut(self._assured) if self._assured else None

    def estimated(self) -> RecallCut | None:
        """Return the highest threshold whose estimated recall is the wanted one, if any checked row has the label."""
        return self._cut(self._highest_with(self.recall)) if self.rows.has_label.any() else None

    def curve(self) -> list[RecallCut]:
        """Return thresholds from the lowest to the highest, if any checked row has the label."""
        return list(map(self._cut, evenly_spaced(self._thresholds.tolist()))) if self.rows.has_label.any() else []

    def share(self) -> Estimate | None:
        """Estimate the share of the corpus that has the label."""
        return self._share(self.rows.has_label, np.ones_like(self.rows.has_label))

    def _share(self, hits: Array, trials: Array) -> Estimate | None:
        """Estimate a share, with an interval that allows for every skipped row being a hit, or none."""
        estimate = self.design.share(hits[self._is_checked], trials[self._is_checked])
        if estimate is None or (self._is_checked.all() and not self.deleted):
            return estimate
        assumed = hits, hits | (self.rows.is_skipped & trials)
        return widened(estimate, [self._whole_design.share(rows, trials) for rows in assumed])

    def _cut(self, first: int) -> RecallCut:
        scores = self.rows.scores
        is_kept = np.arange(len(scores)) >= first
        # A stored score is rounded, so the threshold stays a last decimal place below it.
        highest = max(round(float(scores[first]) - 10**-DECIMALS, DECIMALS + 1), 0.0)
        return RecallCut(
            min_score=shortest_between(float(scores[first - 1]), highest) if first else 0.0,
            recall=float(self._recalls[first]),
            recall_low=float(self._bounds[first]),
            precision=self._share(self.rows.has_label & is_kept, is_kept),
            kept=float(np.average(is_kept[self._is_checked], weights=self.design.weights)),
        )

    @cached_property
    def allocation(self) -> Allocation:
        """What these rows say about where to draw more, if the strata are ranges of the score."""
        design = self._whole_design
        reach = int(self.rows.strata[self._target]) + 1 if self.rows.has_label.any() else len(design.sizes)
        return Allocation(design.sizes, design.counts, float(self._label_weights.sum()), self.recall, reach)

    def more_rows(self) -> MoreRows | None:
        """Forecast the rows that would assure a threshold worth having, if there is one and the file has the rows."""
        if not self._target or self._target <= self._assured:
            return None
        cut = self._cut(self._target)
        if self._assured and cut.kept > _WORTHWHILE_KEPT * self._cut(self._assured).kept:
            return None
        counts, sizes = self._whole_design.counts, self._whole_design.sizes
        most = int((sizes - counts).sum()) if self.strata else 10**9

        def suffices(size: int) -> bool:
            grown = counts * (1 + size / counts.sum())
            if self.strata:
                grown = self.allocation.counts(size) if self.is_by_score else np.minimum(np.maximum(grown, 1), sizes)
            return self._bounds_with(grown, slice(self._target, self._target + 1), _FORECAST_MARGIN)[0] >= self.recall

        size = bisect.bisect_left(range(most + 1), True, min(most, 1), key=suffices)
        if size > most:
            return MoreRows(None, cut.min_score, cut.kept)
        unit = 10 ** max(len(str(size)) - 2, 0)
        return MoreRows(min(-(-size // unit) * unit, most), cut.min_score, cut.kept)

    def strata_counts(self) -> Iterator[StratumCounts]:
        """Give the strata that have a checked row, from the highest scores down, if they are ranges of the score."""
        for stratum in reversed(self.strata if self.is_by_score else ()):
            if (among := (self.rows.strata == stratum.number - 1) & self._is_checked).any():
                scores = self.rows.scores[among].tolist()
                found = int(self.rows.has_label[among].sum())
                yield StratumCounts(scores[0], scores[-1], stratum.rows, len(scores), found)


def _sums_from(terms: Array) -> Array:
    return terms[::-1].cumsum()[::-1]


def _sums_before(terms: Array) -> Array:
    return np.concatenate([[0], terms.cumsum()[:-1]])
