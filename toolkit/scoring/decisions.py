"""Turn logits into answers, and say how near each answer is to changing.

A decision has boundaries: one for each label, and a last one for the minimum score. A margin is the distance to a
boundary in logits. It is signed, and positive while the answer is the one that some reference logits give.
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
    """One row's answer.

    Attributes:
        label: A name, a list of names (multi-label) or a number (regression). None where the score is below the
            minimum, or where the row has an error.
        score: The highest of `scores`.
        scores: Each label's probability.
        error: Why the row could not be scored.
        demonstrations: If asked for, each prompt's examples, by their lines in their file.
        by: Under an agreement, the tier that answered.
    """

    label: Any
    score: float | None
    scores: dict[str, float] | None
    error: str | None = None
    demonstrations: list[list[int]] | None = None
    by: str | None = None

    def cells(self) -> dict[str, str]:
        """Return the label and the score as a table shows them. An error stands in the label's place."""
        names = self.label if isinstance(self.label, list) else [] if self.label is None else [self.label]
        label = f"({self.error})" if self.error else ", ".join(map(str, names)) or "(no label)"
        return {"label": label, "score": "" if self.score is None else f"{self.score:.3f}"}

    def _repr_html_(self) -> str:
        from toolkit.display import result_html

        return result_html(list(self.cells().items()), self.scores)


def sigmoid(logits: Array) -> Array:
    """Return the logistic function of each logit, without overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def signed_like(distance: Array, reference: Array) -> Array:
    """Return the distances, negated where the reference is negative."""
    return np.where(reference >= 0, distance, -distance)


class Decision:
    """A rule from logits to answers. All its methods take logits of shape [rows, labels].

    Args:
        names: The labels, and after them the name for "none" if there is one.
        min_score: The probability below which a row gets no label.

    Raises:
        UsageError: If the minimum score is no probability.
    """

    error_budget = 0.005  # the mean `difference` from fp32 that the default settings promise to stay within
    tolerates_tiers = True  # whether a faster precision's error can be judged against the allowance

    def __init__(self, names: list[str], min_score: float | None = None) -> None:
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"The minimum score is {min_score}. It is a probability: give a number from 0 to 1.")
        self.names = names
        self.min_score = min_score
        self.cut = -math.inf  # the minimum score as log-odds
        if min_score is not None and min_score > 0:
            probability = min(min_score, 1 - 1e-12)
            self.cut = math.log(probability / (1 - probability))

    def scores(self, logits: Array) -> Array:
        """Return the probabilities: [rows, names]."""
        return np.exp(log_softmax(logits))

    def answers(self, logits: Array) -> Array:
        """Encode each answer as numbers, which are equal exactly when the answers are: [rows, n]."""
        raise NotImplementedError

    def _labels(self, answers: Array) -> list[Any]:
        raise NotImplementedError

    def classes(self, logits: Array) -> Array:
        """Mark the labels that each answer holds, and last whether it is "none" or no label: [rows, labels + 1]."""
        raise NotImplementedError

    def margins(self, logits: Array, like: Array) -> Array:
        """Return the distance to each boundary, positive on the side of the logits `like`: [rows, boundaries]."""
        raise NotImplementedError

    def involved(self, boundaries: Array, reference: Array) -> Array:
        """Mark the labels whose logits decide the marked boundaries: [rows, boundaries] to [rows, labels]."""
        return boundaries[:, :-1] | boundaries[:, -1:]

    def difference(self, logits: Array, exact: Array) -> Array:
        """Return how far each answer is from the one that the exact logits give, from 0 to 1: [rows]."""
        return (self.answers(logits) != self.answers(exact)).any(axis=1).astype(float)

    def _top_scores(self, scores: Array) -> list[Any]:
        return scores.max(axis=1).tolist()

    def predictions(self, logits: Array) -> list[Prediction]:
        """Return each row's prediction. Labels that were not scored are left out of its scores."""
        scores = self.scores(logits).round(DECIMALS)
        names = self.names
        tables = [dict(zip(names, row, strict=False)) for row in zip(*scores.T.tolist(), strict=True)]
        for row in np.flatnonzero((logits == ABSENT).any(axis=1)).tolist():
            is_scored = [*(logits[row] != ABSENT).tolist(), True]  # The last entry is for the name of "none".
            tables[row] = dict(compress(tables[row].items(), is_scored))
        return list(map(Prediction, self._labels(self.answers(logits)), self._top_scores(scores), tables))


