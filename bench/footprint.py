"""Peak memory and wall time of the command, from start to exit, at several corpus sizes. Linux only.

python -m bench footprint BUNDLE --rows 10 --rows 2000
python -m bench footprint tiny --rows 500000 --rows 5000000 --longest 8
"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bench.shared.data import write_rows
from bench.shared.made_up import bundle_named, made_up_texts
from bench.shared.measuring import run_toolkit
from bench.shared.report import print_table


def main(bundle: str, rows: Annotated[list[int], typer.Option()], longest: int = 500, output: str = "jsonl") -> None:
    """Rows are from 3 to `longest` words long, and `output` is an extension. The bundle `tiny` is made on the spot."""

    def line(title: str, *arguments: object) -> list[str]:
        run = run_toolkit(*arguments)
        return [title, f"{run.seconds:.2f}", f"{run.peak_mb:,.0f}", f"{run.workers_mb:,.0f}"]

    table = [line("--help", "--help")]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--bundle", bundle_named(bundle, folder), "-o", f"{folder}/out.{output}", "--overwrite", "-q"]
        for count in rows:
            corpus = write_rows(Path(folder, "in.jsonl"), ({"text": text} for text in made_up_texts(count, longest)))
            table.append(line(f"label, {count:,} rows", "label", corpus, *options))
    print_table(["command", "seconds", "peak MB", "worker processes' peaks, MB"], table)
