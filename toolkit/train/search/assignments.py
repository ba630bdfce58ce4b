"""Rank the ways of giving each class one word, from the words' log-probabilities for each example."""

import numpy as np

from toolkit.scoring.decisions import sigmoid
from toolkit.tokens import Array
from toolkit.train.measure import correlation

_WORK = 300_000_000  # examples scored in a whole search, unless the beam is given


def likeliest(logs: Array, classes: Array, count: int) -> Array:
    """Return the words with the highest summed log-probability over each class's examples: [classes, count]."""
    sums = np.array([logs[classes == label].sum(axis=0) for label in range(classes.max() + 1)])
    return np.argsort(-sums, axis=1, kind="stable")[:, :count]


def by_accuracy(logs: Array, classes: Array, words: Array, count: int, beam: int | None = None) -> tuple[Array, Array]:
    """Find the assignments of distinct words with the highest accuracy. Likelihood breaks ties.

    Classes are added one at a time, and each partial assignment is judged on the examples of its classes. Where the
    beam holds them all, as it does for up to three classes, the search is exhaustive.

    Args:
        logs: Log-probabilities: [examples, words].
        classes: Each example's class.
        words: The words that each class may take: [classes, candidates].
        count: The number of assignments to return.
        beam: The number of partial assignments to keep.

    Returns:
        The assignments as [count, classes], best first, and their accuracies.
    """
    order = np.argsort(classes, kind="stable")
    logs = logs[order]
    classes = classes[order]
    width = max(count, beam or _WORK // (words.size * len(logs)))
    chosen: Array = np.zeros((1, 0), int)
    # As [assignments, examples]: the probability of the gold class's word, the highest other, and the sum of all.
    gold: Array = np.zeros((1, len(logs)), np.float32)
    rival = total = gold
    for label, end in enumerate(np.cumsum(np.bincount(classes))):
        probabilities = np.exp(logs[:, words[label]].T.astype(np.float32)) + 1e-30
        to_gold = probabilities * (classes == label)
        to_rival = probabilities * (classes != label)
        right, likelihood = np.empty((2, len(chosen), len(probabilities)))
        for word in range(len(probabilities)):
            new_gold = gold[:, :end] + to_gold[word, :end]
            new_rival: Array = np.maximum(rival[:, :end], to_rival[word, :end])
            new_total: Array = total[:, :end] + probabilities[word, :end]
            right[:, word] = (new_gold > new_rival).sum(axis=1)
            likelihood[:, word] = np.log(new_gold / new_total).sum(axis=1)
        right[(chosen[:, :, None] == words[label]).any(axis=1)] = -1  # Another class has this word already.
        kept = width if label else len(probabilities)  # One class alone tells no words apart.
        if end == len(logs):
            kept = count
        best = np.lexsort((-likelihood.ravel(), -right.ravel()))[:kept]
        parents, added = np.divmod(best[right.ravel()[best] >= 0], len(probabilities))
        chosen = np.column_stack([chosen[parents], words[label, added]])
        accuracies = right[parents, added] / end
        gold = gold[parents] + to_gold[added]
        total = total[parents] + probabilities[added]
        rival = np.maximum(rival[parents], to_rival[added])
    return chosen, accuracies


def by_correlation(logs: Array, values: Array, words: Array, count: int) -> tuple[Array, Array]:
    """Work like `by_accuracy` for a regression's two poles, by Pearson's correlation with the examples' `values`."""
    low = logs[:, words[0]].T
    high = logs[:, words[1]].T
    scores = np.array([correlation(sigmoid(high - word), values) for word in low])
    scores[words[0][:, None] == words[1]] = -np.inf
    best = np.argsort(-scores, axis=None, kind="stable")[: min(count, np.isfinite(scores).sum())]
    first, second = np.divmod(best, len(high))
    return np.column_stack([words[0, first], words[1, second]]), scores[first, second]
