"""What an evaluation finds, as data and as tables."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from toolkit.evaluation.cells import printable
from toolkit.evaluation.tables import Table, as_text

Kind = Literal["single-label", "multi-label", "regression", "fill"]
NO_LABEL = "(no label)"
_PLAIN_NUMBERS = ("pearson", "spearman", "mean_absolute_error", "root_mean_squared_error")
_CONFUSIONS_SHOWN = 10
_WIDEST_MATRIX = 8


@dataclass(frozen=True)
class Estimate:
    """A figure, with its 95% interval where it has one."""

    value: float
    low: float | None = None
    high: float | None = None


Figures = dict[str, Estimate]


def title_of(figure: str) -> str:
    if figure.startswith("p_at_"):
        return figure.replace("p_at_", "P@")
    return figure.title() if figure in _PLAIN_NUMBERS[:2] else figure.replace("_", " ").replace("f1", "F1")


def shown(estimate: Estimate | None, figure: str = "") -> str:
    if estimate is None:
        return "-"
    scale, digits, unit = (1, 3, "") if figure in _PLAIN_NUMBERS else (100, 1, "%")
    value = f"{scale * estimate.value:.{digits}f}{unit}"
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value} ({scale * estimate.low:.{digits}f} to {scale * estimate.high:.{digits}f})"


def written(answer: Any) -> str:
    """A label, a list of labels or a number."""
    if isinstance(answer, float):
        return f"{answer:.3g}"
    return printable(", ".join(map(str, answer)) if isinstance(answer, list) else answer or "") or NO_LABEL


def counted(rows: float) -> str:
    return "<1" if 0 < rows < 1 - 1e-9 else f"{rows:,.0f}"


def flat(figures: Mapping[str, Estimate]) -> dict[str, Any]:
    """For JSON: each figure as a plain number, and their intervals apart."""
    intervals = {name: [own.low, own.high] for name, own in figures.items() if own.low is not None}
    return {name: own.value for name, own in figures.items()} | {"intervals": intervals}


@dataclass(frozen=True)
class Part:
    """A class or a group, with its number of checked rows."""

    rows: int
    figures: Figures


@dataclass(frozen=True)
class Confusion:
    """Gold labels by predicted ones, in rows of the corpus."""

    gold: list[str]
    predicted: list[str]
    counts: list[list[float]]


@dataclass(frozen=True)
class Cut:
    """What a minimum score gives."""

    min_score: float
    precision: Estimate
    kept: float  # the share of rows that still get a label


@dataclass(frozen=True)
class Bin:
    """Answers of similar score."""

    score: float
    accuracy: Estimate
    answers: int


@dataclass(frozen=True)
class Confidence:
    wanted_precision: float
    reached: Cut | None  # the lowest minimum score whose precision is the wanted one
    assured: Cut | None  # the lowest whose whole interval is
    curve: list[Cut]
    reliability: list[Bin]


@dataclass(frozen=True)
class Mistake:
    line: int
    text: str
    gold: Any
    predicted: Any
    score: float | None


@dataclass
class LeftOut:
    """Rows that no figure counts."""

    no_gold: int = 0
    trained_on: int = 0
    errors: int = 0
    first_error: str | None = None

    def add_error(self, file: str, line: int, cause: str) -> None:
        self.errors += 1
        self.first_error = self.first_error or f"{file and file + ', '}line {line}: {cause}"

    @property
    def sentences(self) -> list[str]:
        return [f"Left out: {self}."] if str(self) else []

    def __str__(self) -> str:
        counts = {
            "with no gold label": self.no_gold,
            "that the model was trained on": self.trained_on,
            f"with errors (the first is {self.first_error})": self.errors,
        }
        return "; ".join(f"{count:,} {which}" for which, count in counts.items() if count)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    source: str
    kind: Kind
    rows: int
    left_out: LeftOut
    corpus_rows: int | None  # that the figures are estimates for, if `toolkit sample` drew the rows
    figures: Figures
    classes: dict[str, Part] = field(default_factory=dict)
    confusion: Confusion | None = None
    confidence: Confidence | None = None
    group_by: str | None = None
    groups: dict[str, Part] = field(default_factory=dict)
    group_mean: Figures = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident, or for numbers the largest
    points: list[tuple[float, float]] = field(default_factory=list)  # some of a regression's gold and predicted values
    notes: list[str] = field(default_factory=list)

    @property
    def accuracy(self) -> float | None:
        return flat(self.figures).get("accuracy")

    @property
    def macro_f1(self) -> float | None:
        return flat(self.figures).get("macro_f1")

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        record = {"accuracy": None, "macro_f1": None} | flat(self.figures) | asdict(self)
        for name, parts in (("classes", self.classes), ("groups", self.groups)):
            record[name] = {key: {"rows": part.rows} | flat(part.figures) for key, part in parts.items()}
        record["group_mean"] = flat(self.group_mean) if self.groups else None
        del record["figures"], record["points"]
        return record

    @property
    def scope(self) -> list[str]:
        """Sentences that say what the figures are about."""
        drawn = f", weighted to stand for the corpus's {self.corpus_rows:,}" if self.corpus_rows else ""
        return [
            f"{self.rows:,} rows of {self.source}{drawn}. Intervals are 95%.",
            *self.left_out.sentences,
            *self.notes,
        ]

    def tables(self) -> list[Table]:
        overall = [[title_of(name), shown(own, name)] for name, own in self.figures.items()]
        tables = [Table("Overall", ["figure", "estimate"], overall, text_columns=2)]
        if self.confidence:
            tables.append(_cuts(self.confidence))
        if self.classes:
            tables.append(_parts("Classes", "label", self.classes))
        if self.groups:
            mean = {f"(mean of {len(self.groups):,})": Part(self.rows, self.group_mean)}
            tables.append(_parts("Groups", self.group_by or "", self.groups | mean))
        return tables

    def mistakes_table(self) -> Table:
        numeric, rows = self.kind == "regression", []
        for own in self.mistakes:
            size = abs(own.gold - own.predicted) if numeric else own.score
            shown_size = "-" if size is None else f"{size:.3f}"
            rows.append([own.text, written(own.gold), written(own.predicted), shown_size, str(own.line)])
        title = "The largest errors" if numeric else "The most confident mistakes"
        header = ["text", "gold", "predicted", "error" if numeric else "score", "line"]
        return Table(title, header, rows, "" if rows else "There are none.", 3)

    def __str__(self) -> str:
        confusion = [confusion_table(self.confusion)] if self.confusion else []
        return "\n".join([*self.scope, "", as_text(self.tables() + confusion)])


def _parts(title: str, key: str, parts: Mapping[str, Part]) -> Table:
    fullest = max(parts.values(), key=lambda part: len(part.figures))
    names = list(dict.fromkeys(name for part in (fullest, *parts.values()) for name in part.figures))
    rows = [
        [printable(label), f"{part.rows:,}", *(shown(part.figures.get(name), name) for name in names)]
        for label, part in parts.items()
    ]
    return Table(title, [key, "rows", *map(title_of, names)], rows)


def _cuts(confidence: Confidence) -> Table:
    cuts = {"by the estimate": confidence.reached, "by the interval's lower end": confidence.assured}
    rows = [
        [how, f"{cut.min_score:.8g}", shown(cut.precision), f"{cut.kept:.1%}"] if cut else [how, "none does", "-", "-"]
        for how, cut in cuts.items()
    ]
    title = f"For a precision of {100 * confidence.wanted_precision:g}%"
    return Table(title, ["reached", "--min-score", "precision", "rows kept"], rows)


def confusion_table(confusion: Confusion, widest: int = _WIDEST_MATRIX) -> Table:
    """The matrix, or where that is too wide, its largest cells off the diagonal."""
    gold, predicted = (list(map(printable, names)) for names in (confusion.gold, confusion.predicted))
    if len(predicted) <= widest:
        rows = [[name, *(counted(n) for n in row)] for name, row in zip(gold, confusion.counts, strict=True)]
        return Table("Confusion", ["gold \\ predicted", *predicted], rows)
    cells = [
        (count, name, other)
        for name, row in zip(gold, confusion.counts, strict=True)
        for other, count in zip(predicted, row, strict=True)
        if count and name != other
    ]
    rows = [[name, other, counted(count)] for count, name, other in sorted(cells, reverse=True)[:_CONFUSIONS_SHOWN]]
    return Table("Commonest confusions", ["gold", "predicted", "rows"], rows, "" if rows else "There are none.", 2)
