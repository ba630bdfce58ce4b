"""Render rows to token ids.

A prompt is special tokens, spliced in by id, around spans of text. Each span is tokenised whole, as the model would see
it in one string, and once for all the prompts that share it. A prompt that is too long loses the ends of its longest
fields."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.task.template import Field, Part, Slot, Soft, TokenIds, Values, absorbed_blanks, soft_ids
from toolkit.tokens import Array, Ragged, Sequences, SpecialTokens, tokenise

_BLOCK_CHARACTERS = 20_000  # A long text is tokenised a block at a time, until one block is readable.
_WORD_START = "\u2581"  # SentencePiece writes this token before an unknown word.
# Sentence punctuation and the entity markers. Beside unknown tokens they say nothing about what the text means.
_PUNCTUATION = (*".,!?@#\"'\u2026\u3001\u3002\uff01\uff0c\uff1f", "..", "...", "!!", "!!!", "??", "???")

_CHARACTERS_PER_TOKEN = 12  # A generous guess, which only decides where to try cutting a huge text before tokenising.
_SPARE_TOKENS = 64  # Such a cut keeps so many tokens beyond the limit, so that it changes none of those that stay.
_MOST_CHARACTERS = 500_000  # of a field that are tokenised at once. A tokenizer takes about 150 bytes for each.
_LONG_RUN = re.compile(r"(\S{200})\S+|(\s{200})\s+")

_WINDOW_BLOCK_CHARACTERS = 200_000  # of a text that is split into windows, tokenised at once
_WINDOW_SPARE_TOKENS = 4  # A window's first and last words may split into more tokens once it stands alone.


class Readability:
    """Tells which texts a tokenizer can read.

    A text is unreadable if the tokenizer's normaliser leaves nothing of it, or if it becomes unknown tokens with
    nothing but sentence punctuation beside them.

    Args:
        tokenizer: The model's tokenizer.
        unknown_id: The id of its unknown token, or None if it has none.
    """

    def __init__(self, tokenizer: Tokenizer, unknown_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._unknown_id = unknown_id
        self._word_start_id = tokenizer.token_to_id(_WORD_START)
        spellings = [prefix + mark for mark in _PUNCTUATION for prefix in ("", _WORD_START, "##")]
        candidates = (unknown_id, self._word_start_id, *map(tokenizer.token_to_id, spellings))
        empty_ids = [token_id for token_id in candidates if token_id is not None]
        # Indexed by token id. The last entry stands for every higher id.
        self._is_content = np.ones(max(empty_ids, default=0) + 2, bool)
        self._is_content[empty_ids] = False

    def count_tokens(self, sequences: Ragged) -> tuple[Array, Array]:
        """Count each sequence's content tokens and unknown tokens.

        Args:
            sequences: Token ids.

        Returns:
            The number of tokens that are neither unknown nor punctuation, and the number of unknown tokens, each
            of shape [sequences].
        """
        token_ids = sequences.flat()
        ends = np.cumsum(sequences.lengths)

        def count_marked(marked: Array) -> Array:
            # Searching the few marked positions is cheaper than summing over all tokens.
            return np.diff(np.searchsorted(np.flatnonzero(marked), ends), prepend=0)

        content = sequences.lengths - count_marked(~self._is_content.take(token_ids, mode="clip"))
        if self._unknown_id is None:
            return content, np.zeros_like(content)
        return content, count_marked(token_ids == self._unknown_id)

    def can_read(self, texts: Sequence[str]) -> bool:
        """Return whether the tokenizer reads anything of these texts, taken together."""
        seen: set[int | None] = set()
        for text in texts:
            for start in range(0, len(text), _BLOCK_CHARACTERS):
                block = text[start : start + _BLOCK_CHARACTERS].strip()
                token_ids = self._tokenizer.encode(block, add_special_tokens=False).ids
                if token_ids and self._is_content.take(token_ids, mode="clip").any():
                    return True
                seen.update(token_ids)
        return self._unknown_id not in seen and bool(seen - {self._word_start_id})


@dataclass(frozen=True)
class _TextSpan:
    """The literal text and fields between two special tokens."""

    parts: tuple[str | Field, ...]
    before_mask: bool  # A mask or a learned vector stands for a word together with its leading space.


_Piece = _TextSpan | Slot | Soft | TokenIds


@dataclass(frozen=True)
class Rendered:
    """Every prompt of every row. The renderer fills in the first three attributes, and scoring adds the others.

    Attributes:
        sequences: The token ids. The sequence for prompt p of row r is number `p * rows + r`.
        shortened: Marks the rows that lost text: [rows].
        too_long: Marks the rows that are too long even with their text gone: [rows].
        choice: The number of the template that `template_by` picked: [rows].
        candidates: For each template, the label words' token ids: [rows, candidates, tokens].
        demonstrations: The examples that were shown: [rows, passes, slots], with -1 for an empty slot.
        unreadable: Marks the rows of which the tokenizer reads nothing: [rows].
    """

    sequences: Sequences
    shortened: Array
    too_long: Array
    choice: Array = field(default_factory=partial(np.zeros, 0, int))
    candidates: Sequence[Array] = ()
    demonstrations: Array | None = None
    unreadable: Array = field(default_factory=partial(np.zeros, (), bool))

    @property
    def scorable(self) -> Array:
        """Marks the rows that a model can score: [rows]."""
        return ~(self.too_long | self.unreadable)


def _split_at_special_tokens(parts: Sequence[Part]) -> list[_Piece]:
    pieces: list[_Piece] = []
    text: list[str | Field] = []
    for part in (*parts, None):
        if isinstance(part, str | Field):
            text.append(part)
            continue
        if text:
            pieces.append(_TextSpan(tuple(text), before_mask=part is Slot.LABEL or isinstance(part, Soft)))
        if part is not None:
            pieces.append(part)
        text = []
    return pieces


class _TokenisedSpan:
    """One span of text, tokenised for every row. A span with no field is tokenised only once."""

    def __init__(self, span: _TextSpan, columns: dict[str, list[str]], rows: int, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._truncatable = [index for index, part in enumerate(span.parts) if isinstance(part, Field) and part.shrinks]
        count = rows if any(isinstance(part, Field) for part in span.parts) else 1
        self._part_texts = [
            [part] * count if isinstance(part, str) else _filtered(part, columns[part.name]) for part in span.parts
        ]
        self._texts = self._part_texts[0]
        if len(self._part_texts) > 1:
            self._texts = list(map("".join, zip(*self._part_texts, strict=True)))
        if span.before_mask:
            blanks = absorbed_blanks(tokenizer)
            self._texts = [text.rstrip(blanks) for text in self._texts]
        self.input_ids = tokenise(tokenizer, self._texts).take(np.arange(rows) % count)

    @cached_property
    def _field_bounds(self) -> Array:
        """Where each truncatable field's tokens start and end: [rows, 2 * fields], with -1 until looked up."""
        return np.full((len(self.input_ids.lengths), 2 * len(self._truncatable)), -1)

    def split_at_fields(self, rows: Array) -> list[Ragged]:
        """Split the tokens into alternating slices: fixed ones, a truncatable field's, fixed ones and so on.

        The borders are looked up only for the given rows. Every other row has all its tokens in one slice.
        """
        zeros = np.zeros_like(self.input_ids.lengths)
        if self._truncatable and len(self._part_texts) == 1:
            self._field_bounds[:] = np.stack([zeros, self.input_ids.lengths], axis=1)
        elif self._truncatable:
            self._look_up_bounds(rows[self._field_bounds[rows, 0] < 0])
        cuts = [zeros, *np.maximum(self._field_bounds, 0).T, self.input_ids.lengths]
        return [
            Ragged(self.input_ids.values, self.input_ids.starts + start, end - start) for start, end in pairwise(cuts)
        ]

    def _look_up_bounds(self, rows: Array) -> None:
        """Tokenise the rows again with character offsets, which are too slow to compute for every row."""
        encodings = self._tokenizer.encode_batch([self._texts[row] for row in rows], add_special_tokens=False)
        for row, encoding in zip(rows, encodings, strict=True):
            part_starts = [0, *accumulate(len(texts[row]) for texts in self._part_texts)]
            token_ends = [end for _, end in encoding.offsets]
            self._field_bounds[row] = [
                bisect_right(token_ends, part_starts[index + side]) for index in self._truncatable for side in (0, 1)
            ]


