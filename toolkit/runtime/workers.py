"""Threads that share out batches among a device's units."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.runtime.backend import MAIN
from toolkit.runtime.devices import DeviceError
from toolkit.runtime.engine import Engine, Loaded, Prefix
from toolkit.runtime.export import Precision
from toolkit.tokens import Array, Sequences, count_up


@dataclass(frozen=True)
class _Request:
    """Sequences for one graph, without the cached prefix that they share."""

    graph: Loaded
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


class Workers:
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

    def close(self) -> None:
        """Drop the waiting batches, which ends every `run` in progress."""
        with self._lock:
            self._closed = True
            for *_, batch in self._waiting:
                batch.future.cancel()
        self._pool.shutdown()

    def supports(self, precision: Precision) -> bool:
        """See `Backend.supports`."""
        return self.engines[MAIN].graph(precision) is not None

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

        pick_counts = (sequences.picks >= 0).sum(axis=1)
        first_picks = np.cumsum(pick_counts) - pick_counts
        outputs = np.empty(0, np.float32)
        for members, future in submitted:
            for part, output in future.result():
                rows = members[part]
                if not outputs.size:
                    outputs = np.empty((pick_counts.sum(), output.shape[1]), np.float32)
                outputs[count_up(first_picks[rows], pick_counts[rows])] = output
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
                length = request.sequences.ids.lengths[rows[0]]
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
