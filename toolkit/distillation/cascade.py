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

_WIDEST_WINDOW = 32


@dataclass(frozen=True)
class Router:
    """What `--agreement` adds to a plan. With it, a row's answer still depends on that row alone."""

    known: dict[bytes, bytes] = field(default_factory=dict)  # the records of rows that the model has answered
    student: Student | None = None
    rule: DeferralRule | None = None
    work: float = 1.0  # the model's for a row, as a share of what it would be without the student
    deferral_rate: float = 1.0  # the share of rows that the student passes on


class CertifiedRouter(NamedTuple):
    plan: Plan
    router: Router
    certificate: Certificate


def deferral_rate(
    model: Cascade, logit_cache: LogitCache, rule: DeferralRule, guesses: Array, allowed: Array
) -> tuple[Array, Array]:
    """The model's records for rows that a student passes on, and the doubt that their shortlists leave."""
    offsets, precision = logit_cache.offsets(model.plan.offsets), model.plan.precision
    scored, doubt = rule.shortlist(
        model.method.decision, guesses, allowed, lambda wanted: logit_cache.logits(precision, wanted) + offsets
    )
    return model.resolve(logit_cache, None, scored), doubt


def _guessed(model: Cascade, guesses: Array) -> Array:
    records = model.blank(len(guesses), Outcome.STUDENT)
    records["logits"] = guesses
    return records


def judged(
    model: Cascade, logit_cache: LogitCache, rule: DeferralRule, guesses: Array, open_rows: Array | bool = True
) -> Array:
    """Each row's record, from the student or from the model."""
    deferred = rule.defers(model.method.decision, guesses) & open_rows
    records, _ = deferral_rate(
        model, logit_cache, rule, np.nan_to_num(guesses), logit_cache.everything & deferred[:, None]
    )
    return np.where(deferred, records, _guessed(model, guesses))


class StudentCascade(Cascade):
    names_tiers = True

    def __init__(self, model: Cascade, router: Router) -> None:
        super().__init__(model.method, model.plan, model.backend)
        self.router, self._known, self.fast = router, router.known, model.fast
        self.speedup, self.deferral_rate = 1 / max(router.work, 1 / _WIDEST_WINDOW), router.deferral_rate

    def answer(self, rows: dict[bytes, Values], rank: int, on_batch: Callable[[float], object]) -> Array:
        student, rule = self.router.student, self.router.rule
        if student is None or rule is None:
            return super().answer(rows, rank, on_batch)
        guesses = student.logits(list(rows.values()))
        records, deferred = _guessed(self, guesses), rule.defers(self.method.decision, guesses)
        if deferred.any():
            logit_cache = self.logit_cache(dict(compress(rows.items(), deferred)), rank)
            records[deferred] = judged(self, logit_cache, rule, guesses[deferred])
        on_batch(1)
        return records
