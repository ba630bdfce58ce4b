"""Scoring by a language model where label words have several tokens, or come from the row.

Every word then scores its summed log-probability over the whole vocabulary. Such sums favour short names. Content-free
calibration removes that bias, and leans somewhat to long ones. A masked LM takes up to a pass for each token, but
candidates share a pass for as long as their inputs are equal.

A causal model's prompt is the `instruction`, any demonstrations, and the template up to `{label}`, with blank lines
between. Its default template is `Text: {text}`, a line break, and `Category: {label}`. All labels branch off the prompt
in one pass, with at most 1,024 tokens beyond their first ones, and whatever every prompt begins with is computed once.
The instruction, each example and the row are tokenised apart, so a SentencePiece tokenizer (Llama 2, Mistral) puts a
space before each.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.scoring.branches import score_continuations
from toolkit.scoring.cloze import Verbalizer
from toolkit.scoring.masks import score_answers
from toolkit.scoring.scorer import Logits, Prompts, RunModel, Scorer, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array

_MOST_BRANCH_TOKENS = 1024  # All branches share one pass, whose memory grows with the square of its length.
_ROW_WORD_TOKENS = 8.0  # of a typical label word that comes from the row, which is often a whole clause
_TOKENS_PER_PASS = 32  # of a typical prompt, for estimating what the branches cost
# Each step by which a shortlist grows reads the prompt again, so the branches must be so many times as long as that.
_BRANCH_TOKENS_PER_PROMPT_TOKEN = 4


class Phrases(Scorer):
    """Gives each label the mean, over its words, of a word's summed log-probability.

    Args:
        prompts: The task's prompts.
        verbalizer: The label words.
        task: The task, for its `decoding` and `masks`.

    Raises:
        ToolkitError: If the words have too many tokens for a causal model's one pass.
    """

    output_head = "vocabulary"
    logit_kind = "phrase"

    def __init__(self, prompts: Prompts, verbalizer: Verbalizer, task: Task) -> None:
        self.prompts = prompts
        self.verbalizer = verbalizer
        self.names = list(task.labels)
        self._task = task
        # Content-free calibration takes out each label's rarity, and with it the cost of being long.
        self.default_calibration = "none" if verbalizer.per_row else "content-free"
        word_lengths = (verbalizer.constant_tokens[0][0] >= 0).sum(axis=1)
        self._typical_tokens = _ROW_WORD_TOKENS if verbalizer.per_row else float(word_lengths.mean())
        self._branch_tokens = self._count_branch_tokens() if prompts.causal else 0
        if prompts.causal:
            self.runs_per_pass = 1 + self._branch_tokens / _TOKENS_PER_PASS
        elif task.decoding == "one-pass":
            self.runs_per_pass = len(set(word_lengths))
        else:
            self.separable = True
            self.steps = verbalizer.longest
            self.runs_per_pass = word_lengths.sum()

    def _count_branch_tokens(self) -> int:
        count = max(int((tokens[:, 1:] >= 0).sum()) for group in self.verbalizer.constant_tokens for tokens in group)
        if count > _MOST_BRANCH_TOKENS:
            raise ToolkitError(
                f"The label words have {count:,} tokens beyond their first ones, and a causal model takes "
                f"{_MOST_BRANCH_TOKENS:,}. Give the labels shorter words, or use an NLI model."
            )
        return count

    @property
    def int8_error(self) -> float:
        # A word's score adds up the errors of its tokens.
        return super().int8_error * math.sqrt(self._typical_tokens)

    @property
    def takes_shortlists(self) -> bool:
        # A causal model is not separable, because the last digits of a label's score depend on the other branches.
        return self.separable or self._branch_tokens >= _BRANCH_TOKENS_PER_PROMPT_TOKEN * _TOKENS_PER_PASS

    def gains_from_shortlist(self, rendered: Rendered) -> Array:
        if not self.prompts.causal:
            return super().gains_from_shortlist(rendered)
        cached_tokens = max(map(len, self.prompts.prefixes))
        prompt_tokens = rendered.sequences.input_ids.lengths[: len(rendered.too_long)] - cached_tokens
        return _BRANCH_TOKENS_PER_PROMPT_TOKEN * prompt_tokens <= self._branch_tokens

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        candidates = self.verbalizer.candidates(rows)
        lengths = np.hstack([(tokens >= 0).sum(axis=2) for tokens in candidates])  # [rows, all candidates]
        rendered = self.prompts.render(rows, np.maximum(lengths.max(axis=1) - 1, 0), like)
        return replace(rendered, candidates=candidates, too_long=rendered.too_long | (lengths.min(axis=1) == 0))

    def room(self, row: Values) -> int:
        return super().room(row) + 1 - max(tokens.shape[2] for tokens in self.verbalizer.candidates([row]))

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        by_pass, order_margins = self._score(rendered, wanted, run)
        return Logits(mean_of(by_pass), order_margins)

    def _log_probabilities(self, rendered: Rendered, run: RunModel) -> Array:
        everything = np.ones((len(rendered.too_long), len(self.names)), bool)
        return self._score(rendered, everything, run)[0]

    def _stack_candidates(self, rendered: Rendered, templates: list[int]) -> tuple[Array, Array]:
        """Pad the passes' candidates to one size.

        Returns:
            The token ids as [passes * rows, candidates, tokens], and the labels as [passes, candidates].
        """
        rows, candidates, longest = map(max, zip(*(tokens.shape for tokens in rendered.candidates), strict=True))
        stacked = np.full((len(templates), rows, candidates, longest), -1, np.int32)
        labels = np.zeros((len(templates), candidates), int)
        for number, template in enumerate(templates):
            tokens = rendered.candidates[template]
            stacked[number, :, : tokens.shape[1], : tokens.shape[2]] = tokens
            labels[number, : tokens.shape[1]] = self.verbalizer.candidate_labels[template]
        return stacked.reshape(-1, candidates, longest), labels

    def _score(self, rendered: Rendered, wanted: Array, run: RunModel) -> tuple[Array, Array]:
        """Return the log-probabilities as [passes, rows, labels], and the order margins as [rows, labels]."""
        rows = len(wanted)
        passes = self.prompts.passes
        templates = [number % len(self.verbalizer.candidate_labels) for number in range(passes)]
        tokens, labels = self._stack_candidates(rendered, templates)
        # A query is one pass of one row. The shape is [queries, candidates].
        needed = wanted[:, labels].transpose(1, 0, 2).reshape(passes * rows, -1) & (tokens[:, :, 0] >= 0)

        scores = np.full(needed.shape, np.nan)
        order_margins = np.full(wanted.shape, np.inf)
        if (mask_id := self.prompts.special_tokens.mask) is None:
            queries = np.flatnonzero(needed.any(axis=1))
            branches = np.where(needed[queries, :, None], tokens[queries], -1)
            scores[queries] = score_continuations(rendered.sequences.take(queries), branches, run)
            scores[~needed] = np.nan
        else:
            queries, candidates = np.nonzero(needed)
            lengths = (tokens >= 0).sum(axis=2)
            masks = lengths.max(axis=1)[queries] if self._task.masks == "longest" else lengths[needed]
            found = score_answers(rendered.sequences, queries, tokens[needed], masks, mask_id, self._task.decoding, run)
            scores[needed] = found.values
            np.minimum.at(order_margins, (queries % rows, labels[queries // rows, candidates]), found.order_margins)

        by_pass = []
        for template, pass_scores in zip(templates, scores.reshape(passes, rows, -1), strict=True):
            count = len(self.verbalizer.candidate_labels[template])
            by_pass.append(self.verbalizer.by_label(template, pass_scores[:, :count]))
        return np.array(by_pass), order_margins
