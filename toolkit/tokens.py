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
    """The ranges `start .. start + length`, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, as views into one array."""

    values: Array
    starts: Array
    lengths: Array

    @classmethod
    def from_flat(cls, values: Array, lengths: Array) -> Self:
        return cls(values, np.cumsum(lengths) - lengths, lengths)

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls.from_flat(np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths)

    @classmethod
    def repeat(cls, row: Sequence[int], times: int) -> Self:
        return cls(np.array(row, np.int32), np.zeros(times, np.int64), np.full(times, len(row)))

    @classmethod
    def join(cls, pieces: Sequence["Ragged"]) -> Self:
        """Row by row, one piece after another."""
        lengths = np.sum([piece.lengths for piece in pieces], axis=0)
        joined = cls.from_flat(np.empty(lengths.sum(), np.int32), lengths)
        at = joined.starts
        for piece in pieces:
            joined.values[count_up(at, piece.lengths)] = piece.flat()
            at = at + piece.lengths
        return joined

    @classmethod
    def from_padded(cls, rows: Array) -> Self:
        """From a matrix with -1 for no token."""
        return cls.from_flat(rows[rows >= 0], (rows >= 0).sum(axis=1))

    @classmethod
    def concatenate(cls, groups: Sequence["Ragged"]) -> Self:
        """One group's rows after another's."""
        offsets = np.cumsum([0, *(len(group.values) for group in groups)])
        return cls(
            np.concatenate([group.values for group in groups]),
            np.concatenate([group.starts + offset for group, offset in zip(groups, offsets, strict=False)]),
            np.concatenate([group.lengths for group in groups]),
        )

    def take(self, rows: Array) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def padded(self, most: int) -> Array:
        """A matrix of at most so many columns, with -1 for no token."""
        columns = np.arange(np.clip(self.lengths.max(), 1, most))
        present = columns < self.lengths[:, None]
        matrix = np.full(present.shape, -1, np.int32)
        matrix[present] = self.values[(self.starts[:, None] + columns)[present]]
        return matrix

    def flat(self) -> Array:
        return self.values[count_up(self.starts, self.lengths)]


@dataclass(frozen=True)
class Sequences:
    """Model inputs, each with the positions that it asks about."""

    ids: Ragged
    second: Array  # where the second segment's token type begins; at or past the end if nowhere
    picks: Array  # sequences by picks, with -1 for none
    targets: Array | None = None  # sequences by picks by tokens: whose probabilities are wanted there
    branches: Array | None = None  # beside `ids.values`: for a causal model, the continuation that a token is part of

    def __len__(self) -> int:
        return len(self.picks)

    def take(self, rows: Array) -> "Sequences":
        targets = None if self.targets is None else self.targets[rows]
        return Sequences(self.ids.take(rows), self.second[rows], self.picks[rows], targets, self.branches)

    def compact(self) -> "Sequences":
        """Holding no tokens but its own."""
        branches = None if self.branches is None else replace(self.ids, values=self.branches).flat()
        return replace(self, ids=Ragged.from_flat(self.ids.flat(), self.ids.lengths), branches=branches)

    def begin_with(self, prefix: Sequence[int]) -> Array:
        """Which sequences start with these tokens, and ask about none of them."""
        matches = np.count_nonzero((self.picks >= 0) & (self.picks < len(prefix)), axis=1) == 0
        matches[matches] = (self.ids.values[self.ids.starts[matches, None] + np.arange(len(prefix))] == prefix).all(1)
        return matches

    def drop(self, count: int) -> "Sequences":
        """Without each sequence's first tokens."""
        ids = Ragged(self.ids.values, self.ids.starts + count, self.ids.lengths - count)
        return replace(self, ids=ids, second=self.second - count, picks=np.maximum(self.picks - count, -1))

    def splice(self, at: Array, removed: Array | int, inserted: Ragged) -> "Sequences":
        """With `removed` tokens at each sequence's `at` replaced. Later positions move along."""
        ids, growth = self.ids, inserted.lengths - removed
        after = Ragged(ids.values, ids.starts + at + removed, ids.lengths - at - removed)
        second = self.second + growth * (self.second >= at + removed)
        picks = self.picks + growth[:, None] * (self.picks >= (at + removed)[:, None])
        return Sequences(Ragged.join([Ragged(ids.values, ids.starts, at), inserted, after]), second, picks)

    @classmethod
    def concatenate(cls, groups: Sequence["Sequences"]) -> "Sequences":
        if len(groups) == 1:
            return groups[0]
        ids = Ragged.concatenate([group.ids for group in groups])
        return cls(ids, np.concatenate([g.second for g in groups]), np.concatenate([g.picks for g in groups]))


class Framing(msgspec.Struct, frozen=True):
    """A model's special tokens, which are spliced in by id and never read from text."""

    opening: list[int]
    separator: list[int]
    closing: list[int]
    typed: bool  # whether the second segment has token type 1
    mask: int | None  # None for a causal model, whose prompt ends where the answer begins
    unknown: int | None


def plain_tokenizer(definition: str) -> Tokenizer:
    """A tokenizer that reads `[MASK]` and the like as ordinary characters, and neither pads nor cuts."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
