"""Workers outside the driver's process: what each holds, the pool that calls them, and processes of this machine."""

import itertools
import logging
import multiprocessing
import os
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from joblib.externals.loky.backend.process import LokyProcess

from toolkit.backends.base import MAIN
from toolkit.backends.devices import Device, allowed_cores
from toolkit.backends.export import Precision
from toolkit.config import RunConfig
from toolkit.errors import ToolkitError
from toolkit.pipeline.group import PredictorGroup
from toolkit.reporting import Advance, no_progress
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

CALLS_PER_WORKER = 2  # so that a worker tokenises one shard while its model runs the other
_MOST_ATTEMPTS = 5
# loky imports its modules as the first process starts, which fails in two threads at once.
_STARTING = threading.Lock()
_ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_QUICK_SHARD_TOKENS = 524_288  # Where the model is very quick, smaller shards would cost the driver too much.


class Reply(NamedTuple):
    """A call's result or error, with the messages that the worker has logged."""

    result: Any
    error: Exception | None
    messages: list[tuple[int, str]]


class Worker:
    """Lives in a worker's process, loads the models at its first call, and runs the driver's functions on them."""

    def __init__(
        self, configs: Sequence[RunConfig], device: Device, identity: str, folder: Path, cores: int | None
    ) -> None:
        if cores:  # The tokenizer reads these when it is first used.
            os.environ.update(RAYON_NUM_THREADS=str(cores), TOKENIZERS_PARALLELISM=str(cores > 1).lower())
        self._configs = configs
        self._device = device
        self._identity = identity
        self._group: PredictorGroup | None = None
        self._resources = ExitStack()  # They last as long as the process.
        self._loading = threading.Lock()
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logger = logging.getLogger("toolkit")
        logger.handlers = [QueueHandler(self._records)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
        with suppress(OSError):  # A node that lacks the driver's folder can still follow absolute paths.
            os.chdir(folder)

    def _loaded(self) -> PredictorGroup:
        with self._loading:
            if self._group is None:
                group = PredictorGroup.load(self._configs, self._device)
                if group.digest != self._identity:
                    raise ToolkitError(
                        "A worker's model or task differs from the driver's. Install one release everywhere."
                    )
                self._group = self._resources.enter_context(group.running())
            return self._group

    def call(self, function: Callable[..., Any], arguments: Sequence[object]) -> Reply:
        """Call `function(group, *arguments)`."""
        result = error = None
        try:
            result = function(self._loaded(), *arguments)
        except Exception as raised:
            error = raised
        messages = []
        with suppress(queue.Empty):
            while record := self._records.get_nowait():
                messages.append((record.levelno, record.getMessage()))
        return Reply(result, error, messages)


class WorkerLostError(Exception):
    """A worker's process or node has ended."""


Call = Callable[[Callable[..., Any], Sequence[object]], Reply]


class WorkerHandle(Protocol):
    """The driver's side of one worker."""

    def connect(self, slot: int) -> Call:
        """Wait until the worker is running, starting it again if it was lost, and return a way to call it."""

    def close(self) -> None:
        """End the worker."""


class WorkerPool:
    """An executor that gives each call to whichever worker has room. A lost worker's calls go to the others."""

    in_process = False

    def __init__(
        self, group: PredictorGroup, handles: Sequence[WorkerHandle], device: Device, description: str
    ) -> None:
        self.workers = len(handles)
        self.slots = 2 * CALLS_PER_WORKER * len(handles)  # Half of them may be done, and wait for an earlier shard.
        self.shard_tokens = device.window_tokens
        if group.threads_per_interpreter == 1:
            self.shard_tokens = max(self.shard_tokens, _QUICK_SHARD_TOKENS)
        self.description = description
        devices = [device if member.device.kind == group.device.kind else member.device for member in group.predictors]
        self.group = group.on([RemoteBackend(self, task, task_device) for task, task_device in enumerate(devices)])
        self._handles = handles
        self._calls: queue.PriorityQueue[tuple[int, int, Any]] = queue.PriorityQueue()  # number, attempt, call
        self._numbers = itertools.count()
        self._logged: set[str] = set()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=(handle, slot), daemon=True)
            for slot, handle in itertools.product(range(CALLS_PER_WORKER), handles)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], *arguments: object, advance: Advance = no_progress) -> Future[Any]:
        """See `Executor.submit`."""
        future: Future[Any] = Future()
        self._calls.put((next(self._numbers), 1, (future, function, arguments)))
        return future

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
        """See `Executor.map`."""
        pending: deque[Future[Any]] = deque()
        for arguments in zip(*iterables, strict=False):
            pending.append(self.submit(_without_models, function, *arguments))
            if len(pending) >= self.slots:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _serve(self, handle: WorkerHandle, slot: int) -> None:
        call = None
        while not self._closed:
            try:
                call = call or handle.connect(slot)
            except Exception as error:
                call = partial(_fail, error)
            number, attempt, request = self._calls.get()
            if request is None:
                return
            future, function, arguments = request
            if attempt == 1 and not future.set_running_or_notify_cancel():
                continue
            try:
                self._deliver(call(function, arguments), future)
            except WorkerLostError as error:
                call = None
                self._retry(number, attempt, request, error)
            except Exception as error:
                future.set_exception(error)

    def _deliver(self, reply: Reply, future: Future[Any]) -> None:
        for level, message in reply.messages:
            if message not in self._logged:
                self._logged.add(message)
                log.log(level, "%s", message)
        if reply.error:
            raise reply.error
        future.set_result(reply.result)

    def _retry(self, number: int, attempt: int, request: Any, error: Exception) -> None:
        if attempt >= _MOST_ATTEMPTS:
            advice = "Check that there is enough memory, then run the same command to go on."
            request[0].set_exception(ToolkitError(f"The workers keep failing: {error}. {advice}"))
        elif not self._closed:
            log.warning("A worker was lost. Its rows go to the others, and it starts again where there is room.")
            self._calls.put((number, attempt + 1, request))

    def close(self) -> None:
        """End the workers, and the threads that call them."""
        self._closed = True
        for _ in range(CALLS_PER_WORKER * len(self._handles)):
            self._calls.put((-1 - next(self._numbers), 0, None))
        for handle in self._handles:
            handle.close()
        for thread in self._threads:  # A thread that calls Ray after its shutdown would end the whole process.
            thread.join(timeout=5)


