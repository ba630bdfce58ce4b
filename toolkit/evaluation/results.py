"""What an evaluation finds, as data and as tables."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from toolkit.errors import printable
from toolkit.evaluation.cells import one_line
from toolkit.evaluation.tables import TextTable, as_text
from toolkit.reporting import Printed
from toolkit.task.answers import NONE_OF_THESE, TaskKind

NO_LABEL = "(no label)"
_PLAIN_NUMBERS = ("pearson", "spearman", "mean_absolute_error", "root_mean_squared_error")
_CONFUSIONS_SHOWN = 15
_CLASSES_SHOWN = 15  # where there are over twice as many
_FEWEST_TO_RANK = 5  # checked rows of a typical class
_WIDEST_MATRIX = 8  # on a terminal
_OTHER_LABELS = "(other labels)"
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Estimate:
    """A figure's `value`, with the `low` and `high` ends of its 95% interval where it has one."""

    value: float
    low: float | None = None
    high: float | None = None


Metrics = dict[str, Estimate]


def title_of(figure: str) -> str:
    """Return a figure's name as a heading spells it."""
    if figure.startswith("p_at_"):
        return figure.replace("p_at_", "P@")
    return figure.title() if figure in _PLAIN_NUMBERS[:2] else figure.replace("_", " ").replace("f1", "F1")


def shown(estimate: Estimate | None, figure: str = "") -> str:
    """Return an estimate with its interval, in percent unless the figure of that name is a plain number."""
    if estimate is None:
        return "-"
    scale, digits, unit = (1, 3, "") if figure in _PLAIN_NUMBERS else (100, 1, "%")
    value = f"{scale * estimate.value:.{digits}f}{unit}"
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value} ({scale * estimate.low:.{digits}f} to {scale * estimate.high:.{digits}f})"


def written(answer: Any, empty: str = NO_LABEL) -> str:
    """Return a label, a list of labels or a number as text, or `empty` if there is none."""
    if isinstance(answer, float):
        return f"{answer:.3g}"
    return one_line(", ".join(map(str, answer)) if isinstance(answer, list) else answer or "") or empty


def counted(rows: float) -> str:
    """Return a weighted number of rows as text."""
    return "<1" if 0 < rows < 1 - 1e-9 else f"{rows:,.0f}"


def flat(figures: Mapping[str, Estimate]) -> dict[str, Any]:
    """Return, for JSON, each figure as a plain number, and their intervals apart."""
    intervals = {name: [figure.low, figure.high] for name, figure in figures.items() if figure.low is not None}
    return {name: figure.value for name, figure in figures.items()} | {"intervals": intervals}


@dataclass(frozen=True)
class Breakdown:
    """The figures of one class or one group, with its number of checked rows."""

    rows: int
    figures: Metrics


@dataclass(frozen=True)
class Confusion:
    """Gold labels by predicted ones, in rows of the corpus."""

    gold: list[str]
    predicted: list[str]
    counts: list[list[float]]

    def commonest(self) -> list[tuple[int, int]]:
        """Return the row and column of each filled cell off the diagonal, the largest first."""
        cells = [
            (row, column)
            for row, counts in enumerate(self.counts)
            for column, count in enumerate(counts)
            if count and self.gold[row] != self.predicted[column]
        ]
        return sorted(cells, key=lambda cell: -self.counts[cell[0]][cell[1]])

    def most_confused(self, most: int) -> "Confusion":
        """Return the matrix itself if it has at most so many columns, and else the part with the commonest confusions.

        In that part, labels follow the order of their confusions, and a last column sums up the other predictions.
        """
        if len(self.predicted) <= most:
            return self
        names: dict[str, None] = {}
        for row, column in self.commonest():
            if len(more := names | dict.fromkeys([self.gold[row], self.predicted[column]])) <= most:
                names = more
        rows = [self.gold.index(name) for name in names if name in self.gold]
        columns = [self.predicted.index(name) for name in names if name in self.predicted]
        others = [column for column, name in enumerate(self.predicted) if name not in names]
        counts = [
            [*(cells[column] for column in columns), sum(cells[column] for column in others)]
            for cells in (self.counts[row] for row in rows)
        ]
        predicted = [*(self.predicted[column] for column in columns), _OTHER_LABELS]
        return Confusion([self.gold[row] for row in rows], predicted, counts)


