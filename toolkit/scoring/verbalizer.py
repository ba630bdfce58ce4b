"""The labels' words as tokens, for a language model."""

from collections.abc import Sequence

import numpy as np

from toolkit.scoring.label_words import check_label_words
from toolkit.scoring.prompts import Prompts, rows_by_choice
from toolkit.task.fields import Values
from toolkit.task.spec import Pattern
from toolkit.task.template import Field, Soft
from toolkit.task.words import soft_ids, word_ids
from toolkit.tokens import Array, Ragged


class Verbalizer:
    """A candidate is one word of one label. Where words name fields, each row has its own."""

    def __init__(self, prompts: Prompts, per_row: bool) -> None:
        self._prompts, self.per_row = prompts, per_row
        # All choices have the same labels and words; the templates within one may differ.
        self.owners = [
            np.repeat(np.arange(len(p.words)), [len(w) for w in p.words.values()]) for p in prompts.patterns[0]
        ]
        sample = ("a few words of its own",) * len(prompts.fields)
        self.fixed = [[self._tokens(pattern, [sample])[0] for pattern in group] for group in prompts.patterns]
        self.longest = max(tokens.shape[1] for group in self.fixed for tokens in group)
        check_label_words(prompts, allow_unknown_tokens=False)

    def _tokens(self, pattern: Pattern, rows: Sequence[Values]) -> Array:
        """Rows by candidates by tokens, with -1 past a word's end."""
        fields, words = self._prompts.fields, pattern.candidates
        tokenizer, every = self._prompts.tokenizer, [(row, word) for row in rows for word in words]
        texts = [
            "".join(p.apply(row[fields.index(p.name)]) if isinstance(p, Field) else str(p) for p in word)
            for row, word in every
        ]
        spelled = zip(every, word_ids(pattern.parts, texts, tokenizer), strict=True)
        ids = Ragged.from_lists(
            [soft_ids(word[0], tokenizer) if isinstance(word[0], Soft) else own for (_, word), own in spelled]
        )
        return ids.padded(self._prompts.limit).reshape(len(rows), len(words), -1)

    def candidates(self, rows: Sequence[Values]) -> list[Array]:
        """For each template: rows by candidates by tokens."""
        groups, found = rows_by_choice(self._prompts.choices(rows)), []
        for template, owners in enumerate(self.owners):
            parts = [
                self._tokens(self._prompts.patterns[own][template], [rows[at] for at in group.tolist()])
                if self.per_row
                else self.fixed[own][template]
                for own, group in groups.items()
            ]
            tokens = np.full((len(rows), len(owners), max(part.shape[-1] for part in parts)), -1, np.int32)
            for group, part in zip(groups.values(), parts, strict=True):
                tokens[group, :, : part.shape[-1]] = part
            found.append(tokens)
        return found

    def by_label(self, template: int, scores: Array) -> Array:
        """Rows by candidates to rows by labels: the mean over each label's words."""
        counts = np.bincount(self.owners[template])
        return np.add.reduceat(scores, np.cumsum(counts) - counts, axis=1) / counts
