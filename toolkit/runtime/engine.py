"""An export on a device: graphs that are loaded when needed, and checked before use."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from toolkit.errors import UsageError
from toolkit.runtime import devices
from toolkit.runtime.batching import batches, graph_inputs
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


def token_vectors(export: Export) -> Callable[[Array], Array] | None:
    """Looks up the model's input vectors, if the export has a graph for that."""
    if VECTORS_GRAPH not in export.manifest.checksums:
        return None
    return lambda ids: devices.Cpu(1).open(export.folder / VECTORS_GRAPH, 0).run({"ids": ids.astype(np.int32)})


class Loaded:
    """One graph, with a session on each of a device's units."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device, precision: Precision, ending: Ending) -> None:
        self.folder, self.manifest, self.layout = folder, manifest, device.layout(manifest)
        graph = folder / graph_name(device.kind, precision, ending)
        self.sessions = {unit: device.open(graph, unit) for unit in device.units}
        self.input_names = self.sessions[device.units[0]].input_names
        # Only the fp16 kernel skips padding. Packed fp32 attention pads inside, so its rows must be of similar length.
        self.grouping: Layout = "padded" if (self.layout, precision) == ("packed", "fp32") else self.layout
        self.budget, self._sharing = device.batch_tokens, 0
        if "groups" in self.input_names:  # A CPU's graph that takes rows of several lengths.
            self.layout = self.grouping = "packed"
            self._sharing = device.workers_per_unit

    def batches(self, lengths: Array, budget: int) -> Iterator[Array]:
        """Where a CPU packs rows, its workers get equal parts, so that a few rows do not all go to one."""
        if self._sharing and (tokens := int(lengths.sum())):
            parts = self._sharing * -(-tokens // (self._sharing * budget))
            budget = min(budget, tokens // parts + int(lengths.mean()))
        return batches(lengths, self.grouping, budget)

    def inputs(
        self, batch: Sequences, words: Array | None, top: int, past: Array | None, layout: Layout | None = None
    ) -> dict[str, Array]:
        inputs = graph_inputs(batch, layout or self.layout, self.manifest.max_tokens, self.input_names)
        others = {"words": np.asarray([0] if words is None else words, np.int32), "top": np.array([top]), "past": past}
        return inputs | {
            name: value for name, value in others.items() if name in self.input_names and value is not None
        }

    def error(self, rows: list[Reference], layout: Layout | None = None, prefix_length: int = 0) -> float:
        """The furthest that any session is from the reference rows' logits."""
        words, prefix = np.array(self.manifest.replay.words), tuple(rows[0].ids[:prefix_length])
        sequences, expected = reference_sequences(rows, words).drop(len(prefix)), np.array([row.logits for row in rows])
        if "targets" in self.input_names:
            expected -= [[row.normaliser] for row in rows]
        past = _past_of(self.folder, self.manifest, [prefix]).get(prefix)
        errors = []
        for batch in batches(sequences.ids.lengths, layout or self.layout, 4096):
            for session in self.sessions.values():
                found = session.run(self.inputs(sequences.take(batch), words, 1, past, layout))
                errors.append(np.abs(found[:, : expected.shape[1]] - expected[batch]).max())
        return float(np.max(errors))


class Engine:
    def __init__(self, export: Export, device: Device, ending: Ending = "words") -> None:
        self.export, self.device, self._ending = export, device, ending
        self.pasts = _past_of(export.folder, export.manifest, ())
        self._graphs: dict[Precision, Loaded | None] = {"fp32": self._load("fp32")}
        self._loading = threading.Lock()

    def knowing(self, prefixes: Sequence[Prefix]) -> Self:
        """The same graphs, for sequences that often begin so. A causal model reads each prefix only once."""
        other = copy(self)
        other.pasts = _past_of(self.export.folder, self.export.manifest, prefixes)
        return other

    @classmethod
    def open(cls, export: Export, device: str = "auto", threads: int | None = None, ending: Ending = "words") -> Self:
        """Load an export on the device that a user named."""
        devices.check_device_name(device)
        if threads is not None and threads < 1:
            raise UsageError(f"threads is {threads}; it must be at least 1.")
        load = partial(cls, export, ending=ending)
        if export.manifest.model_type == LINEAR:
            from toolkit.runtime.linear import Lookup

            return load(Lookup())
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
        """None where a fast precision cannot be trusted here."""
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
        return self.device.fast if self.graph(self.device.fast) else "fp32"

    def _load(self, precision: Precision) -> Loaded:
        if not self.export.has(self.device.kind, precision):
            raise DeviceError(f"The export has no {precision} graph: this model's values do not fit in {precision}.")
        manifest = self.export.manifest
        graph = Loaded(self.export.folder, manifest, self.device, precision, self._ending)
        tolerance = manifest.replay.exact_tolerance if precision == "fp32" else manifest.replay.fast_tolerance
        if (precision, self._ending) == ("int8", "vocabulary"):
            tolerance = max(tolerance, manifest.replay.head_tolerance)
        try:
            error = graph.error(manifest.replay.rows)
        except MemoryError:
            raise DeviceError(f"{self.device} has too little free memory for the model. Free some.") from None
        if not error <= tolerance:
            raise DeviceError(
                f"On {self.device}, {precision} does not reproduce the model's reference rows: logits are off by "
                f"{error:.3g}, and {tolerance:.3g} is allowed. Try another device or ONNX Runtime version."
            )
        return graph
