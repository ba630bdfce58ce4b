"""Peak memory and wall time of the command, from start to exit, at several corpus sizes. Linux only.

python -m bench.footprint BUNDLE --rows 10 --rows 2000
python -m bench.footprint tiny --rows 20000 --rows 200000
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from bench.common import print_table, write_rows

WORDS = "the of a to in and said new for on that with as it by at from was has its will after over year".split()  # noqa: SIM905
TINY = """
import sys, toolkit
from tests import tiny
toolkit.export(toolkit.Task(model=str(tiny.save(sys.argv[1] + "/model", "bert", max_position_embeddings=512)),
                            labels=["good", "bad"]), sys.argv[1] + "/bundle")
"""
# A child's own high-water mark: the figure from wait4 would include its parent's at the fork.
MEASURED = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from toolkit.cli import main
main()
"""


def measure(*arguments: object) -> list[str]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, arguments)], check=True, stdout=subprocess.PIPE)
    return [f"{time.perf_counter() - started:.2f}", f"{int(done.stdout.split()[-1]) / 1024:,.0f}"]


def main(bundle: str, rows: Annotated[list[int], typer.Option()], longest: int = 500) -> None:
    """Rows are from 3 to `longest` words long. The bundle `tiny` is a small random model made on the spot."""
    table = [["--help", *measure("--help")]]
    with tempfile.TemporaryDirectory() as folder:
        if bundle == "tiny":
            subprocess.run([sys.executable, "-c", TINY, folder], check=True)
            bundle = f"{folder}/bundle"
        for count in rows:
            chance = random.Random(0)
            texts = (" ".join(chance.choices(WORDS, k=chance.randint(3, longest))) for _ in range(count))
            corpus = write_rows(Path(folder) / "in.jsonl", ({"text": text} for text in texts))
            table.append([f"label, {count:,} rows", *measure("label", corpus, "--bundle", bundle, "--overwrite", "-q")])
    print_table(["command", "seconds", "peak MB"], table)


if __name__ == "__main__":
    typer.run(main)