@dataclass(frozen=True)
class WorstClass:
    """The label with the lowest precision under a minimum score."""

    label: str
    precision: Estimate


@dataclass(frozen=True)
class Cut:
    """What a minimum score gives. Only the suggested ones, and not those of the curve, say what it does to classes."""

    min_score: float
    precision: Estimate
    kept: float  # the share of rows that still get a label
    worst_class: WorstClass | None = None
    emptied_classes: list[str] = field(default_factory=list)  # the labels that no checked row keeps


@dataclass(frozen=True)
class Bin:
    """Answers of similar score."""

    score: float
    accuracy: Estimate
    answers: int


@dataclass(frozen=True)
class Confidence:
    """What the scores say about the answers' precision."""

    wanted_precision: float
    reached: Cut | None  # the lowest minimum score whose precision is the wanted one
    assured: Cut | None  # the lowest whose whole interval is
    curve: list[Cut]
    reliability: list[Bin]


@dataclass(frozen=True)
class Mistake:
    """A row whose prediction is wrong."""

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
    repeated: int = 0
    errors: int = 0
    first_error: str | None = None

    def add_error(self, file: str, line: int, cause: str) -> None:
        """Count a row with an error, and keep the first such row's place and cause."""
        self.errors += 1
        if self.first_error is None:
            self.first_error = f"{file}, line {line}: {cause}" if file else f"line {line}: {cause}"

    @property
    def sentences(self) -> list[str]:
        """A sentence that gives the counts, if there are any."""
        return [f"Left out: {self}."] if str(self) else []

    def __str__(self) -> str:
        counts = {
            "with no gold label": self.no_gold,
            "that the model was trained on": self.trained_on,
            "that repeat another row": self.repeated,
            f"with errors (the first is {self.first_error})": self.errors,
        }
        return "; ".join(f"{count:,} {which}" for which, count in counts.items() if count)


