"""Where shards run, and the one loop that takes their results in order and audits them.

Threads in this process are the usual executor. `workers.py` has processes, and `cluster.py` has Ray.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

from toolkit.backends.devices import Cuda, Device
from toolkit.corpus.inputs import in_groups
from toolkit.pipeline.predictor import Predictor, Texts
from toolkit.pipeline.shard import Shard
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.tiers import AuditedRow, AuditState

log = logging.getLogger(__name__)

MOST_SHARD_BYTES = 16_000_000
_MOST_PENDING_BYTES = 24_000_000  # for each worker. Where single rows fill a shard, fewer shards are under way.
PROCESSES_FROM_BYTES = 8_000_000  # A smaller corpus does not repay the start of a process.
_MOST_WEIGHTS_TO_COPY = 500_000_000  # One interpreter feeds every GPU with a larger model, whose copies cost memory.


class Executor(Protocol):
    """Runs functions on workers, each of which has a predictor."""

    predictor: Predictor  # the driver's, whose models run wherever the workers' do
    workers: int
    in_process: bool  # Then a shard reports its progress as it goes.
    slots: int  # how many shards to keep under way
    shard_tokens: int
    description: str

    def submit(self, function: Callable[..., Any], *arguments: object, advance: Advance = no_progress) -> Future[Any]:
        """Call `function(predictor, *arguments)` on a worker. A worker in this process also passes it `advance`."""

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        """Work like the built-in `map`, for a function that needs no model."""


class ThreadExecutor:
    """Keeps three shards under way in this process. One is tokenised or written while the model runs the others."""

    workers = 1
    in_process = True
    slots = 3

    def __init__(self, predictor: Predictor, pool: ThreadPoolExecutor) -> None:
        self.predictor = predictor
        self.shard_tokens = predictor.device.window_tokens
        self.description = str(predictor.device)
        self._pool = pool

    def submit(self, function: Callable[..., Any], *arguments: object, advance: Advance = no_progress) -> Future[Any]:
        """See `Executor.submit`."""
        return self._pool.submit(function, self.predictor, *arguments, advance)

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        """Call the function in this thread. Reading and writing hold the interpreter's lock, so more would not help."""
        return map(function, *iterables)


@contextmanager
def thread_executor(predictor: Predictor) -> Iterator[Executor]:
    """Yield an executor in this process."""
    pool = ThreadPoolExecutor(ThreadExecutor.slots, "shard")
    try:
        with predictor.running() as running:
            yield ThreadExecutor(running, pool)
    finally:  # The backend has closed by now, which wakes the threads that wait for it if the job ends early.
        pool.shutdown(cancel_futures=True)


def worker_devices(predictor: Predictor) -> list[Device]:
    """Return a device for each interpreter that it takes to keep this machine's processors busy."""
    device = predictor.device
    if isinstance(device, Cuda):
        if predictor.assets.export.weights > _MOST_WEIGHTS_TO_COPY:
            return [device]
        return [replace(device, units=(unit,)) for unit in device.units]
    count = math.ceil(device.threads / predictor.threads_per_interpreter)
    return [device.with_threads(len(range(first, device.threads, count))) for first in range(count)]


def open_executor(predictor: Predictor, input_bytes: int) -> AbstractContextManager[Executor]:
    """Choose Ray if it was asked for, processes where one interpreter would be the limit, and threads otherwise."""
    if predictor.config.ray is not None:
        from toolkit.pipeline.cluster import ray_executor

        return ray_executor(predictor, predictor.config.ray)
    devices = worker_devices(predictor)
    if len(devices) > 1 and input_bytes >= PROCESSES_FROM_BYTES:
        from toolkit.pipeline.workers import process_executor

        return process_executor(predictor, devices)
    return thread_executor(predictor)


def held_shards[AnyRow](
    predictor: Predictor,
    rows: Iterable[AnyRow],
    start: int,
    shard_tokens: float,
    texts_and_size: Callable[[AnyRow], tuple[Texts, int]],
) -> Iterator[Shard]:
    """Cut rows that only the driver can read into shards, by their work and bytes. The first row is number `start`."""

    def share_of_shard(row: AnyRow) -> float:
        texts, size = texts_and_size(row)
        return max(predictor.row_tokens(texts) / shard_tokens, size / MOST_SHARD_BYTES)

    for group in filter(None, in_groups(rows, share_of_shard, 1)):
        yield Shard(start, start + len(group), held=group)
        start += len(group)


class _Audited(Protocol):
    @property
    def audited(self) -> list[AuditedRow]: ...


def audited_in_order[Result: _Audited](
    executor: Executor,
    function: Callable[..., Result],
    shards: Iterator[Shard],
    state: AuditState,
    advance: Advance = no_progress,
    on_redo: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Shard, Result, AuditState]]:
    """Run shards, and yield each with its result and the audit's state after it, in order.

    Where the audit changes the plan, the new plan holds from the very next row, and the shards under way are run again.
    So the answers depend neither on the shards' bounds nor on the number of workers.

    Args:
        executor: The workers.
        function: Takes a worker's predictor, a plan and a shard.
        shards: Consecutive shards.
        state: The plan and its audit before the first shard.
        advance: Hears of finished rows.
        on_redo: Called when nothing is running and every result not yet yielded is to be thrown away.
    """
    submit = partial(executor.submit, function, advance=advance)
    error_budget = executor.predictor.cascade(state.plan).error_budget
    pending: deque[tuple[Shard, Future[Result]]] = deque()
    while True:
        # A finished result goes out first, since a pipe's next rows may be slow to come.
        while len(pending) < executor.slots and not (len(pending) > 1 and pending[0][1].done()):
            if sum(shard.weight for shard, _ in pending) > _MOST_PENDING_BYTES * executor.workers:
                break
            if (shard := next(shards, None)) is None:
                break
            pending.append((shard, submit(state.plan, shard)))
        if not pending:
            return
        shard, future = pending.popleft()
        result = future.result()
        plan = state.plan
        state, changed_after = state.review(result.audited, error_budget)
        if changed_after is not None:
            if state.plan.tightened > plan.tightened:
                log.warning(
                    "%s differs from fp32 too often on this corpus: going on with a stricter plan.", plan.precision
                )
            # The shard's part holds rows past the change, so its first rows are run again too, under the old plan.
            wait([future for _, future in pending if not future.cancel()])
            on_redo()
            shard, rest = shard.split(changed_after)
            result = submit(plan, shard).result()
            again = [rest, *(later for later, _ in pending)]
            shards = chain([later for later in again if later.start < later.stop], shards)
            pending.clear()
        if not executor.in_process:
            advance(shard.stop - shard.start)
        yield shard, result, state
