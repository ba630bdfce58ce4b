"""Label words and their checks, and cloze scoring where every word is one token.

The default template is `{text} Category: {label}.` The scores are the softmax of the words' logits at the mask, in one
pass. They only rank labels against each other, so `multi_label` and `none_label` need a model that was trained for
them.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.scoring.scorer import Logits, Prompts, RunModel, Scorer, log_softmax, mean_of, rows_by_choice
from toolkit.task.render import Rendered
from toolkit.task.spec import Pattern
from toolkit.task.template import Field, Part, Soft, Values, soft_ids, word_ids
from toolkit.tokens import Array, Ragged

_WORDS_PER_RUN = 65_536  # The whole vocabulary's logits are fetched in slices of at most this size.


def check_label_words(prompts: Prompts, *, allow_unknown_tokens: bool) -> None:
    """Check the words of every label in every template.

    Args:
        prompts: The task's prompts for the model.
        allow_unknown_tokens: Whether a word may hold unknown tokens beside readable ones. An NLI model reads what it
            can of a hypothesis, but a language model would have to predict the unknown token.

    Raises:
        ToolkitError: If a word cannot be read, or if two labels have the same tokens in every template of a row.
    """
    for patterns in prompts.patterns:
        by_pattern = [_label_tokens(prompts, pattern, allow_unknown_tokens) for pattern in patterns]
        first_with_tokens: dict[Hashable, str] = {}
        for name in patterns[0].words:
            tokens = tuple(label_tokens[name] for label_tokens in by_pattern)
            first = first_with_tokens.setdefault(tokens, name)
            if first != name:
                raise ToolkitError(
                    f"The labels {first!r} and {name!r} have the same tokens, so the model cannot tell them apart. "
                    "Give them different words."
                )


def _label_tokens(prompts: Prompts, pattern: Pattern, allow_unknown_tokens: bool) -> dict[str, frozenset[Hashable]]:
    """Return the token ids of each label's words. A word with a field or a learned vector stands for itself."""
    texts = [text for text in map(_constant_text, pattern.candidates) if text is not None]
    token_ids = dict(zip(texts, word_ids(pattern.parts, texts, prompts.tokenizer), strict=True))

    def checked_tokens(name: str, word: tuple[Part, ...]) -> Hashable:
        text = _constant_text(word)
        if text is None:
            return word
        has_unknown = prompts.special_tokens.unknown in token_ids[text]
        if (
            not token_ids[text]
            or not prompts.readability.can_read([text])
            or (has_unknown and not allow_unknown_tokens)
        ):
            raise ToolkitError(
                f"The word {text!r} of the label {name!r} has characters that the model's tokenizer does not know. "
                "Give the label another word under [labels], or use a model for its language."
            )
        return tuple(token_ids[text])

    return {name: frozenset(checked_tokens(name, word) for word in words) for name, words in pattern.words.items()}


def _constant_text(word: tuple[Part, ...]) -> str | None:
    return word[0] if len(word) == 1 and isinstance(word[0], str) else None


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

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        word_logits = self._run_rows(rendered, wanted, run, self._word_ids)
        return Logits(mean_of(self._by_label(word_logits, rendered.choice)))

    def _log_probabilities(self, rendered: Rendered, run: RunModel) -> Array:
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