class SingleLabel(Decision):
    """Single-label classification: the likeliest label."""

    def _best(self, logits: Array) -> Array:
        return logits.argmax(axis=1)

    def _confidence(self, logits: Array) -> Array:
        """Return the log-odds of the top score: [rows]."""
        ordered = np.sort(logits, axis=1)
        return ordered[:, -1] - log_sum_exp(ordered[:, :-1])

    def _gaps(self, logits: Array, reference: Array) -> Array:
        """Return how far each label lies behind the reference's top label, whose own gap is infinite."""
        top = reference.argmax(axis=1)[:, None]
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
        above_cut = self._confidence(like) - self.cut
        gaps = np.where(above_cut[:, None] >= 0, self._gaps(logits, like), np.inf)
        return np.column_stack([gaps, signed_like(self._confidence(logits) - self.cut, above_cut)])

    def involved(self, boundaries: Array, reference: Array) -> Array:
        labels = super().involved(boundaries, reference)
        labels[np.arange(len(reference)), reference.argmax(axis=1)] |= boundaries.any(axis=1)
        return labels


class SingleOutput(SingleLabel):
    """A classifier's only label, scored by the sigmoid of its logit, wherever that reaches the minimum score."""

    def scores(self, logits: Array) -> Array:
        return sigmoid(logits)

    def _confidence(self, logits: Array) -> Array:
        return logits[:, 0]


def with_none(logits: Array) -> Array:
    """Append the logit of "none" to independent logits. It is as unlikely as the best label is likely."""
    return np.column_stack([logits, -logits.max(axis=1)])


class SingleLabelOrNone(SingleLabel):
    """The likeliest of independent labels if it is above one half, and else the last name, which means none."""

    def scores(self, logits: Array) -> Array:
        return sigmoid(with_none(logits))

    def _best(self, logits: Array) -> Array:
        return np.where(logits.max(axis=1) > 0, logits.argmax(axis=1), logits.shape[1])

    def _confidence(self, logits: Array) -> Array:
        return np.abs(logits.max(axis=1))

    def _gaps(self, logits: Array, reference: Array) -> Array:
        gaps = super()._gaps(logits, reference)
        has_label = reference.max(axis=1, keepdims=True) > 0
        return np.where(has_label, np.where(np.isinf(gaps), logits, gaps), -logits)


class SingleLabelOrRest(SingleLabelOrNone):
    """The likeliest of the labels and of "none", which compete. Each logit is a label's log-odds against "none"."""

    def _with_rest(self, logits: Array) -> Array:
        return np.column_stack([logits, np.zeros(len(logits))])

    def scores(self, logits: Array) -> Array:
        return np.exp(log_softmax(self._with_rest(logits)))

    def _confidence(self, logits: Array) -> Array:
        return SingleLabel._confidence(self, self._with_rest(logits))


class MultiLabel(Decision):
    """Multi-label classification: every label above the minimum score, or above one half if none is given.

    A name after the labels stands for "none".
    """

    def _has_none(self, logits: Array) -> bool:
        return len(self.names) > logits.shape[1]

    def scores(self, logits: Array) -> Array:
        return sigmoid(with_none(logits) if self._has_none(logits) else logits)

    def _distances(self, logits: Array) -> Array:
        """Return how far each label, and last "none", lies above its threshold: [rows, labels + 1]."""
        labels = logits if self.min_score is None else logits - self.cut
        none = -logits.max(axis=1) - self.cut if self._has_none(logits) else np.full(len(logits), -np.inf)
        return np.column_stack([labels, none])

    def answers(self, logits: Array) -> Array:
        chosen = self._distances(logits) > 0
        chosen[:, -1] &= ~chosen[:, :-1].any(axis=1)
        return chosen

    def classes(self, logits: Array) -> Array:
        return self.answers(logits)

    def _labels(self, answers: Array) -> list[Any]:
        abstains = self.min_score is not None
        return [list(compress(self.names, row)) or (None if abstains else []) for row in answers.tolist()]

    def margins(self, logits: Array, like: Array) -> Array:
        return signed_like(self._distances(logits), self._distances(like))


class Regression(Decision):
    """Regression. Two logits are the poles of the range; a single one is the value itself.

    Args:
        names: The two poles, or the single output's name.
        bounds: The lowest and the highest value, if they are known.
    """

    error_budget = 0.01

    def __init__(self, names: list[str], bounds: tuple[float, float] | None) -> None:
        super().__init__(names)
        self.low, self.high = bounds or (0.0, 1.0)
        self.tolerates_tiers = bounds is not None  # The allowance is a share of the range.

    def answers(self, logits: Array) -> Array:
        return logits if logits.shape[1] == 1 else self.low + (self.high - self.low) * self.scores(logits)[:, 1:]

    def _labels(self, answers: Array) -> list[Any]:
        return answers[:, 0].round(DECIMALS).tolist()

    def _top_scores(self, scores: Array) -> list[Any]:
        return [None] * len(scores)

    def predictions(self, logits: Array) -> list[Prediction]:
        predictions = super().predictions(logits)
        return predictions if logits.shape[1] > 1 else [Prediction(item.label, None, None) for item in predictions]

    def margins(self, logits: Array, like: Array) -> Array:
        return np.full((len(logits), logits.shape[1] + 1), np.inf)

    def difference(self, logits: Array, exact: Array) -> Array:
        return np.minimum(np.abs(self.answers(logits) - self.answers(exact))[:, 0] / (self.high - self.low), 1)
