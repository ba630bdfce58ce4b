"""An export on a device: graphs that are loaded when needed, and checked before use."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
from msgspec.structs import replace

from toolkit.errors import UsageError
from toolkit.runtime import devices, nvidia, parity
from toolkit.runtime.batching import GpuLimits, batches, graph_inputs
from toolkit.runtime.budget import TokenBudget
from toolkit.runtime.devices import Device, DeviceError
from toolkit.runtime.export import (
    LINEAR,
    PREFIX_GRAPH,
    VECTORS_GRAPH,
    Ending,
    Export,
    Layout,
    Manifest,
    Precision,
    Reference,
    graph_name,
    reference_sequences,
)
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

Prefix = tuple[int, ...]

_CHECK_BATCH_TOKENS = 4096
_MOST_CHECK_THREADS = 8


def _past_of(folder: Path, manifest: Manifest, prefixes: Sequence[Prefix]) -> dict[Prefix, Array]:
    """A causal model's keys and values for each prefix. They are worked out once, so on the CPU and in fp32."""
    if not manifest.past_shape:
        return {}
    empty = np.zeros(manifest.past_shape, np.float32)
    session = cache(partial(devices.Cpu(1).open, folder / PREFIX_GRAPH, 0))
    pasts: dict[Prefix, Array] = {(): empty}
    for prefix in filter(None, prefixes):
        batch = reference_sequences([Reference(list(prefix), len(prefix), 0, [])])
        inputs = graph_inputs(batch, "equal", manifest.max_tokens, session().input_names)
        pasts[prefix] = np.concatenate([empty, session().run(inputs | {"past": empty})], axis=3)
    return pasts


def _attention_heads(manifest: Manifest) -> int:
    """The model's attention heads, or else the most that published models of its kind have with long rows."""
    if manifest.attention_heads:
        return manifest.attention_heads
    if manifest.past_shape:
        key_heads = manifest.past_shape[2]
        return min(8 * key_heads, 64)
    return 16


def token_vectors(export: Export) -> Callable[[Array], Array] | None:
    """Return a function from token ids to the model's input vectors, if the export has a graph for that."""
    if VECTORS_GRAPH not in export.manifest.checksums:
        return None
    return lambda ids: devices.Cpu(1).open(export.folder / VECTORS_GRAPH, 0).run({"ids": ids.astype(np.int32)})


