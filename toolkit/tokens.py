"""Token ids in bulk: the ragged arrays that prompts are rendered to, and the batches that a graph takes."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array = NDArray[Any]
Layout = Literal["equal", "padded", "packed"]

_TEXTS_PER_THREAD = 256  # So many encodings stay in the processor's cache, which saves a sixth of the time.

# CUDA's fused attention takes a bias only where the width is a multiple of this.
_ALIGNMENT = 8
# A bucket's rows are at least this share of its width, unless the bucket would be too small to fill a GPU.
_TIGHTNESS = 0.85
_SMALL_BUCKET = 4096

# ONNX Runtime's CUDA kernels count elements in signed 32 bits, and silently compute wrong values beyond that.
_INDEX_LIMIT = 2**31 - 1
_MOST_SCORES = 2**30
_MOST_LOGITS = 2**28  # They are in fp32, and a graph holds up to three such tensors.
# A packed batch may have this many times the budget in rows times its longest row. Without flash attention, as on a
# T4, the kernel's workspace has that size.
_MOST_PADDING = 2


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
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
            joined.values[concatenated_ranges(positions, piece.lengths)] = piece.flat()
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
        return self.values[concatenated_ranges(self.starts, self.lengths)]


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

    input_ids: Ragged
    segment_start: Array
    output_positions: Array
    targets: Array | None = None
    branches: Array | None = None

    def __len__(self) -> int:
        return len(self.output_positions)

    def take(self, rows: Array) -> "Sequences":
        """Select sequences by their indices or by a mask, without copying the ids."""
        targets = None if self.targets is None else self.targets[rows]
        return Sequences(
            self.input_ids.take(rows), self.segment_start[rows], self.output_positions[rows], targets, self.branches
        )

    def compact(self) -> "Sequences":
        """Return a copy that holds only the ids of these sequences, for sending to another process."""
        branches = None if self.branches is None else replace(self.input_ids, values=self.branches).flat()
        return replace(
            self, input_ids=Ragged.from_flat(self.input_ids.flat(), self.input_ids.lengths), branches=branches
        )

    def begin_with(self, prefix: Sequence[int]) -> Array:
        """Mark the sequences that start with these tokens and have no output position among them: [sequences]."""
        matches = np.count_nonzero((self.output_positions >= 0) & (self.output_positions < len(prefix)), axis=1) == 0
        first_ids = self.input_ids.values[self.input_ids.starts[matches, None] + np.arange(len(prefix))]
        matches[matches] = (first_ids == prefix).all(axis=1)
        return matches

    def drop(self, count: int) -> "Sequences":
        """Return the sequences without their first `count` tokens."""
        input_ids = Ragged(self.input_ids.values, self.input_ids.starts + count, self.input_ids.lengths - count)
        return replace(
            self,
            input_ids=input_ids,
            segment_start=self.segment_start - count,
            output_positions=np.maximum(self.output_positions - count, -1),
        )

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
        before = Ragged(self.input_ids.values, self.input_ids.starts, start)
        after = Ragged(self.input_ids.values, self.input_ids.starts + end, self.input_ids.lengths - end)
        segment_start = self.segment_start + growth * (self.segment_start >= end)
        is_later: Array = self.output_positions >= end[:, None]
        shifts: Array = growth[:, None] * is_later
        output_positions = self.output_positions + shifts
        return Sequences(Ragged.join([before, inserted, after]), segment_start, output_positions)

    @classmethod
    def concatenate(cls, groups: Sequence["Sequences"]) -> "Sequences":
        """Put one group's sequences after another's. The groups must have no targets or branches."""
        if len(groups) == 1:
            return groups[0]
        return cls(
            Ragged.concatenate([group.input_ids for group in groups]),
            np.concatenate([group.segment_start for group in groups]),
            np.concatenate([group.output_positions for group in groups]),
        )


class SpecialTokens(msgspec.Struct, frozen=True):
    """A model's special tokens, which are spliced in by id and never read from text."""

    opening: list[int]
    separator: list[int]
    closing: list[int]
    typed: bool  # whether the second segment has token type 1
    mask: int | None  # None for a causal model, whose prompt ends where the answer begins
    unknown: int | None


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    """Return the token ids of each text, without special tokens."""
    threads = int(os.environ.get("RAYON_NUM_THREADS") or 0) or usable_cores()
    step = _TEXTS_PER_THREAD * threads
    groups = []
    for start in range(0, len(texts), step):
        encodings = tokenizer.encode_batch_fast(texts[start : start + step], add_special_tokens=False)
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        # Each list of ids is dropped as soon as it is read, which spares the garbage collector.
        ids = np.fromiter(chain.from_iterable(map(attrgetter("ids"), encodings)), np.int32, lengths.sum())
        groups.append(Ragged.from_flat(ids, lengths))
    return Ragged.concatenate(groups) if groups else Ragged.from_lists([])


