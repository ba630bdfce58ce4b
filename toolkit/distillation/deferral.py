"""The deferral rule: which rows a student answers, and which labels the teacher scores for the others.

Both choices rest on an error probability: the chance that the teacher's answer lies across one of the decision's
boundaries from the student's. One threshold on that probability is what gets certified.

Labels off a row's shortlist are absent from its scores. With a minimum score among rival labels, all are scored.
Shortlists serve an NLI model with three labels or more, and a masked LM that fills words step by step. They serve a
causal model if its label words have 128 tokens beyond their first ones, for prompts at most a quarter as long as those.

Two more rules keep a rare class out of the error budget, and are no part of the promise. A student gives only classes
of which it was taught 20 rows. And the model scores a class wherever its chance is over twice its share of the corpus,
and over 0.3%.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import optimize

from toolkit.scoring.decisions import ABSENT, Decision, sigmoid
from toolkit.scoring.method import Method
from toolkit.tokens import Array

ENOUGH_ROWS = 20  # A student may give a class only after it was trained on this many rows of it.
_PLAUSIBLE = 2.0  # A class is plausible for a row where its probability is this many times its share of the corpus.
_LEAST_THRESHOLD = 0.003
_FIRST_LABELS = 2  # the length of a shortlist before it grows
_MOST_PAIRS = 200_000  # the most pairs of a row and a label that the shortlist's coefficients are fitted on
_UNTRUSTED_SCORE = 1e6


def can_shortlist(method: Method) -> bool:
    """Return whether the teacher can save work by scoring only some of a row's labels."""
    scorer = method.scorer
    # A minimum score among rival labels is a share of all their probability, so it needs them all.
    has_relative_cut = method.decision.cut > -np.inf and not scorer.independent
    return scorer.takes_shortlists and len(scorer.names) > _FIRST_LABELS and not has_relative_cut


def _ranks(values: Array) -> Array:
    """Return each value's rank within its row, with 0 for the largest."""
    return np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)


def _top_labels(decision: Decision, student_logits: Array, count: int) -> Array:
    """Mark the student's `count` likeliest labels, and all those in its answer: [rows, labels]."""
    return (_ranks(student_logits) < count) | decision.classes(student_logits)[:, :-1]


def _shortlist_features(decision: Decision, student_logits: Array, scored_logits: Array) -> Array:
    """Return features [rows, labels, 5] that predict whether an unscored label would change the teacher's answer."""
    student_margins = np.nan_to_num(decision.margins(student_logits, student_logits)[:, :-1], posinf=0).clip(max=50)
    log_ranks = np.log1p(_ranks(student_logits))
    best_scored = scored_logits.max(axis=1, keepdims=True)
    log_scored_count = np.log1p((scored_logits != ABSENT).sum(axis=1, keepdims=True))
    return np.stack(np.broadcast_arrays(student_margins, log_ranks, best_scored, log_scored_count, 1.0), axis=-1)


