"""Fit a linear student on IDF-weighted tokens, pairs of tokens, and embeddings of the tokens.

The embeddings' coefficients are folded into the tokens' afterwards, so labelling only adds up rows of one table.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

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
_LEAST_VARIANCE = 1e-6


class Batch(NamedTuple):
    """Some training rows."""

    ngrams: Ragged
    targets: Array  # [rows, classes]
    weights: Array  # how much each row counts: [rows]


Batches = Callable[[], Iterable[Batch]]  # Each call goes through all the training rows.


class _Coefficients(NamedTuple):
    ngrams: Array  # [n-grams, classes]
    embeddings: Array  # [dimensions, classes]
    bias: Array  # [classes]


def loss(problem: Problem, logits: Array, targets: Array) -> tuple[Array, Array]:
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
        pool: The n-gram ids of all rows, with or without an answer, in batches.
        vocabulary_size: The number of the tokenizer's tokens.
        embed: Gives the embeddings of token ids as a dense or sparse matrix, if there are any.
        idf_power: The exponent of the inverse document frequency. Above 1, rare n-grams count for more.
    """

    def __init__(
        self, pool: Iterable[Ragged], vocabulary_size: int, embed: Callable[[Array], Any] | None, idf_power: float = 1
    ) -> None:
        counts, rows = _ngram_totals(pool, PAIRS + vocabulary_size)
        self._idf = np.log1p(rows / (counts + 1)).astype(np.float32) ** idf_power
        self._tokens = np.flatnonzero(counts[PAIRS:])
        embeddings = embed(self._tokens) if embed else np.zeros((len(self._tokens), 0), np.float32)
        if not sparse.issparse(embeddings):
            embeddings -= embeddings.mean(axis=0)
            embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-9
        self._embeddings = embeddings

    def fit(self, batches: Batches, problem: Problem, steps: int = _STEPS, penalty: float = _PENALTY) -> WeightTable:
        """Fit a student by a fixed number of L-BFGS steps, so that the work is known in advance.

        Args:
            batches: The training rows. They are read again for each step, and only one batch is held at a time.
            problem: The kind of loss.
            steps: The number of steps.
            penalty: The weight of half the coefficients' squared norm, against the sum of the rows' losses.

        Returns:
            The student's weights.
        """
        sums = [(batch.weights @ batch.targets, batch.weights.sum()) for batch in batches()]
        target_sums, weight_sum = (np.sum(parts, axis=0, dtype=float) for parts in zip(*sums, strict=True))
        mean = (target_sums / weight_sum).astype(np.float32)
        counts, _ = _ngram_totals((batch.ngrams for batch in batches()), len(self._idf))

        # Slot 0 is for unknown n-grams. Then come the pool's tokens, and the pairs that these rows hold twice or more.
        pairs = _commonest(counts[:PAIRS] - 1, len(mean))
        known = np.concatenate([self._tokens + PAIRS, pairs])
        slots = np.zeros(len(self._idf), np.int32)
        slots[known] = np.arange(1, len(known) + 1)
        idf = np.concatenate([[0], self._idf[self._tokens + PAIRS], _PAIR_WEIGHT * self._idf[pairs]]).astype(np.float32)
        used = 1 + _commonest(counts[known], len(mean))
        design = _Design(slots, idf, used, self._embeddings, next(iter(batches())).ngrams)

        weights, bias = design.folded(_solve(design, batches, mean, problem, steps, penalty))
        return WeightTable(slots, np.column_stack([weights, design.squares]), bias)


def _ngram_totals(batches: Iterable[Ragged], size: int) -> tuple[Array, int]:
    """Return how often each n-gram id occurs, and the number of rows."""
    counts = np.zeros(size, np.int64)
    rows = 0
    for ngrams in batches:
        counts += np.bincount(ngrams.flat(), minlength=size)
        rows += len(ngrams.lengths)
    return counts, rows


