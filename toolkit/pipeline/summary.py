"""What a run did, as Python returns it and as the command prints it."""

from collections import Counter
from dataclasses import dataclass

from toolkit.pipeline.shard import Tally
from toolkit.reporting import Printed, format_duration, format_summary
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tiers import Plan

_LABELS_SHOWN = 12
_LARGE_UNFIT_SHARE = 0.07


@dataclass(frozen=True)
class Summary(Printed):
    """What a run did. It prints as the command's closing summary.

    Attributes:
        output: The output's path.
        device: What ran the model.
        plan: The plan of the last row.
        tally: The counts of the whole output.
        resumed_at: The rows that an earlier run had finished.
        seconds: From the first row read to the last one written, in this run.
        scan_seconds: The part of those that the first pass took.
        corpus_rows: The rows in the input's files, whatever the limit.
        certificate: Under an agreement, its promise and evidence.
        revision: The commit of a model from Hugging Face.
        matched: Under a filter, how many rows matched and were written.
    """

    output: str
    device: str
    plan: Plan
    tally: Tally
    resumed_at: int
    seconds: float
    scan_seconds: float
    corpus_rows: int
    certificate: Certificate | None = None
    revision: str | None = None
    matched: int | None = None

    @property
    def has_errors(self) -> bool:
        """Whether some row could not be scored."""
        return bool(self.tally.errors)

    @property
    def rate(self) -> float:
        """The rows that this run labelled in a second."""
        return (self.tally.rows - self.resumed_at) / self.seconds

    @property
    def seconds_saved(self) -> float | None:
        """By a student, against an estimate of the default run from the rows that the model answered first."""
        certificate = self.certificate
        if not certificate or not certificate.student or certificate.row_seconds is None:
            return None
        return certificate.row_seconds * (self.tally.rows - self.resumed_at) - self.seconds

    def __str__(self) -> str:
        return format_summary(self.run_lines() | self.task_lines())

    def _repr_html_(self) -> str:
        from toolkit.display import result_html

        scored = max(self.tally.rows - self.tally.errors, 1)
        shares = {name: count / scored for name, count in self.tally.labels.items()}
        return result_html([line for line in (self.run_lines() | self.task_lines()).items() if line[1]], shares)

    def run_lines(self) -> dict[str, str]:
        """Return the printed lines about the run as a whole, by their names."""
        rows = self.tally.rows
        resumed = f", resumed after row {self.resumed_at:,}" if self.resumed_at else ""
        lines = {"output": self.output, "rows": f"{rows:,} in {self.seconds:,.1f} s ({self.rate:,.1f} rows/s{resumed})"}
        if self.matched is not None:
            lines["written"] = f"{self.matched:,} matching rows; the other {rows - self.matched:,} were left out"
        return lines | {"device": self.device}

    def task_lines(self) -> dict[str, str]:
        """Return the printed lines about the task's answers, by their names."""
        tally = self.tally
        scored = max(tally.rows - tally.errors, 1)
        tiers = ", ".join(f"{tier} {count / scored:.1%}" for tier, count in tally.tiers.items())
        lines = {
            "labels": self._label_shares(scored),
            "mean": "" if tally.total is None else f"{tally.total / scored:.4g}",
            "missing": self._missing_label(),
            "method": self._method(),
            **self._examples(),
            "models": ", ".join(self.plan.models),
            "revision": self.revision or "",
            "tiers": f"{tiers} ({self.plan.reason})" if tiers and self.plan.reason else tiers,
            "audit": self._audit(),
            **(self.certificate.lines() if self.certificate else {}),
        }
        if (saved := self.seconds_saved) is not None:
            usual = f"a default run would take about {format_duration(saved + self.seconds)}"
            lines["saved"] = f"about {format_duration(saved)}: {usual}" if saved > 0 else f"no time: {usual}"
        if tally.shortened:
            lines["shortened"] = f"{tally.shortened:,} rows, to fit the token limit"
        if tally.errors:
            lines["errors"] = f"{tally.errors:,} rows could not be scored; the first is {tally.first_error}"
        return lines

    def _missing_label(self) -> str:
        share = self.plan.head.unfit_share if self.plan.head else 0
        if share < _LARGE_UNFIT_SHARE:
            return ""
        return f"no label seems to fit {share:.0%} of the sample; `toolkit discover` with these labels shows those rows"

    def _method(self) -> str:
        if head := self.plan.head:
            return f"adaptive: {head.description} ({head.passes:.1f} NLI passes a row)"
        return "entailment alone" if self.plan.models else ""

    def _examples(self) -> dict[str, str]:
        head = self.plan.head
        if head is None or head.checked is None:
            return {}
        from toolkit.scoring.example_summary import summary_lines

        return summary_lines(head.checked, len(head.linear.biases))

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


@dataclass(frozen=True)
class MultiTaskSummary(Printed):
    """What a run of several tasks did. It prints as the command's closing summary.

    Attributes:
        tasks: Each task's summary, by its name. The output, the rows and the times are the same in all.
    """

    tasks: dict[str, Summary]

    @property
    def has_errors(self) -> bool:
        """Whether any task could not score some row."""
        return any(summary.has_errors for summary in self.tasks.values())

    def __str__(self) -> str:
        tables = [next(iter(self.tasks.values())).run_lines()]
        tables += [{"task": name} | summary.task_lines() for name, summary in self.tasks.items()]
        return "\n\n".join(map(format_summary, tables))