class DeferralRule(msgspec.Struct, frozen=True):
    """Decides from a student's logits [rows, labels] what the teacher has to score.

    Attributes:
        slope: Turns the student's margins into log-odds that the teacher agrees.
        shares: The share of the corpus that each of the decision's classes has.
        trusted: For each class, whether the student was trained on enough rows to give it.
        coefficients: The weights of the shortlist's features, or None where the teacher scores all labels.
        threshold: The error probability from which a row is deferred.
    """

    slope: float
    shares: list[float]
    trusted: list[bool]
    coefficients: list[float] | None = msgspec.field(name="upsets")
    threshold: float = msgspec.field(default=0.0, name="level")

    def with_threshold(self, threshold: float) -> "DeferralRule":
        """Return the same rule with another threshold."""
        return msgspec.structs.replace(self, threshold=float(threshold))

    def error_probabilities(self, decision: Decision, student_logits: Array) -> Array:
        """Return the chance that the teacher's answer lies across each boundary: [rows, boundaries]."""
        return sigmoid(-self.slope * decision.margins(student_logits, student_logits))

    def _class_thresholds(self, threshold: float) -> Array:
        """Lower the threshold for rare classes, since a whole rare class could otherwise fit in the error budget."""
        return np.minimum(threshold, np.maximum(_PLAUSIBLE * np.array(self.shares), _LEAST_THRESHOLD))

    def deferral_scores(self, decision: Decision, student_logits: Array) -> Array:
        """Return each row's largest ratio of error probability to threshold: [rows]. From 1 on, a row is deferred."""
        ratios = self.error_probabilities(decision, student_logits) / self._class_thresholds(self.threshold)
        is_untrusted = (decision.classes(student_logits) & ~np.array(self.trusted)).any(axis=1)
        return ratios.max(axis=1) + _UNTRUSTED_SCORE * is_untrusted

    def defers(self, decision: Decision, student_logits: Array) -> Array:
        """Mark the rows that go to the teacher: the uncertain ones, and those that the student cannot read (NaN)."""
        is_unreadable = np.isnan(student_logits[:, 0])
        return is_unreadable | (self.deferral_scores(decision, np.nan_to_num(student_logits)) >= 1)

    def shortlist(
        self, decision: Decision, student_logits: Array, allowed: Array, score: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Have the teacher score the student's likeliest labels, and twice as many while another could still win.

        Args:
            decision: The task's decision.
            student_logits: [rows, labels].
            allowed: Marks the logits that may be scored: [rows, labels].
            score: Gives the teacher's logits where its argument marks them: [rows, labels].

        Returns:
            Which labels are on each shortlist, as [rows, labels], and the chance that a label which is left off would
            have changed the answer, as [rows].
        """
        if self.coefficients is None:
            return allowed, np.zeros(len(allowed))
        scored = _top_labels(decision, student_logits, _FIRST_LABELS) & allowed
        thresholds = self._class_thresholds(self.threshold / 2)[:-1]
        while True:
            scored_logits = np.where(scored, np.nan_to_num(score(scored), nan=ABSENT), ABSENT)
            features = _shortlist_features(decision, student_logits, scored_logits)
            chances = sigmoid((features * self.coefficients).sum(axis=-1)) * (allowed & ~scored)
            could_win = chances >= thresholds
            if not could_win.any():
                return scored, chances.sum(axis=1)
            is_next = _ranks(chances / thresholds) < scored.sum(axis=1, keepdims=True)
            scored = scored | (could_win & is_next)


class PairedLogits(NamedTuple):
    """Both models' logits [rows, labels], for rows that the student was not trained on."""

    student: Array
    teacher: Array


def _logistic_regression(features: Array, events: Array, prior: Array) -> list[float]:
    """Return the weights of a logistic regression that stays near `prior` where events are few."""

    def objective(weights: Array) -> tuple[float, Array]:
        log_odds = features @ weights
        from_prior = weights - prior
        loss = np.logaddexp(0, log_odds).sum() - log_odds[events].sum() + from_prior @ from_prior / 2
        return loss, (sigmoid(log_odds) - events) @ features + from_prior

    return optimize.minimize(objective, prior, jac=True, method="L-BFGS-B").x.tolist()


def _fit_slope(decision: Decision, paired: PairedLogits) -> float:
    student_margins = decision.margins(paired.student, paired.student)
    is_boundary = np.isfinite(student_margins)
    is_crossed = decision.margins(paired.teacher, paired.student)[is_boundary] < 0
    (slope,) = _logistic_regression(-student_margins[is_boundary][:, None], is_crossed, np.ones(1))
    return max(slope, 0.01)


def _fit_coefficients(decision: Decision, paired: PairedLogits, slope: float) -> list[float]:
    """Replay shortlists of 1, 2, 4, ... labels, and learn which of the other labels would have changed the answer."""
    labels = paired.student.shape[1]
    rows = _MOST_PAIRS // labels + 1
    student_logits = paired.student[:rows]
    teacher_logits = paired.teacher[:rows]
    is_known = teacher_logits != ABSENT
    features = []
    events = []
    for power in range((labels - 1).bit_length()):
        scored = _top_labels(decision, student_logits, 2**power)
        scored_logits = np.where(scored, teacher_logits, ABSENT)
        # Where the teacher itself scored only a shortlist, the replayed list and the label must both lie within it.
        is_informative = ~scored & is_known & (is_known | ~scored).all(axis=1, keepdims=True)
        features.append(_shortlist_features(decision, student_logits, scored_logits)[is_informative])
        events.append(decision.margins(teacher_logits, scored_logits)[:, :-1][is_informative] < 0)
    return _logistic_regression(np.concatenate(features), np.concatenate(events), np.array([-slope, 0, 0, 0, 0]))


def fit_deferral_rule(
    method: Method, held_out: PairedLogits, shortlisted: PairedLogits | None, shares: Array, training_counts: Array
) -> DeferralRule:
    """Fit a rule for one student.

    Args:
        method: The teacher's method.
        held_out: Random rows, on which the teacher scored every label.
        shortlisted: Further rows, on which the teacher scored only a shortlist.
        shares: Each class's share of the corpus.
        training_counts: The number of the student's training rows in each class.

    Returns:
        The rule, with a threshold of 0.
    """
    slope = _fit_slope(method.decision, held_out)
    coefficients = None
    if can_shortlist(method):
        paired = held_out
        if shortlisted:
            paired = PairedLogits(*map(np.vstack, zip(held_out, shortlisted, strict=True)))
        coefficients = _fit_coefficients(method.decision, paired, slope)
    return DeferralRule(slope, shares.tolist(), (training_counts >= ENOUGH_ROWS).tolist(), coefficients)
