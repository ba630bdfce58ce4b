"""Threads that share out batches among a device's units."""

import heapq
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from toolkit.runtime.devices import DeviceError
from toolkit.runtime.engine import Engine, Loaded, Prefix
from toolkit.runtime.export import Precision
from toolkit.tokens import Array, Sequences, count_up

log = logging.getLogger(__name__)


class Workers:
    """The threads of one job. Whichever is free takes the waiting batch of lowest rank."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.window_tokens = engine, engine.device.window_tokens
        units = list(engine.device.units) * engine.device.workers_per_unit
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(len(units), "model", lambda: setattr(self._own, "unit", units.pop(0)))
        self._waiting: list[tuple[int, int, Loaded, dict[str, Array], Future[Array]]] = []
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
        words: Array | None = None,
        top: int = 1,
        *,
        precision: Precision,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        """The graph's line for each pick, in order. `on_batch` hears what share of the sequences a batch held."""
        graph = self.engine.graph(precision)
        assert graph is not None
        counts = (sequences.picks >= 0).sum(axis=1)
        firsts, lines = np.cumsum(counts) - counts, np.empty(0, np.float32)
        todo = np.arange(len(sequences))
        while len(todo):
            budget, too_big, jobs = graph.budget, [todo[:0]], []
            for prefix, rows in self._by_prefix(sequences, todo):
                rest, past = sequences.take(rows).drop(len(prefix)), self.engine.pasts.get(prefix)
                for batch in graph.batches(rest.ids.lengths, budget):
                    jobs.append(
                        (rows[batch], self._submit(rank, graph, graph.inputs(rest.take(batch), words, top, past)))
                    )
            for rows, future in jobs:
                try:
                    found = future.result()
                except MemoryError:
                    self._halve(graph, budget, sequences.ids.lengths[rows])
                    too_big.append(rows)
                    continue
                if not lines.size:
                    lines = np.empty((counts.sum(), found.shape[1]), np.float32)
                lines[count_up(firsts[rows], counts[rows])] = found
                if on_batch:
                    on_batch(len(rows) / len(sequences))
            todo = np.concatenate(too_big)
        return lines

    def _by_prefix(self, sequences: Sequences, rows: Array) -> Iterator[tuple[Prefix, Array]]:
        """Group rows by the longest known prefix that they begin with."""
        for prefix in sorted(filter(None, self.engine.pasts), key=len, reverse=True):
            matches = sequences.take(rows).begin_with(prefix)
            if matches.any():
                yield prefix, rows[matches]
                rows = rows[~matches]
        yield (), rows

    def _halve(self, graph: Loaded, budget: int, lengths: Array) -> None:
        if len(lengths) == 1 and budget < lengths[0]:
            raise DeviceError(
                f"Out of memory on {self.engine.device} with one row of {lengths[0]} tokens. "
                "Free some memory, or lower `max_tokens` in the task."
            )
        with self._lock:
            if graph.budget == budget:
                graph.budget = max(budget // 2, 1)
                log.info("Out of memory: going on with batches of %d tokens.", graph.budget)

    def _submit(self, rank: int, graph: Loaded, inputs: dict[str, Array]) -> Future[Array]:
        future: Future[Array] = Future()
        with self._lock:
            if self._closed:
                raise CancelledError
            self._pool.submit(self._run_next)
            heapq.heappush(self._waiting, (rank, next(self._arrivals), graph, inputs, future))
        return future

    def _run_next(self) -> None:
        with self._lock:
            *_, graph, inputs, future = heapq.heappop(self._waiting)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(graph.sessions[self._own.unit].run(inputs))
            except Exception as error:
                future.set_exception(error)
