"""Time and peak memory of the command at 500,000 and at 5,000,000 rows. Linux only.

python -m bench.scale tiny
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from string import ascii_letters

import typer

from bench.common import print_table, write_rows
from bench.kills import workers_of
from bench.made_up import bundle_named


def measure(*arguments: object) -> list[float]:
    """Return the command's seconds, the peak MB of its driver, and the sum of its worker processes' peaks."""
    started, peaks = time.perf_counter(), {}
    with subprocess.Popen([sys.executable, "-m", "toolkit", *map(str, arguments)]) as run:
        while run.poll() is None:
            for process in (run.pid, *workers_of(run.pid)):
                with suppress(OSError):  # It has ended.
                    if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
                        peaks[process] = int(peak[1]) / 1024
            time.sleep(0.05)
    assert run.returncode == 0
    return [time.perf_counter() - started, peaks.pop(run.pid), sum(peaks.values())]


def main(bundle: str, rows: int = 500_000, output: str = "jsonl") -> None:
    """Texts are four spaced letters, all different. `output` is the output's extension."""
    table = []
    with tempfile.TemporaryDirectory() as folder:
        options = ("--bundle", bundle_named(bundle, folder), "-o", f"{folder}/out.{output}", "--overwrite", "-q")
        for count in (rows, 10 * rows):
            texts = enumerate(islice(product(ascii_letters, repeat=4), count))
            corpus = write_rows(Path(folder) / "in.jsonl", ({"id": at, "text": " ".join(text)} for at, text in texts))
            table.append([f"{count:,}", *measure("label", corpus, *options)])
    small, large = (line[1:] for line in table)
    ratios = [f"{b / a:.2f}x" if a else "" for a, b in zip(small, large, strict=True)]
    lines = [[count, *(f"{figure:,.0f}" for figure in figures)] for count, *figures in table]
    print_table(["rows", "seconds", "driver's peak MB", "workers' peak MB"], [*lines, ["ratio", *ratios]])


if __name__ == "__main__":
    typer.run(main)
