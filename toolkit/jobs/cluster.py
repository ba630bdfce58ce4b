"""Label on a Ray cluster.

The driver cuts the rows into shards, and writes the finished ones in order through the usual checkpoint. Workers write
nothing, so a shard that runs twice does no harm, and a run can be resumed with or without the cluster.
"""

import itertools
import logging
import math
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from toolkit.corpus.rows import Row, in_groups
from toolkit.errors import ToolkitError
from toolkit.jobs.model import Model, no_progress
from toolkit.jobs.parts import Advance, Crew, Layout, Part, Work
from toolkit.jobs.ray_setup import connection
from toolkit.jobs.stream import WINDOW_BYTES, Item, Scored, audit_rows, predictions_of, stricter, work_of
from toolkit.runtime.devices import Cpu, Cuda
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import Precision
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.storage import digest
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # A worker's Python side can feed about this many.
_CALLS = 2  # under way on each worker, so that it tokenises one shard while the other is in the model
_HELD = 2 * _CALLS  # shards for each worker, counting those that wait for an earlier one
_FEWEST_ROWS = 32
_LIVES = 3

Load = Callable[[str, int | None], Model]  # from a device's name and a number of threads
Files = dict[str, Array]  # a folder's, as bytes in arrays, which Ray shares without copying


def _files_in(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in folder.rglob("*.*")}


class _Worker:
    def __init__(self) -> None:
        self._ranks, self._lock, self._scratch = itertools.count(), threading.Lock(), tempfile.TemporaryDirectory()
        self._cascade: Cascade | None = None

    def load(self, load: Load, device: str, threads: int, identity: str) -> None:
        self._model = load(device, threads)
        if digest(self._model.identity) != identity:
            raise ToolkitError("Its model or task differs from the driver's. Install the same release on every node.")
        self._workers = Workers(self._model.engine)

    def fit(self, sample: list[Item], plan: Plan | None, why_exact: str) -> Plan:
        self._cascade = self._model.cascade(self._workers, sample, plan, no_progress, why_exact)
        return self._cascade.plan

    def _check(self, precision: Precision) -> None:
        if not self._model.engine.graph(precision):
            raise ToolkitError(f"The plan uses {precision}, which it cannot run. Add --exact.")

    def run(self, sequences: Sequences, words: Array | None, top: int, precision: Precision) -> Array:
        self._check(precision)
        return self._workers.run(sequences, words, top, precision=precision)

    def _following(self, plan: Plan, shortcut: Files | None) -> Cascade:
        with self._lock:
            cascade, agreement = self._cascade, self._model.agreement
            if cascade is None or (shortcut and not cascade.names_tiers):
                cascade = Cascade(self._model.method, plan, self._workers)
                if shortcut and agreement:
                    for name, content in shortcut.items():
                        (path := Path(self._scratch.name, name)).parent.mkdir(parents=True, exist_ok=True)
                        content.tofile(path)
                    cascade = agreement.following(Path(self._scratch.name), cascade)
            self._check(plan.precision)
            self._cascade = cascade if cascade.plan == plan else cascade.under(plan)
            return self._cascade

    def label(self, rows: list[Row], layout: Layout, plan: Plan, shortcut: Files | None) -> tuple[Part, Array]:
        """The part, without its rows, and each row's difference in the audit."""
        cascade, items = self._following(plan, shortcut), list(map(layout.item, rows))
        records = cascade.score([item.values for item in items], next(self._ranks), no_progress)
        scored = Scored(items, predictions_of(cascade, items, records), records, cascade.fast, plan, Audit())
        return layout.part(scored)._replace(rows=[]), records["audit"].copy()


class _Seat(NamedTuple):
    """What Ray sets aside for one worker."""

    device: str
    threads: int


