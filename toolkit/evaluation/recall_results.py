"""What an evaluation of one label's recall finds, as data and as tables."""

import math
import shlex
from dataclasses import asdict, dataclass, field
from typing import Any

from toolkit.errors import printable
from toolkit.evaluation.cells import one_line
from toolkit.evaluation.results import Estimate, LeftOut, Mistake, shown, written
from toolkit.evaluation.tables import TextTable, as_text
from toolkit.reporting import Printed


@dataclass(frozen=True)
class RecallCut:
    """What a threshold on one label's score gives.

    Attributes:
        min_score: The threshold, for `--min-score` beside `--only`.
        recall: The estimated share of the label's rows that reach it.
        recall_low: The one-sided 95% lower bound on that share.
        precision: The share of the rows that reach it which have the label.
        kept: The estimated share of all rows that reach it.
    """

    min_score: float
    recall: float
    recall_low: float
    precision: Estimate | None
    kept: float


@dataclass(frozen=True)
class MoreRows:
    """A forecast of what it takes to assure a higher threshold. It holds if the new rows are like the checked ones.

    Attributes:
        rows: How many more rows to check, or None if the labelled file has too few.
        min_score: The threshold.
        kept: The estimated share of all rows that reach it.
    """

    rows: int | None
    min_score: float
    kept: float


@dataclass(frozen=True)
class StratumCounts:
    """A range of scores, from its lowest checked row to its highest."""

    lowest_score: float
    highest_score: float
    rows: int  # of the labelled file
    checked: int
    with_label: int


@dataclass(frozen=True, kw_only=True)
class RecallEvaluation(Printed):
    """What `toolkit.evaluate` found with `for_label`. It prints as the command's tables.

    Attributes:
        source: The name of the file that was evaluated.
        label: The label.
        task: The name of its task, where the file holds the answers of several.
        wanted_recall: The recall that was asked for.
        rows: The number of checked rows.
        label_rows: The number of those that have the label.
        left_out: The rows that no figure rests on.
        skipped: The rows left empty, or deleted, among a check file's checked ones. They lower the bounds.
        corpus_rows: The number of labelled rows that `toolkit sample` drew from, if it drew these.
        share: The share of the corpus that has the label.
        assured: The highest threshold whose lower bound reaches the wanted recall, if the rows assure any.
        estimated: The highest whose estimate does. On the corpus it falls short at least as often as not.
        forecast: What more rows would assure, if that is worth having.
        curve: Thresholds from the lowest to the highest.
        strata: For a sample that was drawn for the label, its ranges of scores.
        lowest: The label's checked rows with the lowest scores.
        notes: What a reader should know about the figures.
        advice: What to do next.
    """

    source: str
    label: str
    task: str | None = None
    wanted_recall: float
    rows: int
    label_rows: int
    left_out: LeftOut
    skipped: int
    corpus_rows: int | None
    share: Estimate | None
    assured: RecallCut | None
    estimated: RecallCut | None
    forecast: MoreRows | None
    curve: list[RecallCut]
    strata: list[StratumCounts]
    lowest: list[Mistake]
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def min_score(self) -> float | None:
        """The assured threshold, or None if more rows must be checked."""
        return self.assured.min_score if self.assured else None

    @property
    def more_rows(self) -> int | None:
        """About how many more rows to check: 0 if they would gain little, and None if these rows cannot tell."""
        if self.forecast:
            return self.forecast.rows
        return 0 if self.assured else None

    @property
    def _full_label(self) -> str:
        return self.label if self.task is None else f"{self.task}={self.label}"

    @property
    def command(self) -> str | None:
        """The command that keeps the rows which reach the assured threshold."""
        if self.min_score is None:
            return None
        return f"toolkit label ... --only {shlex.quote(self._full_label)} --min-score {self.min_score:.10g}"

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        cut = self.assured
        summary = {
            "min_score": self.min_score,
            "recall": cut and cut.recall,
            "recall_low": cut and cut.recall_low,
            "precision": cut and cut.precision and cut.precision.value,
            "more_rows": self.more_rows,
            "command": self.command,
        }
        return summary | asdict(self)

    @property
    def scope(self) -> list[str]:
        """Sentences that say what the figures are about."""
        weighted = f", weighted to stand for {self.corpus_rows:,}" if self.corpus_rows else ""
        opening = (
            f"{self.rows:,} rows of {self.source}{weighted}. {self.label_rows:,} have {self._full_label!r}, whose "
            f"share of the corpus is {shown(self.share)}. Intervals and lower bounds are 95%."
        )
        return list(map(printable, [opening, *self.left_out.sentences, *self.notes]))

    @property
    def next_steps(self) -> list[str]:
        """The command for the assured threshold, and the advice."""
        filtering = [f"To keep those rows, label with the same task and model: {self.command}"] if self.command else []
        return list(map(printable, [*filtering, *self.advice]))

    def cuts_table(self) -> TextTable:
        """Return the table of the assured and the estimated threshold."""
        header = ["threshold", "--min-score", "recall", "at least", "precision", "rows kept"]
        rows = []
        for how, cut in {"assured": self.assured, "by the estimate, not assured": self.estimated}.items():
            row = [how, "none yet", *"----"]
            if cut:
                bound = f"{math.floor(1000 * cut.recall_low) / 10}%"
                row = [
                    how,
                    f"{cut.min_score:.10g}",
                    f"{cut.recall:.1%}",
                    bound,
                    shown(cut.precision),
                    f"{cut.kept:.1%}",
                ]
            rows.append(row)
        return TextTable(f"For a recall of {100 * self.wanted_recall:g}% of {one_line(self._full_label)}", header, rows)

    def strata_table(self) -> TextTable:
        """Return the table of how the sample was drawn, which only the report shows."""
        rows = [
            [f"{part.lowest_score:.4g} to {part.highest_score:.4g}"]
            + [f"{count:,}" for count in (part.rows, part.checked, part.with_label)]
            for part in self.strata
        ]
        return TextTable("The sample", ["scores", "rows", "checked", "with the label"], rows)

    def lowest_table(self) -> TextTable:
        """Return the table of the label's rows that a threshold drops first, which only the report shows."""
        rows = [[row.text, written(row.predicted), f"{row.score:.4g}", str(row.line)] for row in self.lowest]
        note = "" if rows else "There are none."
        return TextTable(
            "The label's rows with the lowest scores", ["text", "predicted", "score", "line"], rows, note, 2
        )

    def _repr_html_(self) -> str:
        from toolkit.evaluation.report import cell_html

        return cell_html(self)

    def __str__(self) -> str:
        return "\n".join([*self.scope, "", as_text([self.cuts_table()]), "", *self.next_steps])