def usable_cores() -> int:
    """Count the cores that this process's affinity allows."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


@dataclass(frozen=True)
class GpuLimits:
    """What sets the sizes of a GPU's tensors, besides the number of tokens."""

    scores_per_pair: int  # attention scores for each pair of a query token and a key token
    prefix_tokens: int  # cached keys, which every token attends to
    logits_per_row: Array  # [rows]

    def most_rows(self, rows: Array, width: int, budget: int) -> int:
        """How many of the first `rows` fit in a batch whose longest row has `width` tokens."""
        by_workspace = _MOST_PADDING * budget // width
        by_scores = _MOST_SCORES // (self.scores_per_pair * _aligned(width) * (_aligned(width) + self.prefix_tokens))
        by_logits = int(np.searchsorted(np.cumsum(self.logits_per_row[rows]), _MOST_LOGITS, side="right"))
        return min(by_workspace, by_scores, by_logits)

    @property
    def longest_row(self) -> int:
        """The most tokens, after the prefix, of a row whose whole matrix of attention scores can be indexed."""
        pairs = _INDEX_LIMIT // self.scores_per_pair
        width = (math.isqrt(self.prefix_tokens**2 + 4 * pairs) - self.prefix_tokens) // 2
        return width - width % _ALIGNMENT


def batches(lengths: Array, layout: Layout, budget: int, limits: GpuLimits | None = None) -> Iterator[Array]:
    """Group rows into batches, longest first so that the workers finish together.

    Args:
        lengths: Each row's tokens, [rows].
        layout: "packed" mixes any lengths, "padded" similar ones, and "equal" none.
        budget: The most tokens in a batch, padding included. A row that is longer gets a batch to itself.
        limits: Further bounds, for a GPU.

    Yields:
        The indices of each batch's rows.
    """
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order]
    negated = -ordered  # ascending, as searchsorted needs
    ends = np.cumsum(ordered)
    start = 0
    while start < len(order):
        width = int(ordered[start])
        if layout == "packed":
            count = int(np.searchsorted(ends, ends[start] - width + budget, side="right")) - start
        elif layout == "padded":
            alike = int(np.searchsorted(negated, -width * _TIGHTNESS, side="right")) - start
            count = min(max(alike, _SMALL_BUCKET // width), budget // _aligned(width))
        else:
            alike = int(np.searchsorted(negated, -width, side="right")) - start
            parts = math.ceil(alike * width / budget)
            count = alike // parts
        if limits:
            count = min(count, limits.most_rows(order[start : start + count], width, budget))
        count = max(count, 1)
        yield order[start : start + count]
        start += count


def _aligned(width: int) -> int:
    return math.ceil(width / _ALIGNMENT) * _ALIGNMENT


def graph_inputs(batch: Sequences, layout: Layout, max_tokens: int, names: Collection[str]) -> dict[str, Array]:
    """Lay a batch out as a graph's inputs.

    Args:
        batch: The rows.
        layout: A packed batch is one row that holds every token. The others are [rows, width].
        max_tokens: The model's longest row, which padding does not go beyond.
        names: The inputs that are wanted.

    Returns:
        The wanted inputs by name, as int32 arrays.
    """
    lengths = batch.input_ids.lengths
    count = len(batch)
    width = int(lengths.max())
    if layout == "padded":
        width = max(min(_aligned(width), max_tokens), width)
    row_starts = np.arange(count) * width
    picked = batch.output_positions >= 0
    branches = None if batch.branches is None else replace(batch.input_ids, values=batch.branches).flat()
    if layout == "packed":
        ends = np.cumsum(lengths)
        places = concatenated_ranges(np.zeros_like(lengths), lengths)[None]
        real = concatenated_ranges(row_starts, lengths)
        padding = concatenated_ranges(row_starts + lengths, width - lengths)
        lasts = np.flatnonzero(np.diff(lengths, append=0))  # of each run of equally long rows
        inputs = {
            "ids": batch.input_ids.flat()[None],
            "types": places >= np.repeat(batch.segment_start, lengths) if branches is None else branches[None],
            "picks": ((ends - lengths)[:, None] + batch.output_positions)[picked],
            "token_offset": np.concatenate([real, padding]).reshape(count, width),
            "cumulative_lengths": np.concatenate([[0], ends]),
            "groups": np.column_stack([[0, *ends[lasts[:-1]]], ends[lasts], lengths[lasts]]),
        }
    else:
        places = np.broadcast_to(np.arange(width), (count, width))
        mask = places < lengths[:, None]
        ids, types = np.zeros((2, count, width), np.int32)
        ids[mask] = batch.input_ids.flat()
        if branches is None:
            types[:] = places >= batch.segment_start[:, None]
        else:
            types[mask] = branches
        inputs = {
            "ids": ids,
            "types": types,
            "picks": (row_starts[:, None] + batch.output_positions)[picked],
            "mask": mask,
        }
    inputs["places"] = places
    if "pooled" in names:
        # The flat position of each row's tokens, with -1 after its end. With an aligned width, a product over a row
        # is summed in the same blocks whatever the batch's longest row.
        columns = np.arange(_aligned(width))
        first_tokens = np.cumsum(lengths) - lengths if layout == "packed" else row_starts
        inputs["pooled"] = np.where(columns < lengths[:, None], first_tokens[:, None] + columns, -1)
    inputs["targets"] = np.zeros((picked.sum(), 1)) if batch.targets is None else batch.targets[picked]
    return {name: np.ascontiguousarray(value, np.int32) for name, value in inputs.items() if name in names}
