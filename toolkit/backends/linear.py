"""A linear model over tokens and pairs of tokens, which stands in for a graph and needs no ONNX Runtime."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from toolkit.backends.export import LINEAR, REMEDY, Manifest, Precision
from toolkit.errors import ToolkitError
from toolkit.tokens import Array, Layout, Ragged

PAIR_BITS = 20
PAIRS = 2**PAIR_BITS  # Pairs are hashed into so many buckets, and the tokens are numbered after them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def ngram_ids(ids: Ragged) -> Ragged:
    """For each token in turn: its own number, and that of its pair with the token before."""
    tokens = Ragged.from_flat(ids.flat().astype(np.uint64), ids.lengths)
    before = np.roll(tokens.values, 1) + np.uint64(1)
    before[tokens.starts[tokens.lengths > 0]] = 0
    pairs = ((before << np.uint64(24)) + tokens.values) * _GOLDEN >> np.uint64(64 - PAIR_BITS)
    return Ragged.from_flat(np.column_stack([tokens.values + PAIRS, pairs]).astype(np.int32).ravel(), 2 * ids.lengths)


def ngram_counts(ngrams: Ragged, slots: Array, width: int) -> Any:
    """A sparse matrix of rows by slots. It keeps the tokens' order, so a row's sums depend on no other row."""
    columns = slots[ngrams.flat()]
    bounds = np.concatenate([[0], np.cumsum(ngrams.lengths)])
    return sparse.csr_array((np.ones(len(columns), np.float32), columns, bounds), (len(ngrams.lengths), width))


@dataclass(frozen=True)
class WeightTable:
    slots: Array  # for each gram, its line in `lines`. Line 0 is all zeros.
    lines: Array  # a gram's part of each logit, and last its part of the row's squared norm
    bias: Array
    input_names = frozenset({"ids", "cumulative_lengths"})

    def logits(self, ngrams: Ragged) -> Array:
        sums = ngram_counts(ngrams, self.slots, len(self.lines)) @ self.lines
        return sums[:, :-1] / np.sqrt(np.maximum(sums[:, -1:], 1e-6)) + self.bias

    def run(self, inputs: dict[str, Array]) -> Array:
        return self.logits(ngram_ids(Ragged.from_flat(inputs["ids"][0], np.diff(inputs["cumulative_lengths"]))))

    def save(self, path: Path) -> None:
        np.savez(path, slots=self.slots, lines=self.lines, bias=self.bias)

    @classmethod
    def open(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            table = cls(**arrays)
        if not 0 <= table.slots.min() <= table.slots.max() < len(table.lines):  # scipy would read past the end.
            raise ToolkitError(f"{path} is damaged: it points outside its own table. {REMEDY}")
        return table


@dataclass(frozen=True)
class Lookup:
    """The device for a linear model. One worker is enough, since tokenising takes most of the time."""

    threads: int = 1  # A large corpus gets a process for each.
    kind = LINEAR
    fast: Precision = "fp32"
    exact_cost = 1.0
    units = (0,)
    workers_per_unit = 1
    batch_tokens = window_tokens = 131_072

    def with_threads(self, threads: int) -> Self:
        return replace(self, threads=threads)

    def __str__(self) -> str:
        return "cpu"

    def layout(self, manifest: Manifest) -> Layout:
        return "packed"

    def open(self, graph: Path, unit: int) -> WeightTable:
        return WeightTable.open(graph)
