"""Stop runs at seeded random moments, resume them, and compare each output with an unbroken run's. Linux only.

python -m bench kills tiny --runs 100
python -m bench kills tiny --runs 20 --weed PATH/TO/weed

S3 is moto's server, or with --weed SeaweedFS. Either listens on loopback, behind a proxy that injects faults.
"""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import typer

from bench.shared.made_up import bundle_named, made_up_texts
from bench.shared.measuring import workers_of
from bench.shared.report import print_table
from tests import servers
from toolkit import Labeler, ToolkitError
from toolkit.corpus.writing import write_rows
from toolkit.storage import INCOMPLETE


class Setup(NamedTuple):
    kind: str  # of input
    in_s3: bool = False  # the input and the output
    processes: bool = False
    stops_worker: bool = False  # in place of the driver, which then has to finish by itself


KINDS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "csv.zst", "parquet", "xlsx", "txt", "folder")
SETUPS = (
    *map(Setup, KINDS),
    Setup("jsonl", processes=True),
    Setup("jsonl", processes=True, stops_worker=True),
    Setup("folder", processes=True, stops_worker=True),
    *(Setup(kind, in_s3=True) for kind in ("jsonl", "jsonl.gz", "csv", "parquet", "folder")),
    Setup("jsonl", in_s3=True, processes=True),
    Setup("folder", in_s3=True, processes=True, stops_worker=True),
)
STOPS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
STEPS = {"scanning": 1, "labelling": 4, "writing": 2, "publishing": 2}  # with how often each is aimed at
FAULT_SHARE = 0.05
BUCKET = "kills"
# The command, printing each step as it begins. Short runs need frequent checkpoints and small shards.
_COMMAND = """
import os
from toolkit.backends.devices import Cpu
from toolkit.cli import main
from toolkit.pipeline import checkpoint, executors, run, workers

checkpoint._SAVE_SECONDS = 0.02
Cpu.window_tokens = workers._QUICK_SHARD_TOKENS = 4096
executors.PROCESSES_FROM_BYTES = 0

def announce(owner, name, step):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: os.write(1, step) and original(*arguments, **options))

announce(run.Run, "scan", b"scanning\\n")
announce(run.Run, "label", b"labelling\\n")
announce(run.Run, "write_output", b"writing\\n")
announce(checkpoint.Checkpoint, "publish", b"publishing\\n")
announce(run, "Summary", b"done\\n")
main()
"""


def make_corpus(folder: Path, kind: str, texts: list[str]) -> tuple[Path, str]:
    """A corpus, and a name for its output."""
    rows = [{"id": at, "text": text} for at, text in enumerate(texts)]
    if kind == "folder":
        (folder / "in/below").mkdir(parents=True)
        for at, name in enumerate(("a.csv", "b.parquet", "below/c.jsonl")):
            write_rows(folder / "in" / name, rows[at::3])
        return folder / "in", "out"
    if kind == "txt":
        (folder / "in.txt").write_text("\n".join(texts))
        return folder / "in.txt", "out.parquet"
    write_rows(folder / f"in.{kind}", rows)
    return folder / f"in.{kind}", f"out.{kind}"


def content(path: Path) -> object:
    if path.is_dir():
        return {child.name: content(child) for child in path.iterdir()}
    return path.read_bytes() if path.exists() else None


def files_below(folder: Path) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Trial(NamedTuple):
    step: str
    problem: str


