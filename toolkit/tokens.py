"""Token ids in bulk: what prompts are rendered to, and what models are run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array = NDArray[Any]


def count_up(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `arange(start, start + length)` for each start and length."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, as views into one array. Rows may overlap, and values may belong to no row.

    Attributes:
        values: The array.
        starts: Where each row begins in it: [rows].
        lengths: Each row's length: [rows].
    """

    values: Array
    starts: Array
    lengths: Array

    @classmethod
    def from_flat(cls, values: Array, lengths: Array) -> Self:
        """Build from rows that lie end to end."""
        return cls(values, np.cumsum(lengths) - lengths, lengths)

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        """Build from a list of ids for each row."""
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls.from_flat(np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths)

    @classmethod
    def from_padded(cls, rows: Array) -> Self:
        """Build from a matrix, [rows, tokens], with -1 for no token."""
        return cls.from_flat(rows[rows >= 0], (rows >= 0).sum(axis=1))

    @classmethod
    def repeat(cls, row: Sequence[int], times: int) -> Self:
        """Build so many views of one row."""
        return cls(np.array(row, np.int32), np.zeros(times, np.int64), np.full(times, len(row)))

    @classmethod
    def join(cls, pieces: Sequence["Ragged"]) -> Self:
        """Concatenate along the tokens: each row holds that row of every piece in turn."""
        lengths = np.sum([piece.lengths for piece in pieces], axis=0)
        joined = cls.from_flat(np.empty(lengths.sum(), np.int32), lengths)
        positions = joined.starts
        for piece in pieces:
            joined.values[count_up(positions, piece.lengths)] = piece.flat()
            positions = positions + piece.lengths
        return joined

    @classmethod
    def concatenate(cls, groups: Sequence["Ragged"]) -> Self:
        """Concatenate along the rows: one group's rows follow another's."""
        offsets = np.cumsum([0, *(len(group.values) for group in groups)])
        return cls(
            np.concatenate([group.values for group in groups]),
            np.concatenate([group.starts + offset for group, offset in zip(groups, offsets, strict=False)]),
            np.concatenate([group.lengths for group in groups]),
        )

    def take(self, rows: Array) -> "Ragged":
        """Select rows by their indices or by a mask, without copying the values."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def padded(self, most: int) -> Array:
        """Return a matrix, [rows, tokens], of at most so many columns, with -1 for no token."""
        columns = np.arange(np.clip(self.lengths.max(), 1, most))
        present = columns < self.lengths[:, None]
        matrix = np.full(present.shape, -1, np.int32)
        matrix[present] = self.values[(self.starts[:, None] + columns)[present]]
        return matrix

    def flat(self) -> Array:
        """Return the rows end to end."""
        return self.values[count_up(self.starts, self.lengths)]


@dataclass(frozen=True)
class Sequences:
    """Model inputs, each with the positions whose outputs are wanted.

    Attributes:
        ids: The input ids.
        second: Where the second segment's token type begins: [sequences]. At or past the end if it has none.
        picks: The output positions: [sequences, positions], with -1 for none.
        targets: The tokens whose log-probabilities are wanted at each output position: [sequences, positions, tokens].
        branches: For a causal model, the continuation that each of `ids.values` belongs to, or 0 for the prompt.
    """

    ids: Ragged
    second: Array
    picks: Array
    targets: Array | None = None
    branches: Array | None = None

    def __len__(self) -> int:
        return len(self.picks)

    def take(self, rows: Array) -> "Sequences":
        """Select sequences by their indices or by a mask, without copying the ids."""
        targets = None if self.targets is None else self.targets[rows]
        return Sequences(self.ids.take(rows), self.second[rows], self.picks[rows], targets, self.branches)

    def compact(self) -> "Sequences":
        """Return a copy that holds only the ids of these sequences, for sending to another process."""
        branches = None if self.branches is None else replace(self.ids, values=self.branches).flat()
        return replace(self, ids=Ragged.from_flat(self.ids.flat(), self.ids.lengths), branches=branches)

    def begin_with(self, prefix: Sequence[int]) -> Array:
        """Mark the sequences that start with these tokens and have no output position among them: [sequences]."""
        matches = np.count_nonzero((self.picks >= 0) & (self.picks < len(prefix)), axis=1) == 0
        first_ids = self.ids.values[self.ids.starts[matches, None] + np.arange(len(prefix))]
        matches[matches] = (first_ids == prefix).all(axis=1)
        return matches

    def drop(self, count: int) -> "Sequences":
        """Return the sequences without their first `count` tokens."""
        ids = Ragged(self.ids.values, self.ids.starts + count, self.ids.lengths - count)
        return replace(self, ids=ids, second=self.second - count, picks=np.maximum(self.picks - count, -1))

    def splice(self, start: Array, removed: Array | int, inserted: Ragged) -> "Sequences":
        """Replace some tokens of each sequence.

        Args:
            start: The position of the first token to replace: [sequences].
            removed: The number of tokens to replace, for each sequence or for all.
            inserted: The tokens that take their place.

        Returns:
            New sequences, in which later output positions and the second segment have moved along.
        """
        end = start + removed
        growth = inserted.lengths - removed
        before = Ragged(self.ids.values, self.ids.starts, start)
        after = Ragged(self.ids.values, self.ids.starts + end, self.ids.lengths - end)
        segment_start = self.second + growth * (self.second >= end)
        output_positions = self.picks + growth[:, None] * (self.picks >= end[:, None])
        return Sequences(Ragged.join([before, inserted, after]), segment_start, output_positions)

    @classmethod
    def concatenate(cls, groups: Sequence["Sequences"]) -> "Sequences":
        """Put one group's sequences after another's. The groups must have no targets or branches."""
        if len(groups) == 1:
            return groups[0]
        return cls(
            Ragged.concatenate([group.ids for group in groups]),
            np.concatenate([group.second for group in groups]),
            np.concatenate([group.picks for group in groups]),
        )


class Framing(msgspec.Struct, frozen=True):
    """A model's special tokens, which are spliced in by id and never read from text."""

    opening: list[int]
    separator: list[int]
    closing: list[int]
    typed: bool  # whether the second segment has token type 1
    mask: int | None  # None for a causal model, whose prompt ends where the answer begins
    unknown: int | None


def plain_tokenizer(definition: str) -> Tokenizer:
    """Load a tokenizer that reads `[MASK]` and the like as ordinary characters, and neither pads nor truncates.

    Args:
        definition: The text of a `tokenizer.json`.

    Returns:
        The tokenizer.
    """
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
