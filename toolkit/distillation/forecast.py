"""What a student is expected to save, and how large a sample its certificate is worth.

Work is counted in rows of a default run. A forecast only steers: where it is wrong, time is lost and the promise holds.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from toolkit.distillation.active_learning import ActiveLearningPool
from toolkit.distillation.deferral import DeferralRule
from toolkit.scoring.certificate import RISK
from toolkit.tokens import Array

LEVELS = np.geomspace(2e-4, 0.5, 40)  # strictest first
DEFAULT_FAST_RATE = 0.001
FAST_ERRORS = 2  # allowed in testing the fast tier alone
_ALLOWED_ERRORS = np.unique(np.geomspace(1, 500, 40).round()) - 1
_CAUTION = 3  # The first level that is tested should pass even with so many times the errors forecast.


def fast_rate(error_budget: float) -> float:
    """The share of rows that the fast tier is expected to get wrong. For a high target, its threshold is raised."""
    return min(DEFAULT_FAST_RATE, error_budget / 10)


def sample_for(errors: Array | int, error_budget: float, risk: float) -> Array:
    """The smallest sample in which so many errors still show that the rate is within the allowance."""
    return np.ceil(special.bdtrin(errors, risk, error_budget) + 1e-6).astype(int)


def passes(errors: Array | int, rows: int, error_budget: float, risk: float) -> Array:
    """The exact binomial test. Drawing without replacement only makes it safer."""
    return (special.bdtr(errors, rows, error_budget) <= risk) & (errors <= rows * error_budget - 1)


def plain_sample(error_budget: float) -> int:
    """A sample on which the fast tier alone is very likely to pass."""
    return int(sample_for(FAST_ERRORS, error_budget, RISK))


@dataclass(frozen=True)
class Forecast:
    """For each level, as shares of the whole corpus."""

    errors: Array
    work: Array  # that remains
    unanswered: float

    @classmethod
    def of(
        cls,
        lessons: ActiveLearningPool,
        rule: DeferralRule,
        guesses: Array,
        rows: int,
        student_work: float,
        fast: float,
    ) -> "Forecast":
        """`guesses` are a student's for the held-out rows, each of which stands for the open rows most like it."""
        decision, logits = lessons.teacher.method.decision, lessons.logits(lessons.held)
        weights, doubt = _standing_for(lessons, rule, rows), rule.doubts(decision, guesses).sum(axis=1)
        errors, work = [], []
        for own in map(rule.at, LEVELS):
            deferred = own.defers(decision, guesses)
            allowed = np.repeat(deferred[:, None], logits.shape[1], axis=1)
            scored, left = own.shortlist(decision, guesses, allowed, lambda _: logits)
            errors.append(weights @ np.where(deferred, left + fast, doubt).clip(max=1))
            work.append(weights @ (scored.mean(axis=1) + student_work))
        spent = lessons.copies @ np.where(lessons.answered, lessons.doubt.clip(max=1) + fast, 0) / rows
        return cls(np.maximum.accumulate(errors) + spent, np.minimum.accumulate(work), float(weights.sum()))


def _standing_for(lessons: ActiveLearningPool, rule: DeferralRule, rows: int) -> Array:
    """Teaching takes the hardest rows out of the pool, so what is left of it is easier than the held-out rows."""
    alarm = partial(rule.at(0.1).alarm, lessons.teacher.method.decision)
    held, left = alarm(lessons.guesses[lessons.held]), ~lessons.answered
    order = np.argsort(held, kind="stable")
    nearest = order[np.searchsorted(held[order], alarm(lessons.guesses[left])).clip(max=len(held) - 1)]
    outside = max(rows - lessons.copies.sum(), 0)
    return (np.bincount(nearest, lessons.copies[left], len(held)) + outside / len(held)) / rows


class SampleDesign(NamedTuple):
    """A certificate's design, and what is expected of it."""

    work: float  # of the sample and all the rows after it
    size: int
    first: int  # among the levels
    likely: int


def design(forecast: Forecast, error_budget: float, risk: float, rows: int, exact_work: float) -> SampleDesign:
    """The sample size for which the work is least. A larger one costs more, and lets a bolder level pass."""
    trials = []
    for errors, size in zip(_ALLOWED_ERRORS, sample_for(_ALLOWED_ERRORS, error_budget, risk).tolist(), strict=True):
        chances = special.bdtr(errors, size, forecast.errors.clip(max=1))
        safe = special.bdtr(errors, size, (_CAUTION * forecast.errors).clip(max=1)) > 0.9
        safe |= forecast.errors <= 1.2 * forecast.errors[0]  # The stricter ones are no safer, and cost more to test.
        first, likely = (max(int(own.sum()) - 1, 0) for own in (safe, chances > 0.5))
        saved = chances[first:] @ -np.diff(forecast.work[first:], prepend=forecast.unanswered)
        work = size * (exact_work + forecast.work[first]) + max(rows - size, 0) * (forecast.unanswered - saved)
        trials.append(SampleDesign(work, size, first, likely))
    return min(trials)