@dataclass(frozen=True, kw_only=True)
class Evaluation(Printed):
    """What `toolkit.evaluate` found. It prints as the command's tables.

    A task with labels gets accuracy, macro, weighted and micro F1, and each class's precision, recall, F1 and share.
    Regression gets Pearson's and Spearman's correlations, and the mean absolute and root mean squared errors. Filling
    gets accuracy, P@k and macro F1. In JSON, `accuracy`, `macro_f1` and the other figures are fractions or null, and
    `intervals` has their ends. Each entry of `classes` and `groups`, and `group_mean`, has the same form.

    - A null label counts as wrong. The share that was answered, and the accuracy among those, are then added.
    - For multi-label, accuracy needs the whole set right. In the confusion matrix, each label that a row lacks is
      shared among those that it got wrongly.
    - Macro F1 is over the classes that are gold or predicted in some row, as in scikit-learn.
    - Calibration error is the mean gap between score and accuracy in ten bins of equal width. It is over each row's
      best label, or for multi-label over every label above 0.5.
    - A file does not say whether `fill` or `label --scores` wrote its ranked scores, so their names and sums decide,
      and labels then get P@k too. With `--scores 0` or 1, a none label counts as an ordinary one.
    - Of over 30 classes, a terminal shows the worst 15. Of over 500, the confusion matrix has the 500 that take part in
      the most mistakes.

    Attributes:
        source: The name of the file that was evaluated.
        kind: The kind of task.
        rows: The number of rows that the estimates rest on.
        left_out: The rows that they do not rest on.
        skipped: The rows left empty, or deleted, among a check file's checked ones. They widen the intervals.
        corpus_rows: The number of labelled rows that `toolkit sample` drew from, if it drew these.
        figures: The overall metrics by name, such as `accuracy`.
        classes: Each label's checked `rows`, and its `figures` by name, such as `share`.
        confusion: The confusion matrix.
        confidence: The suggested minimum scores, and the curves of precision and reliability.
        group_by: The field that the rows were grouped by.
        groups: Each group's metrics.
        group_mean: The unweighted mean of the groups' metrics.
        mistakes: The most confident mistakes, or for numbers the largest.
        points: Some of a regression's gold and predicted values.
        notes: What a reader should know about the figures.
    """

    source: str
    kind: TaskKind
    rows: int
    left_out: LeftOut
    skipped: int = 0
    corpus_rows: int | None
    figures: Metrics
    classes: dict[str, Breakdown] = field(default_factory=dict)
    confusion: Confusion | None = None
    confidence: Confidence | None = None
    group_by: str | None = None
    groups: dict[str, Breakdown] = field(default_factory=dict)
    group_mean: Metrics = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    points: list[tuple[float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def accuracy(self) -> float | None:
        """The estimate of accuracy, where the task has one."""
        return flat(self.figures).get("accuracy")

    @property
    def macro_f1(self) -> float | None:
        """The estimate of macro F1, where the task has one."""
        return flat(self.figures).get("macro_f1")

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        record = {"accuracy": None, "macro_f1": None} | flat(self.figures) | asdict(self)
        for name, parts in (("classes", self.classes), ("groups", self.groups)):
            record[name] = {key: {"rows": part.rows} | flat(part.figures) for key, part in parts.items()}
        record["group_mean"] = flat(self.group_mean) if self.groups else None
        del record["figures"], record["points"]
        return record

    @property
    def scope(self) -> list[str]:
        """Sentences that say what the figures are about."""
        opening = f"{self.rows:,} rows of {self.source}. Intervals are 95%."
        if self.corpus_rows:
            opening = (
                f"{self.rows:,} rows of {self.source}, weighted by the predicted classes of {self.corpus_rows:,}. "
                "Intervals are 95%, for the whole corpus even if only a trial of it was labelled."
            )
        return list(map(printable, [opening, *self.left_out.sentences, *self.notes]))

    def tables(self) -> list[TextTable]:
        """Return the tables of figures. The worst classes and the commonest confusions follow the overall ones."""
        overall = [[title_of(name), shown(figure, name)] for name, figure in self.figures.items()]
        tables = [TextTable("Overall", ["figure", "estimate"], overall, text_columns=2)]
        if self.classes:
            tables.append(_classes_table(self.classes, is_weighted=bool(self.corpus_rows)))
        if self.confusion:
            mean_weight = self.corpus_rows / self.rows if self.corpus_rows else None
            tables.append(_confusions_table(self.confusion, mean_weight))
        if self.confidence:
            tables.append(_cuts_table(self.confidence))
        if self.groups:
            mean = {f"(mean of {len(self.groups):,})": Breakdown(self.rows, self.group_mean)}
            tables.append(_breakdown_table("Groups", self.group_by or "", self.groups | mean))
        return tables

    def mistakes_table(self) -> TextTable:
        """Return the table of mistakes, which only the report shows."""
        numeric = self.kind == "regression"
        rows = []
        for mistake in self.mistakes:
            size = abs(mistake.gold - mistake.predicted) if numeric else mistake.score
            shown_size = "-" if size is None else f"{size:.3f}"
            gold = written(mistake.gold, NONE_OF_THESE)
            rows.append([mistake.text, gold, written(mistake.predicted), shown_size, str(mistake.line)])
        title = "The largest errors" if numeric else "The most confident mistakes"
        header = ["text", "gold", "predicted", "error" if numeric else "score", "line"]
        return TextTable(title, header, rows, "" if rows else "There are none.", 3)

    def _repr_html_(self) -> str:
        from toolkit.evaluation.report import cell_html

        return cell_html(self)

    def __str__(self) -> str:
        tables = self.tables()
        if self.confusion and len(self.confusion.predicted) <= _WIDEST_MATRIX:
            tables.append(_matrix_table(self.confusion))
        return "\n".join([*self.scope, "", as_text(tables)])


def _classes_table(classes: Mapping[str, Breakdown], is_weighted: bool) -> TextTable:
    """Order the classes by F1, and equal ones by their rows. A class that is in no checked row has no F1."""

    def rank(name: str) -> tuple[float, int]:
        f1 = classes[name].figures.get("f1")
        return f1.value if f1 else math.inf, -classes[name].rows

    def without_unknown_share(part: Breakdown) -> Breakdown:
        """Drop the predicted share of a class that no sampled row was given. Its 0% need not hold for the corpus."""
        if not is_weighted or "precision" in part.figures:
            return part
        return replace(part, figures={name: part.figures[name] for name in part.figures if name != "predicted_share"})

    ranked = {name: without_unknown_share(classes[name]) for name in sorted(classes, key=rank)}
    table = _breakdown_table("Classes, worst first", "label", ranked)
    if is_weighted and median(part.rows for part in classes.values()) < _FEWEST_TO_RANK:
        note = f"Most classes have under {_FEWEST_TO_RANK} checked rows, so this order is largely chance."
        table = replace(table, note=note)
    return replace(table, first_rows=_CLASSES_SHOWN) if len(classes) > 2 * _CLASSES_SHOWN else table


def _breakdown_table(title: str, key: str, parts: Mapping[str, Breakdown]) -> TextTable:
    fullest = max(parts.values(), key=lambda part: len(part.figures))
    names = list(dict.fromkeys(name for part in (fullest, *parts.values()) for name in part.figures))
    rows = [
        [one_line(label), f"{part.rows:,}", *(shown(part.figures.get(name), name) for name in names)]
        for label, part in parts.items()
    ]
    return TextTable(title, [key, "rows", *map(title_of, names)], rows)


def _cuts_table(confidence: Confidence) -> TextTable:
    cuts = {"by the estimate": confidence.reached, "by the interval's lower end": confidence.assured}
    header = ["reached", "--min-score", "precision", "rows kept"]
    if any(cut and cut.worst_class for cut in cuts.values()):
        header += ["worst class", "its precision"]
    rows = []
    notes = {}
    for how, cut in cuts.items():
        row = [how, "none does"]
        if cut:
            row = [how, f"{cut.min_score:.8g}", shown(cut.precision), f"{cut.kept:.1%}"]
        if cut and cut.worst_class:
            row += [one_line(cut.worst_class.label), shown(cut.worst_class.precision)]
        if cut and cut.emptied_classes:
            notes[cut.min_score] = f"At {cut.min_score:.8g}, no checked row keeps {_listed(cut.emptied_classes)}."
        rows.append(row + ["-"] * (len(header) - len(row)))
    title = f"For a precision of {100 * confidence.wanted_precision:g}%"
    return TextTable(title, header, rows, " ".join(notes.values()))


def _listed(names: list[str]) -> str:
    first = one_line(", ".join(names[:_NAMES_SHOWN]))
    return f"{first} or {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else first


def _matrix_table(confusion: Confusion) -> TextTable:
    rows = [[one_line(name), *map(counted, row)] for name, row in zip(confusion.gold, confusion.counts, strict=True)]
    return TextTable("Confusion", ["gold \\ predicted", *map(one_line, confusion.predicted)], rows)


def _confusions_table(confusion: Confusion, mean_weight: float | None) -> TextTable:
    """`mean_weight` is how many rows of the corpus a checked row stands for, where the rows are a sample."""
    cells = confusion.commonest()
    rows = []
    for row, column in cells[:_CONFUSIONS_SHOWN]:
        count = confusion.counts[row][column]
        share = count / sum(confusion.counts[row])
        rows.append(
            [one_line(confusion.gold[row]), one_line(confusion.predicted[column]), counted(count), f"{share:.1%}"]
        )
    note = "" if rows else "There are none."
    if len(cells) > len(rows):
        counts = [confusion.counts[row][column] for row, column in cells]
        covered = sum(counts[: len(rows)]) / sum(counts)
        note = f"These are {len(rows)} of {len(cells):,} pairs, with {covered:.0%} of the mistakes."
    if mean_weight and rows:
        note = f"{note} A checked row stands for about {mean_weight:,.0f} of the corpus.".lstrip()
    header = ["gold", "predicted", "estimated rows" if mean_weight else "rows", "of the gold label"]
    return TextTable("Commonest confusions", header, rows, note, 2)
