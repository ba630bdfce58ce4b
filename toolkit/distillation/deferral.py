"""Which rows a student answers, and which labels the model scores for the others.

Both rest on doubt: the chance that the model's answer lies across one of the decision's boundaries. One `level` says
how much doubt is borne, and that is the threshold which gets certified.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import optimize

from toolkit.scoring.decisions import ABSENT, Decision, sigmoid
from toolkit.scoring.method import Method
from toolkit.tokens import Array

ENOUGH_ROWS = 20  # of a class, before a student may give it
_PLAUSIBLE = 2.0  # A class is plausible for a row where its chance is so many times its share of the corpus.
_LEAST_CUT = 0.003
_FIRST_LABELS = 2
_MOST_PAIRS = 200_000  # of a row and a label, for fitting


def can_shortlist(method: Method) -> bool:
    """A minimum score among rival labels is a share of all their probability, so it needs them all."""
    scorer = method.scorer
    relative_cut = method.decision.cut > -np.inf and not scorer.independent
    return scorer.separable and len(scorer.names) > _FIRST_LABELS and not relative_cut


def _ranks(values: Array) -> Array:
    return np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)


def _signs(decision: Decision, guesses: Array, found: Array) -> Array:
    """Rows by labels by what tells whether an unscored label would change the answer that `found` gives."""
    behind = np.nan_to_num(decision.margins(guesses, guesses)[:, :-1], posinf=0).clip(max=50)
    best, count = found.max(axis=1, keepdims=True), (found != ABSENT).sum(axis=1, keepdims=True)
    return np.stack(np.broadcast_arrays(behind, np.log1p(_ranks(guesses)), best, np.log1p(count), 1.0), axis=-1)


class DeferralRule(msgspec.Struct, frozen=True):
    slope: float  # from the student's margins to log-odds
    shares: list[float]  # of the corpus, for each of the decision's classes
    trusted: list[bool]
    upsets: list[float] | None  # the weights of the signs; None where all labels are scored
    level: float = 0.0

    def at(self, level: float) -> "DeferralRule":
        return msgspec.structs.replace(self, level=float(level))

    def doubts(self, decision: Decision, guesses: Array) -> Array:
        """Rows by boundaries."""
        return sigmoid(-self.slope * decision.margins(guesses, guesses))

    def _cuts(self, level: float) -> Array:
        """A rare class's is lower whatever the level, or else the whole class could go into the error budget."""
        return np.minimum(level, np.maximum(_PLAUSIBLE * np.array(self.shares), _LEAST_CUT))

    def alarm(self, decision: Decision, guesses: Array) -> Array:
        """For each row, how far its doubt is beyond what is borne. From 1 on, the row goes to the model."""
        untrusted = (decision.classes(guesses) & ~np.array(self.trusted)).any(axis=1)
        return (self.doubts(decision, guesses) / self._cuts(self.level)).max(axis=1) + 1e6 * untrusted

    def defers(self, decision: Decision, guesses: Array) -> Array:
        """Mark the rows that go to the model: the doubtful ones, and those that the student cannot read (NaN)."""
        return np.isnan(guesses[:, 0]) | (self.alarm(decision, np.nan_to_num(guesses)) >= 1)

    def shortlist(
        self, decision: Decision, guesses: Array, allowed: Array, score: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The labels that were scored, and each row's remaining doubt. `score` gives the model's logits for some.

        The student's favourites come first. More follow, twice as many each time, while one could still win.
        """
        if self.upsets is None:
            return allowed, np.zeros(len(allowed))
        scored, cuts = _favourites(decision, guesses, _FIRST_LABELS) & allowed, self._cuts(self.level / 2)[:-1]
        while True:
            found = np.where(scored, np.nan_to_num(score(scored), nan=ABSENT), ABSENT)
            chances = sigmoid((_signs(decision, guesses, found) * self.upsets).sum(axis=-1)) * (allowed & ~scored)
            if not (chances >= cuts).any():
                return scored, chances.sum(axis=1)
            scored = scored | (chances >= cuts) & (_ranks(chances / cuts) < scored.sum(axis=1, keepdims=True))


def _favourites(decision: Decision, guesses: Array, count: int) -> Array:
    return (_ranks(guesses) < count) | decision.classes(guesses)[:, :-1]


def _logistic(signs: Array, events: Array, prior: Array) -> list[float]:
    """Logistic regression that stays near `prior` where events are few."""

    def objective(weights: Array) -> tuple[float, Array]:
        odds, away = signs @ weights, weights - prior
        loss = np.logaddexp(0, odds).sum() - odds[events].sum() + away @ away / 2
        return loss, (sigmoid(odds) - events) @ signs + away

    return optimize.minimize(objective, prior, jac=True, method="L-BFGS-B").x.tolist()


def _upsets(decision: Decision, guesses: Array, logits: Array, slope: float) -> list[float]:
    rows, labels = _MOST_PAIRS // guesses.shape[1] + 1, guesses.shape[1]
    guesses, logits, signs, events = guesses[:rows], logits[:rows], [], []
    for count in (2**power for power in range((labels - 1).bit_length())):
        scored = _favourites(decision, guesses, count)
        found = np.where(scored, logits, ABSENT)
        # Of a row that had a shortlist itself, only the labels on it tell anything.
        told = ~scored & (logits != ABSENT) & ((logits != ABSENT) | ~scored).all(axis=1, keepdims=True)
        signs.append(_signs(decision, guesses, found)[told])
        events.append(decision.margins(logits, found)[:, :-1][told] < 0)
    return _logistic(np.concatenate(signs), np.concatenate(events), np.array([-slope, 0, 0, 0, 0]))


class Compared(NamedTuple):
    """The student's and the model's logits, for rows that the student had not seen."""

    guesses: Array
    logits: Array


def fit_deferral_rule(
    method: Method, held: Compared, listed: Compared | None, shares: Array, taught_counts: Array
) -> DeferralRule:
    """`listed` are further rows, on which the model scored only a shortlist."""
    decision, (guesses, logits) = method.decision, held
    margins = partial(decision.margins, like=guesses)
    real = np.isfinite(margins(guesses))
    slope = max(_logistic(-margins(guesses)[real][:, None], margins(logits)[real] < 0, np.ones(1))[0], 0.01)
    both = Compared(*map(np.vstack, zip(held, listed, strict=True))) if listed else held
    return DeferralRule(
        slope,
        shares.tolist(),
        (taught_counts >= ENOUGH_ROWS).tolist(),
        _upsets(decision, *both, slope) if can_shortlist(method) else None,
    )
