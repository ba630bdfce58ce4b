"""What a run under `--agreement` promises, and what its sample showed."""

import math
from collections.abc import Sequence

import msgspec

from toolkit.tokens import Array

RISK = 0.05  # that the promise is broken
_CLASSES_SHOWN = 12


class Share(msgspec.Struct, frozen=True):
    """Rows that got the same answer, with an exact 95% interval."""

    same: int
    rows: int
    low: float
    high: float

    @classmethod
    def of(cls, agrees: Array) -> "Share":
        """Count the rows marked in `agrees`, [rows], and give the Clopper-Pearson interval of their share."""
        from scipy.special import betaincinv

        same = int(agrees.sum())
        other = int((~agrees).sum())
        low = betaincinv(same, other + 1, RISK / 2) if same else 0
        high = betaincinv(same + 1, other, 1 - RISK / 2) if other else 1
        return cls(same, same + other, float(low), float(high))

    @property
    def value(self) -> float:
        """The share itself, or NaN if there are no rows."""
        return self.same / self.rows if self.rows else math.nan

    def __str__(self) -> str:
        return f"{self.value:.1%} of {self.rows:,} rows ({self.low:.1%} to {self.high:.1%})"


def by_class(agrees: Array, classes: Array, names: Sequence[str]) -> dict[str, Share]:
    """Measure the agreement within each class.

    Args:
        agrees: Marks the rows that got the same answer: [rows].
        classes: What `Decision.classes` gives for the same rows: [rows, classes].
        names: The decision's names.

    Returns:
        The share for each class that has rows.
    """
    columns = zip([*names, "no label"], classes.T, strict=False)
    return {name: Share.of(agrees[rows]) for name, rows in columns if rows.any()}


def worst_classes(classes: dict[str, Share]) -> str:
    """Return a line for each of the classes with the lowest agreement."""
    ranked = sorted(classes.items(), key=lambda item: item[1].value)
    lines = [f"{name}: {share}" for name, share in ranked[:_CLASSES_SHOWN]]
    if len(ranked) > _CLASSES_SHOWN:
        lines.append(f"{len(ranked) - _CLASSES_SHOWN} more, none lower")
    return "\n".join(lines)


class Certificate(msgspec.Struct, frozen=True):
    """The promise of a run under `--agreement`, and the measurements behind it.

    Attributes:
        agreement: With 95% confidence, at least this share of the output's labels equal fp32's.
        student: "linear", a model's name, or None.
        reason: Why there is no student.
        taught: The number of rows that the model answered first.
        measured: The agreement on the certificate's sample, or None where every row is run in fp32.
        classes: The same, for each of fp32's labels.
        row_seconds: What the model took for a row while teaching.
    """

    agreement: float  # With 95% confidence, at least this share of the output's labels equal fp32's.
    student: str | None  # "linear", a model's name, or None
    reason: str = ""  # why there is no student
    taught: int = 0  # rows that the model answered first
    measured: Share | None = None  # on the certificate's sample; None where every row is run in fp32
    classes: dict[str, Share] = {}  # the same, by fp32's label
    row_seconds: float | None = None  # what the model took for a whole row, while teaching

    def lines(self) -> dict[str, str]:
        """Return the certificate's lines of the closing summary, by their headings."""
        taught = f"{self.student}, after the model answered {self.taught:,} rows"
        return {
            "student": taught if self.student else f"none: {self.reason}",
            "promise": f"at least {self.agreement * 100:g}% of labels equal fp32's, with {1 - RISK:.0%} confidence",
            "measured": str(self.measured or ""),
            "by label": worst_classes(self.classes),
        }
