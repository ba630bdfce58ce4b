"""Count how often whole cascades differ from fp32, on a sample that had no part in making them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from toolkit.distillation.active_learning import PASSES_AT_ONCE
from toolkit.distillation.cascade import Router, judged
from toolkit.scoring.tiers import Cascade, Outcome
from toolkit.task.template import Unusable, Values, row_key
from toolkit.tokens import Array


class RowSource(Protocol):
    """The rows that the promise is about."""

    @property
    def size(self) -> int: ...
    @property
    def finished(self) -> int:
        """So many of the first are in the output already."""

    @property
    def guessed(self) -> bool:
        """Whether a student answered some of those."""

    @property
    def usable(self) -> float:
        """About what share of the rows has a text to label."""

    def rows(self, places: Array) -> Iterable[Values | Unusable]:
        """The rows at these places, which ascend."""

    def labels(self, places: Array) -> Iterable[Any]:
        """The labels that the output holds for these finished rows."""


class RouterCandidate(NamedTuple):
    """A shortcut, and the levels to try it at, strictest first. Without a student, the level is unused."""

    router: Router
    levels: Sequence[float] = (0.0,)

    def at(self, number: int) -> Router:
        return replace(self.router, rule=self.router.rule and self.router.rule.at(self.levels[number]))


@dataclass(frozen=True)
class SampleResults:
    wrong: list[Array]  # for each candidate: levels by rows
    work: list[Array]  # for each candidate and level: the share of a row's labels that the model scored
    classes: Array  # rows by classes, of fp32's answers
    known: dict[bytes, bytes]  # fp32's records
    finished: int = 0  # So many of the first rows are in the output already.


class CertificationSample:
    """Distinct places, drawn uniformly from the whole corpus, taught and finished rows included."""

    def __init__(self, model: Cascade, population: RowSource, size: int, random: np.random.Generator) -> None:
        self._model, self._population, self._random, self._places = model, population, random, np.zeros(0, int)
        self._exact: dict[bytes, bytes] = {}
        self.size = 0
        self.grow(size)

    def grow(self, size: int) -> None:
        """Draw on until it holds `size` usable rows, or a few more."""
        population, drawn = self._population, self._places
        spare = 2 + size / 200 + 3 * math.sqrt(size * (1 - population.usable))
        count = min(math.ceil((size + spare) / population.usable), population.size)
        ranks = self._random.choice(population.size - len(drawn), max(count - len(drawn), 0), replace=False)
        # Those are ranks among the places that are not yet drawn.
        self._places = np.union1d(drawn, ranks + np.searchsorted(drawn - np.arange(len(drawn)), ranks, side="right"))
        self.size, self.is_whole = max(self.size, size), len(self._places) == population.size

    def compare(self, candidates: Sequence[RouterCandidate], advance: Callable[[float], object]) -> SampleResults:
        population, places = self._population, self._places
        finished = places[places < population.finished]
        written = dict(zip(finished.tolist(), population.labels(finished), strict=True))
        usable = (pair for pair in zip(places.tolist(), population.rows(places), strict=True) if type(pair[1]) is tuple)
        chunks, done = [], 0
        while chunk := list(islice(usable, int(PASSES_AT_ONCE / self._model.method.scorer.cost / 4) + 1)):
            chunks.append(self._compare(chunk, written, candidates, advance))
            done += sum(place in written for place, _ in chunk)
        if not chunks:
            nothing = [np.zeros((len(own.levels), 0), bool) for own in candidates]
            return SampleResults(nothing, [np.ones(len(own)) for own in nothing], np.zeros((0, 0), bool), {})
        classes, wrong, work = zip(*chunks, strict=True)
        return SampleResults(
            [np.hstack(own) for own in zip(*wrong, strict=True)],
            [own.sum(axis=1) / max(own.shape[1], 1) for own in map(np.hstack, zip(*work, strict=True))],
            np.vstack(classes),
            self._exact,
            done,
        )

    def _compare(
        self,
        chunk: list[tuple[int, Any]],
        written: dict[int, Any],
        candidates: Sequence[RouterCandidate],
        advance: Callable[[float], object],
    ) -> tuple[Array, list[Array], list[Array]]:
        model, decision = self._model, self._model.method.decision
        keys = [row_key(values) for _, values in chunk]
        rows = dict(zip(keys, (values for _, values in chunk), strict=True))
        numbers = {key: at for at, key in enumerate(rows)}
        owners, logit_cache = np.array([numbers[key] for key in keys]), model.logit_cache(rows)
        if new := {key: values for key, values in rows.items() if key not in self._exact}:
            exact, own = model.under(model.plan.exact("")), logit_cache if new == rows else model.logit_cache(new)
            self._exact |= model.by_key(list(new), exact.resolve(own, lambda share: advance(share * len(new))))
        truth = np.frombuffer(b"".join([self._exact[key] for key in keys]), model.record)
        labels = [answer.label for answer in decision.predictions(truth["logits"])]
        done = np.array([place in written for place, _ in chunk])
        miswritten = np.array(
            [written.get(place, label) != label for (place, _), label in zip(chunk, labels, strict=True)]
        )

        def differs(records: Array) -> Array:
            failed, expected = (own["outcome"] > Outcome.EXACT for own in (records[owners], truth))
            other = (decision.difference(records["logits"][owners], truth["logits"]) > 0) | (failed != expected)
            return np.where(done, miswritten & ~expected, other)

        wrong, work = [], []
        for candidate in candidates:
            known, student = candidate.router.known, candidate.router.student
            fresh = np.array([key not in known for key in rows])
            stored = np.frombuffer(b"".join([known[key] for key in rows if key in known]), model.record)
            guesses, levels = student.logits(list(rows.values())) if student else None, []
            for number in range(len(candidate.levels)):
                if (rule := candidate.at(number).rule) is None or guesses is None:
                    levels.append(model.resolve(logit_cache, None, logit_cache.everything & fresh[:, None]))
                else:
                    levels.append(judged(model, logit_cache, rule, guesses, fresh))
                levels[-1][~fresh] = stored
            wrong.append(np.array(list(map(differs, levels))))
            work.append(np.array([model.share_scored(records[fresh]) for records in levels]).reshape(len(levels), -1))
        return decision.classes(truth["logits"]) & (truth["outcome"] <= Outcome.EXACT)[:, None], wrong, work
