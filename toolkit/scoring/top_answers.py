"""The decision for open-vocabulary answers."""

from functools import lru_cache

import numpy as np

from toolkit.scoring.decisions import DECIMALS, Decision, Prediction, signed_like
from toolkit.scoring.fill import Fill
from toolkit.tokens import Array


class TopAnswers(Decision):
    """The likeliest answer. Its two boundaries are the runner-up and the minimum score."""

    def __init__(self, scorer: Fill, top_k: int, min_score: float | None) -> None:
        super().__init__([], min_score)
        self._kept, self._top_k = scorer.kept, top_k

        @lru_cache(maxsize=65_536)
        def spell(tokens: tuple[int, ...]) -> str:
            ids = tuple(token for token in tokens if token >= 0)
            return scorer.spellings.get(ids) or scorer.prompts.tokenizer.decode(ids).strip()

        self._spell = spell

    def _tokens(self, logits: Array) -> Array:
        return logits[:, self._kept :].reshape(len(logits), self._kept, logits.shape[1] // self._kept - 1)

    def _above_cut(self, logits: Array) -> Array:
        return logits[:, 0] + np.logaddexp(0, -self.cut)

    def scores(self, logits: Array) -> Array:
        return np.exp(logits[:, : self._kept])

    def answers(self, logits: Array) -> Array:
        return np.where(self._above_cut(logits)[:, None] >= 0, self._tokens(logits)[:, 0], -1)

    def margins(self, logits: Array, like: Array) -> Array:
        # An answer that has left the list is no likelier than the list's last.
        matches = (self._tokens(logits)[:, None] == self._tokens(like)[:, :2, None]).all(axis=3)
        first, second = np.where(matches, logits[:, None, : self._kept], logits[:, self._kept - 1, None, None]).max(2).T
        above = self._above_cut(like)
        return np.column_stack(
            [np.where(above >= 0, first - second, np.inf), signed_like(self._above_cut(logits), above)]
        )

    def involved(self, boundaries: Array, reference: Array) -> Array:
        return np.broadcast_to(boundaries.any(axis=1, keepdims=True), reference.shape)

    def predictions(self, logits: Array) -> list[Prediction]:
        found, scores = [], self.scores(logits).round(DECIMALS).tolist()
        for answers, row, sure in zip(
            self._tokens(logits).astype(int).tolist(), scores, self._above_cut(logits) >= 0, strict=True
        ):
            table: dict[str, float] = {}
            for tokens, score in zip(answers, row, strict=True):
                if tokens[0] >= 0 and len(table) < self._top_k:
                    table.setdefault(self._spell(tuple(tokens)), score)
            found.append(Prediction(next(iter(table)) if sure else None, row[0], table))
        return found
