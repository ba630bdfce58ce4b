"""Peak memory and wall time of the command, from start to exit, at several corpus sizes. Linux only.

python -m bench.footprint BUNDLE --rows 10 --rows 2000
python -m bench.footprint tiny --rows 20000 --rows 200000
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from bench.common import print_table, write_rows
from bench.made_up import bundle_named, made_up_texts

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
        bundle = bundle_named(bundle, folder)
        for count in rows:
            texts = made_up_texts(count, longest)
            corpus = write_rows(Path(folder) / "in.jsonl", ({"text": text} for text in texts))
            table.append([f"label, {count:,} rows", *measure("label", corpus, "--bundle", bundle, "--overwrite", "-q")])
    print_table(["command", "seconds", "peak MB"], table)


if __name__ == "__main__":
    typer.run(main)
