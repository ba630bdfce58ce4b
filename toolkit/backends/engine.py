"""The ONNX Runtime backend: an export's graphs, checked on a device, and the threads that run their batches."""

import heapq
import itertools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
from msgspec.structs import replace

from toolkit.backends import devices
from toolkit.backends.base import MAIN
from toolkit.backends.devices import Device, DeviceError
from toolkit.backends.export import (
    LINEAR,
    PREFIX_GRAPH,
    VECTORS_GRAPH,
    Export,
    Manifest,
    OutputHead,
    ParityRow,
    Precision,
    graph_name,
    long_row,
    parity_sequences,
    tolerance_for,
)
from toolkit.errors import UsageError
from toolkit.storage import cache_folder, digest
from toolkit.tokens import Array, GpuLimits, Layout, Sequences, batches, concatenated_ranges, graph_inputs

log = logging.getLogger(__name__)

_SHORTEST_WAIT = 8  # batches that must succeed before a larger budget is tried
_LONGEST_WAIT = 256

Prefix = tuple[int, ...]

_CHECK_BATCH_TOKENS = 4096
_MOST_CHECK_THREADS = 8
_NOTED_FROM_WEIGHTS = 16_000_000  # A smaller model is checked in a few hundredths of a second.


class TokenBudget:
    """The most tokens in a batch. It halves when memory runs out, and grows back, since memory may come free again.

    Each attempt to grow that fails doubles the wait for the next, so a lasting shortage wastes few batches.

    Args:
        full: The budget where memory is ample.
    """

    def __init__(self, full: int) -> None:
        self.full = full
        self.tokens = full
        self._wait = _SHORTEST_WAIT
        self._successes = 0
        self._grew_last = False
        self._lock = threading.Lock()

    def record_success(self) -> None:
        """Note that a batch ran."""
        with self._lock:
            self._successes += 1
            if self.tokens == self.full or self._successes < self._wait:
                return
            if self._grew_last:
                self._wait = _SHORTEST_WAIT
            self.tokens = min(2 * self.tokens, self.full)
            self._successes = 0
            self._grew_last = True

    def record_failure(self, tried: int) -> None:
        """Note that a batch that was cut to a budget of `tried` tokens ran out of memory."""
        with self._lock:
            if tried > self.tokens:  # Another worker has lowered the budget since.
                return
            if self._grew_last:
                self._wait = min(2 * self._wait, _LONGEST_WAIT)
            self.tokens = max(tried // 2, 1)
            self._successes = 0
            report = log.debug if self._grew_last else log.info
            report("Out of memory: going on with batches of %d tokens.", self.tokens)
            self._grew_last = False


def prefix_cache(folder: Path, manifest: Manifest, prefixes: Sequence[Prefix]) -> dict[Prefix, Array]:
    """Return a causal model's keys and values for each prefix. They are worked out once, so on the CPU and in fp32.

    The graph holds a copy of the weights until this returns, so call it before loading the model's other graphs.
    """
    if not manifest.past_shape:
        return {}
    empty = np.zeros(manifest.past_shape, np.float32)
    session = cache(partial(devices.Cpu(1).open, folder / PREFIX_GRAPH, 0))
    pasts: dict[Prefix, Array] = {(): empty}
    for prefix in filter(None, prefixes):
        batch = parity_sequences([ParityRow(list(prefix), len(prefix), 0, [])])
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


class LoadedGraph:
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

    def __init__(
        self, folder: Path, manifest: Manifest, device: Device, precision: Precision, output_head: OutputHead
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self._device = device
        self._output_head = output_head
        graph = folder / graph_name(device.kind, precision, output_head)
        self.sessions = {unit: device.open(graph, unit) for unit in device.units}
        self.input_names = self.sessions[device.units[0]].input_names
        self._packs_on_cpu = "groups" in self.input_names
        # Weights that are read in place cost a little for each batch, so fewer and larger batches are faster.
        is_mapped = isinstance(self.sessions[device.units[0]], devices.MappedSession)
        self.budgets = {unit: TokenBudget(device.batch_tokens * (2 if is_mapped else 1)) for unit in device.units}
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
        lengths = sequences.input_ids.lengths
        tokens = int(lengths.sum())
        if self._packs_on_cpu and tokens:  # The workers get equal parts, so that a few rows do not all go to one.
            workers = self._device.workers_per_unit
            parts = workers * math.ceil(tokens / (workers * budget))
            budget = min(budget, tokens // parts + int(lengths.mean()))
        limits = self._gpu_limits(sequences, words, past) if self._device.kind == "cuda" else None
        # An encoder's packed attention is fused, and never holds a whole matrix of scores or a mask for one.
        if limits and (self.layout == "padded" or past is not None) and lengths.max(initial=0) > limits.longest_row:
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
        if self._output_head == "vocabulary":
            logits_per_pick = self.manifest.vocabulary_size
        prefix_tokens = 0 if past is None else past.shape[3]
        return GpuLimits(
            scores_per_pair, prefix_tokens, logits_per_pick * (sequences.output_positions >= 0).sum(axis=1)
        )

    def inputs(
        self, batch: Sequences, words: Array | None, top: int, past: Array | None, layout: Layout | None = None
    ) -> dict[str, Array]:
        """Lay a batch out as this graph's inputs, in its own layout unless another is given."""
        inputs = graph_inputs(batch, layout or self.layout, self.manifest.max_tokens, self.input_names)
        inputs["words"] = np.asarray([0] if words is None else words, np.int32)
        inputs["top"] = np.array([top])
        if past is not None:
            inputs["past"] = past
        return {name: value for name, value in inputs.items() if name in self.input_names}

    def error(self, rows: list[ParityRow], layout: Layout | None = None, past: Array | None = None) -> float:
        """Measure how far the sessions are from some reference rows' logits.

        Args:
            rows: The reference rows.
            layout: The layout to run them in, by default the graph's own.
            past: The keys and values of their first tokens, which are then read as a cached prefix.

        Returns:
            The largest difference on any unit, or NaN where a logit is not a number.
        """
        expected = np.array([row.logits for row in rows])
        if "targets" in self.input_names:
            expected -= [[row.normaliser] for row in rows]
        outputs = self.reference_logits(rows, layout, past)
        return float(np.max([np.abs(logits - expected[batch]).max() for batch, logits in outputs]))

    def reference_logits(
        self, rows: list[ParityRow], layout: Layout | None = None, past: Array | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Run reference rows on every unit, and yield each batch's indices and logits. Arguments are as for `error`."""
        words = np.array(self.manifest.parity_cases.words)
        sequences = parity_sequences(rows, words)
        if past is None:
            past = prefix_cache(self.folder, self.manifest, ()).get(())
        else:
            sequences = sequences.drop(past.shape[3] - 1)  # The first slot is a dummy.
        columns = len(words) if "targets" in self.input_names else None  # The top words follow the targets.
        for batch in batches(sequences.input_ids.lengths, layout or self.layout, _CHECK_BATCH_TOKENS):
            inputs = self.inputs(sequences.take(batch), words, 1, past, layout)
            for session in self.sessions.values():
                yield batch, session.run(inputs)[:, :columns]


def long_reference(export: Export, output_head: OutputHead) -> ParityRow:
    """Make a long reference row, with the logits that the CPU gives in fp32. An export stores only short rows."""
    row = long_row(export.manifest)
    cpu = devices.SingleBatchCpu(min(devices.allowed_cores(), _MOST_CHECK_THREADS))
    graph = LoadedGraph(export.folder, export.manifest, cpu, "fp32", output_head)
    _, logits = next(graph.reference_logits([row]))
    return replace(row, logits=logits[0].tolist())


class Engine:
    """An export's graphs on one device, each loaded when it is first asked for.

    The fp32 graph is loaded at once where it is sure to be needed: on a GPU, which it tests, and for an export with no
    error bounds.

    Args:
        export: The model.
        device: Where it runs.
        ending: Which output the graphs have.

    Raises:
        DeviceError: The device cannot run the fp32 graph, or computes it wrongly.
    """

    def __init__(self, export: Export, device: Device, output_head: OutputHead = "words") -> None:
        self.export = export
        self.device = device
        self._output_head = output_head
        self.pasts = prefix_cache(export.folder, export.manifest, ())
        self._loading = threading.Lock()
        self._graphs: dict[Precision, LoadedGraph | None] = {}
        try:
            if device.kind == "cuda" or not export.manifest.int8_errors:
                self.graph("fp32")
        except DeviceError as error:
            if device.kind == "cuda" and (reason := devices.why_unsupported(device.units)):
                raise DeviceError(reason) from error
            raise

    def with_prefix_cache(self, pasts: dict[Prefix, Array]) -> Self:
        """Return a copy that shares the graphs, and uses the keys and values that `prefix_cache` gave."""
        other = copy(self)
        other.pasts = pasts
        return other

    @classmethod
    def open(
        cls, export: Export, device: str = "auto", threads: int | None = None, output_head: OutputHead = "words"
    ) -> Self:
        """Load an export on the device that a user named.

        Args:
            export: The model.
            device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1". With "auto", a GPU that cannot be used
                gives a warning, and the CPU is used.
            threads: The CPU's workers, by default one for each allowed core.
            ending: Which output the graphs have.

        Returns:
            The engine.

        Raises:
            UsageError: The device's name or the number of threads is not valid.
            DeviceError: The device cannot run the model.
        """
        devices.check_device_name(device)
        if threads is not None and threads < 1:
            raise UsageError(f"threads is {threads}; it must be at least 1.")
        load = partial(cls, export, output_head=output_head)
        if export.manifest.model_type == LINEAR:
            from toolkit.backends.linear import Lookup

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

    def graph(self, precision: Precision) -> LoadedGraph | None:
        """Return a precision's graph, loading it on first use, or None where a fast one cannot be trusted here.

        Raises:
            DeviceError: The device cannot run the fp32 graph, or computes it wrongly.
        """
        with self._loading:
            if precision not in self._graphs:
                try:
                    self._graphs[precision] = self._load(precision)
                except DeviceError as error:
                    if precision == "fp32":
                        raise
                    self._graphs[precision] = None
                    log.warning("Using fp32 alone. %s", error)
            return self._graphs[precision]

    @property
    def fastest(self) -> Precision:
        """The fastest precision that can be trusted on this device."""
        return self.device.fast if self.graph(self.device.fast) else "fp32"

    def _load(self, precision: Precision) -> LoadedGraph:
        if not self.export.has(self.device.kind, precision):
            raise DeviceError(f"The export has no {precision} graph: this model's values do not fit in {precision}.")
        self.export.check_unchanged()
        parity_cases = self.export.manifest.parity_cases
        graph = LoadedGraph(self.export.folder, self.export.manifest, self.device, precision, self._output_head)
        note = self._note_of_check(precision)
        if note and os.path.exists(note):  # noqa: PTH110 (Before Python 3.14, `Path.exists` can raise.)
            return graph
        self._check(graph, precision, parity_cases.rows)
        if self.device.kind == "cuda":  # A GPU runs a batch that holds a long row on other attention kernels.
            self._check(graph, precision, [self._long_reference, *parity_cases.rows])
        if note:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return graph

    def _note_of_check(self, precision: Precision) -> Path | None:
        """The file in the cache which says that a large model's graph has passed its check on this kind of CPU."""
        if self.device.kind != "cpu" or self.export.weights < _NOTED_FROM_WEIGHTS:
            return None
        key = digest([self.export.digest, precision, self._output_head, devices.cpu_identity()])
        return cache_folder("checks", key)

    def _check(self, graph: LoadedGraph, precision: Precision, rows: list[ParityRow]) -> None:
        try:
            error = graph.error(rows)
        except MemoryError:
            raise DeviceError(f"{self.device} has too little free memory for the model. Free some.") from None
        tolerance = tolerance_for(self.export.manifest.parity_cases, precision, self._output_head)
        if not error <= tolerance:
            longest = max(len(row.ids) for row in rows)
            raise DeviceError(
                f"On {self.device}, {precision} does not reproduce the model's reference rows: logits are off by "
                f"{error:.3g} on rows of up to {longest} tokens, and {tolerance:.3g} is allowed. "
                "Try another device or ONNX Runtime version."
            )

    @cached_property
    def _long_reference(self) -> ParityRow:
        return long_reference(self.export, self._output_head)


@dataclass(frozen=True)
class _Request:
    """Sequences for one graph, without the cached prefix that they share."""

    graph: LoadedGraph
    sequences: Sequences
    words: Array | None
    top: int
    past: Array | None

    def batches(self, rows: Array, budget: int) -> Iterator[Array]:
        """Split some of the rows into batches."""
        return (rows[batch] for batch in self.graph.batches(self.sequences.take(rows), self.words, self.past, budget))

    def inputs(self, rows: Array) -> dict[str, Array]:
        return self.graph.inputs(self.sequences.take(rows), self.words, self.top, self.past)


@dataclass(frozen=True)
class _Batch:
    """Rows of a request that wait for a worker. The caller lays out their inputs, so that the worker need not."""

    request: _Request
    rows: Array
    budget: int  # that the batch was cut to
    inputs: dict[str, Array]
    future: Future[list[tuple[Array, Array]]]  # the rows and the output of each part that the batch ran in


class OnnxBackend:
    """The threads of one job. Whichever is free takes the waiting batch of lowest rank.

    Args:
        engine: The model, on its device.
        others: Further models on that device, by role. All the models share the threads.
    """

    def __init__(self, engine: Engine, others: Mapping[str, Engine] | None = None) -> None:
        self.engines = {**(others or {}), MAIN: engine}
        self.device = engine.device
        self.window_tokens = engine.device.window_tokens
        units = list(engine.device.units) * engine.device.workers_per_unit
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(len(units), "model", lambda: setattr(self._thread, "unit", units.pop(0)))
        self._waiting: list[tuple[int, int, _Batch]] = []  # a heap, by rank and then by arrival
        self._arrivals = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def with_engines(self, engines: Mapping[str, Engine]) -> Self:
        """Return a backend for other models on this device, by role, which shares the threads."""
        other = copy(self)
        other.engines = dict(engines)
        return other

    def close(self) -> None:
        """Drop the waiting batches, which ends every `run` in progress."""
        with self._lock:
            self._closed = True
            for *_, batch in self._waiting:
                batch.future.cancel()
        self._pool.shutdown()

    def supports(self, precision: Precision, model: str = MAIN) -> bool:
        """See `Backend.supports`."""
        return self.engines[model].graph(precision) is not None

    def run(
        self,
        sequences: Sequences,
        words: Array | None = None,
        top: int = 1,
        *,
        precision: Precision,
        model: str = MAIN,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        """See `Backend.run`. Several threads may call this at once.

        Raises:
            DeviceError: The device failed, or a single row is too large for it.
            CancelledError: The workers were closed meanwhile.
        """
        engine = self.engines[model]
        graph = engine.graph(precision)
        if graph is None:
            raise DeviceError(f"The plan uses {precision}, which {self.device} cannot run. Add --exact.")
        budget = max(unit_budget.tokens for unit_budget in graph.budgets.values())
        submitted = []
        for prefix, members in self._by_prefix(engine, sequences):
            suffixes = sequences.take(members).drop(len(prefix))
            request = _Request(graph, suffixes, words, top, engine.pasts.get(prefix))
            for rows in request.batches(np.arange(len(members)), budget):
                batch = _Batch(request, rows, budget, request.inputs(rows), Future())
                self._submit(rank, batch)
                submitted.append((members, batch.future))

        pick_counts = (sequences.output_positions >= 0).sum(axis=1)
        first_picks = np.cumsum(pick_counts) - pick_counts
        outputs = np.empty(0, np.float32)
        for members, future in submitted:
            for part, output in future.result():
                rows = members[part]
                if not outputs.size:
                    outputs = np.empty((pick_counts.sum(), output.shape[1]), np.float32)
                outputs[concatenated_ranges(first_picks[rows], pick_counts[rows])] = output
                if on_batch:
                    on_batch(len(rows) / len(sequences))
        return outputs

    def _by_prefix(self, engine: Engine, sequences: Sequences) -> Iterator[tuple[Prefix, Array]]:
        """Group rows by the longest cached prefix that they begin with. No group is empty."""
        rows = np.arange(len(sequences))
        for prefix in sorted(filter(None, engine.pasts), key=len, reverse=True):
            matches = sequences.take(rows).begin_with(prefix)
            if matches.any():
                yield prefix, rows[matches]
                rows = rows[~matches]
        if len(rows):
            yield (), rows

    def _submit(self, rank: int, batch: _Batch) -> None:
        with self._lock:
            if self._closed:
                raise CancelledError
            self._pool.submit(self._run_next)
            heapq.heappush(self._waiting, (rank, next(self._arrivals), batch))

    def _run_next(self) -> None:
        with self._lock:
            *_, batch = heapq.heappop(self._waiting)
        if batch.future.set_running_or_notify_cancel():
            try:
                batch.future.set_result(list(self._run_in_parts(batch, self._thread.unit)))
            except Exception as error:
                batch.future.set_exception(error)

    def _run_in_parts(self, batch: _Batch, unit: int) -> Iterator[tuple[Array, Array]]:
        """Run a batch whole where the unit's budget allows, and else in parts. Yields each part's rows and output."""
        request = batch.request
        session = request.graph.sessions[unit]
        budget = request.graph.budgets[unit]
        remaining = batch.rows
        while len(remaining):
            limit = min(budget.tokens, batch.budget)
            whole = limit == batch.budget and remaining is batch.rows
            rows = remaining if whole else next(request.batches(remaining, limit))
            try:
                output = session.run(batch.inputs if whole else request.inputs(rows))
            except MemoryError:
                length = request.sequences.input_ids.lengths[rows[0]]
                if len(rows) == 1 and limit <= length:
                    raise DeviceError(
                        f"Out of memory on {self.device} with one row of {length} tokens. "
                        "Free some memory, or lower `max_tokens` in the task."
                    ) from None
                budget.record_failure(limit)
                continue
            budget.record_success()
            yield rows, output
            remaining = remaining[:0] if whole else remaining[~np.isin(remaining, rows)]
