"""Draw rows for a person to check, across the predicted classes, and record how they were drawn.

The file is read twice: once to count the classes, and once to pick rows by their rank within their stratum. For one
label's recall, narrow ranges of its score take the place of the classes. Rows for learning are not drawn so, but chosen
in a pass between those two.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from toolkit.corpus.inputs import FileName, Row
from toolkit.corpus.source import Source
from toolkit.corpus.writing import check_output
from toolkit.errors import ToolkitError, UsageError
from toolkit.evaluation.cells import (
    cell,
    first_field_names,
    is_marked_trained_on,
    key_of,
    one_line,
    prediction_prefixes,
    prefix_and_label,
    stored_prediction,
)
from toolkit.evaluation.check_file import (
    ORDER_FIELD,
    PURPOSE_FIELD,
    ROW_FIELD,
    STRATUM_FIELDS,
    Stratum,
    added_fields,
)
from toolkit.evaluation.check_sheet import fields_to_read, write_check_file
from toolkit.evaluation.label_space import StoredPredictions
from toolkit.evaluation.results import NO_LABEL
from toolkit.evaluation.score_strata import (
    EarlierSheets,
    first_allocation,
    label_score,
    score_bin,
    score_range,
    score_strata,
)
from toolkit.evaluation.tables import TextTable, as_text
from toolkit.examples.gold import LABEL_FIELD, stored_class_names
from toolkit.reporting import Printed, Progress
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE, plain
from toolkit.task.cell_values import as_number

Purpose = Literal["measuring", "learning"]

_LINES_SHOWN = 10  # of the classes, where there are over twice as many
_MOST_CHOSEN = 2000
_ROWS_TO_FIND_TEXT = 200
_MOST_CLASSES = 20_000  # Open-vocabulary answers have no bound, so later ones are counted together.
_QUICK_BYTES = 50_000_000  # A file this small is read before a progress bar could be.
_ALL_NUMBERS = "(all values)"
_LATER_ANSWERS = "(later answers)"


@dataclass(frozen=True)
class Draw:
    """The rows to take from one stratum, by their rank among its rows."""

    classes: list[str]
    stratum: Stratum
    ranks: frozenset[int]


class Picked(NamedTuple):
    """A row for a check file. One that was chosen for learning has no stratum and no number."""

    row: Row
    stratum: Stratum | None = None
    number: int | None = None  # its place among the rows that can be drawn, from 1


def draw(counts: Mapping[str, int], size: int, seed: int) -> list[Draw]:
    """Form the strata, and choose rows in each.

    Half the rows go to the classes evenly and half by size, which at worst doubles the accuracy's variance. Classes
    that would get less than a row share a stratum.

    Args:
        counts: The number of rows of each predicted class.
        size: How many rows to draw in all.
        seed: Decides which.
    """
    total = sum(counts.values())
    quotas = {name: size / 2 * (count / total + 1 / len(counts)) for name, count in sorted(counts.items())}
    strata = [[name] for name, quota in quotas.items() if quota >= 1]
    if small := [name for name, quota in quotas.items() if quota < 1]:
        strata.append(small)
    sizes = [sum(counts[name] for name in names) for names in strata]
    targets = [sum(quotas[name] for name in names) for names in strata]
    # Sainte-Laguë's apportionment, which passes on the rows that a small class cannot supply.
    taken = [1] * len(strata)
    claims = sorted((1.5 / targets[at], at) for at in range(len(strata)) if sizes[at] > 1)
    for _ in range(min(size, total) - len(strata)):
        _, at = heapq.heappop(claims)
        taken[at] += 1
        if taken[at] < sizes[at]:
            heapq.heappush(claims, ((taken[at] + 0.5) / targets[at], at))
    random = np.random.default_rng(seed)
    return [
        Draw(names, Stratum(at, rows, total), frozenset(random.choice(rows, count, replace=False).tolist()))
        for at, (names, rows, count) in enumerate(zip(strata, sizes, taken, strict=True), 1)
    ]


def draw_by_score(
    counts: Mapping[str, int], size: int, seed: int, recall: float, earlier: EarlierSheets | None = None
) -> list[Draw]:
    """Form strata by one label's score, and choose rows in each.

    Args:
        counts: The number of rows in each `score_bin`.
        size: How many rows to draw in all.
        seed: Decides which.
        recall: The recall that the sample should help to assure.
        earlier: The sheets that are checked already. Ranks then count only the other rows.

    Raises:
        UsageError: The earlier sheets are from another file, or have all its rows.
    """
    by_bin = {int(name): count for name, count in counts.items()}
    strata = score_strata(by_bin)
    if earlier and not earlier.strata <= strata.keys():
        raise UsageError(
            "The sheets of --after were drawn from other scores. Give the labelled file that they are from."
        )
    if earlier and len(earlier.strata) < len(strata):
        raise UsageError("The sheets of --after lack some ranges of scores. Give the first sheet too, or leave it out.")
    allocation = earlier.allocation if earlier else first_allocation(by_bin, list(strata), recall)
    free = (allocation.sizes - allocation.checked).astype(int).tolist()
    if not any(free):
        raise UsageError("The sheets of --after have every row of the labelled file. Label more rows, and draw anew.")
    taken = (allocation.counts(size) - allocation.checked).astype(int).tolist()
    random = np.random.default_rng([seed, int(allocation.checked.sum())])
    return [
        Draw(list(map(str, bins)), stratum, frozenset(random.choice(rows, count, replace=False).tolist()))
        for (stratum, bins), rows, count in zip(strata.items(), free, taken, strict=True)
    ]


@dataclass(frozen=True)
class Sample(Printed):
    """What `toolkit sample` wrote.

    Attributes:
        output: The check file.
        draws: The strata, with the rows that were drawn from each.
        errors: The rows with no prediction, which are no part of the corpus that is estimated.
        already_labelled: The drawn rows whose gold field had a value.
        trained_on: The rows that the model was trained on, which are no part of that corpus either.
        chosen: For learning, in place of `draws`: how many rows were chosen of each predicted class.
        for_label: The label whose scores the strata are ranges of, if they are.
        prefix: What the fields of the predictions that were drawn by begin with.
    """

    output: Path
    draws: list[Draw]
    errors: int
    already_labelled: int
    trained_on: int = 0
    chosen: Counter[str] = field(default_factory=Counter)
    for_label: str | None = None
    prefix: str = "pred"

    @property
    def rows(self) -> int:
        """The number of rows drawn."""
        return sum(len(drawn.ranks) for drawn in self.draws) + self.chosen.total()

    def __str__(self) -> str:
        rows = []
        by_size = sorted(self.draws, key=lambda drawn: -drawn.stratum.rows)
        for drawn in self.draws[::-1] if self.for_label else by_size:
            name = one_line(drawn.classes[0]) if len(drawn.classes) == 1 else f"({len(drawn.classes):,} small classes)"
            if self.for_label:
                name = score_range(int(drawn.classes[0]), int(drawn.classes[-1]))
            rows.append([name, f"{drawn.stratum.rows:,}", f"{len(drawn.ranks):,}"])
        left_out = {"have errors": self.errors, "the model was trained on": self.trained_on}
        note = " ".join(f"Left out {count:,} rows that {which}." for which, count in left_out.items() if count)
        header = [f"score of {one_line(self.for_label)}" if self.for_label else "predicted", "rows", "drawn"]
        if self.chosen:
            header = ["predicted", "chosen"]
            rows = [[one_line(name), f"{count:,}"] for name, count in self.chosen.most_common()]
        if len(rows) > 2 * _LINES_SHOWN and not self.for_label:
            note = f"These are the largest {_LINES_SHOWN} of {len(rows):,}. {note}".rstrip()
            rows = rows[:_LINES_SHOWN]
        return as_text([TextTable("", header, rows, note)])


def _class_of(prediction: Prediction) -> str:
    label = prediction.label
    if prediction.score is None and as_number(label) is not None:
        return _ALL_NUMBERS
    if isinstance(label, list):
        scores = prediction.scores or {}
        label = max(map(str, label), key=lambda name: scores.get(name, 0), default=None)
    return NO_LABEL if label is None else str(label)


class Population:
    """The rows of a labelled file that can be drawn, counted by predicted class.

    Args:
        rows: The file's rows.
        source: What messages call them.
        prefix: What the predictions' fields begin with.
        for_label: A label by whose `score_bin` to count the rows instead.

    Attributes:
        counts: The number of rows of each class.
        for_label: That label, as the file spells it.
        errors: The number of rows with no prediction.
        trained_on: The number of rows that the model was trained on.

    Raises:
        ToolkitError: The rows are a sample already, or none can be drawn, or none has a score for the label.
    """

    def __init__(self, rows: Iterable[Row], source: str, prefix: str, for_label: str | None = None) -> None:
        self._prefix = prefix
        self.for_label = for_label
        self._predictions = StoredPredictions()
        self.counts = Counter[str]()
        self.errors = 0
        self.trained_on = 0
        first: Row | None = None
        for row in rows:
            first = first if first and first.fields else row
            _refuse_sample_fields(row, source)
            if (prediction := self._prediction(row)) is None:
                self.errors += 1
                continue
            self._predictions.add(prediction)
            if is_marked_trained_on(row.fields or {}, prefix):
                self.trained_on += 1
                continue
            name = self._class_of(prediction)
            self.counts[name if name in self.counts or len(self.counts) < _MOST_CLASSES else _LATER_ANSWERS] += 1
        if not self.counts and self.trained_on:
            raise ToolkitError(
                f"The model was trained on all {self.trained_on:,} rows of {source}, so they say nothing about other "
                "rows. Label rows that it has not seen, and draw from those."
            )
        others = prediction_prefixes(first.fields or {}) if first else []
        if not self.counts and others and prefix not in others:
            raise UsageError(
                f"{source} has no field '{prefix}_label'. Name the predictions to draw by with --prefix: "
                f"{' or '.join(others)}."
            )
        if not self.counts:
            raise ToolkitError(
                f"{source} has no row with a prediction in '{prefix}_label'. Give a file that `toolkit label` wrote, "
                "and its --prefix if it had one."
            )
        if for_label is not None:
            self.for_label = self._predictions.scored_label(for_label, source, prefix)

    def _class_of(self, prediction: Prediction) -> str:
        if self.for_label is None:
            return _class_of(prediction)
        return str(score_bin(label_score(prediction, self.for_label)))

    @property
    def choices(self) -> list[str]:
        """The answers for a drop-down list, where a row takes just one of a fixed set."""
        with suppress(ToolkitError):  # for too many labels
            answers = self._predictions.label_space().answers
            if answers.task_kind == "single-label" and answers.names:
                return [*answers.names, answers.none_label or NONE_OF_THESE]
        return []

    def pick(self, rows: Iterable[Row], draws: list[Draw], seed: int, checked: Container[int] = ()) -> list[Picked]:
        """Take the drawn rows from a second reading of the file, passing over those whose numbers are `checked`.

        They are shuffled, so that whoever stops half way has still checked a random sample.
        """
        by_class = {name: drawn for drawn in draws for name in drawn.classes}
        ranks = Counter[Stratum]()
        picked = []
        for number, (row, prediction) in enumerate(self.members(rows), 1):
            if number in checked:
                continue
            if drawn := by_class.get(self._class_of(prediction)) or by_class.get(_LATER_ANSWERS):
                if ranks[drawn.stratum] in drawn.ranks:
                    picked.append(Picked(row, drawn.stratum, number))
                ranks[drawn.stratum] += 1
        return [picked[at] for at in np.random.default_rng([seed, 1]).permutation(len(picked))]

    def members(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Prediction]]:
        """Yield the rows that can be drawn, with their predictions, from another reading of the file."""
        for row in rows:
            prediction = self._prediction(row)
            if prediction is not None and not is_marked_trained_on(row.fields or {}, self._prefix):
                yield row, prediction

    def choose(
        self, read: Callable[[], Iterable[Row]], size: int, seed: int, gold: str
    ) -> list[tuple[Row, Prediction]]:
        """Return the rows that teach most, the most useful first. `read` gives the file's rows from the start.

        Raises:
            UsageError: The predictions are no labels with scores.
        """
        from toolkit.evaluation.choosing import choose, draw_pool

        first = [row.fields or {} for row, _ in islice(self.members(read()), _ROWS_TO_FIND_TEXT)]
        names = fields_to_read(first, gold, self._prefix)
        scored = (
            (position, " ".join(str(cell(row.fields or {}, name) or "") for name in names), prediction)
            for position, (row, prediction) in enumerate(self.members(read()))
            if prediction.scores
        )
        pool = draw_pool(scored, seed) if self._predictions.label_space().has_classes else []
        if not pool:
            raise UsageError(
                f"Rows for learning are chosen by their labels' scores in '{self._prefix}_scores', and these have "
                "none. Give the whole output of `toolkit label` without --scores 0, or use --for measuring."
            )
        ranks = {position: rank for rank, position in enumerate(choose(pool, size, seed))}
        found = {ranks[position]: member for position, member in enumerate(self.members(read())) if position in ranks}
        return [found[rank] for rank in sorted(found)]

    def _prediction(self, row: Row) -> Prediction | None:
        prediction = None if row.fields is None else stored_prediction(row.fields, self._prefix)
        return None if prediction is None or prediction.error else prediction


def _refuse_sample_fields(row: Row, source: str) -> None:
    fields = row.fields or {}
    if key := key_of(fields, STRATUM_FIELDS[0]) or key_of(fields, PURPOSE_FIELD) or key_of(fields, LABEL_FIELD):
        remedy = "so it is from a sample already. Draw from the whole labelled corpus"
    elif key := key_of(fields, ORDER_FIELD) or key_of(fields, ROW_FIELD):
        remedy = "which a check file needs for itself. Rename that field"
    else:
        return
    raise ToolkitError(f"{row.file or source}, line {row.line}: the row has {key!r}, {remedy}.")


def check_rows(picked: Iterable[Picked], gold: str, for_label: str | None = None) -> list[dict[str, Any]]:
    """Return the rows of a check file: each with its stratum, its position, and a gold field to fill in.

    A row without a stratum is marked as chosen for learning.
    """
    rows = []
    for order, (row, stratum, number) in enumerate(picked, 1):
        origin: dict[str, Any] = {PURPOSE_FIELD: "learning"}
        if stratum:
            origin = dict(zip(STRATUM_FIELDS, stratum, strict=True)) | {ROW_FIELD: number}
        if for_label is not None:
            origin[LABEL_FIELD] = for_label
        fields: dict[str, Any] = {**(row.fields or {}), **origin, ORDER_FIELD: order}
        fields.setdefault(key_of(fields, gold) or gold, "")
        rows.append(fields)
    return rows


def _name_classes(rows: Iterable[Row], source: Source, gold: str) -> None:
    """Put names in place of gold class numbers, since the metadata that has them does not reach the check file."""
    names_by_file = {file.name: stored_class_names(file, gold) for file in source.files}
    for row in rows:
        names = names_by_file.get(row.file or source.files[0].name)
        if names and row.fields and (key := key_of(row.fields, gold)):
            named = {-1: None, **dict(enumerate(names))}
            value = row.fields[key]
            is_list = isinstance(value, list)
            row.fields[key] = [named.get(item, item) for item in value] if is_list else named.get(value, value)


def _advancing(rows: Iterable[Row], bar: Progress) -> Iterator[Row]:
    for row in rows:
        bar.advance(1)
        yield row


def write_sample(
    source: Source,
    output: Path,
    size: int,
    *,
    purpose: Purpose,
    seed: int,
    gold: str,
    prefix: str,
    overwrite: bool,
    progress: bool,
    for_label: str | None,
    recall: float,
    earlier: EarlierSheets | None,
) -> Sample:
    """Draw rows of a labelled file, and write them as a check file.

    The arguments are those of `toolkit.sample`, where `earlier` is what its `after` holds.
    """
    if size < 1 or seed < 0:
        raise UsageError(f"The size is {size} and the seed {seed}. Give a size of at least 1, and a seed of 0 or more.")
    if purpose not in get_args(Purpose):
        raise UsageError(f"The purpose is {purpose!r}. Give 'measuring' or 'learning'.")
    if purpose == "learning" and for_label is not None:
        raise UsageError("--for-label draws a sample to measure with, so it does not go with --for learning. Give one.")
    if purpose == "learning" and size > _MOST_CHOSEN:
        raise UsageError(f"A round of learning has at most {_MOST_CHOSEN:,} rows. Choose fewer, and more afterwards.")
    if not gold.strip() or plain(gold) in added_fields([prefix]):
        raise UsageError(f"{gold!r} cannot be the field to fill in. Name another with --gold, such as `checked`.")
    if not source.is_file:
        raise UsageError("Sampling reads its input twice, so it needs a file.")
    check_output(output, source, overwrite, "-o")
    FileName.of(output).check()
    progress = progress and source.size > _QUICK_BYTES
    if for_label is not None:
        prefix, for_label = prefix_and_label(for_label, prefix, first_field_names(source.rows()))

    with Progress(None, 0, progress) as bar:
        population = Population(_advancing(source.rows(), bar), source.name, prefix, for_label)
        if plain(str(for_label)) != plain(str(population.for_label)):  # The rows were counted by a score that none has.
            population = Population(_advancing(source.rows(), bar), source.name, prefix, population.for_label)
    total = population.counts.total() + population.errors + population.trained_on
    draws = []
    if for_label is not None:
        draws = draw_by_score(population.counts, size, seed, recall, earlier)
    elif purpose == "measuring":
        draws = draw(population.counts, size, seed)
    chosen = []
    with Progress(total if draws else None, 0, progress) as bar:
        if draws:
            picked = population.pick(_advancing(source.rows(), bar), draws, seed, earlier.rows if earlier else ())
        else:
            chosen = population.choose(lambda: _advancing(source.rows(), bar), size, seed, gold)
            picked = [Picked(row) for row, _ in chosen]

    _name_classes((item.row for item in picked), source, gold)
    drawn_for = population.for_label if for_label is None or prefix == "pred" else f"{prefix}={population.for_label}"
    rows = check_rows(picked, gold, drawn_for)
    write_check_file(output, rows, gold, prefix, population.choices)
    already_labelled = sum(cell(row, gold) is not None for row in rows)
    classes = Counter(_class_of(prediction) for _, prediction in chosen)
    return Sample(
        output, draws, population.errors, already_labelled, population.trained_on, classes, population.for_label, prefix
    )
