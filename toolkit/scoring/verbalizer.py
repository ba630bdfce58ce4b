"""The labels' words as tokens, for a language model."""

from collections.abc import Sequence

import numpy as np

from toolkit.scoring.label_words import check_label_words
from toolkit.scoring.prompts import Prompts, rows_by_choice
from toolkit.task.fields import Values
from toolkit.task.spec import Pattern
from toolkit.task.template import Field, Part, Soft
from toolkit.task.words import soft_ids, word_ids
from toolkit.tokens import Array, Ragged


class Verbalizer:
    """Maps labels to candidates, and candidates to tokens. A candidate is one word of one label.

    Args:
        prompts: The task's prompts.
        per_row: Whether the words name fields, so that the candidates differ from row to row.

    Attributes:
        candidate_labels: For each template, the label of each candidate: [candidates].
        constant_tokens: For each choice and template, the token ids: [candidates, tokens], padded with -1. Where the
            words name fields, they are those of a typical row.
        longest: The most tokens in a candidate.

    Raises:
        ToolkitError: If the tokenizer cannot read a word, or cannot tell two labels apart.
    """

    def __init__(self, prompts: Prompts, per_row: bool) -> None:
        self._prompts = prompts
        self.per_row = per_row
        # All choices have the same labels and words, but the templates within one choice may differ.
        self.candidate_labels = [
            np.repeat(np.arange(len(pattern.words)), [len(words) for words in pattern.words.values()])
            for pattern in prompts.patterns[0]
        ]
        typical_row = ("a few words of its own",) * len(prompts.fields)
        self.constant_tokens = [
            [self._tokenise(pattern, [typical_row])[0] for pattern in group] for group in prompts.patterns
        ]
        self.longest = max(tokens.shape[1] for group in self.constant_tokens for tokens in group)
        check_label_words(prompts, allow_unknown_tokens=False)

    def _tokenise(self, pattern: Pattern, rows: Sequence[Values]) -> Array:
        """Return the candidates' token ids: [rows, candidates, tokens], with -1 past a word's end."""
        words = pattern.candidates
        tokenizer = self._prompts.tokenizer
        texts = [self._word_text(word, row) for row in rows for word in words]
        token_ids = [
            soft_ids(word[0], tokenizer) if isinstance(word[0], Soft) else text_ids
            for word, text_ids in zip(words * len(rows), word_ids(pattern.parts, texts, tokenizer), strict=True)
        ]
        return Ragged.from_lists(token_ids).padded(self._prompts.limit).reshape(len(rows), len(words), -1)

    def _word_text(self, word: tuple[Part, ...], row: Values) -> str:
        fields = self._prompts.fields
        return "".join(
            part.apply(row[fields.index(part.name)]) if isinstance(part, Field) else str(part) for part in word
        )

    def candidates(self, rows: Sequence[Values]) -> list[Array]:
        """Return, for each template, the rows' candidates as token ids: [rows, candidates, tokens], padded with -1."""
        groups = rows_by_choice(self._prompts.choices(rows))
        by_template = []
        for template, labels in enumerate(self.candidate_labels):
            by_choice = [
                self._tokenise(self._prompts.patterns[choice][template], [rows[index] for index in group.tolist()])
                if self.per_row
                else self.constant_tokens[choice][template]
                for choice, group in groups.items()
            ]
            longest = max(choice_tokens.shape[-1] for choice_tokens in by_choice)
            tokens = np.full((len(rows), len(labels), longest), -1, np.int32)
            for group, choice_tokens in zip(groups.values(), by_choice, strict=True):
                tokens[group, :, : choice_tokens.shape[-1]] = choice_tokens
            by_template.append(tokens)
        return by_template

    def by_label(self, template: int, scores: Array) -> Array:
        """Average each label's words in one template: [rows, candidates] to [rows, labels]."""
        counts = np.bincount(self.candidate_labels[template])
        return np.add.reduceat(scores, np.cumsum(counts) - counts, axis=1) / counts
