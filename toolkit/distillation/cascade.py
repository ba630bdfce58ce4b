"""A cascade with a student as its first tier."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from toolkit.distillation.deferral import DeferralRule
from toolkit.distillation.models import Student
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tiers import Cascade, LogitCache, Outcome, Plan
from toolkit.task.template import Values
from toolkit.tokens import Array

_WIDEST_WINDOW = 32  # With a student, a shard holds at most this many times its usual rows.


@dataclass(frozen=True)
class Router:
    """What `--agreement` adds to a plan. With it, a row's answer still depends on that row alone.

    Attributes:
        known: The records of the rows that the teacher has answered already, by their keys.
        student: The student, if one is used.
        rule: Which rows the student passes on to the teacher.
        work: The teacher's work for a row, as a share of what it would be without the student.
        deferral_rate: The share of rows that the student passes on.
    """

    known: dict[bytes, bytes] = field(default_factory=dict)
    student: Student | None = None
    rule: DeferralRule | None = None
    work: float = 1.0
    deferral_rate: float = 1.0


class CertifiedRouter(NamedTuple):
    """A router, the plan that it was tested with, and the result of that test."""

    plan: Plan
    router: Router
    certificate: Certificate


def score_shortlists(
    teacher: Cascade, logit_cache: LogitCache, rule: DeferralRule, student_logits: Array, allowed: Array
) -> tuple[Array, Array]:
    """Have the teacher answer rows from their shortlists.

    Args:
        teacher: The teacher's tiers.
        logit_cache: Holds the rows.
        rule: Chooses the shortlists.
        student_logits: [rows, labels].
        allowed: Marks the logits that may be scored: [rows, labels].

    Returns:
        Each row's record, and the chance that its shortlist missed the answer.
    """
    offsets = logit_cache.offsets(teacher.plan.offsets)

    def score(wanted: Array) -> Array:
        return logit_cache.logits(teacher.plan.precision, wanted) + offsets

    gains = teacher.method.scorer.gains_from_shortlist(logit_cache.rendered)[:, None]
    shortlists, miss_probabilities = rule.shortlist(teacher.method.decision, student_logits, allowed & gains, score)
    scored = np.where(gains, shortlists, allowed)
    return teacher.resolve(logit_cache, None, scored), miss_probabilities


def _student_records(teacher: Cascade, student_logits: Array) -> Array:
    records = teacher.blank(len(student_logits), Outcome.STUDENT)
    records["logits"] = student_logits
    return records


def route(
    teacher: Cascade, logit_cache: LogitCache, rule: DeferralRule, student_logits: Array, may_defer: Array | bool = True
) -> Array:
    """Answer each row by the student, or by the teacher if the rule defers it.

    Args:
        teacher: The teacher's tiers.
        logit_cache: Holds the rows.
        rule: Decides which rows are deferred.
        student_logits: [rows, labels].
        may_defer: Marks the rows that may go to the teacher: [rows].

    Returns:
        Each row's record.
    """
    deferred = rule.defers(teacher.method.decision, student_logits) & may_defer
    allowed = logit_cache.everything & deferred[:, None]
    records, _ = score_shortlists(teacher, logit_cache, rule, np.nan_to_num(student_logits), allowed)
    return np.where(deferred, records, _student_records(teacher, student_logits))


class StudentCascade(Cascade):
    """The teacher's tiers, with a router before them.

    Args:
        teacher: The teacher's tiers.
        router: The student, its deferral rule and the known answers.
    """

    names_tiers = True

    def __init__(self, teacher: Cascade, router: Router) -> None:
        super().__init__(teacher.method, teacher.plan, teacher.backend)
        self.router = router
        self._known = router.known
        self.fast = teacher.fast
        self.speedup = 1 / max(router.work, 1 / _WIDEST_WINDOW)
        self.deferral_rate = router.deferral_rate

    def answer(self, rows: dict[bytes, Values], rank: int, on_batch: Callable[[float], object]) -> Array:
        """Return the rows' records. Only the deferred rows are rendered for the teacher."""
        student = self.router.student
        rule = self.router.rule
        if student is None or rule is None:
            return super().answer(rows, rank, on_batch)
        student_logits = student.logits(list(rows.values()))
        records = _student_records(self, student_logits)
        deferred = rule.defers(self.method.decision, student_logits)
        if deferred.any():
            logit_cache = self.logit_cache(dict(compress(rows.items(), deferred)), rank)
            records[deferred] = route(self, logit_cache, rule, student_logits[deferred])
        on_batch(1)
        return records
