"""Open-vocabulary answers from a masked LM.

A row's "logits" are its best answers: their log-probabilities in falling order, and then each answer's token ids.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.backends.export import ModelDescription
from toolkit.errors import ToolkitError, UsageError
from toolkit.scoring.decisions import ABSENT
from toolkit.scoring.masks import ask, most_confident, score_answers
from toolkit.scoring.scorer import ORDER_JUMP, Logits, Prompts, RunModel, Scorer, up_to_label
from toolkit.task.render import Rendered
from toolkit.task.spec import Task
from toolkit.task.template import Values, word_ids
from toolkit.tokens import Array, Ragged, Sequences

DEFAULT_TEMPLATE = "{text} {label}."
# More answers are kept than were asked for, since two may read the same, and tiers are compared on the runner-up.
_SPARE_ANSWERS = 3
_MOST_PHRASES = 1000
_TASK_KEYS = ("model", "template", "template_by", "max_tokens")


@dataclass(frozen=True)
class FillOptions:
    """Which answers to give.

    Attributes:
        top_k: The number of answers for each row.
        max_length: The most tokens in an answer.
        words: The only answers allowed, or None for the whole vocabulary.
    """

    top_k: int = 5
    max_length: int = 1
    words: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= 100 or not 1 <= self.max_length <= 10:
            raise UsageError("Ask for 1 to 100 answers, of 1 to 10 tokens.")
        if self.words is not None and (isinstance(self.words, str) or not self.words or self.max_length > 1):
            raise UsageError("Give the words as a list with at least one, and no maximum length: each has its own.")


@dataclass(frozen=True)
class _Beams:
    """Answers, finished or not, for any number of rows."""

    rows: Array  # [beams]: the row that each belongs to
    tokens: Array  # [beams, tokens]: ids or masks, padded with -1
    log_probabilities: Array  # [beams]
    order_margins: Array  # [beams]

    def take(self, indices: Array) -> "_Beams":
        return _Beams(*(array[indices] for array in vars(self).values()))

    def best(self, groups: Array, count: int) -> tuple["_Beams", Array]:
        """Return the `count` likeliest beams of each group, and their ranks in it."""
        order = np.lexsort((*self.tokens.T, -self.log_probabilities, groups))
        sorted_groups: Array = groups[order]
        group_starts: Array = np.searchsorted(sorted_groups, sorted_groups)
        ranks = np.arange(len(order)) - group_starts
        return self.take(order[ranks < count]), ranks[ranks < count]

    @staticmethod
    def concatenate(parts: Sequence["_Beams"]) -> "_Beams":
        return _Beams(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


class Fill(Scorer):
    """Finds the likeliest answers for a template's slot.

    Args:
        task: A task with no labels.
        export: A masked LM.
        options: Which answers to give.

    Attributes:
        kept: The number of answers in a row's logits.
        longest: The most tokens in an answer.
        spellings: Each allowed word as the user wrote it, by its token ids.

    Raises:
        ToolkitError: If the model, the task or an allowed word does not suit filling.
    """

    output_head = "vocabulary"

    def __init__(self, task: Task, export: ModelDescription, options: FillOptions) -> None:
        mask_id = export.manifest.special_tokens.mask
        if export.manifest.head != "masked-lm" or mask_id is None:
            raise ToolkitError(
                f"Filling needs a masked LM, such as google-bert/bert-base-cased; {task.model} is not one."
            )
        if unused := [key for key in task.given if key not in _TASK_KEYS]:
            raise ToolkitError(f"`{unused[0]}` does not apply to filling. Remove it, or use `toolkit label`.")
        patterns = task.patterns(DEFAULT_TEMPLATE)
        if len(patterns[0]) > 1:
            raise ToolkitError("Filling takes one template for a row. Give one, or choose by `template_by`.")
        self.prompts = Prompts(task, export, patterns, up_to_label(export))
        self.kept = options.top_k + _SPARE_ANSWERS
        self.longest = options.max_length
        self.spellings: dict[tuple[int, ...], str] = {}
        self._mask_id = mask_id
        self._beam_width = max(options.top_k, 2)
        self._allowed: list[Array] = []  # for each choice: [words, tokens], padded with -1
        if options.words is None:
            special = [token for token, added in export.tokenizer.get_added_tokens_decoder().items() if added.special]
            self._vocabulary = np.setdiff1d(np.arange(export.tokenizer.get_vocab_size()), special)
            self.runs_per_pass = self.longest * (1 + self._beam_width * (self.longest - 1) / 2)
        else:
            self._allow_only(options.words)
        self.steps = self.longest
        self.names = [""] * (self.kept * (1 + self.longest))

    @property
    def int8_error(self) -> float:
        # An answer's score adds up the errors of its tokens.
        return super().int8_error * self.longest**0.5

    def _allow_only(self, words: Sequence[str]) -> None:
        """Tokenise the words for each choice. Their tokens differ where a template has no space before its slot."""
        by_choice = [word_ids(group[0].parts, words, self.prompts.tokenizer) for group in self.prompts.patterns]
        for tokenised in by_choice:
            for word, ids in zip(words, tokenised, strict=True):
                if not ids or self.prompts.special_tokens.unknown in ids:
                    raise ToolkitError(f"The word {word!r} has characters that the tokenizer does not know. Remove it.")
                self.spellings.setdefault(tuple(ids), word.strip())
        self._allowed = [np.unique(Ragged.from_lists(ids).padded(self.prompts.limit), axis=0) for ids in by_choice]
        self.longest = max(tokens.shape[1] for tokens in self._allowed)
        phrases = max(int((tokens[:, 1:2] >= 0).sum()) for tokens in self._allowed)
        if phrases > _MOST_PHRASES:
            raise ToolkitError(
                f"{phrases:,} of the words have several tokens. Each costs passes of its own, and the limit is "
                f"{_MOST_PHRASES:,}. Shorten the list."
            )
        self.runs_per_pass = 1 + 2 * phrases

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        return self.prompts.render(rows, self.longest - 1)

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        rows = np.flatnonzero(wanted.any(axis=1))
        search = self._score_allowed if self._allowed else self._beam_search
        found = _Beams.concatenate(list(search(rendered, rows, run)))
        best, ranks = found.best(found.rows, self.kept)

        log_probabilities = np.full((len(wanted), self.kept), ABSENT)
        log_probabilities[best.rows, ranks] = best.log_probabilities
        log_probabilities[found.rows[~np.isfinite(found.log_probabilities)]] = np.nan
        tokens = np.full((len(wanted), self.kept, self.longest), -1)
        tokens[best.rows, ranks] = best.tokens

        could_win = found.log_probabilities > log_probabilities[found.rows, 0] - ORDER_JUMP
        order_margins = np.full(len(wanted), np.inf)
        np.minimum.at(order_margins, found.rows[could_win], found.order_margins[could_win])
        return Logits(np.hstack([log_probabilities, tokens.reshape(len(wanted), -1)]), order_margins[:, None])

    def _start_beams(self, rows: Array, lengths: Array) -> _Beams:
        """Return a beam of so many masks for each of the rows."""
        masks = np.where(np.arange(self.longest) < lengths[:, None], self._mask_id, -1)
        return _Beams(rows, masks, np.zeros(len(rows)), np.full(len(rows), np.inf))

    def _extend(self, queries: Sequences, beams: _Beams, words: Array, run: RunModel) -> _Beams:
        """Fill each beam's most confident mask with each of its likeliest words."""
        top = min(self.kept, len(words))
        is_mask = beams.tokens == self._mask_id
        # At each mask, the outputs end in the top words' log-probabilities and then their indices in `words`.
        outputs = np.full((*is_mask.shape, 2 * top), -np.inf)
        outputs[is_mask] = run(ask(queries.take(beams.rows), beams.tokens, is_mask), words, top)[:, -2 * top :]
        positions, lead = most_confident(np.where(is_mask, np.nan_to_num(outputs[:, :, 0]), -np.inf))
        word_logs, word_indices = np.hsplit(outputs[np.arange(len(positions)), positions], 2)

        copies = beams.take(np.repeat(np.arange(len(positions)), top))
        chosen_ids = words.take(word_indices.ravel().astype(int), mode="clip")
        copies.tokens[np.arange(word_logs.size), np.repeat(positions, top)] = chosen_ids
        order_margins = np.minimum(copies.order_margins, np.repeat(lead, top))
        return _Beams(copies.rows, copies.tokens, copies.log_probabilities + word_logs.ravel(), order_margins)

    def _beam_search(self, rendered: Rendered, rows: Array, run: RunModel) -> Iterator[_Beams]:
        """Search the vocabulary with a beam for each row and length, and yield the answers as they are finished."""
        lengths = np.tile(np.arange(1, self.longest + 1), len(rows))
        beams = self._start_beams(np.repeat(rows, self.longest), lengths)
        while len(beams.rows):
            extended = self._extend(rendered.sequences, beams, self._vocabulary, run)
            is_finished = (extended.tokens != self._mask_id).all(axis=1)
            yield extended.take(is_finished)
            unfinished = extended.take(~is_finished)
            row_and_length = unfinished.rows * (self.longest + 1) + (unfinished.tokens >= 0).sum(axis=1)
            beams, _ = unfinished.best(row_and_length, self._beam_width)

    def _score_allowed(self, rendered: Rendered, rows: Array, run: RunModel) -> Iterator[_Beams]:
        """Yield the allowed words as answers. Choices that tokenise the words alike are scored together."""
        keys = [tokens.tobytes() for tokens in self._allowed]
        for key, tokens in dict(zip(keys, self._allowed, strict=True)).items():
            group = rows[np.array([other == key for other in keys])[rendered.choice[rows]]]
            if len(group):
                padded = np.pad(tokens, ((0, 0), (0, self.longest - tokens.shape[1])), constant_values=-1)
                yield from self._score_words(rendered.sequences, group, padded, run)

    def _score_words(self, queries: Sequences, rows: Array, tokens: Array, run: RunModel) -> Iterator[_Beams]:
        """Score words, [words, tokens], for each of the rows. Those of one token share a pass."""
        is_phrase = (tokens >= 0).sum(axis=1) > 1
        if not is_phrase.all():
            yield self._extend(queries, self._start_beams(rows, np.ones_like(rows)), tokens[~is_phrase, 0], run)
        if is_phrase.any():
            phrase_rows = np.repeat(rows, is_phrase.sum())
            phrases = np.tile(tokens[is_phrase], (len(rows), 1))
            mask_counts = (phrases >= 0).sum(axis=1)
            found = score_answers(queries, phrase_rows, phrases, mask_counts, self._mask_id, "max-first", run)
            yield _Beams(phrase_rows, phrases, found.values, np.asarray(found.order_margins))
