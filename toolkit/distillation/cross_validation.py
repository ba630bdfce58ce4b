"""Fit a linear model to labelled rows, and judge it and their labels by cross-validation.

Every row is predicted by a model that has not seen its text. That gives the accuracy, the scale of the logits, and the
rows whose labels the other rows contradict most.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from toolkit.backends.export import Problem
from toolkit.backends.linear import WeightTable
from toolkit.distillation.regression import Batch, Features, best_scale, loss, scaled
from toolkit.reporting import Advance
from toolkit.scoring.decisions import Decision
from toolkit.tokens import Array, Ragged

_STEPS = (12, 24)  # the fewest and the most
_PENALTY = 0.1  # Labels are noisier than a teacher's probabilities, so this is above a student's.
_MOST_FOLDS = 5
_ROWS_IN_ALL_FOLDS = 300_000  # A larger file has fewer folds, down to two.
_CALIBRATION_LOGITS = 1_000_000
_MOST_SUSPECTS = 1000


class StoredBatch(NamedTuple):
    """Consecutive labelled rows, as flat arrays. The targets are a sparse matrix, [rows, classes], in CSR form."""

    ngrams: np.ndarray
    lengths: np.ndarray
    probabilities: np.ndarray
    columns: np.ndarray
    bounds: np.ndarray

    def take(self, rows: Array, classes: int) -> Batch:
        """Return the rows that a mask marks."""
        targets = sparse.csr_array((self.probabilities, self.columns, self.bounds), (len(self.lengths), classes))
        ngrams = Ragged.from_flat(self.ngrams, self.lengths).take(rows)
        return Batch(ngrams, targets.toarray()[rows], np.ones(len(ngrams.lengths), np.float32))


def assign_folds(text_hashes: Array, seed: int) -> Array:
    """Return each row's fold: [rows]. Rows with the same hash share one, so that no repeat is scored by its copy."""
    distinct, numbers = np.unique(text_hashes, return_inverse=True)
    count = np.clip(_ROWS_IN_ALL_FOLDS // len(text_hashes), 2, _MOST_FOLDS)
    return (np.random.default_rng(seed).permutation(len(distinct)) % count).astype(np.int8)[numbers]


def steps_for(rows: int) -> int:
    """Return the number of L-BFGS steps. More rows take more steps, and few rows would be overfitted by them."""
    return int(np.clip(np.sqrt(rows) / 5, *_STEPS))


class Contradicted(NamedTuple):
    """Rows whose held-out prediction differs from their label, the most strongly contradicted first."""

    rows: Array  # their positions among the labelled rows
    margins: Array  # by how much the loss of the label exceeds that of the prediction
    logits: Array  # [rows, classes]
    given: Array  # marks their labels: [rows, classes]


@dataclass(frozen=True)
class Validated:
    """A model that was fitted to all rows, and what the held-out predictions showed.

    Attributes:
        table: The model, with calibrated logits.
        right: Marks the rows whose held-out prediction equals their label, or for multi-label all their labels.
        labelled: The number of rows that have each class.
        predicted: The number of rows for which each class was predicted.
        found: The number of rows that have each class and for which it was predicted.
        contradicted: The rows whose labels are likeliest to be wrong, with calibrated logits.
    """

    table: WeightTable
    right: Array
    labelled: Array
    predicted: Array
    found: Array
    contradicted: Contradicted


def cross_validate(
    features: Features,
    stored: Iterable[StoredBatch],
    label_rows: Batch,
    folds: Array,
    decision: Decision,
    problem: Problem,
    advance: Advance,
) -> Validated:
    """Fit a model without each fold in turn, and then one on all rows.

    Args:
        features: The features of all rows.
        stored: The labelled rows, which can be iterated many times.
        label_rows: The labels' words as examples, which every model learns from.
        folds: What `assign_folds` returned.
        decision: Turns logits into answers.
        problem: The kind of loss.
        advance: Hears of each fitted model's share of the rows.
    """
    classes = label_rows.targets.shape[1]
    fold_count = int(folds.max()) + 1

    def batches(choose: Callable[[Array], Array]) -> Iterator[tuple[Array, Batch]]:
        """Yield the rows whose folds `choose` marks, with their positions."""
        start = 0
        for batch in stored:
            chosen = choose(folds[start : start + len(batch.lengths)])
            if chosen.any():
                yield start + np.flatnonzero(chosen), batch.take(chosen, classes)
            start += len(batch.lengths)

    def fit_without(fold: int) -> WeightTable:
        def training() -> Iterator[Batch]:
            yield from (batch for _, batch in batches(lambda folds: folds != fold))
            yield label_rows

        table = features.fit(training, problem, steps_for(len(folds)), _PENALTY)
        advance(len(folds) / (fold_count + 1))
        return table

    tally = _HeldOutTally(len(folds), classes, decision, problem)
    for fold in range(fold_count):
        table = fit_without(fold)
        for rows, batch in batches(np.int8(fold).__eq__):
            tally.add(rows, table.logits(batch.ngrams), batch.targets)
        del table
    return tally.validated(fit_without(fold_count))


class _HeldOutTally:
    """Sums up held-out predictions. It keeps the logits of a bounded number of rows."""

    def __init__(self, rows: int, classes: int, decision: Decision, problem: Problem) -> None:
        self._decision = decision
        self._problem = problem
        self._right = np.zeros(rows, bool)
        self._labelled, self._predicted, self._found = np.zeros((3, classes), np.int64)
        self._calibration_share = _CALIBRATION_LOGITS / (rows * classes)
        self._calibration: list[tuple[Array, Array]] = []
        self._random = np.random.default_rng(0)
        no_rows = np.zeros((0, classes), np.float32)
        self._contradicted = Contradicted(np.zeros(0, int), np.zeros(0), no_rows, no_rows.astype(bool))

    def _classes(self, logits: Array) -> Array:
        return self._decision.classes(logits)[:, :-1]

    def add(self, rows: Array, logits: Array, targets: Array) -> None:
        predicted = self._classes(logits)
        given = self._classes(targets - 0.5)  # the likeliest label, or for multi-label those above one half
        right = (predicted == given).all(axis=1)
        self._right[rows] = right
        self._labelled += given.sum(axis=0)
        self._predicted += predicted.sum(axis=0)
        self._found += (given & predicted).sum(axis=0)

        sampled = self._random.random(len(rows)) < self._calibration_share
        self._calibration.append((logits[sampled], targets[sampled]))

        margins = loss(self._problem, logits, targets)[0] - loss(self._problem, logits, predicted)[0]
        new = (array[~right] for array in (rows, margins, logits, given))
        merged = Contradicted(*map(np.concatenate, zip(self._contradicted, new, strict=True)))
        strongest = np.argsort(-merged.margins, kind="stable")[:_MOST_SUSPECTS]
        self._contradicted = Contradicted(*(array[strongest] for array in merged))

    def validated(self, table: WeightTable) -> Validated:
        logits, targets = map(np.concatenate, zip(*self._calibration, strict=True))
        scale = best_scale(logits, targets, self._problem)
        contradicted = self._contradicted._replace(logits=scale * self._contradicted.logits)
        return Validated(scaled(table, scale), self._right, self._labelled, self._predicted, self._found, contradicted)