class _Design:
    """The linear map from coefficients to the logits of rows, by way of a weight for each slot.

    Args:
        slots: Each n-gram's slot.
        idf: Each slot's inverse document frequency.
        used: The slots that have coefficients of their own.
        embeddings: The embeddings of the tokens, which have the slots from 1 on: [tokens, dimensions].
        sample: Rows by which the mean embedding of a row is centred and scaled.

    Attributes:
        squares: Each slot's part of a row's squared norm. Only tokens count in it.
        sizes: The number of coefficients for n-grams and for embeddings, in each class.
    """

    def __init__(self, slots: Array, idf: Array, used: Array, embeddings: Any, sample: Ragged) -> None:
        self._slots = slots
        self._idf = idf[:, None]
        self._used = used
        self._token_slots = slice(1, 1 + embeddings.shape[0])
        self.squares = np.zeros(len(idf), np.float32)
        self.squares[self._token_slots] = np.square(idf[self._token_slots])
        self.sizes = len(used), embeddings.shape[1]

        embedded = (self.matrix(sample) @ sparse.diags_array(idf))[:, self._token_slots] @ embeddings
        centre = embedded.mean(axis=0)
        variance = (embedded**2).sum() / len(sample.lengths) - centre @ centre
        spread = np.float32(np.sqrt(max(variance, _LEAST_VARIANCE)))
        self._embeddings = embeddings / spread
        self._centre = (centre / spread).astype(np.float32)

    def matrix(self, ngrams: Ragged) -> sparse.csr_array:
        """Return the rows' counts, divided by their norms: [rows, slots]."""
        counts = ngram_counts(ngrams, self._slots, len(self._idf))
        norms = np.sqrt(np.maximum(counts @ self.squares, 1e-6))
        counts.data = np.repeat(1 / norms, ngrams.lengths)
        return counts

    def folded(self, coefficients: _Coefficients) -> tuple[Array, Array]:
        """Return the weights that `matrix` is multiplied by, [slots, classes], and the bias that is added."""
        weights = np.zeros((len(self._idf), len(coefficients.bias)), np.float32)
        weights[self._used] = coefficients.ngrams
        weights[self._token_slots] += self._embeddings @ coefficients.embeddings
        return weights * self._idf, coefficients.bias - self._centre @ coefficients.embeddings

    def unfolded(self, for_weights: Array, for_bias: Array) -> _Coefficients:
        """Turn the gradients for what `folded` returns into those for the coefficients."""
        for_slots = for_weights * self._idf
        for_embeddings = self._embeddings.T @ for_slots[self._token_slots] - np.outer(self._centre, for_bias)
        return _Coefficients(for_slots[self._used], for_embeddings, for_bias)


def _solve(
    design: _Design, batches: Batches, mean: Array, problem: Problem, steps: int, penalty: float
) -> _Coefficients:
    """Minimise the penalised loss. `mean` is the targets' mean: [classes]."""
    initial_bias = _initial_bias(problem, mean)
    # A rare class's loss is flat, so it takes longer steps.
    step_sizes = np.ones_like(mean) if problem == "regression" else (mean * (1 - mean) + 0.002) ** -0.5

    def unpack(flat: Array) -> _Coefficients:
        matrix = flat.astype(np.float32).reshape(-1, len(mean)) * step_sizes
        for_ngrams, for_embeddings, bias = np.split(matrix, np.cumsum(design.sizes))
        return _Coefficients(for_ngrams, for_embeddings, initial_bias + _BIAS_STEP * bias[0])

    def objective(flat: Array) -> tuple[float, Array]:
        for_ngrams, for_embeddings, _ = coefficients = unpack(flat)
        weights, bias = design.folded(coefficients)
        total = penalty / 2 * float(np.vdot(for_ngrams, for_ngrams) + np.vdot(for_embeddings, for_embeddings))
        weight_gradient, bias_gradient = np.zeros_like(weights), np.zeros_like(bias)
        for batch in batches():
            matrix = design.matrix(batch.ngrams)
            losses, slopes = loss(problem, matrix @ weights + bias, batch.targets.astype(np.float32, copy=False))
            slopes *= batch.weights[:, None]
            total += float(losses @ batch.weights)
            weight_gradient += matrix.T @ slopes
            bias_gradient += slopes.sum(axis=0)
        gradient = design.unfolded(weight_gradient, bias_gradient)
        parts = [
            gradient.ngrams + penalty * for_ngrams,
            gradient.embeddings + penalty * for_embeddings,
            [_BIAS_STEP * gradient.bias],
        ]
        return total, (np.concatenate(parts) * step_sizes).ravel().astype(float)

    start = np.zeros((sum(design.sizes) + 1) * len(mean))
    options = {"maxiter": steps, "maxcor": 4}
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
    return scaled(table, best_scale(table.logits(ngrams), targets, problem))


def best_scale(logits: Array, targets: Array, problem: Problem) -> float:
    """Return the factor for held-out logits, [rows, classes], that gives the least loss on their targets."""
    best = optimize.minimize_scalar(lambda scale: loss(problem, scale * logits, targets)[0].sum(), bounds=(0.2, 8))
    return float(best.x)


def scaled(table: WeightTable, scale: float) -> WeightTable:
    """Return weights whose logits are `scale` times as large."""
    scales = np.array([scale] * len(table.bias) + [1], np.float32)  # The last column is for the row's norm.
    return replace(table, lines=table.lines * scales, bias=table.bias * scales[0])