def _fail(error: Exception, *_: object) -> Reply:
    raise error


def _without_models(_: PredictorGroup, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


def _run_sequences(group: PredictorGroup, task: int, sequences: Sequences, options: dict[str, Any]) -> Array:
    return group.predictors[task].backend.run(sequences, **options)


def _supports(group: PredictorGroup, task: int, precision: Precision, model: str) -> bool:
    return group.predictors[task].backend.supports(precision, model)


class RemoteBackend:
    """Runs one task's sequences on the workers, which is how the driver fits a plan and teaches a student."""

    def __init__(self, pool: WorkerPool, task: int, device: Device) -> None:
        self._pool = pool
        self._task = task
        self._calls = CALLS_PER_WORKER * pool.workers
        self.device = device
        self.window_tokens = self._calls * device.window_tokens // 4

    def supports(self, precision: Precision, model: str = MAIN) -> bool:
        """See `Backend.supports`."""
        return bool(self._pool.submit(_supports, self._task, precision, model).result())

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
        """See `Backend.run`."""
        options = {"words": words, "top": top, "precision": precision, "model": model}
        pieces = np.array_split(np.arange(len(sequences)), max(min(self._calls, len(sequences)), 1))
        submit = partial(self._pool.submit, _run_sequences, self._task)
        futures = [submit(sequences.take(piece).compact(), options) for piece in pieces]
        outputs = []
        for future in futures:
            outputs.append(future.result())
            if on_batch:
                on_batch(1 / len(pieces))
        return np.concatenate(outputs)


def _serve_connections(connections: Sequence[Any], *worker_arguments: Any) -> None:
    """Run a worker's process. Nothing is sent on the last connection, which closes when the driver ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the driver handles it.
    worker = Worker(*worker_arguments)

    def serve(connection: Any) -> None:
        try:
            while True:
                connection.send(worker.call(*connection.recv()))
        finally:
            os._exit(1)

    for connection in connections[:-1]:
        threading.Thread(target=serve, args=(connection,), daemon=True).start()
    serve(connections[-1])


class _WorkerProcess:
    """The driver's side of a worker on this machine."""

    def __init__(self, group: PredictorGroup, device: Device, cores: int) -> None:
        self._arguments = group.configs, device, group.digest, Path.cwd(), cores
        self._process: Any = None
        self._connections: Sequence[Any] = ()
        self._lock = threading.Lock()
        self._closed = False

    def connect(self, slot: int) -> Call:
        with self._lock:
            if self._process is None and not self._closed:
                pipes = [multiprocessing.Pipe() for _ in range(CALLS_PER_WORKER + 1)]
                self._connections, theirs = zip(*pipes, strict=True)
                # Unlike a process from `multiprocessing`, this one does not run the user's script again.
                process = LokyProcess(target=_serve_connections, args=(theirs, *self._arguments), env=_ONE_BLAS_THREAD)
                with _STARTING:
                    process.start()
                self._process = process
                for connection in theirs:
                    connection.close()
            return partial(self._call, self._process, self._connections[slot])

    def _call(self, process: Any, connection: Any, function: Callable[..., Any], arguments: Sequence[object]) -> Reply:
        try:
            connection.send((function, arguments))
            return connection.recv()
        except (EOFError, OSError):
            self._end(process)
            raise WorkerLostError(f"a process ended with status {process.exitcode}") from None

    def _end(self, process: Any) -> None:
        with self._lock:
            if process is not None and process is self._process:
                process.terminate()
                process.join()
                self._process = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._end(self._process)


@contextmanager
def process_executor(group: PredictorGroup, devices: Sequence[Device]) -> Iterator[WorkerPool]:
    """Yield an executor with a process of this machine for each device."""
    cores = max((group.config.threads or allowed_cores()) // len(devices), 1)
    handles = [_WorkerProcess(group, device, cores) for device in devices]
    description = f"{group.device} in {len(devices)} processes"
    with closing(WorkerPool(group, handles, devices[-1], description)) as pool:
        yield pool
