"""Stop runs at seeded random moments, resume them, and compare each output with an unbroken run's, byte for byte.

python -m bench.kills BUNDLE --runs 100
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import typer

from bench.common import print_table
from bench.made_up import bundle_named, made_up_texts
from toolkit.corpus.writing import write_rows

KINDS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "csv.zst", "parquet", "xlsx", "txt", "folder")
STOPS = ("SIGKILL", "SIGKILL", "SIGTERM", "SIGINT")
# Short runs need frequent checkpoints and small windows, or most kills would come before the first row.
_EAGER = """
from toolkit.cli import main
from toolkit.pipeline import checkpoint
from toolkit.backends.devices import Cpu
checkpoint._SAVE_SECONDS, Cpu.window_tokens = 0.02, 4096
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


class Trial(NamedTuple):
    moment: str
    equal: bool


class Trials:
    def __init__(self, bundle: Path | str, folder: Path, kind: str, texts: list[str]) -> None:
        self._bundle, self._folder = bundle, folder
        self._corpus, self._name = make_corpus(folder, kind, texts)
        run, output = self._start(self._new_output())
        started = time.perf_counter()
        while not output.exists() and run.poll() is None:
            time.sleep(0.002)
        self._seconds = time.perf_counter() - started
        run.communicate()
        self._whole = content(output)
        assert self._whole

    def _new_output(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder)) / self._name

    def _start(self, output: Path) -> tuple[subprocess.Popen[str], Path]:
        """Returns once the run has taken the output's lock, so that imports use up none of the kills."""
        command = [sys.executable, "-c", _EAGER, "label", self._corpus, "--bundle", self._bundle, "-o", output, "-q"]
        run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not any(output.parent.iterdir()) and run.poll() is None:
            time.sleep(0.002)
        return run, output

    def run(self, stop: int, chance: random.Random) -> Trial:
        """A run that ends before its signal comes does not count, and is tried again."""
        while True:
            run, output = self._start(self._new_output())
            time.sleep(chance.uniform(0, self._seconds))
            assembling = Path(f"{output}.parts/output").exists()
            run.send_signal(stop)
            message = run.communicate()[1]
            if not output.exists() or Path(f"{output}.checkpoint").exists():
                break
        clear = "Traceback" not in message and (stop == signal.SIGKILL or "Run the same command to go on" in message)
        honest = content(output) in (None, self._whole)
        moment = (
            "assembling" if assembling else "labelling" if any(Path(f"{output}.parts").glob("*.part*")) else "fitting"
        )
        self._start(output)[0].communicate()
        tidy = list(output.parent.iterdir()) == [output]
        return Trial(moment, clear and honest and tidy and content(output) == self._whole)


def main(bundle: str, runs: int = 100, rows: int = 3000, seed: int = 0) -> None:
    """The bundle `tiny` is a small random model made on the spot."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would ignore Ctrl-C.
    chance, table = random.Random(seed), []
    with tempfile.TemporaryDirectory() as folder:
        bundle = bundle_named(bundle, folder)
        for at, kind in enumerate(KINDS[:runs]):
            trials = Trials(bundle, Path(tempfile.mkdtemp(dir=folder)), kind, list(made_up_texts(rows, 30)))
            done = [trials.run(getattr(signal, chance.choice(STOPS)), chance) for _ in range(at, runs, len(KINDS))]
            moments = ", ".join(f"{name} {count}" for name, count in Counter(t.moment for t in done).most_common())
            table.append([kind, len(done), sum(trial.equal for trial in done), moments])
    print_table(["input", "runs stopped", "equal after resuming", "stopped while"], table)
    sys.exit(any(stopped != equal for _, stopped, equal, _ in table))


if __name__ == "__main__":
    typer.run(main)
