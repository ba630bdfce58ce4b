"""A run's frozen choices. Under one plan, a row's answer depends on that row alone."""

import math

import msgspec
from msgspec.structs import replace

from toolkit.runtime.export import Precision

_TIGHTENINGS = 2
_FALSE_ALARM = 1e-3


class Plan(msgspec.Struct, frozen=True):
    offsets: list[float]  # added to the labels' logits: calibration and prior (for each template of `template_by`)
    precision: Precision = "fp32"  # of the first tier
    threshold: float = 0.0  # Margins below it go on to fp32.
    reason: str = ""  # why there is no fast tier
    tightened: int = 0
    made_for: str = ""  # a digest of the model, task and minimum score
    truncates: bool = False  # whatever the task says: the run was begun by a release that had no windows

    def exact(self, reason: str) -> "Plan":
        return replace(self, precision="fp32", threshold=0.0, reason=reason)

    def stricter(self) -> "Plan":
        plan = replace(self, threshold=3 * self.threshold, tightened=self.tightened + 1)
        hopeless = self.tightened >= _TIGHTENINGS or not self.threshold
        return plan.exact(f"{self.precision} fell short in the audit") if hopeless else plan


class Audit(msgspec.Struct, frozen=True):
    """How the rows that were run both ways compare."""

    rows: int = 0
    difference: float = 0.0  # summed over those rows

    def add(self, difference: float, rows: int = 1) -> "Audit":
        return Audit(self.rows + rows, self.difference + difference)

    def falls_short(self, allowance: float) -> bool:
        """Whether a mean this far above the allowance is no longer bad luck, by the Chernoff bound."""
        mean = min(self.difference / max(self.rows, 1), 1 - 1e-9)
        if mean <= allowance:
            return False
        divergence = mean * math.log(mean / allowance) + (1 - mean) * math.log((1 - mean) / (1 - allowance))
        return self.rows * divergence > -math.log(_FALSE_ALARM)
