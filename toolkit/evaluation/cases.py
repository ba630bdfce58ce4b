"""Rows with their gold labels, from a file or from Python. They are read in several passes, and never held."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from toolkit.corpus.inputs import Row, weight
from toolkit.errors import ToolkitError, suggest
from toolkit.evaluation.cells import (
    Fields,
    cell,
    has_prediction,
    key_of,
    one_line,
    prediction_prefixes,
    stored_prediction,
)
from toolkit.evaluation.check_file import (
    StrataCheck,
    Stratum,
    added_fields,
    is_chosen_for_learning,
    order_of,
    row_number_of,
    stratum_of,
)
from toolkit.evaluation.label_space import StoredPredictions
from toolkit.evaluation.results import LeftOut
from toolkit.examples.gold import LABEL_FIELD
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import plain
from toolkit.task.template import MissingField, filled, find_field

_LONGEST_EXCERPT = 400
_ROWS_FOR_FIELD_NAMES = 1000
_MOST_FIELD_NAMES = 50  # of each row
_FIRST_ROWS = 500
_FIRST_BYTES = 4 << 20


class Case(msgspec.Struct, gc=False):
    """A row to evaluate."""

    line: int
    file: str  # where the corpus has several
    fields: Fields
    gold: Any  # as it was written, or None for an empty cell
    stratum: Stratum | None
    order: int  # its place in the order of drawing, or else in the file
    answer: Any = None  # `gold` in the task's terms, once an evaluator has read it


class GoldRows:
    """The rows to evaluate. Making one reads them through, so that a fault in them does not wait for a model to load.

    Args:
        read: Gives the rows from the start, each time that it is called.
        source: What messages call the rows.
        gold: The gold labels' field.
        prefix: What the fields of stored predictions begin with.
        keep_unlabelled: Whether every row without a gold label is a case too. Those of a check file always are.

    Attributes:
        first: The first rows that are cases.
        field_names: The names of the first rows' fields.
        has_gold: Whether any row has a gold label.
        is_labelled: Whether any case has a stored prediction.
        is_sample: Whether `toolkit sample` drew the rows.
        first_chosen: The first case that `toolkit sample --for learning` chose, if there is one.
        drawn_for: The first case that `toolkit sample --for-label` drew, if there is one.
        strata: The strata that the rows record.
        files: The names of the files that have cases, where there are several.
        has_order: Whether every case records its place in the order of drawing.
        predictions: What the stored predictions show of their task.

    Raises:
        ToolkitError: No row can be read, none has a gold label, or a check file's weights are damaged.
    """

    def __init__(
        self, read: Callable[[], Iterable[Row]], source: str, gold: str, prefix: str, *, keep_unlabelled: bool = False
    ) -> None:
        self._read = read
        self._gold = gold
        self._keep_unlabelled = keep_unlabelled
        self.source = source
        self.first: list[Row] = []
        self.field_names: dict[str, None] = {}
        self.has_gold = False
        self.is_labelled = False
        self.is_sample = False
        self.first_chosen: Case | None = None
        self.drawn_for: Case | None = None
        self.strata = StrataCheck()
        self.files: dict[str, None] = {}
        self.has_order = True
        self.predictions = StoredPredictions()
        self._scan(prefix)

    def cases(self, left_out: LeftOut | None = None) -> Iterator[Case]:
        """Read the cases from the start. `left_out` counts the other rows."""
        return (case for _, case in self._cases(self._read(), left_out or LeftOut()))

    def no_gold_error(self) -> ToolkitError:
        """Return the error that says why no row has a gold label."""
        if key_of(self.field_names, self._gold):
            return ToolkitError(
                f"{self.source}: {self._gold!r} is empty in every row. Fill in the right labels, or use --gold."
            )
        return ToolkitError(
            f"{self.source} has no field {self._gold!r}. Name the gold labels' field with --gold. "
            f"{suggest(self._gold, self.field_names)}"
        )

    def _scan(self, prefix: str) -> None:
        left_out = LeftOut()
        first_bytes = 0
        for row, case in self._cases(self._noting_fields(self._read()), left_out):
            if case.gold is not None or case.stratum:
                try:
                    self.strata.add(case.stratum, row_number_of(case.fields))
                except ValueError as error:
                    raise error_at(case, self.source, error) from None
                self.has_order = self.has_order and order_of(case.fields) is not None
            self.has_gold |= case.gold is not None
            self.is_sample |= case.stratum is not None
            if self.first_chosen is None and is_chosen_for_learning(case.fields):
                self.first_chosen = case
            if self.drawn_for is None and cell(case.fields, LABEL_FIELD) is not None:
                self.drawn_for = case
            if case.file:
                self.files[case.file] = None
            if has_prediction(case.fields, prefix):
                self.is_labelled = True
                self.predictions.add(stored_prediction(case.fields, prefix))
            if len(self.first) < _FIRST_ROWS and first_bytes < _FIRST_BYTES:
                self.first.append(row)
                first_bytes += weight(row.raw)
        if not self.field_names:
            cause = f"; {left_out.first_error}" if left_out.errors else ""
            raise ToolkitError(
                f"{self.source} has no rows that can be read{cause}. Give a file of rows with named fields."
            )
        if not self.has_gold and not self._keep_unlabelled:
            raise self.no_gold_error()

    def _noting_fields(self, rows: Iterable[Row]) -> Iterator[Row]:
        noted = 0
        for row in rows:
            if row.fields and noted < _ROWS_FOR_FIELD_NAMES:
                self.field_names.update(dict.fromkeys(map(str, islice(row.fields, _MOST_FIELD_NAMES))))
                noted += 1
            yield row

    def _cases(self, rows: Iterable[Row], left_out: LeftOut) -> Iterator[tuple[Row, Case]]:
        for position, row in enumerate(rows, 1):
            if row.fields is None:
                left_out.add_error(row.file, row.line, row.problem)
                continue
            case = Case(row.line, row.file, row.fields, value_in(row.fields, self._gold), None, position)
            try:
                case.stratum = stratum_of(row.fields)
            except ValueError as error:
                if case.gold is not None:  # A line of notes below a spreadsheet's table has neither.
                    raise error_at(case, self.source, error) from None
            if case.stratum and self.has_order:
                case.order = order_of(row.fields) or position
            if case.gold is not None or case.stratum or self._keep_unlabelled:
                yield row, case
            else:
                left_out.no_gold += 1


def value_in(fields: Fields, name: str) -> Any:
    """Return the value of a field that the user named, which may be a path into the row, or None if it is empty."""
    if (key := key_of(fields, name)) is not None:
        return filled(fields[key])
    if "." not in name and "[" not in name:
        return None
    value = find_field(fields, name)
    return None if isinstance(value, MissingField) else filled(value)


def error_at(case: Case, source: str, cause: object) -> ToolkitError:
    """Return an error that names a case's file and line."""
    return ToolkitError(f"{case.file or source}, line {case.line}: {cause}")


