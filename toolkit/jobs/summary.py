"""What a run did: the counts that a checkpoint carries, and the closing summary."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from toolkit.jobs.stream import Scored, tier_names
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Outcome

_LABELS_SHOWN = 12
_LABELS_COUNTED = 20_000  # Open-vocabulary answers have no bound, so beyond this the rarest are forgotten.


def as_table(lines: dict[str, str]) -> str:
    """Each text that is not empty, beside its name."""
    return "\n".join(f"{name:<11}" + text.replace("\n", "\n" + " " * 11) for name, text in lines.items() if text)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Tally(msgspec.Struct):
    rows: int = 0
    errors: int = 0
    first_error: str | None = None
    shortened: int = 0
    unlabelled: int = 0  # scored, but below the minimum score or with an empty set of labels
    labels: dict[str, int] = {}
    total: float | None = None  # of a regression's values
    tiers: dict[str, int] = {}
    audit: Audit = Audit()

    @classmethod
    def of(cls, scored: Scored) -> "Tally":
        outcomes, audits = scored.records["outcome"], scored.records["audit"]
        tally = cls(len(outcomes), int((outcomes > Outcome.EXACT).sum()))
        tally.shortened = int(scored.records["shortened"].sum())
        tally.audit = Audit(int((~np.isnan(audits)).sum()), float(np.nansum(audits)))
        for outcome, tier in tier_names(scored.fast).items():
            if count := int((outcomes == outcome).sum()):
                tally.tiers[tier] = count
        answers = [prediction.label for prediction in scored.predictions if prediction.error is None]
        if answers and isinstance(answers[0], float):
            tally.total = sum(answers)
        else:
            tally.unlabelled = sum(not answer for answer in answers)
            names = (name for answer in answers if answer for name in ([answer] if type(answer) is str else answer))
            tally.labels = dict(Counter(names))
        return tally

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.errors += later.errors
        self.first_error = self.first_error or later.first_error
        self.shortened += later.shortened
        self.unlabelled += later.unlabelled
        names = Counter(later.labels) + Counter(self.labels)
        self.labels = dict(names.most_common(_LABELS_COUNTED // 2) if len(names) > _LABELS_COUNTED else names)
        self.total = self.total if later.total is None else later.total + (self.total or 0.0)
        self.tiers = dict(Counter(self.tiers) + Counter(later.tiers))
        self.audit = self.audit.add(later.audit.difference, later.audit.rows)


@dataclass(frozen=True)
class Summary:
    """`tally` covers the whole output, and `seconds` the rows after `resumed_at`: from first read to last written."""

    output: str
    device: str
    plan: Plan
    tally: Tally
    resumed_at: int
    seconds: float
    survey_seconds: float  # the part of them spent counting, fingerprinting and sampling a file
    corpus_rows: int  # in that file, whatever the limit
    certificate: Certificate | None = None  # under an agreement

    @property
    def rate(self) -> float:
        return (self.tally.rows - self.resumed_at) / self.seconds

    def __str__(self) -> str:
        tally = self.tally
        scored = max(tally.rows - tally.errors, 1)
        resumed = f", resumed after row {self.resumed_at:,}" if self.resumed_at else ""
        lines = {
            "output": self.output,
            "rows": f"{tally.rows:,} in {self.seconds:,.1f} s ({self.rate:,.1f} rows/s{resumed})",
            "labels": self._label_shares(scored),
            "mean": "" if tally.total is None else f"{tally.total / scored:.4g}",
            "device": self.device,
            "tiers": ", ".join(f"{tier} {count / scored:.1%}" for tier, count in tally.tiers.items())
            + (f" ({self.plan.reason})" if self.plan.reason and tally.tiers else ""),
            "audit": self._audit(),
            **self._certified(),
            "shortened": f"{tally.shortened:,} rows, to fit the token limit" * bool(tally.shortened),
            "errors": f"{tally.errors:,} rows could not be scored; the first is {tally.first_error}"
            * bool(tally.errors),
        }
        return as_table(lines)

    @property
    def seconds_saved(self) -> float | None:
        """By a student, against an estimate of the default run from the rows that the model answered first."""
        if not (own := self.certificate) or not own.student or own.row_seconds is None:
            return None
        return own.row_seconds * (self.tally.rows - self.resumed_at) - self.seconds

    def _certified(self) -> dict[str, str]:
        lines = self.certificate.lines() if self.certificate else {}
        if (saved := self.seconds_saved) is not None:
            usual = f"a default run would take about {clock(saved + self.seconds)}"
            lines["saved"] = f"about {clock(saved)}: {usual}" if saved > 0 else f"no time: {usual}"
        return lines

    def _label_shares(self, scored: int) -> str:
        ranked = Counter(self.tally.labels).most_common()
        shares = [f"{name} {count / scored:.1%}" for name, count in ranked[:_LABELS_SHOWN]]
        if rest := ranked[_LABELS_SHOWN:]:
            shares.append(f"{len(rest)} others {sum(count for _, count in rest) / scored:.1%}")
        if self.tally.unlabelled:
            shares.append(f"no label {self.tally.unlabelled / scored:.1%}")
        return ", ".join(shares)

    def _audit(self) -> str:
        audit = self.tally.audit
        if not audit.rows:
            return ""
        if self.tally.total is not None:
            return f"{audit.rows:,} rows also run in fp32 differ by {audit.difference / audit.rows:.2%} of the range"
        return f"{audit.rows - audit.difference:,.0f} of {audit.rows:,} rows also run in fp32 got the same answer"
