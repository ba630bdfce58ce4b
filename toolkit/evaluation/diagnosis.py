"""What a diagnosis finds, as data and as tables."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

import msgspec

from toolkit.errors import printable
from toolkit.evaluation.cells import one_line
from toolkit.evaluation.results import Estimate, Evaluation, LeftOut, Metrics, flat, shown, title_of
from toolkit.evaluation.tables import TextTable, as_text
from toolkit.reporting import Printed
from toolkit.task.answers import TaskKind
from toolkit.task.spec import Task

TITLES = {
    "template": "Template",
    "position": "Position",
    "words": "Label words",
    "form": "Word form",
    "classes": "Class count",
}
_ALL_SHARES_UP_TO = 6


@dataclass(frozen=True)
class Trial:
    """One wording's answers."""

    name: str
    task: Task
    flips: float  # the share of rows whose answer differs from the task's; for position, from the unmoved prompt's
    shares: dict[str, float]  # of the answers; for regression, the mean
    content_free: dict[str, float]  # the labels' probabilities for an empty text, before any calibration
    figures: Metrics  # against the gold labels, if there are any

    def to_dict(self) -> dict[str, Any]:
        """Return the trial as `--json` prints it."""
        record = {key: value for key, value in vars(self).items() if key != "figures"}
        return record | {"task": msgspec.to_builtins(self.task)} | flat(self.figures)


@dataclass(frozen=True)
class Spread:
    """How much one figure varies over a factor's wordings."""

    mean: Estimate
    deviation: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, estimates: Sequence[Estimate]) -> "Spread":
        """The variants share their rows, so the mean's interval is the mean of theirs: that suits any correlation."""
        ends = zip(*map(astuple, estimates), strict=True)
        mean = Estimate(*(None if None in values else statistics.fmean(values) for values in ends))  # type: ignore[arg-type]
        values = [estimate.value for estimate in estimates]
        return cls(mean, statistics.pstdev(values), min(values), max(values))


@dataclass(frozen=True)
class Factor:
    """The wordings that vary one thing about the task."""

    trials: list[Trial]
    flips: float  # the share of rows whose answer any variant changes
    spread: dict[str, Spread]  # over the variants and the task itself


@dataclass(frozen=True)
class Unstable:
    """A row, with how many wordings give it each answer."""

    line: int
    text: str
    answers: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Printed):
    """What `toolkit.diagnose` found. It prints as the command's tables.

    Attributes:
        source: The name of the file that the rows are from.
        kind: The kind of task.
        rows: The number of rows that every wording answered.
        left_out: The rows that were not answered.
        baseline: The answers of the task as it is.
        factors: The variants of each factor.
        skipped: The factors and variants that were not tried, each with the reason.
        flips: The share of rows whose answer some variant with the task's classes changes.
        unstable: The rows that flip most.
        evaluation: The figures of the task as it is, if there are gold labels.
    """

    source: str
    kind: TaskKind
    rows: int
    left_out: LeftOut
    baseline: Trial
    factors: dict[str, Factor]
    skipped: dict[str, str]
    flips: float
    unstable: list[Unstable]
    evaluation: Evaluation | None

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        factors = {
            name: {
                "flips": factor.flips,
                "spread": {figure: asdict(spread) for figure, spread in factor.spread.items()},
                "trials": [trial.to_dict() for trial in factor.trials],
            }
            for name, factor in self.factors.items()
        }
        record = {key: value for key, value in vars(self).items() if key != "baseline"}
        return record | {
            "left_out": asdict(self.left_out),
            "own": self.baseline.to_dict(),
            "factors": factors,
            "unstable": list(map(asdict, self.unstable)),
            "evaluation": self.evaluation and self.evaluation.to_dict(),
        }

    @property
    def scope(self) -> list[str]:
        """Sentences that say what the figures are about."""
        checked = f"{self.evaluation.rows:,} with" if self.evaluation else "without"
        changes = "moves by over a tenth of the range" if self.kind == "regression" else "changes"
        sentences = [
            f"{self.rows:,} rows of {self.source}, {checked} gold labels.",
            f"For {self.flips:.1%} of them, the answer {changes} under some rewording.",
            *self.left_out.sentences,
            *(f"Skipped {one_line(what)}: {why}." for what, why in self.skipped.items()),
        ]
        return list(map(printable, sentences))

    def tables(self) -> list[TextTable]:
        """Return the tables of flips, of spreads, and of each factor's variants."""
        overview = [
            [
                TITLES[name],
                str(len(factor.trials)),
                f"{max(trial.flips for trial in factor.trials):.1%}",
                f"{factor.flips:.1%}",
            ]
            for name, factor in self.factors.items()
        ]
        spreads = [
            [TITLES[name], title_of(figure), shown(spread.mean, figure)]
            + [shown(Estimate(value), figure) for value in (spread.deviation, spread.lowest, spread.highest)]
            for name, factor in self.factors.items()
            for figure, spread in factor.spread.items()
        ]
        tables = [
            TextTable("Flips", ["factor", "variants", "by the worst", "by any"], overview),
            TextTable(
                "Spread", ["factor", "figure", "mean", "deviation", "lowest", "highest"], spreads, text_columns=2
            ),
            *(self._trials(TITLES[name], factor) for name, factor in self.factors.items()),
        ]
        return [table for table in tables if table.rows]

    def unstable_table(self) -> TextTable:
        """Return the table of the rows that flip most, which only the report shows."""
        rows = [
            [row.text, "; ".join(f"{answer} ({count})" for answer, count in row.answers.items()), str(row.line)]
            for row in self.unstable
        ]
        header = ["text", "answers (wordings that give each)", "line"]
        return TextTable("The rows that flip most", header, rows, "" if rows else "No row flips.", 2)

    def _trials(self, title: str, factor: Factor) -> TextTable:
        figures = list(factor.spread)
        rows = []
        for trial in [self.baseline, *factor.trials]:
            shares = f"{trial.shares['mean']:.3g}" if self.kind == "regression" else self._shares(trial.shares)
            found = [shown(trial.figures.get(name), name) for name in figures]
            name = one_line(trial.name.replace("\n", "\\n"))
            rows.append([name, shares, self._shares(trial.content_free), f"{trial.flips:.1%}", *found])
        header = ["variant", "mean" if self.kind == "regression" else "shares", "content-free", "flips"]
        return TextTable(title, [*header, *map(title_of, figures)], rows, text_columns=3)

    @staticmethod
    def _shares(shares: dict[str, float]) -> str:
        names = list(shares) if len(shares) <= _ALL_SHARES_UP_TO else sorted(shares, key=lambda n: -shares[n])[:3]
        listed = ", ".join(f"{one_line(name)} {shares[name]:.0%}" for name in names)
        return f"{listed}, …" if len(names) < len(shares) else listed or "-"

    def _repr_html_(self) -> str:
        from toolkit.evaluation.report import cell_html

        return cell_html(self)

    def __str__(self) -> str:
        return "\n".join([*self.scope, "", as_text(self.tables())])
