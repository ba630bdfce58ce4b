"""Scoring by a language model where label words have several tokens, or come from the row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.scoring.branches import score_continuations
from toolkit.scoring.masks import score_answers
from toolkit.scoring.prompts import Prompts
from toolkit.scoring.scorer import Logits, Run, Scorer, mean_of
from toolkit.scoring.verbalizer import Verbalizer
from toolkit.task.fields import Values
from toolkit.task.render import Rendered
from toolkit.task.spec import Task
from toolkit.tokens import Array

_MOST_BRANCH_TOKENS = 1024  # All share one pass, whose memory grows with their square.


class Phrases(Scorer):
    ending = "vocabulary"
    logit_kind = "phrase"

    def __init__(self, prompts: Prompts, verbalizer: Verbalizer, task: Task) -> None:
        self.prompts, self.verbalizer, self._task, self.names = prompts, verbalizer, task, list(task.labels)
        # Content-free calibration takes out each label's own rarity, and with it the cost of being long.
        self.default_calibration = "none" if verbalizer.per_row else "content-free"
        tokens = verbalizer.fixed[0][0] >= 0
        if prompts.causal:
            branches = max(int((own[:, 1:] >= 0).sum()) for group in verbalizer.fixed for own in group)
            if branches > _MOST_BRANCH_TOKENS:
                raise ToolkitError(
                    f"The label words have {branches:,} tokens beyond their first ones, and a causal model takes "
                    f"{_MOST_BRANCH_TOKENS:,}. Give the labels shorter words, or use an NLI model."
                )
            self.runs_per_pass = 1 + branches / 32
        elif task.decoding == "one-pass":
            self.runs_per_pass = len(set(tokens.sum(axis=1)))
        else:
            self.separable, self.steps, self.runs_per_pass = True, verbalizer.longest, tokens.sum()

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        candidates = self.verbalizer.candidates(rows)
        lengths = np.hstack([(tokens >= 0).sum(axis=2) for tokens in candidates])
        rendered = self.prompts.render(rows, np.maximum(lengths.max(axis=1) - 1, 0), like)
        return replace(rendered, candidates=candidates, unfit=rendered.unfit | (lengths.min(axis=1) == 0))

    def room(self, row: Values) -> int:
        return super().room(row) + 1 - max(tokens.shape[2] for tokens in self.verbalizer.candidates([row]))

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        by_pass, margins = self._score(rendered, wanted, run)
        return Logits(mean_of(by_pass), margins)

    def _log_probabilities(self, rendered: Rendered, run: Run) -> Array:
        return self._score(rendered, np.ones((len(rendered.unfit), len(self.names)), bool), run)[0]

    def _score(self, rendered: Rendered, wanted: Array, run: Run) -> tuple[Array, Array]:
        """Passes by rows by labels, and the order margins by rows and labels."""
        verbalizer, rows, passes = self.verbalizer, len(wanted), self.prompts.passes
        templates = [at % len(verbalizer.owners) for at in range(passes)]
        shape = np.max([tokens.shape for tokens in rendered.candidates], axis=0)
        tokens, labels = np.full((passes, *shape), -1, np.int32), np.zeros((passes, shape[1]), int)
        for at, template in enumerate(templates):
            own, owners = rendered.candidates[template], verbalizer.owners[template]
            tokens[at, :, : own.shape[1], : own.shape[2]], labels[at, : len(owners)] = own, owners
        tokens = tokens.reshape(passes * rows, *shape[1:])
        needed = wanted[:, labels].transpose(1, 0, 2).reshape(passes * rows, -1) & (tokens[:, :, 0] >= 0)

        scores, margins = np.full(needed.shape, np.nan), np.full(wanted.shape, np.inf)
        if (mask := self.prompts.framing.mask) is None:
            queries = np.flatnonzero(needed.any(axis=1))
            scores[queries] = score_continuations(rendered.sequences.take(queries), tokens[queries], run)
        else:
            (query, candidate), lengths = np.nonzero(needed), (tokens >= 0).sum(axis=2)
            masks = lengths.max(axis=1)[query] if self._task.masks == "longest" else lengths[needed]
            found = score_answers(rendered.sequences, query, tokens[needed], masks, mask, self._task.decoding, run)
            scores[needed] = found.values
            np.minimum.at(margins, (query % rows, labels[query // rows, candidate]), found.order_margins)
        by_pass = zip(templates, scores.reshape(passes, rows, -1), strict=True)
        return np.array([verbalizer.by_label(t, own[:, : len(verbalizer.owners[t])]) for t, own in by_pass]), margins
