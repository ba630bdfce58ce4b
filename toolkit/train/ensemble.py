"""PET's arithmetic: merging models' logits, and drawing iPET's training sets from them."""

import math
from collections.abc import Sequence

import numpy as np

from toolkit.scoring.scorer import log_softmax
from toolkit.tokens import Array

GROWTH = 5  # Each generation trains on this many times the examples of the last.
_FIRST_SIZE = 10  # of the first training set, where there are no examples
_LIKELIEST = 100  # the rows that a class draws from, when it draws by rank
_TEACHER_SHARE = 0.25  # of the other models


def merge(logits: Sequence[Array], weights: Sequence[float]) -> Array:
    """Return the weighted mean of logits. Where no template got anything right, all count alike."""
    return np.average(logits, axis=0, weights=weights if sum(weights) > 0 else None)


def teachers(model: int, models: int, random: np.random.Generator) -> list[int]:
    """Draw the models of the last generation that label the data for one model, which is never among them."""
    others = [other for other in range(models) if other != model]
    return random.choice(others, max(round(_TEACHER_SHARE * len(others)), 1), replace=False).tolist()


def additions(counts: Array, generation: int) -> Array:
    """Return how many rows of each class a generation adds to examples that have these counts."""
    if counts.any():
        return counts * (GROWTH**generation - 1)
    return np.full(len(counts), max(_FIRST_SIZE * GROWTH ** (generation - 1) // len(counts), 1))


def draw(logits: Array, wanted: Array, by_rank: bool, random: np.random.Generator) -> list[tuple[int, int]]:
    """Draw `wanted` rows for each class, as pairs of a row and its class, in proportion to the class's probability.

    A class draws from the rows where it is likeliest. With `by_rank`, or if there are none, it draws from the rows
    that give it the highest probability.
    """
    probabilities = np.exp(log_softmax(logits))
    best = logits.argmax(axis=1)
    drawn = []
    for label, count in enumerate(wanted.tolist()):
        rows = np.flatnonzero(best == label)
        if by_rank or not len(rows):
            rows = np.argsort(-probabilities[:, label], kind="stable")[:_LIKELIEST]
        rows = np.tile(rows, max(math.ceil(count / len(rows)), 1))
        chances = probabilities[rows, label] + 1e-12
        drawn += [(row, label) for row in random.choice(rows, count, replace=False, p=chances / chances.sum()).tolist()]
    return drawn
