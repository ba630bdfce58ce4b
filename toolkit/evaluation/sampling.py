"""Draw rows for a person to check, across the predicted classes, and record how they were drawn.

The file is read twice: once to count the classes, and once to pick rows by their rank within their stratum.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.corpus.formats import Name
from toolkit.corpus.rows import Row
from toolkit.corpus.source import Source
from toolkit.corpus.writing import check_output, write_rows
from toolkit.errors import ToolkitError, UsageError
from toolkit.evaluation.cells import Fields, cell, key_of, number, printable, stored_prediction
from toolkit.evaluation.results import NO_LABEL
from toolkit.evaluation.tables import Table, as_text
from toolkit.jobs.progress import Progress
from toolkit.scoring.decisions import Prediction

STRATUM_FIELDS = ("sample_stratum", "sample_stratum_rows", "sample_corpus_rows")
_MOST_CLASSES = 20_000  # Open-vocabulary answers have no bound, so later ones are counted together.
_QUICK_BYTES = 50_000_000  # A file this small is read before a progress bar could be.
_NUMBERS, _LATER = "(all values)", "(later answers)"


class Stratum(NamedTuple):
    """What a sampled row carries, under the names in `STRATUM_FIELDS`."""

    number: int
    rows: int
    corpus_rows: int


def stratum_of(fields: Fields) -> Stratum | None:
    if fields.keys().isdisjoint(STRATUM_FIELDS):
        return None
    values = [number(fields.get(name)) for name in STRATUM_FIELDS]
    for name, value in zip(STRATUM_FIELDS, values, strict=True):
        if value is None or value < 1 or value % 1:
            raise ValueError(f"{name!r} must hold the whole number that `toolkit sample` wrote. Put it back.")
    return Stratum(*(int(value or 0) for value in values))


@dataclass(frozen=True)
class Draw:
    """The rows to take from one stratum, by their rank among its rows."""

    classes: list[str]
    stratum: Stratum
    ranks: frozenset[int]


def draw(counts: Mapping[str, int], size: int, seed: int) -> list[Draw]:
    """Half the rows go to the classes evenly and half by size, which at worst doubles the accuracy's variance.

    Classes that would get less than a row share a stratum.
    """
    total = sum(counts.values())
    quotas = {name: size / 2 * (count / total + 1 / len(counts)) for name, count in sorted(counts.items())}
    small = [name for name, quota in quotas.items() if quota < 1]
    strata = [[name] for name, quota in quotas.items() if quota >= 1] + [small] * bool(small)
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


@dataclass(frozen=True)
class Sample:
    """What `toolkit sample` wrote."""

    output: Path
    draws: list[Draw]
    errors: int  # rows with no prediction, which are no part of the corpus that is estimated
    already_labelled: int  # drawn rows whose gold field had a value

    @property
    def rows(self) -> int:
        return sum(len(own.ranks) for own in self.draws)

    def __str__(self) -> str:
        rows = [
            [
                printable(own.classes[0]) if len(own.classes) == 1 else f"({len(own.classes):,} small classes)",
                f"{own.stratum.rows:,}",
                f"{len(own.ranks):,}",
            ]
            for own in sorted(self.draws, key=lambda own: -own.stratum.rows)
        ]
        left_out = f"Left out {self.errors:,} rows that have errors." * bool(self.errors)
        return as_text([Table("", ["predicted", "rows", "drawn"], rows, left_out)])


def _class_of(prediction: Prediction) -> str:
    label, scores = prediction.label, prediction.scores or {}
    if prediction.score is None and number(label) is not None:
        return _NUMBERS
    if isinstance(label, list):
        label = max(map(str, label), key=lambda name: number(scores.get(name)) or 0, default=None)
    return NO_LABEL if label is None else str(label)


def _classes(source: Source, prefix: str, progress: Progress) -> Iterator[tuple[Row, str | None]]:
    """Each row with its predicted class, which is None for a row with an error."""
    for row in source.rows():
        progress.advance(1)
        prediction = None if row.fields is None else stored_prediction(row.fields, prefix)
        yield row, None if prediction is None or prediction.error else _class_of(prediction)


def _count(rows: Iterable[tuple[Row, str | None]], source: Source) -> tuple[Counter[str], int]:
    counts: Counter[str] = Counter()
    errors = 0
    for row, name in rows:
        if row.fields and STRATUM_FIELDS[0] in row.fields:
            raise ToolkitError(
                f"{source.where(row)}: the row has {STRATUM_FIELDS[0]!r}, so it is from a sample already. "
                "Draw from the whole labelled corpus."
            )
        if name is None:
            errors += 1
        else:
            counts[name if name in counts or len(counts) < _MOST_CLASSES else _LATER] += 1
    return counts, errors


def _pick(rows: Iterable[tuple[Row, str | None]], draws: list[Draw]) -> Iterator[tuple[Row, Stratum]]:
    by_class = {name: own for own in draws for name in own.classes}
    ranks: Counter[Stratum] = Counter()
    for row, name in rows:
        if name is not None and (own := by_class.get(name) or by_class.get(_LATER)):
            if ranks[own.stratum] in own.ranks:
                yield row, own.stratum
            ranks[own.stratum] += 1


def _choices(rows: Iterable[Fields], prefix: str) -> list[str]:
    """The labels for a drop-down list, where a row takes just one of a fixed set."""
    predictions = [stored_prediction(fields, prefix) for fields in rows]
    tables = {tuple(prediction.scores or ()) for prediction in predictions}
    one = all(own.score is not None and not isinstance(own.label, list) for own in predictions)
    return list(tables.pop()) if one and len(tables) == 1 else []


def write_sample(
    source: Source, output: Path, size: int, *, seed: int, gold: str, prefix: str, overwrite: bool, progress: bool
) -> Sample:
    if size < 1 or seed < 0:
        raise UsageError(f"The size is {size} and the seed {seed}. Give a size of at least 1, and a seed of 0 or more.")
    if not gold.strip() or gold in STRATUM_FIELDS or gold.startswith(f"{prefix}_"):
        raise UsageError(f"{gold!r} cannot be the field to fill in. Name another with --gold, such as `checked`.")
    if not source.is_file:
        raise UsageError("Sampling reads its input twice, so it needs a file.")
    check_output(output, source, overwrite, "-o")
    Name.of(output).check()
    progress = progress and sum(file.path.stat().st_size for file in source.files) > _QUICK_BYTES
    with Progress(None, 0, progress) as bar:
        counts, errors = _count(_classes(source, prefix, bar), source)
    if not counts:
        raise ToolkitError(
            f"{source.name} has no row with a prediction in '{prefix}_label'. Give a file that `toolkit label` wrote, "
            "and its --prefix if it had one."
        )
    draws = draw(counts, size, seed)
    with Progress(counts.total() + errors, 0, progress) as bar:
        picked = list(_pick(_classes(source, prefix, bar), draws))
    # Shuffled, so that whoever stops half way has still checked a random sample.
    shuffled = [picked[at] for at in np.random.default_rng([seed, 1]).permutation(len(picked))]

    def added(row: Row, stratum: Stratum) -> dict[str, Any]:
        return dict(zip(STRATUM_FIELDS, stratum, strict=True)) | ({} if key_of(row.fields or {}, gold) else {gold: ""})

    rows = [(row.fields or {}) | added(row, stratum) for row, stratum in shuffled]
    names = _choices(rows, prefix)
    write_rows(output, rows, choices={key_of(rows[0], gold) or gold: names} if names else None, overwrite=True)
    return Sample(output, draws, errors, sum(cell(row.fields or {}, gold) is not None for row, _ in picked))
