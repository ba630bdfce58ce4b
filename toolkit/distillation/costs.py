"""Rough costs, in rows of a default run. They are counted and never timed, so the same job makes the same choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.backends.export import Export
from toolkit.scoring.tiers import Cascade
from toolkit.task.template import Values

# These four are in operations, where one operation multiplies an int8 weight with a token.
_HOST_ROW = 3e7  # reading, tokenising and writing a row
_LINEAR_ROW = 1e7
_LINEAR_FIT = 1e12
_EXPORT = 1.5e13

_TRAINING_PASSES = 6  # Two epochs, forward and backward, cost this many forward passes.
_SMALL_MODEL_WEIGHTS = 11e6
_GPU_SPEED = 50  # relative to a few cores
EXACT_WORK = 2.3  # the cost of fp32, relative to the fast tier


def _weights(export: Export) -> float:
    return float(export.weights or _SMALL_MODEL_WEIGHTS)


@dataclass(frozen=True)
class Costs:
    """What each kind of work costs for one teacher and corpus.

    Attributes:
        row_operations: The operations in one row of a default run, which is the unit of all other costs.
        tokens: The mean length of a prompt.
        speed: The device's speed, relative to a few cores.
        exact: The cost of a row in fp32.
    """

    row_operations: float
    tokens: float
    speed: float
    exact: float

    @classmethod
    def of(cls, teacher: Cascade, export: Export, sample: Sequence[Values]) -> "Costs":
        """Estimate the costs from the teacher's size and a sample of the corpus."""
        method = teacher.method
        tokens = float(np.mean([method.scorer.prompts.tokens(row, method.windows) for row in sample] or [1]))
        speed = _GPU_SPEED if teacher.plan.precision == "fp16" else 1
        exact = 1 if teacher.plan.precision == "fp32" else EXACT_WORK
        model_operations = _weights(export) * tokens * method.scorer.cost * EXACT_WORK / exact
        return cls(model_operations / speed + _HOST_ROW, tokens, speed, exact)

    @property
    def linear_row(self) -> float:
        """The cost of one row for the linear student."""
        return _LINEAR_ROW / self.row_operations

    @property
    def linear_fit(self) -> float:
        """The cost of fitting the linear student once."""
        return _LINEAR_FIT / self.row_operations

    def transformer_row(self, export: Export | None = None) -> float:
        """Return the cost of one row for this transformer student, or for a typical one."""
        weights = _weights(export) if export else _SMALL_MODEL_WEIGHTS
        return (weights * EXACT_WORK * self.tokens / self.speed + _HOST_ROW) / self.row_operations

    def transformer_fit(self, rows: int) -> float:
        """Return the cost of training a typical transformer student on so many rows, and of exporting it."""
        return _TRAINING_PASSES * rows * self.transformer_row() + _EXPORT / self.row_operations
