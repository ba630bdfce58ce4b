"""Fit a linear student on IDF-weighted tokens, pairs of tokens, and the teacher's embeddings of the tokens.

The embeddings' coefficients are folded into the tokens' afterwards, so labelling only adds up rows of one table.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from toolkit.backends.export import Problem
from toolkit.backends.linear import PAIRS, WeightTable, ngram_counts
from toolkit.tokens import Array, Ragged

_PENALTY = 0.02
_PAIR_WEIGHT = 0.5
_MOST_WEIGHTS = 2_000_000  # With many labels, only the commonest n-grams get coefficients of their own.
_STEPS = 12  # More gained nothing on news or on intents.
_BIAS_STEP = np.float32(0.15)  # The bias is in every row, so it takes shorter steps.


class _Coefficients(NamedTuple):
    ngrams: Array  # [n-grams, classes]
    embeddings: Array  # [dimensions, classes]
    bias: Array  # [classes]


def _loss(problem: Problem, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return each row's loss as [rows], and its gradient as [rows, classes]."""
    if problem == "regression":
        return np.square(logits - targets).sum(axis=1) / 8, (logits - targets) / 4
    if problem == "multi-label":
        return (np.logaddexp(0, logits) - targets * logits).sum(axis=1), special.expit(logits) - targets
    log_probabilities = special.log_softmax(logits, axis=1)
    return -(targets * log_probabilities).sum(axis=1), np.exp(log_probabilities) - targets


def _initial_bias(problem: Problem, mean: Array) -> Array:
    """Return the logits that give the targets' mean."""
    if problem == "regression":
        return mean
    if problem == "multi-label":
        return special.logit(mean.clip(1e-4, 1 - 1e-4))
    return np.log(mean + 1e-4)


