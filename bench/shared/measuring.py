"""The time, work and memory of a call or of a command."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from bench.shared.data import CHECKOUT

_POLL_SECONDS = 0.1
# The command, which prints its status as it exits. The peak from wait4 would include its parent's at the fork.
_COMMAND = """
import atexit, os
if os.path.exists("/proc/self/status"):
    atexit.register(lambda: print(open("/proc/self/status").read()))
from toolkit.cli import main
main()
"""


class Timed(NamedTuple):
    seconds: float
    result: Any


def timed_call(job: Callable[..., Any], *arguments: object, **options: object) -> Timed:
    started = time.perf_counter()
    result = job(*arguments, **options)
    return Timed(time.perf_counter() - started, result)


def timed(job: Callable[..., object], *arguments: object) -> float:
    """The seconds that a call takes."""
    return timed_call(job, *arguments).seconds


def cpu_timed_call(job: Callable[..., Any], *arguments: object, **options: object) -> Timed:
    """As `timed_call`, with the CPU time of this process and of the children that have ended."""

    def now() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    started = now()
    result = job(*arguments, **options)
    return Timed(now() - started, result)


@contextmanager
def counted_work(backend_class: Any, role: str | None = None) -> Iterator[list[float]]:
    """Yield a list of the tokens in each call of such a backend. A token in fp32 counts at its usual cost in int8.

    With a role, only the calls to that model are counted.
    """
    from toolkit.distillation.costs import EXACT_WORK

    work: list[float] = []
    run = backend_class.run

    def counted(backend, sequences, *arguments, precision, **options):
        if role in (None, options.get("model")):
            work.append(sequences.input_ids.lengths.sum() * (EXACT_WORK if precision == "fp32" else 1))
        return run(backend, sequences, *arguments, precision=precision, **options)

    with patch.object(backend_class, "run", counted):
        yield work


class Finished(NamedTuple):
    """A run of the command, from start to exit. Memory is known only on Linux, and is 0 elsewhere."""

    status: int
    seconds: float
    cpu_seconds: float
    peak_mb: float
    workers_mb: float  # the sum of its worker processes' peaks


def workers_of(driver: int) -> list[int]:
    """Return the ids of a run's worker processes."""
    found = []
    for thread in Path(f"/proc/{driver}/task").glob("*"):
        with suppress(OSError):  # It has ended.
            children = (thread / "children").read_text().split()
            found += [int(child) for child in children if b"popen_loky" in Path(f"/proc/{child}/cmdline").read_bytes()]
    return sorted(found)


def _peak_mb(status: str) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", status)
    return int(found[1]) / 1024 if found else 0


def run_child(arguments: list[str], checkout: Path) -> tuple[int, float, float]:
    """Run a checkout's command, and return its exit status, its peak MB and the sum of its workers' peaks."""
    search_path = filter(None, [str(checkout), str(checkout / "export"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    # With -P, the working folder does not come before the checkout on the search path.
    command = [sys.executable, "-P", "-c", _COMMAND, *arguments]
    peaks: dict[int, float] = {}
    ended = threading.Event()

    def watch_workers() -> None:
        while not ended.wait(_POLL_SECONDS):
            for worker in workers_of(child.pid):
                with suppress(OSError):  # It has ended.
                    peak = _peak_mb(Path(f"/proc/{worker}/status").read_text())
                    peaks[worker] = max(peak, peaks.get(worker, 0))

    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        threading.Thread(target=watch_workers, daemon=True).start()
        try:
            printed = child.communicate()[0]
        finally:
            ended.set()
            child.kill()  # It is still running only if this call was interrupted.
    return child.returncode, _peak_mb(printed), sum(peaks.values())


def run_toolkit(*arguments: object, checkout: Path = CHECKOUT, check: bool = True) -> Finished:
    """Run and measure a `toolkit` command in a new process.

    Raises:
        subprocess.CalledProcessError: The command failed, and `check` is set.
    """
    words = list(map(str, arguments))
    cpu_seconds, (seconds, (status, *peaks)) = cpu_timed_call(timed_call, run_child, words, checkout)
    if check and status:
        raise subprocess.CalledProcessError(status, ["toolkit", *words])
    return Finished(status, seconds, cpu_seconds, *peaks)
