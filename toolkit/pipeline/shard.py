"""One shard's way, which is the same on every worker: read its rows, predict, count, and write its part."""

import operator
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import Fields, Row, as_text
from toolkit.corpus.output import matching_lines, write_part
from toolkit.corpus.scan import StoredBlock, read_blocks
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.predictor import Predicted, Predictor, Texts
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.decisions import MultiLabel, Prediction, Regression
from toolkit.scoring.learned import fingerprint
from toolkit.scoring.tiers import Audit, AuditedRow, Plan
from toolkit.task.template import FieldReader, Unusable

if TYPE_CHECKING:
    from toolkit.pipeline.filtering import RowFilter

_LABELS_COUNTED = 20_000  # Open-vocabulary answers have no bound, so beyond this the rarest are forgotten.


@dataclass(frozen=True)
class Shard:
    """The rows `start` to `stop` of a run. They are in stored blocks, or else held here, as a pipe's are."""

    start: int
    stop: int
    blocks: Sequence[StoredBlock] = ()
    held: Sequence[Any] = ()

    @property
    def weight(self) -> int:
        """The `weight` of its stored rows, which bounds the memory that labelling them takes."""
        return sum(block.row_bytes for block in self.blocks)

    def read(self) -> Sequence[Any]:
        """Return the rows."""
        if not self.blocks:
            return self.held
        first_row = self.blocks[0].first_row
        return list(chain.from_iterable(read_blocks(self.blocks)))[self.start - first_row : self.stop - first_row]

    def split(self, count: int) -> tuple[Self, Self]:
        """Return the first `count` rows and the rest, as two shards."""
        middle = self.start + count
        return replace(self, stop=middle, held=self.held[:count]), replace(self, start=middle, held=self.held[count:])


def checksum_of(rows: Iterable[Row], checksum: int = 0) -> int:
    """Return the CRC-32 of the rows' bytes, going on from that of earlier rows."""
    for row in rows:
        checksum = zlib.crc32(row.raw, checksum)
    return checksum


