"""What the comparisons of every kind of answer have in common."""

from enum import Enum, auto
from typing import Any, Protocol, Self

from toolkit.evaluation.design import Design
from toolkit.evaluation.results import Metrics
from toolkit.scoring.decisions import Prediction
from toolkit.tokens import Array


class Assumption(Enum):
    """What the rows that a checker skipped might have shown. Intervals hold the result under each."""

    RIGHT = auto()
    NO_LABEL_FITS = auto()
    ANOTHER_ANSWER = auto()


class Comparison(Protocol):
    """Each row's gold answer beside its predicted one, in compact arrays."""

    @property
    def right(self) -> Array:
        """[rows], whether the prediction is right."""

    def among(self, rows: Array) -> Self:
        """Return the comparison of the rows that a [rows] mask marks."""

    def assuming(self, skipped: Array, assumption: Assumption) -> Self:
        """Return a copy in which the rows that a [rows] mask marks have the gold answers that are assumed."""

    def metrics(self, design: Design) -> Metrics:
        """Return the overall figures."""


class ComparisonBuilder(Protocol):
    """Collects a comparison row by row."""

    def add(self, gold: Any, predicted: Any, prediction: Prediction) -> float | None:
        """Add a row.

        Args:
            gold: The gold answer in the task's terms, or None if the row was skipped.
            predicted: The predicted answer in the same terms.
            prediction: The prediction, with its scores.

        Returns:
            For a mistake, how confident or how large it is. Otherwise None.
        """

    def build(self) -> Comparison:
        """Return the comparison of the rows added."""
