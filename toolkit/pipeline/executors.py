"""Where shards run, and the one loop that takes their results in order and audits them.

Threads in this process are the usual executor. `workers.py` has processes, and `cluster.py` has Ray.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

from toolkit.backends.devices import Cuda, Device
from toolkit.corpus.inputs import in_groups
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.predictor import Texts
from toolkit.pipeline.shard import Shard
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.tiers import AuditedRow, AuditState

log = logging.getLogger(__name__)

MOST_SHARD_BYTES = 16_000_000
_MOST_PENDING_BYTES = 24_000_000  # for each worker. Where single rows fill a shard, fewer shards are under way.
PROCESSES_FROM_BYTES = 8_000_000  # A smaller corpus does not repay the start of a process.
_MOST_WEIGHTS_TO_COPY = 500_000_000  # One interpreter feeds every GPU with a larger model, whose copies cost memory.


class Executor(Protocol):
    """Runs functions on workers, each of which has the tasks' predictors."""

    group: PredictorGroup  # the driver's, whose models run wherever the workers' do
    workers: int
    in_process: bool  # Then a shard reports its progress as it goes.
    slots: int  # how many shards to keep under way
    shard_tokens: int
    description: str

    def submit(self, function: Callable[..., Any], *arguments: object, advance: Advance = no_progress) -> Future[Any]:
        """Call `function(group, *arguments)` on a worker. A worker in this process also passes it `advance`."""

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        """Work like the built-in `map`, for a function that needs no model."""


class ThreadExecutor:
    """Keeps three shards under way in this process. One is tokenised or written while the model runs the others."""

    workers = 1
    in_process = True
    slots = 3

    def __init__(self, group: PredictorGroup, pool: ThreadPoolExecutor) -> None:
        self.group = group
        self.shard_tokens = group.device.window_tokens
        self.description = str(group.device)
        self._pool = pool

    def submit(self, function: Callable[..., Any], *arguments: object, advance: Advance = no_progress) -> Future[Any]:
        """See `Executor.submit`."""
        return self._pool.submit(function, self.group, *arguments, advance)

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterable[Any]:
        """Call the function in this thread. Reading and writing hold the interpreter's lock, so more would not help."""
        return map(function, *iterables)


@contextmanager
def thread_executor(group: PredictorGroup) -> Iterator[Executor]:
    """Yield an executor in this process."""
    pool = ThreadPoolExecutor(ThreadExecutor.slots, "shard")
    try:
        with group.running() as running:
            yield ThreadExecutor(running, pool)
    finally:  # The backend has closed by now, which wakes the threads that wait for it if the job ends early.
        pool.shutdown(cancel_futures=True)


def worker_devices(group: PredictorGroup) -> list[Device]:
    """Return a device for each interpreter that it takes to keep this machine's processors busy."""
    device = group.device
    if isinstance(device, Cuda):
        if group.weights > _MOST_WEIGHTS_TO_COPY:
            return [device]
        return [replace(device, units=(unit,)) for unit in device.units]
    count = math.ceil(device.threads / group.threads_per_interpreter)
    return [device.with_threads(len(range(first, device.threads, count))) for first in range(count)]


def open_executor(group: PredictorGroup, input_bytes: int) -> AbstractContextManager[Executor]:
    """Choose Ray if it was asked for, processes where one interpreter would be the limit, and threads otherwise."""
    if group.config.ray is not None:
        from toolkit.pipeline.cluster import ray_executor

        return ray_executor(group, group.config.ray)
    devices = worker_devices(group)
    if len(devices) > 1 and input_bytes >= PROCESSES_FROM_BYTES:
        from toolkit.pipeline.workers import process_executor

        return process_executor(group, devices)
    return thread_executor(group)


def held_shards[AnyRow](
    group: PredictorGroup,
    rows: Iterable[AnyRow],
    start: int,
    shard_tokens: float,
    texts_and_size: Callable[[AnyRow], tuple[Sequence[Texts], int]],
) -> Iterator[Shard]:
    """Cut rows that only the driver can read into shards, by their work and bytes. The first row is number `start`."""

    def share_of_shard(row: AnyRow) -> float:
        texts, size = texts_and_size(row)
        return max(group.row_tokens(texts) / shard_tokens, size / MOST_SHARD_BYTES)

    for held in filter(None, in_groups(rows, share_of_shard, 1)):
        yield Shard(start, start + len(held), held=held)
        start += len(held)


class _Audited(Protocol):
    @property
    def audited(self) -> list[list[AuditedRow]]: ...  # for each task


def _review(
    states: Sequence[AuditState], audited: Sequence[list[AuditedRow]], error_budgets: Sequence[float]
) -> tuple[list[AuditState], int | None]:
    """Review each task's audited rows up to the first row that changes any task's plan. See `AuditState.review`."""
    reviews = list(map(AuditState.review, states, audited, error_budgets))
    changed_after = min((after for _, after in reviews if after is not None), default=None)
    if changed_after is not None:
        until_change = [[row for row in rows if row.position < changed_after] for rows in audited]
        reviews = list(map(AuditState.review, states, until_change, error_budgets))
    return [state for state, _ in reviews], changed_after


def audited_in_order[Result: _Audited](
    executor: Executor,
    function: Callable[..., Result],
    shards: Iterator[Shard],
    states: Sequence[AuditState],
    advance: Advance = no_progress,
    on_redo: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Shard, Result, Sequence[AuditState]]]:
    """Run shards, and yield each with its result and the audits' states after it, in order.

    Where an audit changes a plan, the new plan holds from the very next row, and the shards under way are run again.
    So the answers depend neither on the shards' bounds nor on the number of workers.

    Args:
        executor: The workers.
        function: Takes a worker's predictors, their plans and a shard.
        shards: Consecutive shards.
        states: Each task's plan and its audit before the first shard.
        advance: Hears of finished rows.
        on_redo: Called when nothing is running and every result not yet yielded is to be thrown away.
    """
    submit = partial(executor.submit, function, advance=advance)
    members = zip(executor.group.predictors, states, strict=True)
    error_budgets = [predictor.cascade(state.plan).error_budget for predictor, state in members]
    pending: deque[tuple[Shard, Future[Result]]] = deque()
    while True:
        plans = [state.plan for state in states]
        # A finished result goes out first, since a pipe's next rows may be slow to come.
        while len(pending) < executor.slots and not (len(pending) > 1 and pending[0][1].done()):
            if sum(shard.weight for shard, _ in pending) > _MOST_PENDING_BYTES * executor.workers:
                break
            if (shard := next(shards, None)) is None:
                break
            pending.append((shard, submit(plans, shard)))
        if not pending:
            return
        shard, future = pending.popleft()
        result = future.result()
        states, changed_after = _review(states, result.audited, error_budgets)
        if changed_after is not None:
            if any(state.plan.tightened > plan.tightened for state, plan in zip(states, plans, strict=True)):
                fast = executor.group.device.fast
                log.warning("%s differs from fp32 too often on this corpus: going on with a stricter plan.", fast)
            # The shard's part holds rows past the change, so its first rows are run again too, under the old plans.
            wait([future for _, future in pending if not future.cancel()])
            on_redo()
            shard, rest = shard.split(changed_after)
            result = submit(plans, shard).result()
            again = [rest, *(later for later, _ in pending)]
            shards = chain([later for later in again if later.start < later.stop], shards)
            pending.clear()
        if not executor.in_process:
            advance(shard.stop - shard.start)
        yield shard, result, states
