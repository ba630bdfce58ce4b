"""Cloze scoring: a masked language model fills the label's slot."""

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.runtime.export import Export
from toolkit.scoring.scorer import CONTENT_FREE, Run, Scorer, log_softmax, log_sum_exp, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern, Task
from toolkit.task.template import Part, Slot
from toolkit.task.words import text_before_label, word_ids
from toolkit.tokens import Array

DEFAULT_TEMPLATE = "{text} Category: {label}."
_VOCABULARY_STEP = 65_536


class Cloze(Scorer):
    default_calibration = "content-free"

    def __init__(self, task: Task, export: Export) -> None:
        patterns = task.patterns(DEFAULT_TEMPLATE)
        for pattern in patterns:
            if pattern.parts.count(Slot.LABEL) > 1:
                raise ToolkitError(f"The template {pattern.source!r} has several {{label}}; a masked LM fills one.")
        super().__init__([pattern.parts for pattern in patterns], task, export)
        self.names = list(task.labels)
        self._vocabulary_size = export.manifest.vocabulary_size
        tokens = [self._tokens(pattern) for pattern in patterns]
        self._words = np.unique([token for labels in tokens for label in labels for token in label])
        self._columns = [[np.searchsorted(self._words, label) for label in labels] for labels in tokens]

    def _tokens(self, pattern: Pattern) -> list[list[int]]:
        before = text_before_label(pattern.parts)
        labels: dict[frozenset[int], str] = {}
        tokens, refused = [], []
        for name, words in pattern.words.items():
            pieces = [self._pieces(before, name, word) for word in words]
            for word, ids in zip(words, pieces, strict=True):
                if len(ids) != 1 or ids[0] == self.renderer.framing.unknown:
                    shown = " + ".join(self.renderer.tokenizer.id_to_token(token) for token in ids)
                    refused.append(f"{word[0]!r} of label {name!r} is {shown or 'no token'}")
            tokens.append([token for ids in pieces for token in ids])
            twin = labels.setdefault(frozenset(tokens[-1]), name)
            if twin != name and not refused:
                raise ToolkitError(f"The labels {twin!r} and {name!r} have the same tokens. Give them different words.")
        if refused:
            raise ToolkitError(
                f"A masked LM needs label words that are one known token, but {'; '.join(refused[:10])}. "
                "Give those labels commoner words under [labels], or use an NLI model."
            )
        return tokens

    def _pieces(self, before: str, label: str, word: tuple[Part, ...]) -> list[int]:
        if len(word) != 1 or not isinstance(word[0], str):
            raise ToolkitError(f"A word of the label {label!r} names a field, which needs an NLI model.")
        return word_ids(before, word[0], self.renderer.encode)

    def _by_label(self, grid: Array) -> Array:
        """(templates, rows, words) to (templates, rows, labels): the mean over each label's words."""
        return np.array(
            [
                np.stack([mean_of(logits.T[label]) for label in labels], axis=1)
                for logits, labels in zip(grid, self._columns, strict=True)
            ]
        )

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Array:
        return mean_of(self._by_label(self._run_rows(rendered, wanted, run, self._words)))

    def content_free(self, run: Run) -> Array:
        """Per template, the mean of the labels' probabilities over the whole vocabulary, normalised afterwards."""
        sequences = self._render_content_free().sequences
        steps = np.array_split(np.arange(self._vocabulary_size), -(-self._vocabulary_size // _VOCABULARY_STEP))
        vocabulary = log_softmax(np.hstack([run(sequences, words) for words in steps]))
        labels = self._by_label(vocabulary[:, self._words].reshape(self.passes, len(CONTENT_FREE), -1))
        return log_softmax(log_sum_exp(labels, axis=1)).mean(axis=0)
