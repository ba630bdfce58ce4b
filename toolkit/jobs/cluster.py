"""Label on a Ray cluster.

The driver cuts the rows into shards, and writes the finished ones in order through the usual checkpoint. Workers write
nothing, so a shard that runs twice does no harm, and a run can be resumed with or without the cluster.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import ray

from toolkit.corpus.rows import Row, in_groups
from toolkit.errors import ToolkitError
from toolkit.jobs.model import Model
from toolkit.jobs.parts import Advance, Crew, Part, Work
from toolkit.jobs.ray_pool import CALLS, Call, Load, Pool, Seat, files_in, seats_for
from toolkit.jobs.ray_setup import connection
from toolkit.jobs.stream import WINDOW_BYTES, Item, audit_rows, stricter, work_of
from toolkit.runtime.devices import Cpu, Cuda
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import Precision
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.storage import digest
from toolkit.tokens import Array, Sequences

_HELD = 2 * CALLS  # shards for each worker, counting those that wait for an earlier one
_FEWEST_ROWS = 32


class _RemoteWorkers(Workers):
    """Lets a cascade on the driver run its sequences on the cluster, which is how a student is taught and tested."""

    def __init__(self, engine: Engine, pool: Pool, calls: int, shard_tokens: int) -> None:
        super().__init__(engine)
        self.window_tokens, self._cluster, self._calls = calls * shard_tokens // 4, pool, calls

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
        pool, lines = self._cluster, []
        parts = np.array_split(np.arange(len(sequences)), min(self._calls, len(sequences)))
        for call in [pool.submit("run", sequences.take(part).compact(), words, top, precision) for part in parts]:
            lines.append(pool.result(call))
            if on_batch:
                on_batch(1 / len(parts))
        return np.concatenate(lines)


class _Cluster:
    def __init__(self, model: Model, seats: list[Seat], pool: Pool) -> None:
        self._model, self._seats, self._pool = model, seats, pool
        on_gpus = seats[0].device == "cuda"
        units = f"{len(seats)} GPUs" if on_gpus else f"{sum(seat.threads for seat in seats)} cores"
        self.device = f"Ray ({len(seats)} worker{'s' * (len(seats) > 1)} on {units})"
        # A shard is a window, since fewer rows would fill the batches less well.
        self._shard_tokens = (Cuda((0,)) if on_gpus else Cpu(seats[-1].threads)).window_tokens

    def cascade(self, sample: list[Item], advance: Advance, plan: Plan | None, why_exact: str = "") -> Cascade:
        fitting = self._pool.submit("fit", [Item(None, item.values, item.size) for item in sample], plan, why_exact)
        workers = _RemoteWorkers(self._model.engine, self._pool, CALLS * len(self._seats), self._shard_tokens)
        return Cascade(self._model.method, self._pool.result(fitting), workers)

    def _shards(self, work: Work, thrift: float) -> Iterator[list[Row]]:
        """They shrink towards the end, so that the workers finish together."""
        method, left = self._model.method, work.total
        row_tokens = np.mean([work_of(item, method) for item in work.sample] or [1]) * method.scorer.cost
        size = most = int(self._shard_tokens * thrift / row_tokens) + 1
        while True:
            if left is not None:
                size = min(most, max(left // (CALLS * len(self._seats)), _FEWEST_ROWS))
            rows = next(in_groups(itertools.islice(work.rows, size), lambda row: len(row.raw), WINDOW_BYTES))
            if not rows:
                return
            left = None if left is None else left - len(rows)
            yield rows

    def label(self, work: Work, cascade: Cascade, audit: Audit, advance: Advance) -> Iterator[Part]:
        """As on one machine, a plan that fails its audit is replaced from the very next row."""
        pool, shards, pending = self._pool, self._shards(work, cascade.thrift), deque[Call]()
        plan, shortcut = cascade.plan, work.shortcut and ray.put(files_in(work.shortcut))

        def start(rows: list[Row]) -> Call:
            return pool.submit("label", rows, work.layout, plan, shortcut)

        def start_again(groups: list[list[Row]]) -> deque[Call]:
            pool.waiting.clear()
            return deque(map(start, groups))

        while True:
            pending.extend(map(start, itertools.islice(shards, max(_HELD * len(self._seats) - len(pending), 0))))
            if not pending:
                return
            call = pending.popleft()
            rows, (part, differences) = call.arguments[0], pool.result(call)
            after, kept = audit_rows(audit, differences, cascade.allowance)
            if kept is not None and kept < len(rows):
                pending = start_again([rows[:kept], rows[kept:], *(later.arguments[0] for later in pending)])
                continue
            audit = after
            if kept is not None:
                plan, audit = stricter(plan), Audit()
                pending = start_again([later.arguments[0] for later in pending])
            advance(len(rows))
            yield part._replace(rows=rows, plan=plan, audit=audit)


@contextmanager
def cluster(address: str, device: str, threads: int | None, load: Load, model: Model) -> Iterator[Crew]:
    with connection(address):
        if not (seats := seats_for(device, threads)):
            lacking = "GPU" if device == "cuda" else f"node with {threads or 1} CPUs"
            raise ToolkitError(f"The Ray cluster has no {lacking}. Check `ray status`, --device and --threads.")
        pool = Pool(seats, load, digest(model.identity))
        try:
            yield _Cluster(model, seats, pool)
        finally:
            pool.close()
