"""What the adaptive method fits to a corpus: a linear head on sentence vectors, and how entailment corrects it."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from toolkit.scoring.embedding import diameter, on_grid
from toolkit.scoring.learned import Answer
from toolkit.scoring.scorer import log_softmax
from toolkit.storage import digest
from toolkit.tokens import Array

if TYPE_CHECKING:
    from toolkit.scoring.label_search import LabelSearch

LONGEST_SHORTLIST = 5
_FADE = 0.5  # Over so many logits inside the band's edge, a label's weight on the shortlist rises from 0 to 1.
_FADED_LOG_ODDS = 16.0  # what a label at the band's edge loses, when the best entailment on a shortlist is sought
_UNLISTED_LOG_ODDS = -4.0  # the most that an independent label can have if the NLI model has not scored it


def shortlist_weights(logits: Array, band: float) -> Array:
    """Weigh each label by how near it is to the row's best.

    The weights fall to zero at the band's edge. A small error in the logits, such as int8 makes, thus changes a row's
    final logits only a little, even where it moves a label onto the shortlist or off it.

    Args:
        logits: A head's logits: [rows, labels].
        band: How far behind the best a label may lie. It is narrowed for a row with too many such labels.

    Returns:
        Weights from 0 to 1: [rows, labels].
    """
    gaps = logits.max(axis=1, keepdims=True) - logits
    edges = np.full((len(logits), 1), band)
    if logits.shape[1] > LONGEST_SHORTLIST + 1:
        edges = np.minimum(edges, np.partition(gaps, LONGEST_SHORTLIST, axis=1)[:, [LONGEST_SHORTLIST]])
    return np.clip((edges - gaps) / _FADE, 0, 1)


def contested(weights: Array) -> Array:
    """Mark the labels on shortlists of two or more, from their weights: [rows, labels]."""
    listed = weights > 0
    return listed & (listed.sum(axis=1, keepdims=True) > 1)


def among_listed(changes: Array, weights: Array) -> Array:
    """Weigh changes to the logits so that they move the listed labels against each other, and leave their mean alone.

    Args:
        changes: For each label: [rows, labels].
        weights: The labels' weights on each row's shortlist.
    """
    total_weights = np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
    return weights * (changes - (weights * changes).sum(axis=1, keepdims=True) / total_weights)


def highest(logits: Array, count: int) -> Array:
    """Mark so many of each row's highest logits: [rows, labels]. Ties go to the earlier label."""
    count = min(count, logits.shape[1])
    lowest = np.partition(logits, -count, axis=1)[:, [-count]]
    above, tied = logits > lowest, logits == lowest
    return above | tied & (tied.cumsum(axis=1) <= count - above.sum(axis=1, keepdims=True))


class LinearMap(msgspec.Struct, frozen=True, dict=True):
    """A number for each label from a unit vector. A row's numbers do not depend on the rest of its batch."""

    weights: bytes  # little-endian float16: [labels, dimensions]
    biases: list[float]

    @classmethod
    def of(cls, weights: Array, biases: Array) -> Self:
        """Store weights, [labels, dimensions], and biases, [labels]."""
        return cls(weights.astype("<f2").tobytes(), biases.tolist())

    @property
    def matrix(self) -> Array:
        """The weights: [labels, dimensions]."""
        return np.frombuffer(self.weights, "<f2").reshape(len(self.biases), -1).astype(np.float32)

    @cached_property
    def scaled_weights(self) -> tuple[Array, float]:
        """The weights scaled to at most unit length and put `on_grid`, and the factor that restores them."""
        matrix = self.matrix
        scale = float(np.sqrt(np.square(matrix, dtype=np.float64).sum(axis=1)).max()) + 1
        return on_grid(matrix / scale), scale

    def __call__(self, vectors: Array) -> Array:
        """Map [rows, dimensions] to [rows, labels]."""
        matrix, scale = self.scaled_weights
        return scale * (on_grid(vectors) @ matrix.T) + self.biases


class Scope(msgspec.Struct, frozen=True):
    """A logistic model of whether any label applies to a row. It is the sum of three terms."""

    names: LinearMap  # A row's nearness to each label's own words, with the model's bias. Its likely labels count.
    head_weight: float  # of the head's highest logit
    entailment_weight: float  # of the highest log-odds of entailment on the shortlist


class Validation(msgspec.Struct, frozen=True):
    """What cross-validation on the examples says of a head."""

    rows: int  # that were each answered by a head which had not seen them
    accuracy: float
    gain: float  # in accuracy, over heads that saw only half as many examples


class Checked(msgspec.Struct, frozen=True):
    """The examples that a head has learned from, without their texts."""

    answers: dict[str, Answer]  # by each row's fingerprint
    validation: Validation | None  # None where there are too few
    lacking: list[str]  # the labels that have no example
    added: list[str]  # the labels that only the examples had
    chosen: int  # how many of the rows `sample --for learning` picked
    tuned_encoder: bool = False  # whether the encoder learned from them too, which rules out cross-validation


