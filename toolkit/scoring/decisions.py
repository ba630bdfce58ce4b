"""Turn logits into answers, and say how near each answer is to changing.

A decision has boundaries: one for each label, and a last one for the minimum score. A margin is the distance to one
of them in logits, signed so that it is positive while the answer is the one that the logits `like` give.
"""

import math
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from toolkit.errors import UsageError
from toolkit.scoring.scorer import log_softmax, log_sum_exp
from toolkit.tokens import Array

DECIMALS = 8
ABSENT = -1e4  # the logit of a label that was not scored


class Prediction(msgspec.Struct, frozen=True, gc=False):
    """One row's answer: a name, a list of names (multi-label) or a number (regression).

    `label` is None where the score is below the minimum, or where `error` says why the row has no scores.
    """

    label: Any
    score: float | None
    scores: dict[str, float] | None
    error: str | None = None
    demonstrations: list[list[int]] | None = None  # if asked for: each prompt's examples, by line in their file
    by: str | None = None  # under an agreement: the tier that answered


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def sided(distance: Array, like: Array) -> Array:
    return np.where(like >= 0, distance, -distance)


class Decision:
    allowance = 0.005  # the mean `difference` from fp32 that the default settings promise to stay within
    tolerates_tiers = True

    def __init__(self, names: list[str], min_score: float | None = None) -> None:
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"The minimum score is {min_score}. It is a probability: give a number from 0 to 1.")
        self.names = names
        clipped = min(min_score or 0, 1 - 1e-12)
        self.cut = math.log(clipped / (1 - clipped)) if clipped else -math.inf

    def scores(self, logits: Array) -> Array:
        return np.exp(log_softmax(logits))

    def answers(self, logits: Array) -> Array:
        """A row of numbers for each row, equal exactly when the answers are."""
        raise NotImplementedError

    def _labels(self, answers: Array) -> list[Any]:
        raise NotImplementedError

    def classes(self, logits: Array) -> Array:
        """Rows by boundaries: the labels that an answer holds, and last whether it is "none" or an abstention."""
        raise NotImplementedError

    def margins(self, logits: Array, like: Array) -> Array:
        raise NotImplementedError

    def involved(self, boundaries: Array, like: Array) -> Array:
        """The labels whose logits decide the marked boundaries."""
        return boundaries[:, :-1] | boundaries[:, -1:]

    def difference(self, logits: Array, exact: Array) -> Array:
        return (self.answers(logits) != self.answers(exact)).any(axis=1).astype(float)

    def _top_scores(self, scores: Array, answers: Array) -> list[Any]:
        return scores.max(axis=1).tolist()

    def predictions(self, logits: Array) -> list[Prediction]:
        scores, answers, names = self.scores(logits).round(DECIMALS), self.answers(logits), self.names
        tables = [dict(zip(names, row, strict=False)) for row in zip(*scores.T.tolist(), strict=True)]
        for at in np.flatnonzero((logits == ABSENT).any(axis=1)).tolist():
            tables[at] = dict(compress(tables[at].items(), [*(logits[at] != ABSENT).tolist(), True]))
        return list(map(Prediction, self._labels(answers), self._top_scores(scores, answers), tables))


class Best(Decision):
    """The likeliest label."""

    def _best(self, logits: Array) -> Array:
        return logits.argmax(axis=1)

    def _confidence(self, logits: Array) -> Array:
        """The log-odds of the top score."""
        ordered = np.sort(logits, axis=1)
        return ordered[:, -1] - log_sum_exp(ordered[:, :-1])

    def _gaps(self, logits: Array, like: Array) -> Array:
        top = like.argmax(axis=1)[:, None]
        gaps = np.take_along_axis(logits, top, axis=1) - logits
        np.put_along_axis(gaps, top, np.inf, axis=1)
        return gaps

    def answers(self, logits: Array) -> Array:
        return np.where(self._confidence(logits) >= self.cut, self._best(logits), -1)[:, None]

    def classes(self, logits: Array) -> Array:
        return self.answers(logits) % (logits.shape[1] + 1) == np.arange(logits.shape[1] + 1)

    def _labels(self, answers: Array) -> list[Any]:
        return np.array([*self.names, None], object)[answers[:, 0]].tolist()

    def margins(self, logits: Array, like: Array) -> Array:
        above = self._confidence(like) - self.cut
        gaps = np.where(above[:, None] >= 0, self._gaps(logits, like), np.inf)
        return np.column_stack([gaps, sided(self._confidence(logits) - self.cut, above)])

    def involved(self, boundaries: Array, like: Array) -> Array:
        labels = super().involved(boundaries, like)
        labels[np.arange(len(like)), like.argmax(axis=1)] |= boundaries.any(axis=1)
        return labels


