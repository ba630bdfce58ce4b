"""Scoring by a language model where every label word is one token: one pass, and only those words' logits."""

import math

import numpy as np

from toolkit.scoring.prompts import Prompts
from toolkit.scoring.scorer import Logits, Run, Scorer, log_softmax, mean_of
from toolkit.scoring.verbalizer import Verbalizer
from toolkit.task.render import Rendered
from toolkit.tokens import Array

_WORDS_PER_RUN = 65_536  # The whole vocabulary's logits are fetched in slices of at most this size.


class Cloze(Scorer):
    """Gives each label the mean logit of its words at the slot, averaged over the row's prompts.

    Args:
        prompts: The task's prompts.
        verbalizer: The label words, each of one token.
        vocabulary_size: The number of the model's output tokens.
    """

    logit_kind = "word"
    default_calibration = "content-free"

    def __init__(self, prompts: Prompts, verbalizer: Verbalizer, vocabulary_size: int) -> None:
        self.prompts = prompts
        self.verbalizer = verbalizer
        self.names = list(prompts.patterns[0][0].words)
        self._vocabulary_size = vocabulary_size
        # For each template, the candidates' token ids: [choices, candidates].
        by_template = [np.array(tokens)[..., 0] for tokens in zip(*verbalizer.constant_tokens, strict=True)]
        self._word_ids = np.unique(np.concatenate([tokens.ravel() for tokens in by_template]))
        self._word_columns = [np.searchsorted(self._word_ids, tokens) for tokens in by_template]

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        word_logits = self._run_rows(rendered, wanted, run, self._word_ids)
        return Logits(mean_of(self._by_label(word_logits, rendered.choice)))

    def _log_probabilities(self, rendered: Rendered, run: Run) -> Array:
        slices = np.array_split(np.arange(self._vocabulary_size), math.ceil(self._vocabulary_size / _WORDS_PER_RUN))
        vocabulary_logs = log_softmax(np.hstack([run(rendered.sequences, words) for words in slices], dtype=float))
        word_logs = vocabulary_logs[:, self._word_ids].reshape(self.prompts.passes, len(rendered.choice), -1)
        return self._by_label(word_logs, rendered.choice)

    def _by_label(self, word_scores: Array, choice: Array) -> Array:
        """Reduce [passes, rows, words] to [passes, rows, labels]."""
        by_pass = []
        for number, scores in enumerate(word_scores):
            template = number % len(self._word_columns)
            candidate_scores = np.take_along_axis(scores, self._word_columns[template][choice], axis=1)
            by_pass.append(self.verbalizer.by_label(template, candidate_scores))
        return np.array(by_pass)
