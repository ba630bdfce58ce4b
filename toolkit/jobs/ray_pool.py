"""Ray's workers, and the pool that gives them calls and replaces the lost ones."""

import itertools
import logging
import math
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from toolkit.corpus.rows import Row
from toolkit.errors import ToolkitError
from toolkit.jobs.model import Model, no_progress
from toolkit.jobs.parts import Layout, Part
from toolkit.jobs.stream import Item, Scored, predictions_of
from toolkit.runtime.export import Precision
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.storage import digest
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # A worker's Python side can feed about this many.
CALLS = 2  # under way on each worker, so that it tokenises one shard while the other is in the model
_LIVES = 3

Load = Callable[[str, int | None], Model]  # from a device's name and a number of threads
Files = dict[str, Array]  # a folder's, as bytes in arrays, which Ray shares without copying


def files_in(folder: Path) -> Files:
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


class Seat(NamedTuple):
    """What Ray sets aside for one worker."""

    device: str
    threads: int


def seats_for(device: str, threads: int | None) -> list[Seat]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if device == "cuda" or (device == "auto" and gpus):
        return [Seat("cuda", 1)] * gpus
    seats = []
    for cores in filter(None, (int(node.get("CPU", 0)) for node in nodes)):
        each = threads or cores // math.ceil(cores / _MOST_THREADS)
        seats += [Seat("cpu", each)] * (cores // each)
    return sorted(seats, reverse=True)


@dataclass(eq=False)
class Call:
    method: str
    arguments: tuple[Any, ...]
    result: Any = None


class Pool:
    """Gives calls to whichever worker has room. A lost worker is asked for anew, and its calls go to the others."""

    def __init__(self, seats: list[Seat], load: Load, identity: str) -> None:
        self._load, self._identity, self._most_losses = load, identity, _LIVES * len(seats)
        self._seats: dict[Any, Seat] = {}
        self._free: deque[Any] = deque()  # each worker, once for every call that it has room for
        self._running: dict[Any, tuple[Any, Call | None]] = {}
        self._losses = 0  # since a call was last answered
        self.waiting: deque[Call] = deque()
        for seat in seats:
            self._hire(seat)

    def _hire(self, seat: Seat) -> None:
        needs = {"num_cpus": seat.threads, "num_gpus": int(seat.device == "cuda"), "max_concurrency": CALLS}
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
        self._free.extend([actor] * (1 if answered else CALLS))
        if answered:
            answered.result, self._losses = result, 0

    def submit(self, method: str, *arguments: object) -> Call:
        self.waiting.append(call := Call(method, arguments))
        return call

    def result(self, call: Call) -> Any:
        while call.result is None:
            self.step()
        return call.result

    def close(self) -> None:
        for actor in self._seats:
            ray.kill(actor)