def without_errors(
    predicted: Iterable[tuple[Case, Prediction]], left_out: LeftOut, source: str
) -> Iterator[tuple[Case, Prediction]]:
    """Pass on the cases whose predictions have no error, and count the others.

    Raises:
        ToolkitError: Every prediction has an error.
    """
    found = False
    for case, prediction in predicted:
        if prediction.error:
            left_out.add_error(case.file, case.line, prediction.error)
        else:
            found = True
            yield case, prediction
    if not found:
        raise nothing_scored(source, left_out)


def nothing_scored(source: str, left_out: LeftOut) -> ToolkitError:
    """Return the error that says why no row has both a gold label and a prediction."""
    return ToolkitError(
        f"{source} has no row that can be scored; {left_out.first_error}. Correct that field, or check "
        "--text-field and --prefix."
    )


def text_fields(fields: Fields, text_field: str | None, gold: str, prefix: str) -> tuple[str, ...]:
    """Return where a row's text is when no task says so: in the named field, in `text`, or else in all its texts."""
    if text_field or key_of(fields, "text"):
        return (text_field or "text",)
    added = {plain(gold), *added_fields([prefix, *prediction_prefixes(fields)])}
    return tuple(
        key
        for key, value in fields.items()
        if isinstance(key, str) and isinstance(value, str)
        if plain(key) not in added
    )


def excerpt(texts: Iterable[object]) -> str:
    """Return the start of a row's texts, on one line."""
    text = " | ".join(one_line(str(text)[: 4 * _LONGEST_EXCERPT]) for text in texts if text)
    return text if len(text) <= _LONGEST_EXCERPT else text[: _LONGEST_EXCERPT - 1] + "…"
