"""What a diagnosis finds, as data and as tables."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from toolkit.evaluation.cells import printable
from toolkit.evaluation.results import Estimate, Evaluation, Figures, Kind, LeftOut, flat, shown, title_of
from toolkit.evaluation.tables import Table, as_text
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
    flips: float  # the share of rows whose answer differs from the task's own; for position, from the unmoved prompt's
    shares: dict[str, float]  # of the answers; for regression, the mean
    content_free: dict[str, float]  # the labels' probabilities for an empty text, before any calibration
    figures: Figures  # against the gold labels, if there are any

    def to_dict(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "figures"}
        return own | {"task": msgspec.to_builtins(self.task)} | flat(self.figures)


@dataclass(frozen=True)
class Spread:
    mean: Estimate
    deviation: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, estimates: Sequence[Estimate]) -> "Spread":
        """The variants share their rows, so the mean's interval is the mean of theirs: that suits any correlation."""
        ends = zip(*((own.value, own.low, own.high) for own in estimates), strict=True)
        mean = Estimate(*(None if None in values else statistics.fmean(values) for values in ends))  # type: ignore[arg-type]
        values = [own.value for own in estimates]
        return cls(mean, statistics.pstdev(values), min(values), max(values))


@dataclass(frozen=True)
class Factor:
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
class Diagnosis:
    source: str
    kind: Kind
    rows: int
    left_out: LeftOut
    own: Trial
    factors: dict[str, Factor]
    skipped: dict[str, str]  # factors and variants, each with the reason
    flips: float  # the share of rows whose answer any variant with the task's own classes changes
    unstable: list[Unstable]
    evaluation: Evaluation | None  # of the task as it is, if there are gold labels

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        factors = {
            name: {
                "flips": factor.flips,
                "spread": {figure: asdict(spread) for figure, spread in factor.spread.items()},
                "trials": [trial.to_dict() for trial in factor.trials],
            }
            for name, factor in self.factors.items()
        }
        return vars(self) | {
            "left_out": asdict(self.left_out),
            "own": self.own.to_dict(),
            "factors": factors,
            "unstable": list(map(asdict, self.unstable)),
            "evaluation": self.evaluation and self.evaluation.to_dict(),
        }

    @property
    def scope(self) -> list[str]:
        """Sentences that say what the figures are about."""
        checked = f"{self.evaluation.rows:,} with" if self.evaluation else "without"
        changes = "moves by over a tenth of the range" if self.kind == "regression" else "changes"
        return [
            f"{self.rows:,} rows of {self.source}, {checked} gold labels.",
            f"For {self.flips:.1%} of them, the answer {changes} under some rewording.",
            *self.left_out.sentences,
            *(f"Skipped {printable(what)}: {why}." for what, why in self.skipped.items()),
        ]

    def tables(self) -> list[Table]:
        overview = [
            [
                TITLES[name],
                str(len(factor.trials)),
                f"{max(own.flips for own in factor.trials):.1%}",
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
            Table("Flips", ["factor", "variants", "by the worst", "by any"], overview),
            Table("Spread", ["factor", "figure", "mean", "deviation", "lowest", "highest"], spreads, text_columns=2),
            *(self._trials(TITLES[name], factor) for name, factor in self.factors.items()),
        ]
        return [table for table in tables if table.rows]

    def unstable_table(self) -> Table:
        rows = [
            [own.text, "; ".join(f"{answer} ({count})" for answer, count in own.answers.items()), str(own.line)]
            for own in self.unstable
        ]
        header = ["text", "answers (wordings that give each)", "line"]
        return Table("The rows that flip most", header, rows, "" if rows else "No row flips.", 2)

    def _trials(self, title: str, factor: Factor) -> Table:
        figures, rows = list(factor.spread), []
        for trial in [self.own, *factor.trials]:
            shares = f"{trial.shares['mean']:.3g}" if self.kind == "regression" else self._shares(trial.shares)
            found = [shown(trial.figures.get(name), name) for name in figures]
            name = printable(trial.name.replace("\n", "\\n"))
            rows.append([name, shares, self._shares(trial.content_free), f"{trial.flips:.1%}", *found])
        header = ["variant", "mean" if self.kind == "regression" else "shares", "content-free", "flips"]
        return Table(title, [*header, *map(title_of, figures)], rows, text_columns=3)

    @staticmethod
    def _shares(shares: dict[str, float]) -> str:
        names = list(shares) if len(shares) <= _ALL_SHARES_UP_TO else sorted(shares, key=lambda n: -shares[n])[:3]
        listed = ", ".join(f"{printable(name)} {shares[name]:.0%}" for name in names)
        return (listed + ", …" * (len(names) < len(shares))) or "-"

    def __str__(self) -> str:
        return "\n".join([*self.scope, "", as_text(self.tables())])