def _seats(device: str, threads: int | None) -> list[_Seat]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if device == "cuda" or (device == "auto" and gpus):
        return [_Seat("cuda", 1)] * gpus
    seats = []
    for cores in filter(None, (int(node.get("CPU", 0)) for node in nodes)):
        each = threads or cores // math.ceil(cores / _MOST_THREADS)
        seats += [_Seat("cpu", each)] * (cores // each)
    return sorted(seats, reverse=True)


@dataclass(eq=False)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    result: Any = None


class _Pool:
    """Gives calls to whichever worker has room. A lost worker is asked for anew, and its calls go to the others."""

    def __init__(self, seats: list[_Seat], load: Load, identity: str) -> None:
        self._load, self._identity, self._most_losses = load, identity, _LIVES * len(seats)
        self._seats: dict[Any, _Seat] = {}
        self._free: deque[Any] = deque()  # each worker, once for every call that it has room for
        self._running: dict[Any, tuple[Any, _Call | None]] = {}
        self._losses = 0  # since a call was last answered
        self.waiting: deque[_Call] = deque()
        for seat in seats:
            self._hire(seat)

    def _hire(self, seat: _Seat) -> None:
        needs = {"num_cpus": seat.threads, "num_gpus": int(seat.device == "cuda"), "max_concurrency": _CALLS}
        actor: Any = ray.remote(_Worker).options(**needs).remote()
        self._seats[actor] = seat
        self._running[actor.load.remote(self._load, *seat, self._identity)] = actor, None

    def _lose(self, actor: Any, error: Exception) -> None:
        self._losses += 1
        if self._losses > self._most_losses:
            raise ToolkitError(
                f"Ray's workers keep failing: {' '.join(str(error).split())[-400:]} "
                "Check that every node has this release and enough memory, then run the same command to go on."
            )
        log.warning("A worker was lost. Its rows go to the others, and it starts again where there is room.")
        ray.kill(actor)
        self._free = deque(other for other in self._free if other is not actor)
        for reference, (owner, call) in list(self._running.items()):
            if owner is actor:
                del self._running[reference]
                self.waiting.extendleft([call] if call else [])
        self._hire(self._seats.pop(actor))

    def step(self) -> None:
        """Start what can be started, and wait for one answer."""
        while self.waiting and self._free:
            actor, call = self._free.popleft(), self.waiting.popleft()
            self._running[getattr(actor, call.method).remote(*call.arguments)] = actor, call
        while not (ready := ray.wait(list(self._running), timeout=60)[0]):
            if not any(call for _, call in self._running.values()):
                log.warning("Waiting for Ray to start a worker. See `ray status`.")
        actor, answered = self._running[ready[0]]
        try:
            result = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            hint = "" if answered else " Every node needs the model at the same path, on a shared filesystem."
            raise ToolkitError(f"A Ray worker failed: {error.cause}{hint}") from None
        except ray.exceptions.RayError as error:
            self._lose(actor, error)
            return
        del self._running[ready[0]]
        self._free.extend([actor] * (1 if answered else _CALLS))
        if answered:
            answered.result, self._losses = result, 0

    def submit(self, method: str, *arguments: object) -> _Call:
        self.waiting.append(call := _Call(method, arguments))
        return call

    def result(self, call: _Call) -> Any:
        while call.result is None:
            self.step()
        return call.result

    def close(self) -> None:
        for actor in self._seats:
            ray.kill(actor)


class _RemoteWorkers(Workers):
    """Lets a cascade on the driver run its sequences on the cluster, which is how a student is taught and tested."""

    def __init__(self, engine: Engine, pool: _Pool, calls: int, shard_tokens: int) -> None:
        self.engine, self.window_tokens, self._cluster, self._calls = engine, calls * shard_tokens // 4, pool, calls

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
    def __init__(self, model: Model, seats: list[_Seat], pool: _Pool) -> None:
        self._model, self._seats, self._pool = model, seats, pool
        on_gpus = seats[0].device == "cuda"
        units = f"{len(seats)} GPUs" if on_gpus else f"{sum(seat.threads for seat in seats)} cores"
        self.device = f"Ray ({len(seats)} worker{'s' * (len(seats) > 1)} on {units})"
        # A shard is a window, since fewer rows would fill the batches less well.
        self._shard_tokens = (Cuda((0,)) if on_gpus else Cpu(seats[-1].threads)).window_tokens

    def cascade(self, sample: list[Item], advance: Advance, plan: Plan | None, why_exact: str = "") -> Cascade:
        fitting = self._pool.submit("fit", [Item(None, item.values, item.size) for item in sample], plan, why_exact)
        workers = _RemoteWorkers(self._model.engine, self._pool, _CALLS * len(self._seats), self._shard_tokens)
        return Cascade(self._model.method, self._pool.result(fitting), workers)

    def _shards(self, work: Work, thrift: float) -> Iterator[list[Row]]:
        """They shrink towards the end, so that the workers finish together."""
        method, left = self._model.method, work.total
        row_tokens = np.mean([work_of(item, method) for item in work.sample] or [1]) * method.scorer.cost
        size = most = int(self._shard_tokens * thrift / row_tokens) + 1
        while True:
            if left is not None:
                size = min(most, max(left // (_CALLS * len(self._seats)), _FEWEST_ROWS))
            rows = next(in_groups(itertools.islice(work.rows, size), lambda row: len(row.raw), WINDOW_BYTES))
            if not rows:
                return
            left = None if left is None else left - len(rows)
            yield rows

    def label(self, work: Work, cascade: Cascade, audit: Audit, advance: Advance) -> Iterator[Part]:
        """As on one machine, a plan that fails its audit is replaced from the very next row."""
        pool, shards, pending = self._pool, self._shards(work, cascade.thrift), deque[_Call]()
        plan, shortcut = cascade.plan, work.shortcut and ray.put(_files_in(work.shortcut))

        def start(rows: list[Row]) -> _Call:
            return pool.submit("label", rows, work.layout, plan, shortcut)

        def start_again(groups: list[list[Row]]) -> deque[_Call]:
            pool.waiting.clear()
            return deque(map(start, groups))

        while True:
            pending.extend(map(start, itertools.islice(shards, max(_HELD * len(self._seats) - len(pending), 0))))
            if not pending:
                return
            call = pending.popleft()
            rows, (part, differences) = call.arguments[0], pool.result(call)
            after, kept = audit_rows(audit, differences, self._model.method.decision.allowance)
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
        if not (seats := _seats(device, threads)):
            lacking = "GPU" if device == "cuda" else f"node with {threads or 1} CPUs"
            raise ToolkitError(f"The Ray cluster has no {lacking}. Check `ray status`, --device and --threads.")
        pool = _Pool(seats, load, digest(model.identity))
        try:
            yield _Cluster(model, seats, pool)
        finally:
            pool.close()
