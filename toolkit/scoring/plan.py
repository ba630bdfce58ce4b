"""A run's frozen choices, and the audit that changes them. Under one plan, a row's answer depends on the row alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from toolkit.runtime.export import Precision

_TIGHTENINGS = 2
_FALSE_ALARM = 1e-3
_FIRST_AUDIT_SHARE = 0.01
_AUDIT_SHARE_STEP = 4  # The share is divided by this after each test that the plan passes, down to the least.
_LEAST_AUDIT_SHARE = _FIRST_AUDIT_SHARE / _AUDIT_SHARE_STEP**2
_ROWS_TO_PASS = 2000
_REMEMBERED_TEXTS = 2000


class Plan(msgspec.Struct, frozen=True):
    """What was fitted to a corpus before any row was labelled. `Labeler.fit` gives one."""

    offsets: list[float]  # added to the labels' logits: calibration and prior (for each template of `template_by`)
    precision: Precision = "fp32"  # of the first tier
    threshold: float = 0.0  # A row with a margin below this is run again in fp32.
    reason: str = ""  # why there is no fast tier
    tightened: int = 0  # how often the audit has failed
    made_for: str = ""  # a digest of the model, task and minimum score
    audit_share: float = _FIRST_AUDIT_SHARE  # of the texts, which are run in fp32 too

    def exact(self, reason: str) -> "Plan":
        """Return the plan with fp32 as its only tier."""
        return replace(self, precision="fp32", threshold=0.0, reason=reason)

    def stricter(self) -> "Plan":
        """Return the plan that follows a failed audit: with a higher threshold, and at last in fp32."""
        plan = replace(self, threshold=3 * self.threshold, tightened=self.tightened + 1, audit_share=_FIRST_AUDIT_SHARE)
        hopeless = self.tightened >= _TIGHTENINGS or not self.threshold
        return plan.exact(f"{self.precision} fell short in the audit") if hopeless else plan


class Audit(msgspec.Struct, frozen=True):
    """How the texts that were run both by the plan and in fp32 compare."""

    rows: int = 0
    difference: float = 0.0  # summed over those rows

    def add(self, difference: float) -> "Audit":
        """Return the audit with one more row."""
        return Audit(self.rows + 1, self.difference + difference)

    def falls_short(self, allowance: float) -> bool:
        """Whether a mean this far above the allowance is no longer bad luck, by the Chernoff bound."""
        mean = min(self.difference / max(self.rows, 1), 1 - 1e-9)
        if mean <= allowance:
            return False
        divergence = mean * math.log(mean / allowance) + (1 - mean) * math.log((1 - mean) / (1 - allowance))
        return self.rows * divergence > -math.log(_FALSE_ALARM)


class AuditedRow(NamedTuple):
    """A row that was run both by the plan and in fp32."""

    position: int  # among the rows that were predicted together
    key: str  # a hash of its texts
    difference: float


class AuditState(msgspec.Struct, frozen=True):
    """The plan in force, and the evidence about it. It depends on the rows' order, and not on how they are grouped."""

    plan: Plan
    test: Audit = Audit()  # since the plan last passed or failed
    total: Audit = Audit()
    seen: tuple[str, ...] = ()  # the keys of the latest audited texts, whose repeats are no new evidence

    def review(self, audited: Iterable[AuditedRow], allowance: float) -> tuple["AuditState", int | None]:
        """Take audited rows into account in order, up to the first one that changes the plan.

        A plan that fails becomes stricter. One that passes is audited on fewer rows, and a new test begins.

        Args:
            audited: Rows that were predicted together under `plan`.
            allowance: The mean difference from fp32 that is promised.

        Returns:
            The new state, and after how many of the rows its plan applies. That is None if the plan is the same.
        """
        plan, test, total = self.plan, self.test, self.total
        seen = dict.fromkeys(self.seen)
        changed_after = None
        for position, key, difference in audited:
            if key in seen:
                continue
            seen[key] = None
            if len(seen) > _REMEMBERED_TEXTS:
                del seen[next(iter(seen))]
            test = test.add(difference)
            total = total.add(difference)
            if difference and test.falls_short(allowance):
                plan = plan.stricter()
                test = Audit()
                seen = {}
            elif test.rows >= _ROWS_TO_PASS and test.difference <= allowance * test.rows:
                plan = replace(plan, audit_share=max(plan.audit_share / _AUDIT_SHARE_STEP, _LEAST_AUDIT_SHARE))
                test = Audit()
            if plan is not self.plan and plan != self.plan:
                changed_after = position + 1
                break
        return AuditState(plan, test, total, tuple(seen)), changed_after