class BaseHead(msgspec.Struct, frozen=True, kw_only=True, dict=True, tag=True):
    """All that the adaptive method needs to answer a row, beside its two models."""

    linear: LinearMap  # from a row's sentence vector to the labels' logits
    passes: float  # about how many labels of a row the NLI model scores
    description: str  # what was chosen, for a run's summary
    checked: Checked | None = None
    unfit_share: float = 0.0  # of the sample's rows, which lie among rows that no label fits
    uses_hnsw: bool = False  # whether only a row's nearest labels get logits of their own

    def logits(self, vectors: Array) -> Array:
        """Return each label's logit, before entailment corrects it: [rows, dimensions] to [rows, labels]."""
        return self._search(vectors) if self.uses_hnsw else self.linear(vectors)

    @cached_property
    def _search(self) -> "LabelSearch":
        from toolkit.scoring.label_search import LabelSearch

        return LabelSearch(*self.linear.scaled_weights)

    @cached_property
    def digest(self) -> str:
        """A hash of the head, which is worked out once."""
        return digest(self)


class SingleLabelHead(BaseHead, frozen=True, kw_only=True):
    """A head for labels that compete.

    Where several labels lie within `band` of the best, the NLI model scores them. Against each other, their logits
    then become `kept * logit + entailment_weight * log_odds + offset`.
    """

    band: float
    kept: float
    entailment_weight: float
    offsets: list[float]
    scope: Scope | None = None  # for a task with a `none_label`

    def needs_entailment(self, weights: Array) -> Array:
        """Mark the labels that the NLI model must score, from their shortlist weights: [rows, labels]."""
        return weights > 0 if self.scope else contested(weights)

    def margin_error(self, vector_error: float, entailment_error: float) -> float:
        """Bound a margin's error, from bounds on the errors of a vector in one direction and of one log-odds.

        The head's error counts in full, though only `kept` of it stays, since it also moves the shortlist's weights.
        """
        of_head = vector_error * diameter(self.linear.matrix)
        errors = [of_head, *[self.entailment_weight * entailment_error] * 2]  # A margin lies between two labels.
        if self.scope:
            of_names = vector_error * diameter(self.scope.names.matrix)
            errors += [of_names, self.scope.head_weight * of_head, self.scope.entailment_weight * entailment_error]
        return math.hypot(*errors)

    def combine(self, vectors: Array, logits: Array, weights: Array, log_odds: Array) -> Array:
        """Correct the head's logits by entailment.

        Args:
            vectors: The rows' sentence vectors: [rows, dimensions].
            logits: The head's logits for them: [rows, labels].
            weights: The labels' weights on each row's shortlist.
            log_odds: The log-odds of entailment, wherever `needs_entailment` asks for them, and elsewhere 0.

        Returns:
            The final logits. With a scope, each is the log-odds of its label against none.
        """
        corrections = self.entailment_weight * log_odds + self.offsets - (1 - self.kept) * logits
        combined = logits + among_listed(corrections, weights)
        if self.scope is None:
            return combined
        log_probabilities = log_softmax(combined)
        relative_weights = weights / np.maximum(weights.max(axis=1, keepdims=True), 1e-12)
        best_log_odds = (log_odds - _FADED_LOG_ODDS * (1 - relative_weights)).max(axis=1)
        in_scope = (
            (np.exp(log_probabilities) * self.scope.names(vectors)).sum(axis=1)
            + self.scope.head_weight * logits.max(axis=1)
            + self.scope.entailment_weight * best_log_odds
        )
        return log_probabilities + in_scope[:, None]


class MultiLabelHead(BaseHead, frozen=True, kw_only=True):
    """A head for independent labels. It predicts the log-odds of entailment, and the NLI model scores the highest."""

    cutoff: float  # A label is scored if its prediction is above this.
    shortest: int  # So many of a row's labels are scored in any case.
    longest: int
    entailment_weight: float = 1.0
    correction: LinearMap | None = None  # what examples add to the weighted log-odds of entailment

    def margin_error(self, vector_error: float, entailment_error: float) -> float:
        """See `SingleLabelHead.margin_error`. The vectors are in fp32 in every tier."""
        return abs(self.entailment_weight) * entailment_error

    def corrected(self, vectors: Array, log_odds: Array) -> Array:
        """Apply what examples have taught to the log-odds of rows with these vectors: [rows, labels]."""
        return log_odds if self.correction is None else self.entailment_weight * log_odds + self.correction(vectors)

    def shortlists(self, logits: Array) -> Array:
        """Mark the labels that the NLI model is to score, from the head's logits: [rows, labels]."""
        return highest(logits, self.shortest) | highest(logits, self.longest) & (logits > self.cutoff)

    def unlisted(self, logits: Array) -> Array:
        """Return the log-odds for labels that are not scored. They are unlikely, and keep the head's order."""
        return _UNLISTED_LOG_ODDS - np.logaddexp(0, -logits)


AdaptiveHead = SingleLabelHead | MultiLabelHead
