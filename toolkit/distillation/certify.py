"""Count how often routers differ from fp32, on a sample that had no part in making them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from toolkit.distillation.active_learning import PASSES_AT_ONCE
from toolkit.distillation.cascade import Router, route
from toolkit.reporting import Advance
from toolkit.scoring.tiers import Cascade, LogitCache, Outcome
from toolkit.task.template import Unusable, Values, row_key
from toolkit.tokens import Array


class RowSource(Protocol):
    """The rows that the promise is about."""

    @property
    def size(self) -> int:
        """The number of rows."""

    @property
    def finished(self) -> int:
        """How many of the first rows are in the output already."""

    @property
    def guessed(self) -> bool:
        """Whether a student answered some of the finished rows."""

    @property
    def usable(self) -> float:
        """About what share of the rows has a text to label."""

    def rows(self, positions: Array) -> Iterable[Values | Unusable]:
        """Return the rows at these ascending positions."""

    def labels(self, positions: Array) -> Iterable[Any]:
        """Return the labels that the output holds for the finished rows at these positions."""


class RouterCandidate(NamedTuple):
    """A router, and the thresholds to try it at, strictest first. Without a student, the threshold is unused."""

    router: Router
    thresholds: Sequence[float] = (0.0,)

    def at(self, index: int) -> Router:
        """Return the router with one of the thresholds."""
        if self.router.rule is None:
            return self.router
        return replace(self.router, rule=self.router.rule.with_threshold(self.thresholds[index]))


@dataclass(frozen=True)
class SampleResults:
    """How some candidates did on a sample.

    Attributes:
        wrong: For each candidate, marks the answers that differ from fp32's: [thresholds, rows].
        work: For each candidate, the mean share of a row's labels that the teacher scored: [thresholds].
        classes: The classes of fp32's answers: [rows, classes].
        known: fp32's records, by their rows' keys.
        finished: How many of the sample's first rows are in the output already.
    """

    wrong: list[Array]
    work: list[Array]
    classes: Array
    known: dict[bytes, bytes]
    finished: int = 0


class CertificationSample:
    """Distinct positions, drawn uniformly from the whole corpus, its training rows and finished rows included.

    Args:
        teacher: The teacher's tiers.
        population: The corpus.
        size: The number of usable rows to draw.
        random: Draws the positions.

    Attributes:
        size: The number of usable rows that were asked for.
        is_whole: Whether the sample is the whole corpus.
    """

    def __init__(self, teacher: Cascade, population: RowSource, size: int, random: np.random.Generator) -> None:
        self._teacher = teacher
        self._population = population
        self._random = random
        self._positions = np.zeros(0, int)
        self._exact_records: dict[bytes, bytes] = {}
        self.size = 0
        self.grow(size)

    def grow(self, size: int) -> None:
        """Draw more positions, until the sample holds `size` usable rows or a few more."""
        population = self._population
        drawn = self._positions
        spare = 2 + size / 200 + 3 * math.sqrt(size * (1 - population.usable))
        count = min(math.ceil((size + spare) / population.usable), population.size)
        # These are ranks among the positions that are not yet drawn.
        ranks = self._random.choice(population.size - len(drawn), max(count - len(drawn), 0), replace=False)
        self._positions = np.union1d(drawn, ranks + np.searchsorted(drawn - np.arange(len(drawn)), ranks, side="right"))
        self.size = max(self.size, size)
        self.is_whole = len(self._positions) == population.size

    def compare(self, candidates: Sequence[RouterCandidate], advance: Advance) -> SampleResults:
        """Run the sample in fp32, and through each candidate at each of its thresholds.

        A finished row is judged by the label that the output holds for it.

        Args:
            candidates: The routers to test.
            advance: Hears of the rows that are run in fp32.
        """
        finished = self._positions[self._positions < self._population.finished]
        written = dict(zip(finished.tolist(), self._population.labels(finished), strict=True))
        rows = zip(self._positions.tolist(), self._population.rows(self._positions), strict=True)
        usable = ((position, values) for position, values in rows if isinstance(values, tuple))
        chunk_size = int(PASSES_AT_ONCE / self._teacher.method.scorer.cost / 4) + 1
        chunk_results = []
        finished_count = 0
        while chunk := dict(islice(usable, chunk_size)):
            chunk_results.append(self._compare_chunk(chunk, written, candidates, advance))
            finished_count += len(chunk.keys() & written.keys())
        if not chunk_results:
            counts = [len(candidate.thresholds) for candidate in candidates]
            no_rows = [np.zeros((count, 0), bool) for count in counts]
            return SampleResults(no_rows, [np.ones(count) for count in counts], np.zeros((0, 0), bool), {})
        classes, wrong, work = zip(*chunk_results, strict=True)
        row_work = [np.hstack(chunks) for chunks in zip(*work, strict=True)]
        return SampleResults(
            wrong=[np.hstack(chunks) for chunks in zip(*wrong, strict=True)],
            work=[shares.sum(axis=1) / max(shares.shape[1], 1) for shares in row_work],
            classes=np.vstack(classes),
            known=self._exact_records,
            finished=finished_count,
        )

    def _compare_chunk(
        self, chunk: dict[int, Values], written: dict[int, Any], candidates: Sequence[RouterCandidate], advance: Advance
    ) -> tuple[Array, list[Array], list[Array]]:
        """Return fp32's classes, and for each candidate its errors and its work, each as [thresholds, rows]."""
        teacher = self._teacher
        decision = teacher.method.decision
        keys = list(map(row_key, chunk.values()))
        distinct = dict(zip(keys, chunk.values(), strict=True))
        index_of_key = {key: index for index, key in enumerate(distinct)}
        distinct_index = np.array([index_of_key[key] for key in keys])
        logit_cache = teacher.logit_cache(distinct)

        self._run_exact(distinct, logit_cache, advance)
        exact = np.frombuffer(b"".join([self._exact_records[key] for key in keys]), teacher.record)
        exact_failed = exact["outcome"] > Outcome.EXACT
        exact_labels = [prediction.label for prediction in decision.predictions(exact["logits"])]
        is_finished = np.array([position in written for position in chunk])
        is_miswritten = np.array(
            [written.get(position, label) != label for position, label in zip(chunk, exact_labels, strict=True)]
        )

        def differs(distinct_records: Array) -> Array:
            records = distinct_records[distinct_index]
            other_answer = decision.difference(records["logits"], exact["logits"]) > 0
            other_outcome = (records["outcome"] > Outcome.EXACT) != exact_failed
            return np.where(is_finished, is_miswritten & ~exact_failed, other_answer | other_outcome)

        wrong = []
        work = []
        for candidate in candidates:
            is_new = np.array([key not in candidate.router.known for key in distinct])
            by_threshold = self._run_candidate(candidate, distinct, is_new, logit_cache)
            wrong.append(np.array([differs(records) for records in by_threshold]))
            shares = np.array([teacher.share_scored(records[is_new]) for records in by_threshold])
            work.append(shares.reshape(len(by_threshold), -1))
        return decision.classes(exact["logits"]) & ~exact_failed[:, None], wrong, work

    def _run_exact(self, rows: dict[bytes, Values], logit_cache: LogitCache, advance: Advance) -> None:
        """Add fp32's records for those of the rows that have none yet."""
        teacher = self._teacher
        new = {key: values for key, values in rows.items() if key not in self._exact_records}
        if not new:
            return
        if len(new) < len(rows):
            logit_cache = teacher.logit_cache(new)
        records = teacher.under(teacher.plan.exact("")).resolve(logit_cache, lambda share: advance(share * len(new)))
        self._exact_records |= teacher.by_key(list(new), records)

    def _run_candidate(
        self, candidate: RouterCandidate, rows: dict[bytes, Values], is_new: Array, logit_cache: LogitCache
    ) -> list[Array]:
        """Return the rows' records at each threshold. The rows that are not new keep the router's known records."""
        teacher = self._teacher
        router = candidate.router
        known = np.frombuffer(b"".join([router.known[key] for key in rows if key in router.known]), teacher.record)
        student_logits = router.student.logits(list(rows.values())) if router.student else None
        by_threshold = []
        for index in range(len(candidate.thresholds)):
            rule = candidate.at(index).rule
            if rule is None or student_logits is None:
                records = teacher.resolve(logit_cache, None, logit_cache.everything & is_new[:, None])
            else:
                records = route(teacher, logit_cache, rule, student_logits, is_new)
            records[~is_new] = known
            by_threshold.append(records)
        return by_threshold