def _commonest(counts: Array, classes: int) -> Array:
    """Return the ascending indices of the largest positive counts, as many as may have coefficients."""
    present = np.flatnonzero(counts > 0)
    order = np.argsort(-counts[present], kind="stable")
    return np.sort(present[order[: _MOST_WEIGHTS // classes]])


class Features:
    """The features of a pool of rows, from which linear students are fitted.

    Args:
        ngrams: The n-gram ids of all rows, with or without an answer.
        vocabulary_size: The number of the tokenizer's tokens.
        embed: Looks up the teacher's embeddings of token ids, if its export has them.
    """

    def __init__(self, ngrams: Ragged, vocabulary_size: int, embed: Callable[[Array], Array] | None) -> None:
        self.ngrams = ngrams
        counts = np.bincount(ngrams.flat(), minlength=PAIRS + vocabulary_size)
        self._idf = np.log1p(len(ngrams.lengths) / (counts + 1)).astype(np.float32)
        self._tokens = np.flatnonzero(counts[PAIRS:])
        embeddings = embed(self._tokens) if embed else np.zeros((len(self._tokens), 0), np.float32)
        embeddings -= embeddings.mean(axis=0)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-9
        self._embeddings = embeddings

    def fit(self, rows: Array, targets: Array, weights: Array, problem: Problem) -> WeightTable:
        """Fit a student.

        Args:
            rows: The indices of the training rows.
            targets: [rows, classes].
            weights: How much each row counts: [rows].
            problem: The kind of loss.

        Returns:
            The student's weights.
        """
        ngrams = self.ngrams.take(rows)
        classes = targets.shape[1]

        # Slot 0 is for unknown n-grams. Then come the pool's tokens, and the pairs that these rows hold twice or more.
        pairs = _commonest(np.bincount(ngrams.flat(), minlength=PAIRS)[:PAIRS] - 1, classes)
        known = np.concatenate([self._tokens + PAIRS, pairs])
        slots = np.zeros(len(self._idf), np.int32)
        slots[known] = np.arange(1, len(known) + 1)
        token_slots = slice(1, 1 + len(self._tokens))
        idf = np.concatenate([[0], self._idf[self._tokens + PAIRS], _PAIR_WEIGHT * self._idf[pairs]]).astype(np.float32)
        squares = np.zeros(len(idf), np.float32)  # Only tokens count in a row's norm.
        squares[token_slots] = np.square(idf[token_slots])

        counts = ngram_counts(ngrams, slots, len(idf))
        norms = np.sqrt(np.maximum(counts @ squares, 1e-6))
        tf_idf = sparse.diags_array(1 / norms) @ counts @ sparse.diags_array(idf)
        embedded = tf_idf[:, token_slots] @ self._embeddings
        centre = embedded.mean(axis=0)
        embedded -= centre
        spread = np.float32(np.linalg.norm(embedded) / np.sqrt(len(rows)) + 1e-9)
        used = _commonest(np.bincount(tf_idf.indices), classes)
        fitted = _solve(tf_idf[:, used], embedded / spread, targets, weights, problem)

        by_slot = np.zeros((len(idf), classes), np.float32)
        by_slot[used] = fitted.ngrams
        by_slot[token_slots] += self._embeddings @ (fitted.embeddings / spread)
        bias = fitted.bias - centre @ fitted.embeddings / spread
        return WeightTable(slots, np.column_stack([by_slot * idf[:, None], squares]), bias)


def _solve(
    tf_idf: sparse.csr_array, embedded: Array, targets: Array, weights: Array, problem: Problem
) -> _Coefficients:
    """Minimise the penalised loss by a fixed number of L-BFGS steps, so that the work is known in advance."""
    targets = targets.astype(np.float32)
    weights = weights.astype(np.float32)
    transposed = tf_idf.T.tocsr()
    mean = np.average(targets, axis=0, weights=weights)
    initial_bias = _initial_bias(problem, mean)
    # A rare class's loss is flat, so it takes longer steps.
    step_sizes = np.ones_like(mean) if problem == "regression" else (mean * (1 - mean) + 0.002) ** -0.5

    def unpack(flat: Array) -> _Coefficients:
        matrix = flat.astype(np.float32).reshape(-1, len(mean)) * step_sizes
        for_ngrams, for_embeddings, bias = np.split(matrix, [tf_idf.shape[1], -1])
        return _Coefficients(for_ngrams, for_embeddings, initial_bias + _BIAS_STEP * bias[0])

    def objective(flat: Array) -> tuple[float, Array]:
        for_ngrams, for_embeddings, bias = unpack(flat)
        losses, slopes = _loss(problem, tf_idf @ for_ngrams + embedded @ for_embeddings + bias, targets)
        slopes *= weights[:, None]
        gradients = [
            transposed @ slopes + _PENALTY * for_ngrams,
            embedded.T @ slopes + _PENALTY * for_embeddings,
            [_BIAS_STEP * slopes.sum(axis=0)],
        ]
        squared_norm = float(np.vdot(for_ngrams, for_ngrams) + np.vdot(for_embeddings, for_embeddings))
        total = float(losses @ weights) + _PENALTY / 2 * squared_norm
        return total, (np.concatenate(gradients) * step_sizes).ravel().astype(float)

    start = np.zeros((tf_idf.shape[1] + embedded.shape[1] + 1) * len(mean))
    options = {"maxiter": _STEPS, "maxcor": 4}
    return unpack(optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x)


def temperature_scaled(table: WeightTable, ngrams: Ragged, targets: Array, problem: Problem) -> WeightTable:
    """Scale a student's logits by the factor that gives the least loss on held-out rows.

    Args:
        table: The student's weights.
        ngrams: The held-out rows.
        targets: Their targets: [rows, classes].
        problem: The kind of loss. A regression is left as it is.

    Returns:
        The scaled weights.
    """
    if problem == "regression":
        return table
    logits = table.logits(ngrams)
    best = optimize.minimize_scalar(lambda scale: _loss(problem, scale * logits, targets)[0].sum(), bounds=(0.2, 8))
    scales = np.array([best.x] * logits.shape[1] + [1], np.float32)  # The last column is for the row's norm.
    return replace(table, lines=table.lines * scales, bias=table.bias * scales[0])