class Tally(msgspec.Struct):
    """The counts of some rows. Tallies of consecutive rows can be added."""

    rows: int = 0
    errors: int = 0
    first_error: str | None = None
    malformed: int = 0  # error rows that could not be parsed, whose content is kept as text
    shortened: int = 0
    unlabelled: int = 0  # scored, but below the minimum score or with an empty set of labels
    labels: dict[str, int] = {}
    total: float | None = None  # of a regression's values
    tiers: dict[str, int] = {}
    audit: Audit = Audit()

    @classmethod
    def of(cls, rows: Sequence[Row], predicted: Predicted) -> Self:
        """Count one shard's answers."""
        answers = [prediction.label for prediction in predicted.predictions if prediction.error is None]
        tally = cls(len(rows), len(rows) - len(answers), shortened=predicted.shortened, tiers=predicted.tiers)
        if tally.errors:
            pairs = zip(rows, predicted.predictions, strict=True)
            tally.first_error = next(_describe(row, answer.error) for row, answer in pairs if answer.error)
            tally.malformed = sum(row.fields is None for row in rows)
        if answers and isinstance(answers[0], float):
            tally.total = sum(answers)
        else:
            given = list(filter(None, answers))
            tally.unlabelled = len(answers) - len(given)
            tally.labels = dict(Counter(chain.from_iterable(given) if given and isinstance(given[0], list) else given))
        return tally

    def __add__(self, later: "Tally") -> "Tally":
        labels = Counter(self.labels) + Counter(later.labels)
        return Tally(
            rows=self.rows + later.rows,
            errors=self.errors + later.errors,
            first_error=self.first_error or later.first_error,
            malformed=self.malformed + later.malformed,
            shortened=self.shortened + later.shortened,
            unlabelled=self.unlabelled + later.unlabelled,
            labels=dict(labels.most_common(_LABELS_COUNTED // 2) if len(labels) > _LABELS_COUNTED else labels),
            total=self.total if later.total is None else later.total + (self.total or 0.0),
            tiers=dict(Counter(self.tiers) + Counter(later.tiers)),
            audit=self.audit,
        )


class Columns:
    """The fields that one task adds to a row.

    Args:
        predictor: Decides which fields there are, and of what types.
        prefix: What their names begin with.
        keep: The input's fields to copy, or None for all.
        source_name: What messages call the corpus.
        scores: How many of a row's highest scores to give, or None for all.
    """

    def __init__(
        self, predictor: Predictor, prefix: str, keep: Sequence[str] | None, source_name: str, scores: int | None = None
    ) -> None:
        if not prefix:
            raise UsageError("The prefix is empty. Give a word, such as `pred`.")
        if scores is not None and scores < 0:
            raise UsageError(f"--scores is {scores}. Give how many scores to keep, or 0 for none.")
        self.prefix = f"{prefix}_"
        self.keep = keep
        self._source_name = source_name
        self._most_scores = scores
        self._is_yes_or_no = predictor.assets.is_yes_or_no
        # Each column has a value that stands for its type.
        self._typed: Fields = {"label": _value_like_label(predictor), "score": 0.0, "scores": "", "error": ""}
        if predictor.config.agreement:
            self._typed["by"] = ""
        if predictor.config.show_demonstrations:
            self._typed["demonstrations"] = ""
        if predictor.assets.training_rows:
            self._typed["trained_on"] = True
        names = {self.prefix + name for name in (*self._typed, "raw", "demonstrations")}
        self._reserved = names if keep is None else names.intersection(keep)
        if scores == 0:
            del self._typed["scores"]

    def of_table(self, tally: Tally) -> Fields:
        """Return the columns that a table of these rows gets, each with a value of its type."""
        typed = self._typed | ({"raw": ""} if tally.malformed else {})
        return {self.prefix + name: value for name, value in typed.items()}

    def check(self, row: Row) -> None:
        """Raise ToolkitError if a parsed row has a field that would be overwritten."""
        if row.fields and not self._reserved.isdisjoint(row.fields):
            taken = next(name for name in row.fields if name in self._reserved)
            raise ToolkitError(
                f"{row.file or self._source_name}, line {row.line}: the field {taken!r} exists and would be "
                "overwritten. Name the new fields otherwise with --prefix."
            )

    def check_kept(self, rows: Iterable[Row]) -> None:
        """Read parsed rows until every field to keep has been seen, and raise ToolkitError if one never is."""
        present: dict[str, None] = {}
        missing = list(self.keep or ())
        for row in rows if missing else ():
            present.update(dict.fromkeys(row.fields or ()))
            missing = [name for name in missing if name not in present]
            if not missing:
                return
        if present:
            advice = suggest(missing[0], list(present)[:50])
            raise ToolkitError(f"--keep names {missing[0]!r}, a field not seen in {self._source_name}. {advice}")

    def added_fields(self, rows: Sequence[Row], predictions: Sequence[Prediction]) -> list[Fields]:
        """Return the new fields of each row."""
        if self._is_yes_or_no:
            predictions = list(map(as_yes_or_no, predictions))
        label, score, scores = (self.prefix + name for name in ("label", "score", "scores"))
        added = [{label: answer.label, score: answer.score, scores: answer.scores} for answer in predictions]
        for row, answer, fields in zip(rows, predictions, added, strict=True):
            if self._most_scores == 0:
                del fields[scores]
            elif self._most_scores and answer.scores:
                fields[scores] = _highest(answer.scores, self._most_scores)
            if answer.by is not None:
                fields[self.prefix + "by"] = answer.by
            if answer.demonstrations is not None:
                fields[self.prefix + "demonstrations"] = answer.demonstrations
            if answer.error is not None:
                fields[self.prefix + "error"] = _describe(row, answer.error)
                if row.fields is None:
                    fields[self.prefix + "raw"] = row.raw.decode(errors="backslashreplace")
        return added


def _value_like_label(predictor: Predictor) -> Any:
    """Return a value of the type that a task's labels have."""
    if predictor.assets.is_yes_or_no:
        return True
    if isinstance(predictor.method.decision, MultiLabel):
        return [""]
    return 0.0 if isinstance(predictor.method.decision, Regression) else ""


def as_yes_or_no(prediction: Prediction) -> Prediction:
    """Return a prediction whose label is "true" or "false" with a boolean in its place."""
    return msgspec.structs.replace(prediction, label=prediction.label and prediction.label == "true")


def _highest(scores: dict[str, float], count: int) -> dict[str, float]:
    return {name: scores[name] for name in sorted(scores, key=scores.__getitem__, reverse=True)[:count]}


def _describe(row: Row, cause: str) -> str:
    return as_text(f"{row.place}: {cause}")


@dataclass(frozen=True)
class TaskSettings:
    """What one task reads of a row, and adds to it."""

    reader: FieldReader
    columns: Columns
    student_folder: Path | None = None

    def texts_of(self, row: Row) -> Texts:
        """Parse a row, and return what the task reads of it."""
        fields = jsonl.parse(row).fields
        if fields is None:
            return Unusable(row.problem)
        self.columns.check(row)
        return self.reader(fields)


@dataclass(frozen=True)
class ShardSettings:
    """What a worker needs, beside its predictors and their plans, to label any shard of one run."""

    tasks: Sequence[TaskSettings]
    copied_fields: Sequence[str] | None  # the input's fields that a part's lines hold; None for all
    parts_folder: Path | None  # None where the lines go back to the driver, for a stream
    compress: bool
    row_filter: "RowFilter | None" = None


class ShardResult(NamedTuple):
    """What a worker tells the driver about a shard."""

    tallies: list[Tally]  # for each task
    audited: list[list[AuditedRow]]  # likewise
    matched: int  # the rows that are to be in the output
    lines: bytes  # empty where the worker has written them as a part


def label_shard(
    settings: ShardSettings, group: PredictorGroup, plans: Sequence[Plan], shard: Shard, advance: Advance = no_progress
) -> ShardResult:
    """Label a shard and write its part. Running a shard twice under the same plans writes the same file twice.

    Raises:
        ToolkitError: The input has changed since it was scanned, or a row has one of the new fields already.
    """
    for task, predictor in zip(settings.tasks, group.predictors, strict=True):
        if task.student_folder:
            predictor.follow_student(task.student_folder)
    rows = shard.read()
    texts = [list(map(task.texts_of, rows)) for task in settings.tasks]
    predicted = group.predict(texts, plans, rank=shard.start, advance=advance)
    added, *added_by_others = map(
        partial(_added_fields, rows), settings.tasks, group.predictors, plans, texts, predicted
    )
    for more in added_by_others:
        added = list(map(operator.or_, added, more))
    lines = jsonl.extend_all(rows, added, settings.copied_fields)
    matched = len(rows)
    if settings.row_filter:
        matches = settings.row_filter.matches(predicted)
        matched = sum(matches)
        lines = matching_lines(lines, matches, for_part=settings.parts_folder is not None)
    if settings.parts_folder:
        write_part(settings.parts_folder, range(shard.start, shard.stop), lines, settings.compress)
        lines = b""
    return ShardResult([Tally.of(rows, own) for own in predicted], [own.audited for own in predicted], matched, lines)


def _added_fields(
    rows: Sequence[Row], task: TaskSettings, predictor: Predictor, plan: Plan, texts: Sequence[Texts], own: Predicted
) -> list[Fields]:
    added = task.columns.added_fields(rows, own.predictions)
    checked = plan.head.checked if plan.head else None
    if training_rows := checked.answers if checked else predictor.assets.training_rows:
        for row_texts, fields in zip(texts, added, strict=True):
            if not isinstance(row_texts, Unusable) and fingerprint(row_texts) in training_rows:
                fields[task.columns.prefix + "trained_on"] = True
    return added
