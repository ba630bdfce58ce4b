"""Group sequences into batches within a token budget, and lay each batch out as graph inputs."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from toolkit.runtime.export import Layout
from toolkit.tokens import Array, Sequences, count_up

# CUDA's fused attention takes a bias only where the width is a multiple of this.
_ALIGNMENT = 8
# A bucket's rows are at least this share of its width, unless the bucket would be too small to fill a GPU.
_TIGHTNESS = 0.85
_SMALL_BUCKET = 4096


def batches(lengths: Array, layout: Layout, budget: int) -> Iterator[Array]:
    """Indices of the sequences in each batch, longest first so that the workers finish together."""
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order]
    negated, ends = -ordered, np.cumsum(ordered)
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
            parts = -(-alike * width // budget)
            count = alike // parts
        count = max(count, 1)
        yield order[start : start + count]
        start += count


def _aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT


def graph_inputs(batch: Sequences, layout: Layout, max_tokens: int, names: Collection[str]) -> dict[str, Array]:
    """Those of a batch's inputs that a graph names. A packed batch is one row that holds every token."""
    lengths = batch.ids.lengths
    count, width = len(batch), int(lengths.max())
    if layout == "padded":
        width = max(min(_aligned(width), max_tokens), width)
    row_starts, picked = np.arange(count) * width, batch.picks >= 0
    if layout == "packed":
        ends = np.cumsum(lengths)
        places = count_up(np.zeros_like(lengths), lengths)[None]
        real, padding = count_up(row_starts, lengths), count_up(row_starts + lengths, width - lengths)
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
