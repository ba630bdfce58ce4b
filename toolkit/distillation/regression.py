"""Fit a linear student: tokens, pairs of tokens and the teacher's own token vectors, each weighed by its rarity.

The vectors are folded into the tokens' lines afterwards, so labelling only adds up lines of one table.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import optimize, sparse, special

from toolkit.backends.export import Problem
from toolkit.backends.linear import PAIRS, WeightTable, ngram_counts
from toolkit.tokens import Array, Ragged

_PENALTY = 0.02
_PAIR_WEIGHT = 0.5
_MOST_WEIGHTS = 2_000_000  # With many labels, only the commonest grams get weights of their own.
_STEPS = 12  # More gained nothing on news or on intents.


def _loss(problem: Problem, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's loss, and its gradient."""
    if problem == "regression":
        return np.square(logits - targets).sum(axis=1) / 8, (logits - targets) / 4
    if problem == "multi-label":
        return (np.logaddexp(0, logits) - targets * logits).sum(axis=1), special.expit(logits) - targets
    logs = special.log_softmax(logits, axis=1)
    return -(targets * logs).sum(axis=1), np.exp(logs) - targets


def _level(problem: Problem, mean: Array) -> Array:
    """The logits that give the targets' mean."""
    if problem == "regression":
        return mean
    return special.logit(mean.clip(1e-4, 1 - 1e-4)) if problem == "multi-label" else np.log(mean + 1e-4)


def _commonest(counts: Array, labels: int) -> Array:
    found = np.flatnonzero(counts > 0)
    return np.sort(found[np.argsort(-counts[found], kind="stable")[: _MOST_WEIGHTS // labels]])


class Features:
    def __init__(self, ngrams: Ragged, vocabulary: int, vectors: Callable[[Array], Array] | None) -> None:
        """`grams` are of all the rows at hand, taught or not. `vectors` looks tokens up."""
        self.ngrams = ngrams
        counts = np.bincount(ngrams.flat(), minlength=PAIRS + vocabulary)
        self._rarity = np.log1p(len(ngrams.lengths) / (counts + 1)).astype(np.float32)
        self._tokens = np.flatnonzero(counts[PAIRS:])
        table = vectors(self._tokens) if vectors else np.zeros((len(self._tokens), 0), np.float32)
        table -= table.mean(axis=0)
        table /= np.linalg.norm(table, axis=1, keepdims=True) + 1e-9
        self._vectors = table

    def fit(self, rows: Array, targets: Array, weights: Array, problem: Problem) -> WeightTable:
        ngrams, tokens = self.ngrams.take(rows), slice(1, 1 + len(self._tokens))
        pairs = _commonest(np.bincount(ngrams.flat(), minlength=PAIRS)[:PAIRS] - 1, targets.shape[1])
        known = np.concatenate([self._tokens + PAIRS, pairs])
        slots = np.zeros(len(self._rarity), np.int32)
        slots[known] = np.arange(1, len(known) + 1)
        sizes = np.concatenate([[0], self._rarity[self._tokens + PAIRS], _PAIR_WEIGHT * self._rarity[pairs]])
        sizes, squares = sizes.astype(np.float32), np.zeros(len(sizes), np.float32)
        squares[tokens] = np.square(sizes[tokens])

        counts = ngram_counts(ngrams, slots, len(sizes))
        norms = np.sqrt(np.maximum(counts @ squares, 1e-6))
        exact = sparse.diags_array(1 / norms) @ counts @ sparse.diags_array(sizes)
        alike = exact[:, tokens] @ self._vectors
        centre = alike.mean(axis=0)
        alike -= centre
        spread = np.float32(np.linalg.norm(alike) / np.sqrt(len(rows)) + 1e-9)
        used = _commonest(np.bincount(exact.indices), targets.shape[1])
        own, shared, bias = _solve(exact[:, used], alike / spread, targets, weights, problem)

        lines = np.zeros((len(sizes), targets.shape[1]), np.float32)
        lines[used] = own
        lines[tokens] += self._vectors @ (shared / spread)
        return WeightTable(slots, np.column_stack([lines * sizes[:, None], squares]), bias - centre @ shared / spread)


def _solve(exact: sparse.csr_array, alike: Array, targets: Array, weights: Array, problem: Problem) -> list[Array]:
    """The coefficients of both kinds of feature, and the bias. The steps are counted, so the work is known."""
    targets, weights, turned = targets.astype(np.float32), weights.astype(np.float32), exact.T.tocsr()
    mean = np.average(targets, axis=0, weights=weights)
    level, cuts = _level(problem, mean), [exact.shape[1], -1]
    # A rare class's loss is flat, so it takes longer steps. The bias is in every row, and takes shorter ones.
    strides = np.ones_like(mean) if problem == "regression" else (mean * (1 - mean) + 0.002) ** -0.5
    damping = np.float32(0.15)

    def unpacked(flat: Array) -> list[Array]:
        own, shared, bias = np.split(flat.astype(np.float32).reshape(-1, len(mean)) * strides, cuts)
        return [own, shared, level + damping * bias[0]]

    def objective(flat: Array) -> tuple[float, Array]:
        own, shared, bias = unpacked(flat)
        losses, slopes = _loss(problem, exact @ own + alike @ shared + bias, targets)
        slopes *= weights[:, None]
        parts = [turned @ slopes + _PENALTY * own, alike.T @ slopes + _PENALTY * shared, [damping * slopes.sum(axis=0)]]
        total = float(losses @ weights) + _PENALTY / 2 * float(np.vdot(own, own) + np.vdot(shared, shared))
        return total, (np.concatenate(parts) * strides).ravel().astype(float)

    start = np.zeros((exact.shape[1] + alike.shape[1] + 1) * len(mean))
    options = {"maxiter": _STEPS, "maxcor": 4}
    return unpacked(optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x)


def sharpened(table: WeightTable, ngrams: Ragged, targets: Array, problem: Problem) -> WeightTable:
    """With its logits scaled to be as sure as they should be on rows that it has not seen."""
    if problem == "regression":
        return table
    logits = table.logits(ngrams)
    found = optimize.minimize_scalar(lambda scale: _loss(problem, scale * logits, targets)[0].sum(), bounds=(0.2, 8))
    scales = np.array([found.x] * logits.shape[1] + [1], np.float32)
    return replace(table, lines=table.lines * scales, bias=table.bias * scales[0])