def with_none(logits: Array) -> Array:
    """Independent logits, and after them that of "none": as unlikely as the best label is likely."""
    return np.column_stack([logits, -logits.max(axis=1)])


class BestOrNone(Best):
    """The likeliest of independent labels if it is above one half, and else the last name, which means none."""

    def scores(self, logits: Array) -> Array:
        return sigmoid(with_none(logits))

    def _best(self, logits: Array) -> Array:
        return np.where(logits.max(axis=1) > 0, logits.argmax(axis=1), logits.shape[1])

    def _confidence(self, logits: Array) -> Array:
        return np.abs(logits.max(axis=1))

    def _gaps(self, logits: Array, like: Array) -> Array:
        gaps = super()._gaps(logits, like)
        return np.where(like.max(axis=1, keepdims=True) > 0, np.where(np.isinf(gaps), logits, gaps), -logits)


class Several(Decision):
    """Every independent label above one half, or above the minimum score. A further name stands for none."""

    def _has_none(self, logits: Array) -> bool:
        return len(self.names) > logits.shape[1]

    def scores(self, logits: Array) -> Array:
        return sigmoid(with_none(logits) if self._has_none(logits) else logits)

    def _distances(self, logits: Array) -> Array:
        labels = logits - (self.cut if self.cut > -math.inf else 0)
        none = -logits.max(axis=1) - self.cut if self._has_none(logits) else np.full(len(logits), -np.inf)
        return np.column_stack([labels, none])

    def answers(self, logits: Array) -> Array:
        chosen = self._distances(logits) > 0
        chosen[:, -1] &= ~chosen[:, :-1].any(axis=1)
        return chosen

    def classes(self, logits: Array) -> Array:
        return self.answers(logits)

    def _labels(self, answers: Array) -> list[Any]:
        abstains = self.cut > -math.inf
        return [list(compress(self.names, row)) or (None if abstains else []) for row in answers.tolist()]

    def margins(self, logits: Array, like: Array) -> Array:
        return sided(self._distances(logits), self._distances(like))


class Number(Decision):
    """Regression. Two logits are the poles of the range; a single one is the value itself."""

    allowance = 0.01

    def __init__(self, names: list[str], bounds: tuple[float, float] | None) -> None:
        super().__init__(names)
        self.low, self.high = bounds or (0.0, 1.0)
        self.tolerates_tiers = bounds is not None  # The promise is a share of the range.

    def answers(self, logits: Array) -> Array:
        return logits if logits.shape[1] == 1 else self.low + (self.high - self.low) * self.scores(logits)[:, 1:]

    def _labels(self, answers: Array) -> list[Any]:
        return answers[:, 0].round(DECIMALS).tolist()

    def _top_scores(self, scores: Array, answers: Array) -> list[Any]:
        return [None] * len(scores)

    def predictions(self, logits: Array) -> list[Prediction]:
        predictions = super().predictions(logits)
        return predictions if logits.shape[1] > 1 else [Prediction(item.label, None, None) for item in predictions]

    def margins(self, logits: Array, like: Array) -> Array:
        return np.full((len(logits), logits.shape[1] + 1), np.inf)

    def difference(self, logits: Array, exact: Array) -> Array:
        return np.minimum(np.abs(self.answers(logits) - self.answers(exact))[:, 0] / (self.high - self.low), 1)
