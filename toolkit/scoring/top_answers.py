"""The decision for open-vocabulary answers."""

from functools import lru_cache

import numpy as np

from toolkit.scoring.decisions import DECIMALS, Decision, Prediction, signed_like
from toolkit.scoring.fill import Fill
from toolkit.tokens import Array


class TopAnswers(Decision):
    """The likeliest answer. Its two boundaries are the runner-up and the minimum score.

    Args:
        scorer: The scorer, whose "logits" hold each row's answers.
        top_k: The number of answers in a prediction's scores.
        min_score: The probability below which a row gets no answer.
    """

    def __init__(self, scorer: Fill, top_k: int, min_score: float | None) -> None:
        super().__init__([], min_score)
        self._kept = scorer.kept
        self._top_k = top_k

        @lru_cache(maxsize=65_536)
        def decode(tokens: tuple[int, ...]) -> str:
            ids = tuple(token for token in tokens if token >= 0)
            return scorer.spellings.get(ids) or scorer.prompts.tokenizer.decode(ids).strip()

        self._decode = decode

    def _tokens(self, logits: Array) -> Array:
        """Return the answers' token ids: [rows, answers, tokens]."""
        return logits[:, self._kept :].reshape(len(logits), self._kept, logits.shape[1] // self._kept - 1)

    def _above_cut(self, logits: Array) -> Array:
        """Return the best answer's log-probability less that of the minimum score: [rows]."""
        return logits[:, 0] + np.logaddexp(0, -self.cut)

    def scores(self, logits: Array) -> Array:
        return np.exp(logits[:, : self._kept])

    def answers(self, logits: Array) -> Array:
        return np.where(self._above_cut(logits)[:, None] >= 0, self._tokens(logits)[:, 0], -1)

    def margins(self, logits: Array, like: Array) -> Array:
        # Look up the two best answers of `like`. One that has left the list is no likelier than the list's last.
        matches = (self._tokens(logits)[:, None] == self._tokens(like)[:, :2, None]).all(axis=3)  # [rows, 2, answers]
        last = logits[:, self._kept - 1, None, None]
        first, second = np.where(matches, logits[:, None, : self._kept], last).max(axis=2).T
        above_cut = self._above_cut(like)
        lead = np.where(above_cut >= 0, first - second, np.inf)
        return np.column_stack([lead, signed_like(self._above_cut(logits), above_cut)])

    def involved(self, boundaries: Array, reference: Array) -> Array:
        return np.broadcast_to(boundaries.any(axis=1, keepdims=True), reference.shape)

    def predictions(self, logits: Array) -> list[Prediction]:
        all_answers = self._tokens(logits).astype(int).tolist()
        all_scores = self.scores(logits).round(DECIMALS).tolist()
        predictions = []
        for answers, scores, reaches_cut in zip(all_answers, all_scores, self._above_cut(logits) >= 0, strict=True):
            table: dict[str, float] = {}
            for tokens, score in zip(answers, scores, strict=True):
                if tokens[0] >= 0 and len(table) < self._top_k:
                    table.setdefault(self._decode(tuple(tokens)), score)
            predictions.append(Prediction(next(iter(table)) if reaches_cut else None, scores[0], table))
        return predictions
