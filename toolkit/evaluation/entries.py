"""A few small values for each of very many rows, with sums that never make a large copy of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from toolkit.tokens import Array

_BLOCK_ROWS = 1 << 14


class EntryBlock(NamedTuple):
    """The entries of consecutive rows."""

    rows: slice
    values: Array  # [entries]
    owners: Array  # [entries], each entry's row, counted from the block's first


@dataclass(frozen=True)
class Entries:
    """Each row's entries, end to end.

    Attributes:
        values: [entries]
        lengths: [rows], the number of entries of each.
    """

    values: Array
    lengths: Array

    @cached_property
    def _bounds(self) -> list[tuple[slice, slice]]:
        """Each block's rows and entries."""
        bounds = []
        end = 0
        for first in range(0, len(self.lengths), _BLOCK_ROWS):
            rows = slice(first, first + _BLOCK_ROWS)
            start = end
            end += int(self.lengths[rows].sum())
            bounds.append((rows, slice(start, end)))
        return bounds

    def blocks(self) -> Iterator[EntryBlock]:
        """Go through the entries, some thousands of rows at a time."""
        for rows, entries in self._bounds:
            lengths = self.lengths[rows]
            yield EntryBlock(rows, self.values[entries], np.repeat(np.arange(len(lengths)), lengths))

    def row_sums(self, term: Callable[[Array], Array]) -> Array:
        """Return [rows] sums of `term`, which maps [entries] values to [entries] numbers."""
        sums = np.empty(len(self.lengths))
        for rows, values, owners in self.blocks():
            sums[rows] = np.bincount(owners, term(values), len(sums[rows]))
        return sums

    def weighted_counts(self, key: Callable[[Array], Array], weights: Array, size: int) -> Array:
        """Return [size] sums of the [rows] weights, in which each entry counts under the number that `key` gives it."""
        counts = np.zeros(size)
        for rows, values, owners in self.blocks():
            counts += np.bincount(key(values), weights[rows][owners], size)
        return counts

    def spread(self, flags: Array) -> Array:
        """Return [entries] copies of the [rows] flags."""
        return np.repeat(flags, self.lengths)

    def among(self, rows: Array) -> Self:
        """Return the entries of the rows that the [rows] mask marks."""
        return replace(self, values=self.values[self.spread(rows)], lengths=self.lengths[rows])