def _filtered(part: Field, texts: list[str]) -> list[str]:
    return [part.apply(text) for text in texts] if part.filters else texts


def truncate_longest_first(lengths: Array, room: Array) -> Array:
    """Share a prompt's room among its fields: short ones stay whole, and long ones split what is left evenly.

    Args:
        lengths: Each field's tokens: [rows, fields].
        room: The tokens that they may take together: [rows].

    Returns:
        The tokens that each field keeps: [rows, fields].
    """
    kept = lengths.copy()
    rows = np.arange(len(lengths))
    count = lengths.shape[1]
    # From the shortest up. Among equals the later field goes first, and so loses the odd token.
    order = count - 1 - np.argsort(lengths[:, ::-1], axis=1, kind="stable")
    for done, column in enumerate(order.T):
        even_share: Array = np.maximum(room, 0) // (count - done)
        kept[rows, column] = np.minimum(lengths[rows, column], even_share)
        room = room - kept[rows, column]
    return kept


def even_windows(tokenizer: Tokenizer, text: str, room: int) -> Iterator[tuple[str, int]]:
    """Split a text into windows of about equally many tokens.

    Args:
        tokenizer: The model's tokenizer.
        text: The text.
        room: The most tokens in a window.

    Yields:
        Each window's text, and its number of tokens.
    """
    for start in range(0, len(text), _WINDOW_BLOCK_CHARACTERS):
        block = text[start : start + _WINDOW_BLOCK_CHARACTERS]
        offsets = tokenizer.encode(block, add_special_tokens=False).offsets
        count = math.ceil(len(offsets) / max(room - _WINDOW_SPARE_TOKENS, 1))
        first_tokens = [len(offsets) * number // count for number in range(count)]
        token_counts = np.diff([*first_tokens, len(offsets)]).tolist()
        cuts = [0, *(offsets[token][0] for token in first_tokens[1:]), len(block)]
        for (begin, end), tokens in zip(pairwise(cuts), token_counts, strict=False):
            yield block[begin:end].strip(), tokens


class Renderer:
    """Renders some prompts for many rows at once.

    Args:
        prompts: Parsed templates.
        fields: The names of a row's values, in order.
        tokenizer: The model's tokenizer.
        framing: The model's special tokens.
        limit: The most tokens in a prompt.

    Attributes:
        template_tokens: The length of the longest prompt when the fields are empty.

    Raises:
        ToolkitError: If a prompt leaves no room for text.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[Part]],
        fields: Sequence[str],
        tokenizer: Tokenizer,
        special_tokens: SpecialTokens,
        limit: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.special_tokens = special_tokens
        self.limit = limit
        self.fields = fields
        self.prompts = [_split_at_special_tokens(parts) for parts in prompts]
        every_part = [part for parts in prompts for part in parts]
        self._never_cut = {part.name for part in every_part if isinstance(part, Field) and not part.shrinks}
        self._cut_at_start = {part.name for part in every_part if isinstance(part, Field) and part.keeps_end}
        self._special_ids: dict[Slot | Soft | TokenIds, list[int]] = {
            Slot.SEP: special_tokens.separator,
            Slot.LABEL: [] if special_tokens.mask is None else [special_tokens.mask],
            **{part: soft_ids(part, tokenizer) for part in every_part if isinstance(part, Soft)},
            **{part: list(part.ids) for part in every_part if isinstance(part, TokenIds)},
        }
        empty = self.render([("",) * len(self.fields)])
        self.template_tokens = int(empty.sequences.input_ids.lengths.max())
        if empty.too_long[0] or self.template_tokens >= limit:
            raise ToolkitError(
                f"The template leaves no room for text within {limit} tokens. Shorten the template or the label "
                "words, or raise `max_tokens` if the model allows."
            )

    def render(self, rows: Sequence[Values], reserve: Array | int = 0) -> Rendered:
        """Render every prompt of every row.

        Args:
            rows: Each row's field values.
            reserve: The tokens of the limit to leave unused, for each row or for all.

        Returns:
            The token ids, and which rows were shortened or do not fit.
        """
        columns = {name: [row[index] for row in rows] for index, name in enumerate(self.fields)}
        for name, column in columns.items():
            if name not in self._never_cut and max(map(len, column)) > _CHARACTERS_PER_TOKEN * self.limit:
                column[:] = (self._cut_roughly(text, keep_end=name in self._cut_at_start) for text in column)
        spans = dict.fromkeys(piece for prompt in self.prompts for piece in prompt if isinstance(piece, _TextSpan))
        tokenised = {span: _TokenisedSpan(span, columns, len(rows), self.tokenizer) for span in spans}
        limits = np.broadcast_to(self.limit - reserve, len(rows))
        assembled = [self._assemble(prompt, tokenised, limits) for prompt in self.prompts]
        sequences, shortened, too_long = zip(*assembled, strict=True)
        return Rendered(Sequences.concatenate(sequences), np.any(shortened, axis=0), np.any(too_long, axis=0))

    def _cut_roughly(self, text: str, *, keep_end: bool) -> str:
        """Return a text's start or end, with more tokens than can fit. Tokenising all of a book would be wasted."""
        size = _CHARACTERS_PER_TOKEN * self.limit
        most = max(size, _MOST_CHARACTERS)
        while size < len(text) and size <= most:
            part = text[-size:] if keep_end else text[:size]
            if len(self.tokenizer.encode(part, add_special_tokens=False)) >= self.limit + _SPARE_TOKENS:
                return part
            size *= 4
        if len(text) <= most:
            return text
        # So few tokens mean a huge unknown word, or endless blanks. A shorter run of either gives the same tokens.
        text = _LONG_RUN.sub(r"\1\2", text)
        return text[-most:] if keep_end else text[:most]

    def _assemble(
        self, prompt: list[_Piece], tokenised: dict[_TextSpan, _TokenisedSpan], limits: Array
    ) -> tuple[Sequences, Array, Array]:
        """Return one prompt for every row, which rows were shortened, and which are still too long."""
        special_tokens = self.special_tokens
        rows = len(limits)
        pieces = [
            tokenised[piece].input_ids
            if isinstance(piece, _TextSpan)
            else Ragged.repeat(self._special_ids[piece], rows)
            for piece in prompt
        ]
        lengths = (
            len(special_tokens.opening)
            + np.sum([piece.lengths for piece in pieces], axis=0)
            + len(special_tokens.closing)
        )
        excess = lengths - limits
        if (excess > 0).any():
            self._truncate(prompt, pieces, tokenised, excess)
        pieces = [Ragged.repeat(special_tokens.opening, rows), *pieces, Ragged.repeat(special_tokens.closing, rows)]
        ends = np.cumsum([piece.lengths for piece in pieces], axis=0)
        segment_start = ends[prompt.index(Slot.SEP) + 1] if special_tokens.typed and Slot.SEP in prompt else ends[-1]
        # The output is read at the mask, for a causal model at the token before the answer, and else at the start.
        output_position = ends[prompt.index(Slot.LABEL) + 1] - 1 if Slot.LABEL in prompt else np.zeros(rows, np.int64)
        return Sequences(Ragged.join(pieces), segment_start, output_position[:, None]), excess > 0, ends[-1] > limits

    @staticmethod
    def _truncate(
        prompt: list[_Piece], pieces: list[Ragged], tokenised: dict[_TextSpan, _TokenisedSpan], excess: Array
    ) -> None:
        """Take each row's excess tokens out of its longest fields, by replacing entries of `pieces`."""
        long_rows = np.flatnonzero(excess > 0)
        spans = {index: piece for index, piece in enumerate(prompt) if isinstance(piece, _TextSpan)}
        slices = {index: tokenised[span].split_at_fields(long_rows) for index, span in spans.items()}
        fields = [part for span in spans.values() for part in span.parts if isinstance(part, Field) and part.shrinks]
        field_tokens = [tokens for span_slices in slices.values() for tokens in span_slices[1::2]]
        lengths = np.stack([tokens.lengths[long_rows] for tokens in field_tokens], axis=1)
        kept_lengths = truncate_longest_first(lengths, lengths.sum(axis=1) - excess[long_rows])
        for part, tokens, kept in zip(fields, field_tokens, kept_lengths.T, strict=True):
            if part.keeps_end:
                tokens.starts[long_rows] += tokens.lengths[long_rows] - kept
            tokens.lengths[long_rows] = kept
        for index, span_slices in slices.items():
            pieces[index] = Ragged.join(span_slices)
