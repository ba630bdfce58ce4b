"""Scoring by a language model where every label word is one token: one pass, and only those words' logits."""

import numpy as np

from toolkit.scoring.prompts import Prompts
from toolkit.scoring.scorer import Logits, Run, Scorer, log_softmax, mean_of
from toolkit.scoring.verbalizer import Verbalizer
from toolkit.task.render import Rendered
from toolkit.tokens import Array

_VOCABULARY_STEP = 65_536


class Cloze(Scorer):
    logit_kind = "word"
    default_calibration = "content-free"

    def __init__(self, prompts: Prompts, verbalizer: Verbalizer, vocabulary_size: int) -> None:
        self.prompts, self.verbalizer, self._vocabulary_size = prompts, verbalizer, vocabulary_size
        self.names = list(prompts.patterns[0][0].words)
        by_template = [np.array(tokens)[..., 0] for tokens in zip(*verbalizer.fixed, strict=True)]
        self._words = np.unique(np.concatenate([tokens.ravel() for tokens in by_template]))
        self._columns = [np.searchsorted(self._words, tokens) for tokens in by_template]  # choices by candidates

    def _by_label(self, grid: Array, choice: Array) -> Array:
        """(passes, rows, words) to (passes, rows, labels)."""
        templates = [at % len(self._columns) for at in range(len(grid))]
        return np.array(
            [
                self.verbalizer.by_label(template, np.take_along_axis(logits, self._columns[template][choice], axis=1))
                for template, logits in zip(templates, grid, strict=True)
            ]
        )

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        return Logits(mean_of(self._by_label(self._run_rows(rendered, wanted, run, self._words), rendered.choice)))

    def _log_probabilities(self, rendered: Rendered, run: Run) -> Array:
        steps = np.array_split(np.arange(self._vocabulary_size), -(-self._vocabulary_size // _VOCABULARY_STEP))
        vocabulary = log_softmax(np.hstack([run(rendered.sequences, words) for words in steps], dtype=float))
        grid = vocabulary[:, self._words].reshape(self.prompts.passes, len(rendered.choice), -1)
        return self._by_label(grid, rendered.choice)