class Loaded:
    """One graph, with a session and a token budget on each of a device's units.

    Args:
        folder: The export's folder.
        manifest: The export's manifest.
        device: Where the graph runs.
        precision: Which of the export's graphs to load.
        ending: Which output that graph has.

    Raises:
        DeviceError: The device cannot load the graph.
    """

    def __init__(self, folder: Path, manifest: Manifest, device: Device, precision: Precision, ending: Ending) -> None:
        self.folder = folder
        self.manifest = manifest
        self._device = device
        self._ending = ending
        graph = folder / graph_name(device.kind, precision, ending)
        self.sessions = {unit: device.open(graph, unit) for unit in device.units}
        self.budgets = {unit: TokenBudget(device.batch_tokens) for unit in device.units}
        self.input_names = self.sessions[device.units[0]].input_names
        self._packs_on_cpu = "groups" in self.input_names
        self.layout: Layout = "packed" if self._packs_on_cpu else device.layout(manifest)
        # Only the fp16 kernel skips padding. Packed fp32 attention pads inside, so its rows must be of similar length.
        pads_inside = (self.layout, precision) == ("packed", "fp32") and not self._packs_on_cpu
        self._grouping: Layout = "padded" if pads_inside else self.layout

    def batches(self, sequences: Sequences, words: Array | None, past: Array | None, budget: int) -> Iterator[Array]:
        """Group sequences into batches that suit this graph.

        Args:
            sequences: The rows, without any cached prefix.
            words: The tokens whose logits are wanted.
            past: The cached prefix's keys and values, for a causal model.
            budget: The most tokens in a batch.

        Returns:
            The indices of each batch's rows.

        Raises:
            DeviceError: A row is too long for a GPU's kernels even alone.
        """
        lengths = sequences.ids.lengths
        tokens = int(lengths.sum())
        if self._packs_on_cpu and tokens:  # The workers get equal parts, so that a few rows do not all go to one.
            workers = self._device.workers_per_unit
            parts = workers * math.ceil(tokens / (workers * budget))
            budget = min(budget, tokens // parts + int(lengths.mean()))
        limits = self._gpu_limits(sequences, words, past) if self._device.kind == "cuda" else None
        # Packed attention is fused, and never holds a whole matrix of scores.
        if limits and self.layout == "padded" and lengths.max(initial=0) > limits.longest_row:
            raise DeviceError(
                f"A row of {lengths.max()} tokens has more attention scores than the GPU's kernels can index. "
                f"Set `max_tokens` in the task to {limits.longest_row} or less, or use `--device cpu`."
            )
        return batches(lengths, self._grouping, budget, limits)

    def _gpu_limits(self, sequences: Sequences, words: Array | None, past: Array | None) -> GpuLimits:
        scores_per_pair = _attention_heads(self.manifest)
        if self.manifest.model_type.startswith("deberta"):  # Its relative scores cover offsets in both directions.
            scores_per_pair *= 2
        logits_per_pick = len(self.manifest.classes) if words is None else len(words)
        if self._ending == "vocabulary":
            logits_per_pick = self.manifest.vocabulary_size
        prefix_tokens = 0 if past is None else past.shape[3]
        return GpuLimits(scores_per_pair, prefix_tokens, logits_per_pick * (sequences.picks >= 0).sum(axis=1))

    def inputs(
        self, batch: Sequences, words: Array | None, top: int, past: Array | None, layout: Layout | None = None
    ) -> dict[str, Array]:
        """Lay a batch out as this graph's inputs, in its own layout unless another is given."""
        inputs = graph_inputs(batch, layout or self.layout, self.manifest.max_tokens, self.input_names)
        others = {"words": np.asarray([0] if words is None else words, np.int32), "top": np.array([top]), "past": past}
        return inputs | {
            name: value for name, value in others.items() if name in self.input_names and value is not None
        }

    def error(self, rows: list[Reference], layout: Layout | None = None, prefix_length: int = 0) -> float:
        """Measure how far the sessions are from some reference rows' logits.

        Args:
            rows: The reference rows.
            layout: The layout to run them in, by default the graph's own.
            prefix_length: How many of their first tokens to read as a cached prefix.

        Returns:
            The largest difference on any unit, or NaN where a logit is not a number.
        """
        expected = np.array([row.logits for row in rows])
        if "targets" in self.input_names:
            expected -= [[row.normaliser] for row in rows]
        outputs = self.reference_logits(rows, layout, prefix_length)
        return float(np.max([np.abs(logits - expected[batch]).max() for batch, logits in outputs]))

    def reference_logits(
        self, rows: list[Reference], layout: Layout | None = None, prefix_length: int = 0
    ) -> Iterator[tuple[Array, Array]]:
        """Run reference rows on every unit, and yield each batch's indices and logits. Arguments are as for `error`."""
        words = np.array(self.manifest.replay.words)
        prefix = tuple(rows[0].ids[:prefix_length])
        sequences = reference_sequences(rows, words).drop(len(prefix))
        past = _past_of(self.folder, self.manifest, [prefix]).get(prefix)
        columns = len(words) if "targets" in self.input_names else None  # The top words follow the targets.
        for batch in batches(sequences.ids.lengths, layout or self.layout, _CHECK_BATCH_TOKENS):
            inputs = self.inputs(sequences.take(batch), words, 1, past, layout)
            for session in self.sessions.values():
                yield batch, session.run(inputs)[:, :columns]


def long_reference(export: Export, ending: Ending) -> Reference:
    """Make a long reference row, with the logits that the CPU gives in fp32. An export stores only short rows."""
    row = parity.long_row(export.manifest)
    cpu = devices.SingleBatchCpu(min(devices.allowed_cores(), _MOST_CHECK_THREADS))
    graph = Loaded(export.folder, export.manifest, cpu, "fp32", ending)
    _, logits = next(graph.reference_logits([row]))
    return replace(row, logits=logits[0].tolist())


class Engine:
    """An export's graphs on one device. The fp32 graph is loaded at once, and a faster one when it is asked for.

    Args:
        export: The model.
        device: Where it runs.
        ending: Which output the graphs have.

    Raises:
        DeviceError: The device cannot run the fp32 graph, or computes it wrongly.
    """

    def __init__(self, export: Export, device: Device, ending: Ending = "words") -> None:
        self.export = export
        self.device = device
        self._ending = ending
        self.pasts = _past_of(export.folder, export.manifest, ())
        self._loading = threading.Lock()
        try:
            self._graphs: dict[Precision, Loaded | None] = {"fp32": self._load("fp32")}
        except DeviceError as error:
            if device.kind == "cuda" and (reason := nvidia.why_unsupported(device.units)):
                raise DeviceError(reason) from error
            raise

    def knowing(self, prefixes: Sequence[Prefix]) -> Self:
        """Return a copy that shares the graphs, and caches a causal model's keys and values for these prefixes."""
        other = copy(self)
        other.pasts = _past_of(self.export.folder, self.export.manifest, prefixes)
        return other

    @classmethod
    def open(cls, export: Export, device: str = "auto", threads: int | None = None, ending: Ending = "words") -> Self:
        """Load an export on the device that a user named.

        Args:
            export: The model.
            device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1". With "auto", a GPU that cannot be used
                gives a warning, and the CPU is used.
            threads: The CPU's workers, by default one for each allowed core.
            ending: Which output the graphs have.

        Returns:
            The engine, with its fp32 graph loaded and checked.

        Raises:
            UsageError: The device's name or the number of threads is not valid.
            DeviceError: The device cannot run the model.
        """
        devices.check_device_name(device)
        if threads is not None and threads < 1:
            raise UsageError(f"threads is {threads}; it must be at least 1.")
        load = partial(cls, export, ending=ending)
        if export.manifest.model_type == LINEAR:
            from toolkit.runtime.linear import Lookup

            return load(Lookup(threads or devices.allowed_cores()))
        if device.startswith("cuda"):
            return load(devices.gpus_named(device))
        if device == "auto":
            try:
                if devices.visible_gpus():
                    return load(devices.gpus_named("cuda"))
            except DeviceError as error:
                log.warning("Using the CPU, because the GPU cannot be used. %s", error)
        return load(devices.Cpu(threads or devices.allowed_cores()))

    def graph(self, precision: Precision) -> Loaded | None:
        """Return a precision's graph, loading it on first use, or None where it cannot be trusted on this device."""
        with self._loading:
            if precision not in self._graphs:
                try:
                    self._graphs[precision] = self._load(precision)
                except DeviceError as error:
                    self._graphs[precision] = None
                    log.warning("Using fp32 alone. %s", error)
            return self._graphs[precision]

    @property
    def fastest(self) -> Precision:
        """The fastest precision that can be trusted on this device."""
        return self.device.fast if self.graph(self.device.fast) else "fp32"

    def _load(self, precision: Precision) -> Loaded:
        if not self.export.has(self.device.kind, precision):
            raise DeviceError(f"The export has no {precision} graph: this model's values do not fit in {precision}.")
        replay = self.export.manifest.replay
        graph = Loaded(self.export.folder, self.export.manifest, self.device, precision, self._ending)
        self._check(graph, precision, replay.rows)
        if self.device.kind == "cuda":  # A GPU runs a batch that holds a long row on other attention kernels.
            self._check(graph, precision, [self._long_reference, *replay.rows])
        return graph

    def _check(self, graph: Loaded, precision: Precision, rows: list[Reference]) -> None:
        try:
            error = graph.error(rows)
        except MemoryError:
            raise DeviceError(f"{self.device} has too little free memory for the model. Free some.") from None
        tolerance = parity.tolerance(self.export.manifest.replay, precision, self._ending)
        if not error <= tolerance:
            longest = max(len(row.ids) for row in rows)
            raise DeviceError(
                f"On {self.device}, {precision} does not reproduce the model's reference rows: logits are off by "
                f"{error:.3g} on rows of up to {longest} tokens, and {tolerance:.3g} is allowed. "
                "Try another device or ONNX Runtime version."
            )

    @cached_property
    def _long_reference(self) -> Reference:
        return long_reference(self.export, self._ending)
