"""Rough costs, in rows of a default run. They are counted and never timed, so the same job makes the same choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.backends.export import Export
from toolkit.scoring.tiers import Cascade
from toolkit.task.template import Values

# In products of an int8 weight with a token.
_HOST_ROW, _LINEAR_ROW, _LINEAR_FIT, _EXPORT = 3e7, 1e7, 1e12, 1.5e13
_TRAINING = 6  # passes of a row: two epochs, forward and back
_SMALL_MODEL = 11e6
_GPU = 50  # times a few cores
EXACT_WORK = 2.3


def _weights(export: Export) -> float:
    return float(export.weights or _SMALL_MODEL)


@dataclass(frozen=True)
class Costs:
    row: float
    tokens: float
    pace: float
    exact: float  # of a row in fp32

    @classmethod
    def of(cls, teacher: Cascade, export: Export, sample: Sequence[Values]) -> "Costs":
        method, precision = teacher.method, teacher.plan.precision
        tokens = float(np.mean([method.scorer.prompts.tokens(row, method.windows) for row in sample] or [1]))
        pace, exact = _GPU if precision == "fp16" else 1, 1 if precision == "fp32" else EXACT_WORK
        model = _weights(export) * tokens * method.scorer.cost * EXACT_WORK / exact
        return cls(model / pace + _HOST_ROW, tokens, pace, exact)

    @property
    def linear_row(self) -> float:
        return _LINEAR_ROW / self.row

    @property
    def linear_fit(self) -> float:
        return _LINEAR_FIT / self.row

    def transformer_row(self, export: Export | None = None) -> float:
        return (
            (_weights(export) if export else _SMALL_MODEL) * EXACT_WORK * self.tokens / self.pace + _HOST_ROW
        ) / self.row

    def transformer_fit(self, rows: int) -> float:
        return _TRAINING * rows * self.transformer_row() + _EXPORT / self.row
