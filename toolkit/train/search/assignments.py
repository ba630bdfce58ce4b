"""Rank the ways of giving each class one word, from the words' log-probabilities for each example."""

import numpy as np

from toolkit.scoring.decisions import sigmoid
from toolkit.tokens import Array
from toolkit.train.measure import correlation

_WORK = 300_000_000  # examples scored in a whole search, unless the beam is given


def likeliest(logs: Array, classes: Array, count: int) -> Array:
    """Classes by `count`: the words (columns of `logs`) with the highest sum over the class's examples."""
    sums = np.array([logs[classes == own].sum(axis=0) for own in range(classes.max() + 1)])
    return np.argsort(-sums, axis=1, kind="stable")[:, :count]


def by_accuracy(logs: Array, classes: Array, words: Array, count: int, beam: int | None = None) -> tuple[Array, Array]:
    """The best assignments (by classes) of distinct words, with their accuracies. Likelihood breaks ties.

    Classes are added one at a time, and each partial assignment is judged on the examples of its classes. Where the
    beam holds them all, as it does for up to three classes, the search is exhaustive.
    """
    order = np.argsort(classes, kind="stable")
    logs, classes, ends = logs[order], classes[order], np.cumsum(np.bincount(classes))
    width = max(count, beam or _WORK // (words.size * len(logs)))
    chosen: Array = np.zeros((1, 0), int)
    # For each assignment and example: the probability of its own class's word, the highest other, and the sum of all.
    own: Array = np.zeros((1, len(logs)), np.float32)
    rival = total = own
    for label, end in enumerate(ends):
        shares, mine = np.exp(logs[:, words[label]].T.astype(np.float32)) + 1e-30, classes == label
        to_own, to_rival = shares * mine, shares * ~mine
        right, likelihood = np.empty((2, len(chosen), len(shares)))
        for word in range(len(shares)):
            gold = own[:, :end] + to_own[word, :end]
            right[:, word] = (gold > np.maximum(rival[:, :end], to_rival[word, :end])).sum(axis=1)
            likelihood[:, word] = np.log(gold / (total[:, :end] + shares[word, :end])).sum(axis=1)
        right[(chosen[:, :, None] == words[label]).any(axis=1)] = -1
        kept = count if end == len(logs) else width if label else len(shares)  # One class alone tells nothing apart.
        best = np.lexsort((-likelihood.ravel(), -right.ravel()))[:kept]
        parent, word_at = np.divmod(best[right.ravel()[best] >= 0], len(shares))
        chosen, accuracies = np.column_stack([chosen[parent], words[label, word_at]]), right[parent, word_at] / end
        own, total = own[parent] + to_own[word_at], total[parent] + shares[word_at]
        rival = np.maximum(rival[parent], to_rival[word_at])
    return chosen, accuracies


def by_correlation(logs: Array, values: Array, words: Array, count: int) -> tuple[Array, Array]:
    """The same for a regression's two poles, by Pearson's correlation."""
    low, high = logs[:, words[0]].T, logs[:, words[1]].T
    scores = np.array([correlation(sigmoid(high - word), values) for word in low])
    scores[words[0][:, None] == words[1]] = -np.inf
    first, second = np.divmod(
        np.argsort(-scores, axis=None, kind="stable")[: min(count, np.isfinite(scores).sum())], len(high)
    )
    return np.column_stack([words[0, first], words[1, second]]), scores[first, second]