class Trials:
    """The stopped runs of one setup. Each is resumed in this process, on one thread."""

    def __init__(self, bundle: str, folder: Path, setup: Setup, texts: list[str], s3: Any = None) -> None:
        self._bundle, self._folder, self._setup, self._s3 = bundle, folder, setup, s3
        self._numbers = itertools.count()
        self._labeler = Labeler.from_bundle(bundle, threads=1)
        corpus, self._name = make_corpus(folder, setup.kind, texts)
        self._root = f"s3://{BUCKET}/{folder.name}" if setup.in_s3 else str(folder)
        self._corpus = f"{self._root}/{corpus.name}"
        for name, stored in files_below(folder).items() if setup.in_s3 else ():
            s3.put_object(Bucket=BUCKET, Key=f"{folder.name}/{name}", Body=stored)
        (folder / "whole").mkdir()
        self._labeler.label_file(corpus, folder / "whole" / self._name)
        self._whole = files_below(folder / "whole")
        with self._start(next(self._numbers)) as run:
            times = {line.strip(): time.perf_counter() for line in run.stdout}
            assert "done" in times, run.stderr.read()
        self._seconds = {step: times[later] - times[step] for step, later in itertools.pairwise(times)}

    def _output(self, number: int) -> str:
        return f"{self._root}/{number}/{self._name}"

    def _left(self, number: int) -> dict[str, bytes]:
        """Return the files that a run has left."""
        if self._setup.in_s3:
            return servers.objects(self._s3, BUCKET, f"{self._folder.name}/{number}/")
        return files_below(self._folder / str(number))

    def _start(self, number: int) -> Any:
        (self._folder / str(number)).mkdir()
        threads = "2" if self._setup.processes else "1"
        options = ["--bundle", self._bundle, "-o", self._output(number), "--threads", threads, "-q"]
        command = [sys.executable, "-c", _COMMAND, "label", self._corpus, *options]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, stop: int, chance: random.Random) -> Trial:
        """A run that ends before its signal comes does not count, and is tried again."""
        while True:
            number = next(self._numbers)
            steps = list(STEPS)[:-1] if self._setup.stops_worker else list(STEPS)
            (aim,) = chance.choices(steps, [STEPS[step] for step in steps])
            with self._start(number) as run:
                next((line for line in run.stdout if line.strip() == aim), None)
                time.sleep(chance.uniform(0, self._seconds[aim]))
                victims = workers_of(run.pid) if self._setup.stops_worker else [run.pid]
                with suppress(ProcessLookupError, IndexError):
                    os.kill(chance.choice(victims), stop)
                later_steps = run.stdout.read().split()
                message = run.stderr.read()
            left = self._left(number)
            if self._setup.stops_worker:
                if "A worker was lost" in message or run.returncode:
                    return Trial(aim, "" if not run.returncode and left == self._whole else f"It differs. {message}")
            elif left != self._whole:
                return Trial([aim, *later_steps][-1], self._problem(number, left, stop, message))

    def _problem(self, number: int, left: dict[str, bytes], stop: int, message: str) -> str:
        if "Traceback" in message or (stop != signal.SIGKILL and "Run the same command to go on" not in message):
            return f"It said: {message}"
        shown = {name: stored for name, stored in left.items() if name.split("/")[0] == self._name}
        if shown not in ({}, self._whole) and f"{self._name}/{INCOMPLETE}" not in shown:
            return "A partial output looks whole."
        try:
            self._labeler.label_file(self._corpus, self._output(number))
        except ToolkitError as error:
            if shown != self._whole or f"{self._name}.checkpoint" in left:
                return f"It does not resume: {error}"
            return ""  # It was killed after its last step, and left only its lock.
        return "" if self._left(number) == self._whole else f"It differs, or left files: {list(self._left(number))}"


@contextmanager
def seaweedfs(program: str, folder: Path) -> Iterator[str]:
    """Yield the address of a new SeaweedFS server, which listens on loopback and sends no telemetry."""
    keys = {"accessKey": servers.KEY_ID, "secretKey": servers.SECRET_KEY}
    user = {"name": "bench", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0, **ports}
    options |= {"dir": folder, "s3": "true", "s3.config": folder / "s3.json", "master.volumeSizeLimitMB": 256}
    options |= {"filer.localSocket": folder / "filer.sock", "s3.localSocket": folder / "s3.sock"}
    command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


def main(bundle: str, runs: int = 100, rows: int = 1500, seed: int = 0, weed: str | None = None) -> None:
    """The bundle `tiny` is a small random model made on the spot. With --weed, every run is to S3."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would ignore Ctrl-C.
    chance, fault_chance = random.Random(seed), random.Random(seed)
    setups = [setup for setup in SETUPS if setup.in_s3 or not weed]
    faults, table = Counter[str](), []

    def fault_for(_: object) -> str | None:
        if fault_chance.random() >= FAULT_SHARE:
            return None
        faults[fault := fault_chance.choice(servers.FAULTS)] += 1
        return fault

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        bundle = bundle_named(bundle, folder)
        stack.enter_context(patch.dict(os.environ, TOOLKIT_CACHE=f"{folder}/cache"))
        s3 = None
        if any(setup.in_s3 for setup in setups[:runs]):
            address = stack.enter_context(seaweedfs(weed, Path(folder)) if weed else servers.moto_server())
            proxy = stack.enter_context(servers.Proxy(address))
            proxy.fault_for = fault_for
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
                del os.environ[name]
            os.environ.update(servers.s3_environment(proxy.url))
            s3 = servers.s3_client(address)
            s3.create_bucket(Bucket=BUCKET)
        for at, setup in enumerate(setups[:runs]):
            trials = Trials(bundle, Path(tempfile.mkdtemp(dir=folder)), setup, list(made_up_texts(rows, 30)), s3)
            stops = [signal.SIGKILL] if setup.stops_worker else STOPS
            done = [trials.run(chance.choice(stops), chance) for _ in range(at, runs, len(setups))]
            problems = [trial for trial in done if trial.problem]
            print(setup, *problems, sep="\n", file=sys.stderr)
            steps = ", ".join(f"{step} {count}" for step, count in Counter(trial.step for trial in done).most_common())
            stopped = "a worker" if setup.stops_worker else "the driver of processes" if setup.processes else "the run"
            table.append(
                [setup.kind, "S3" if setup.in_s3 else "disk", stopped, len(done), len(done) - len(problems), steps]
            )
    print_table(["input", "on", "stopped", "runs", "equal in the end", "stopped while"], table)
    print(f"\nFaults injected: {faults.total()} ({', '.join(f'{name} {count}' for name, count in faults.items())})")
    raise typer.Exit(int(any(stopped != equal for _, _, _, stopped, equal, _ in table)))
