"""What `train` measured to choose between a frozen sentence encoder and a tuned one, and the rules of that choice."""

import math
from dataclasses import dataclass, field

from toolkit.scoring.certificate import Share
from toolkit.tokens import Array

# Tuning mends about a third of the mistakes at best, and makes some new ones. Below these, that is lost in chance.
_FEWEST_MISTAKES, _FEWEST_PER_LABEL = 6, 10
_DESCRIPTIONS = {"adaptive": "the frozen encoder", "contrastive": "the tuned encoder"}


@dataclass(frozen=True)
class Selection:
    """The method that a bundle on a sentence encoder was made by, and the evidence for it.

    Attributes:
        method: "adaptive" for a head on the frozen encoder, or "contrastive" where the encoder is tuned.
        reason: Why that method was taken.
        accuracy: For each method that was measured, the share of held-out examples that it answered wholly right.
        measured_by: Which examples were held out.
    """

    method: str
    reason: str
    accuracy: dict[str, Share] = field(default_factory=dict)
    measured_by: str = ""

    def lines(self) -> dict[str, str]:
        """Return its lines of the closing summary, by their headings."""
        figures = [f"{share} with {_DESCRIPTIONS[method]}" for method, share in self.accuracy.items()]
        measured = "\n".join([*figures, self.measured_by]) if figures else "too few examples to measure the accuracy"
        return {"held out": measured, "method": f"{self.method}: {self.reason}"}


def could_show_gain(mistakes: float, examples_per_label: float) -> bool:
    """Return whether a comparison could show that tuning helps, from the frozen encoder's held-out mistakes."""
    return mistakes >= _FEWEST_MISTAKES and examples_per_label >= _FEWEST_PER_LABEL


def is_better(right: Array, baseline_right: Array) -> bool:
    """Return whether a method leads by more than a standard error, from marks for the same examples: [examples]."""
    lead = int(right.sum()) - int(baseline_right.sum())
    return lead > math.sqrt((right != baseline_right).sum())
