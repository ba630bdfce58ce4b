"""Group sequences into batches within a token budget, and lay each batch out as graph inputs."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from toolkit.runtime.export import Layout
from toolkit.tokens import Array, Sequences, count_up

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
    lengths = batch.ids.lengths
    count = len(batch)
    width = int(lengths.max())
    if layout == "padded":
        width = max(min(_aligned(width), max_tokens), width)
    row_starts = np.arange(count) * width
    picked = batch.picks >= 0
    if layout == "packed":
        ends = np.cumsum(lengths)
        places = count_up(np.zeros_like(lengths), lengths)[None]
        real = count_up(row_starts, lengths)
        padding = count_up(row_starts + lengths, width - lengths)
        lasts = np.flatnonzero(np.diff(lengths, append=0))  # of each run of equally long rows
        inputs = {
            "ids": batch.ids.flat()[None],
            "types": places >= np.repeat(batch.second, lengths),
            "picks": ((ends - lengths)[:, None] + batch.picks)[picked],
            "token_offset": np.concatenate([real, padding]).reshape(count, width),
            "cumulative_lengths": np.concatenate([[0], ends]),
            "groups": np.column_stack([[0, *ends[lasts[:-1]]], ends[lasts], lengths[lasts]]),
        }
    else:
        places = np.broadcast_to(np.arange(width), (count, width))
        mask = places < lengths[:, None]
        ids, types = np.zeros((2, count, width), np.int32)
        ids[mask] = batch.ids.flat()
        if batch.branches is None:
            types[:] = places >= batch.second[:, None]
        else:
            types[mask] = replace(batch.ids, values=batch.branches).flat()
        inputs = {"ids": ids, "types": types, "picks": (row_starts[:, None] + batch.picks)[picked], "mask": mask}
    inputs["places"] = places
    inputs["targets"] = np.zeros((picked.sum(), 1)) if batch.targets is None else batch.targets[picked]
    return {name: np.ascontiguousarray(value, np.int32) for name, value in inputs.items() if name in names}
