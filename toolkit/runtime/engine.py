"""Run an export on a device: sessions that are checked before use, and workers that share out the batches."""

import heapq
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from toolkit.errors import UsageError
from toolkit.runtime import devices
from toolkit.runtime.batching import batches, graph_inputs
from toolkit.runtime.devices import Device, DeviceError, Session
from toolkit.runtime.export import Export, Precision, Reference, graph_name
from toolkit.tokens import Array, Ragged, Sequences

log = logging.getLogger(__name__)


def reference_sequences(rows: list[Reference]) -> Sequences:
    ids = Ragged.from_lists([row.ids for row in rows])
    return Sequences(ids, np.array([row.second for row in rows]), np.array([row.pick for row in rows]))


class Engine:
    """An export on a device. Each precision is loaded when first needed, and must reproduce the reference rows."""

    def __init__(self, export: Export, device: Device) -> None:
        self.export = export
        self.device = device
        self.layout = device.layout(export.manifest)
        self.budgets: dict[Precision, int] = {"fp32": device.batch_tokens, device.fast: device.batch_tokens}
        self._sessions: dict[Precision, dict[int, Session] | None] = {"fp32": self._load("fp32")}
        self._loading = threading.Lock()

    @classmethod
    def open(cls, export: Export, device: str = "auto", threads: int | None = None) -> Self:
        """Load an export on the device that a user named."""
        devices.check_device_name(device)
        if threads is not None and threads < 1:
            raise UsageError(f"threads is {threads}; it must be at least 1.")
        if device.startswith("cuda"):
            return cls(export, devices.gpus_named(device))
        if device == "auto":
            try:
                if devices.visible_gpus():
                    return cls(export, devices.gpus_named("cuda"))
            except DeviceError as error:
                log.warning("Using the CPU, because the GPU cannot be used. %s", error)
        return cls(export, devices.Cpu(threads or devices.allowed_cores()))

    def sessions(self, precision: Precision) -> dict[int, Session] | None:
        """A session for each unit, or None where a fast precision cannot be trusted here."""
        with self._loading:
            if precision not in self._sessions:
                self._sessions[precision] = None
                try:
                    self._sessions[precision] = self._load(precision)
                except DeviceError as error:
                    log.warning("Using fp32 alone. %s", error)
            return self._sessions[precision]

    def _load(self, precision: Precision) -> dict[int, Session]:
        if not self.export.has(self.device.kind, precision):
            raise DeviceError(f"The export has no {precision} graph: this model's values do not fit in {precision}.")
        graph = self.export.folder / graph_name(self.device.kind, precision)
        sessions = {unit: self.device.open(graph, unit) for unit in self.device.units}
        tolerance = getattr(self.export.manifest.replay, "exact_tolerance" if precision == "fp32" else "fast_tolerance")
        for session in sessions.values():
            error = self._replay(session)
            if not error <= tolerance:
                raise DeviceError(
                    f"On {self.device}, {precision} does not reproduce the model's reference rows: logits are off by "
                    f"{error:.3g}, and {tolerance:.3g} is allowed. Try another device or ONNX Runtime version."
                )
        return sessions

    def _replay(self, session: Session) -> float:
        replay = self.export.manifest.replay
        sequences, expected = reference_sequences(replay.rows), np.array([row.logits for row in replay.rows])
        errors = [
            np.abs(session.run(self.inputs(sequences.take(rows), np.array(replay.words), session)) - expected[rows])
            for rows in batches(sequences.ids.lengths, self.layout, self.device.batch_tokens)
        ]
        return float(np.concatenate(errors).max())

    def inputs(self, batch: Sequences, words: Array | None, session: Session) -> dict[str, Array]:
        inputs = graph_inputs(batch, self.layout, self.export.manifest.max_tokens, session.input_names)
        if "words" in session.input_names:
            inputs["words"] = np.asarray(words, np.int32)
        return inputs


class Workers:
    """The threads of one job. Whichever is free takes the waiting batch of lowest rank."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        units = list(engine.device.units) * engine.device.workers_per_unit
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(len(units), "model", lambda: setattr(self._own, "unit", units.pop(0)))
        self._waiting: list[tuple[int, int, dict[int, Session], dict[str, Array], Future[Array]]] = []
        self._arrivals = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the waiting batches, which ends every `run` in progress."""
        with self._lock:
            self._closed = True
            for *_, future in self._waiting:
                future.cancel()
        self._pool.shutdown()

    def run(
        self,
        sequences: Sequences,
        words: Array | None,
        *,
        precision: Precision,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        """Logits at each sequence's pick, for the given words or else the model's classes.

        `on_batch` hears what share of the sequences each finished batch held.
        """
        engine = self.engine
        sessions = engine.sessions(precision)
        assert sessions is not None
        any_session = next(iter(sessions.values()))
        logits = np.empty((len(sequences), len(engine.export.manifest.classes if words is None else words)))
        todo = np.arange(len(sequences))
        # Only the fp16 kernel skips padding. Packed fp32 attention pads inside, so its rows must be of similar length.
        grouping = "padded" if (engine.layout, precision) == ("packed", "fp32") else engine.layout
        while len(todo):
            budget, too_big = engine.budgets[precision], [todo[:0]]
            groups = [todo[rows] for rows in batches(sequences.ids.lengths[todo], grouping, budget)]
            futures = [
                self._submit(rank, sessions, engine.inputs(sequences.take(rows), words, any_session)) for rows in groups
            ]
            for rows, future in zip(groups, futures, strict=True):
                try:
                    logits[rows] = future.result()
                except MemoryError:
                    self._halve(precision, budget, sequences.ids.lengths[rows])
                    too_big.append(rows)
                else:
                    if on_batch:
                        on_batch(len(rows) / len(sequences))
            todo = np.concatenate(too_big)
        return logits

    def _halve(self, precision: Precision, budget: int, lengths: Array) -> None:
        if budget < lengths.min():
            raise DeviceError(
                f"Out of memory on {self.engine.device} with one row of {lengths.max()} tokens. "
                "Free some memory, or lower `max_tokens` in the task."
            )
        with self._lock:
            if self.engine.budgets[precision] == budget:
                self.engine.budgets[precision] = max(budget // 2, 1)
                log.info("Out of memory: going on with %s batches of %d tokens.", precision, budget // 2)

    def _submit(self, rank: int, sessions: dict[int, Session], inputs: dict[str, Array]) -> Future[Array]:
        future: Future[Array] = Future()
        with self._lock:
            if self._closed:
                raise CancelledError
            self._pool.submit(self._run_next)
            heapq.heappush(self._waiting, (rank, next(self._arrivals), sessions, inputs, future))
        return future

    def _run_next(self) -> None:
        with self._lock:
            *_, sessions, inputs, future = heapq.heappop(self._waiting)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(sessions[self._own.unit].run(inputs))
            except Exception as error:
                future.set_exception(error)
