"""What a student is expected to save, and how large a sample its certificate is worth.

Work is counted in rows of a default run. A forecast only steers: where it is wrong, time is lost and the promise holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from toolkit.distillation.active_learning import ActiveLearningPool
from toolkit.distillation.deferral import DeferralRule
from toolkit.scoring.certificate import RISK
from toolkit.tokens import Array

THRESHOLDS = np.geomspace(2e-4, 0.5, 40)  # the deferral thresholds that are tried, strictest first
DEFAULT_FAST_RATE = 0.001  # the share of rows that the fast tier is expected to get wrong
FAST_ERRORS = 2  # the errors allowed in a test of the fast tier alone
_ALLOWED_ERRORS = np.unique(np.geomspace(1, 500, 40).round()) - 1
_CAUTION = 3  # The first threshold that is tested should pass even with this many times the forecast errors.


def fast_rate(error_budget: float) -> float:
    """Return the fast tier's expected error rate. It is lower for a small budget, where more rows are rerun."""
    return min(DEFAULT_FAST_RATE, error_budget / 10)


def sample_for(errors: Array | int, error_budget: float, risk: float) -> Array:
    """Return the smallest sample in which so many errors still show that the error rate is within the budget."""
    return np.ceil(special.bdtrin(errors, risk, error_budget) + 1e-6).astype(int)


def passes(errors: Array | int, rows: int, error_budget: float, risk: float) -> Array:
    """Return whether so many errors pass the exact binomial test. Drawing without replacement only makes it safer."""
    return (special.bdtr(errors, rows, error_budget) <= risk) & (errors <= rows * error_budget - 1)


def fast_tier_sample(error_budget: float) -> int:
    """Return the size of a sample on which the fast tier alone is very likely to pass."""
    return int(sample_for(FAST_ERRORS, error_budget, RISK))


@dataclass(frozen=True)
class Forecast:
    """What is expected of a student, in shares of the whole corpus.

    Attributes:
        errors: The rows that will differ from fp32's, for each of `THRESHOLDS`.
        work: The work that remains, for each of `THRESHOLDS`.
        unanswered: The rows that the teacher has not answered yet.
    """

    errors: Array
    work: Array
    unanswered: float

    @classmethod
    def of(
        cls,
        pool: ActiveLearningPool,
        rule: DeferralRule,
        student_logits: Array,
        rows: int,
        student_work: float,
        fast_error_rate: float,
    ) -> "Forecast":
        """Replay every threshold on the held-out rows.

        Args:
            pool: Holds the teacher's answers.
            rule: The student's deferral rule.
            student_logits: The student's logits for the held-out rows: [rows, labels].
            rows: The number of rows in the corpus.
            student_work: What a row costs the student.
            fast_error_rate: The share of rows that the teacher's fast tier gets wrong.
        """
        decision = pool.teacher.method.decision
        teacher_logits = pool.teacher_logits(pool.held_out)
        weights = _held_out_weights(pool, rule, rows)
        student_errors = rule.error_probabilities(decision, student_logits).sum(axis=1)
        errors = []
        work = []
        for tried in map(rule.with_threshold, THRESHOLDS):
            deferred = tried.defers(decision, student_logits)
            allowed = np.repeat(deferred[:, None], teacher_logits.shape[1], axis=1)
            scored, misses = tried.shortlist(decision, student_logits, allowed, lambda _: teacher_logits)
            errors.append(weights @ np.where(deferred, misses + fast_error_rate, student_errors).clip(max=1))
            work.append(weights @ (scored.mean(axis=1) + student_work))
        answered_errors = np.where(pool.answered, pool.miss_probabilities.clip(max=1) + fast_error_rate, 0)
        spent = pool.copies @ answered_errors / rows
        return cls(np.maximum.accumulate(errors) + spent, np.minimum.accumulate(work), float(weights.sum()))


def _held_out_weights(pool: ActiveLearningPool, rule: DeferralRule, rows: int) -> Array:
    """Return the share of the corpus that each held-out row stands for.

    Active learning takes the hardest rows out of the pool, so the rest are easier than the held-out rows. Each of the
    rest is therefore counted with the held-out row that is as hard. Rows outside the pool are shared evenly.
    """
    scores = rule.with_threshold(0.1).deferral_scores(pool.teacher.method.decision, pool.student_logits)
    held_out_scores = scores[pool.held_out]
    count = len(held_out_scores)
    order = np.argsort(held_out_scores, kind="stable")
    nearest = order[np.searchsorted(held_out_scores[order], scores[~pool.answered]).clip(max=count - 1)]
    outside = max(rows - int(pool.copies.sum()), 0)
    return (np.bincount(nearest, pool.copies[~pool.answered], count) + outside / count) / rows


class SampleDesign(NamedTuple):
    """How a student will be tested. Designs are ordered by their work.

    Attributes:
        work: The expected work of the sample and all the rows after it.
        size: The rows in the sample.
        first: The index in `THRESHOLDS` at which testing begins.
        likely: The index of the loosest threshold that is likely to pass.
    """

    work: float
    size: int
    first: int
    likely: int


def design_sample(forecast: Forecast, error_budget: float, risk: float, rows: int, exact_work: float) -> SampleDesign:
    """Find the sample size for which the work is least. A larger sample costs more, and lets a looser threshold pass.

    Args:
        forecast: What is expected of the student.
        error_budget: The share of rows that may differ from fp32's.
        risk: The chance of passing wrongly that this test may take.
        rows: The number of rows in the corpus.
        exact_work: What a row costs in fp32.
    """
    designs = []
    for errors, size in zip(_ALLOWED_ERRORS, sample_for(_ALLOWED_ERRORS, error_budget, risk).tolist(), strict=True):
        pass_chances = special.bdtr(errors, size, forecast.errors.clip(max=1))
        is_safe = special.bdtr(errors, size, (_CAUTION * forecast.errors).clip(max=1)) > 0.9
        is_safe |= forecast.errors <= 1.2 * forecast.errors[0]  # Stricter ones are no safer, and cost more to test.
        first = max(int(is_safe.sum()) - 1, 0)
        likely = max(int((pass_chances > 0.5).sum()) - 1, 0)
        saved = pass_chances[first:] @ -np.diff(forecast.work[first:], prepend=forecast.unanswered)
        work = size * (exact_work + forecast.work[first]) + max(rows - size, 0) * (forecast.unanswered - saved)
        designs.append(SampleDesign(work, size, first, likely))
    return min(designs)
