"""Time and peak memory of the command at 500,000 and at 5,000,000 rows. Linux only.

python -m bench.scale tiny
"""

import tempfile
from itertools import islice, product
from pathlib import Path
from string import ascii_letters

import typer

from bench.common import print_table, write_rows
from bench.footprint import measure
from bench.made_up import bundle_named


def main(bundle: str, rows: int = 500_000, output: str = "jsonl") -> None:
    """Texts are four spaced letters, all different. `output` is the output's extension."""
    table = []
    with tempfile.TemporaryDirectory() as folder:
        options = ("--bundle", bundle_named(bundle, folder), "-o", f"{folder}/out.{output}", "--overwrite", "-q")
        for count in (rows, 10 * rows):
            texts = enumerate(islice(product(ascii_letters, repeat=4), count))
            corpus = write_rows(Path(folder) / "in.jsonl", ({"id": at, "text": " ".join(text)} for at, text in texts))
            table.append([f"{count:,}", *measure("label", corpus, *options)])
    small, large = ([float(figure.replace(",", "")) for figure in line[1:]] for line in table)
    ratios = (f"{b / a:.2f}x" for a, b in zip(small, large, strict=True))
    print_table(["rows", "seconds", "peak MB"], [*table, ["ratio", *ratios]])


if __name__ == "__main__":
    typer.run(main)
