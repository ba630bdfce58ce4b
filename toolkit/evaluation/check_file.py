"""The fields in which a check file records how its rows were drawn."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from toolkit.evaluation.cells import Fields, cell, key_of
from toolkit.examples.gold import LABEL_FIELD
from toolkit.task.answers import plain
from toolkit.task.cell_values import as_count

STRATUM_FIELDS = ("sample_stratum", "sample_stratum_rows", "sample_corpus_rows")
ORDER_FIELD = "sample_order"  # Files from release 0.3.0 lack it.
PURPOSE_FIELD = "sample_for"  # Only rows that were chosen for learning have it, and they have no stratum.
ROW_FIELD = "sample_row"  # The row's place among those that could be drawn. Files from release 0.3.0 lack it.
SAMPLE_FIELDS = (*STRATUM_FIELDS, ORDER_FIELD, PURPOSE_FIELD, ROW_FIELD, LABEL_FIELD)

_PREDICTION_SUFFIXES = ("label", "score", "scores", "error", "by", "demonstrations", "trained_on", "likely")
_MOST_STRATA = 100_000  # No sample has so many, so a higher number is damaged.


class Stratum(NamedTuple):
    """What a drawn row carries, under the names in `STRATUM_FIELDS`."""

    number: int
    rows: int  # of the labelled file that are in this stratum
    corpus_rows: int  # of the labelled file in all


def added_fields(prefixes: Iterable[str]) -> set[str]:
    """Return the plain spellings of the fields that sampling adds, and labelling under these prefixes."""
    predictions = (f"{prefix}_{suffix}" for prefix in prefixes for suffix in _PREDICTION_SUFFIXES)
    return {*map(plain, (*SAMPLE_FIELDS, *predictions))}


def stratum_of(fields: Fields) -> Stratum | None:
    """Return a row's stratum, or None if `toolkit sample` did not draw the row.

    Raises:
        ValueError: One of the fields is missing or damaged.
    """
    if not any(key_of(fields, name) for name in STRATUM_FIELDS):
        return None
    counts = []
    for name in STRATUM_FIELDS:
        if (count := as_count(cell(fields, name))) is None:
            raise ValueError(f"{name!r} must hold the whole number that `toolkit sample` wrote. Put it back.")
        counts.append(count)
    return Stratum(*counts)


def is_chosen_for_learning(fields: Fields) -> bool:
    """Return whether `toolkit sample --for learning` picked the row, so that it is no random one."""
    return cell(fields, PURPOSE_FIELD) is not None


def order_of(fields: Fields) -> int | None:
    """Return a row's position in the check file as it was written, from 1, if the row records it."""
    return as_count(cell(fields, ORDER_FIELD))


def row_number_of(fields: Fields) -> int | None:
    """Return a row's place among the rows that could be drawn, from 1, which tells a row that two sheets share."""
    return as_count(cell(fields, ROW_FIELD))


class StrataCheck:
    """Checks that rows come from one sample. Weights from several, or from none, give figures about no corpus."""

    def __init__(self) -> None:
        self._strata: dict[int, Stratum] = {}
        self._drawn = Counter[int]()
        self._row_numbers: set[tuple[Stratum | None, int]] = set()
        self._rows_in_strata = 0
        self._corpus_rows: int | None = None  # 0 where the rows are not from a sample

    @property
    def recorded(self) -> list[Stratum]:
        """The strata so far."""
        return list(self._strata.values())

    def by_number(self) -> list[Stratum]:
        """Return the strata from number 1 to the highest so far, with an empty one for each that no row records."""
        numbers = range(1, max(self._strata, default=0) + 1)
        return [self._strata.get(number) or Stratum(number, 0, self._corpus_rows or 0) for number in numbers]

    def add(self, stratum: Stratum | None, row_number: int | None = None) -> None:
        """Take the next row's stratum. A row whose number came before in that stratum counts once.

        Raises:
            ValueError: The row cannot be from the same sample as the earlier ones.
        """
        if stratum and row_number:
            if (stratum, row_number) in self._row_numbers:
                return
            self._row_numbers.add((stratum, row_number))
        corpus_rows = stratum.corpus_rows if stratum else 0
        if self._corpus_rows is None:
            self._corpus_rows = corpus_rows
        if corpus_rows != self._corpus_rows or (stratum and not self._fits(stratum)):
            raise ValueError(
                "the file mixes rows of a sample with others, or repeats them. Evaluate each sample alone, or remove "
                f"the fields {', '.join(STRATUM_FIELDS)} to count every row alike."
            )

    def _fits(self, stratum: Stratum) -> bool:
        if stratum.number not in self._strata:
            self._strata[stratum.number] = stratum
            self._rows_in_strata += stratum.rows
        self._drawn[stratum.number] += 1
        return (
            self._strata[stratum.number] == stratum
            and stratum.number <= min(stratum.corpus_rows, _MOST_STRATA)
            and self._rows_in_strata <= stratum.corpus_rows
            and self._drawn[stratum.number] <= stratum.rows
        )
