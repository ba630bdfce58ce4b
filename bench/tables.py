"""Time `label_table` on each kind of table, beside `label_file` on the same rows."""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import datasets
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from bench.shared.data import labels_in, write_rows
from bench.shared.measuring import timed
from bench.shared.report import print_table, setting
from tests import tiny
from toolkit import Labeler, Task


def main(
    rows: int = 100_000,
    bundle: Annotated[Path | None, typer.Option(help="By default a tiny model, which hides little overhead.")] = None,
    rounds: int = 2,
) -> None:
    """Print each way's best time over some rounds, and its ratio to that of a JSON Lines file."""
    chance = random.Random(0)
    texts = (" ".join(chance.choices(tiny.COMMON, k=chance.randint(5, 30))) for _ in range(rows))
    table = pa.table({"id": range(rows), "text": list(texts)})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if bundle:
            labeler = Labeler.from_bundle(bundle)
        else:
            model = str(tiny.save(folder / "model", "bert", num_hidden_layers=1))
            labeler = Labeler.from_task(Task(model=model, template="{text} It was {label}.", labels=["bad", "great"]))
        write_rows(folder / "corpus.jsonl", table.to_pylist())
        pq.write_table(table, folder / "corpus.parquet")
        label_file = partial(labeler.label_file, overwrite=True, progress=False)
        label_table = partial(labeler.label_table, progress=False)
        label_file(folder / "corpus.jsonl")  # This loads the graphs.
        expected = labels_in(folder / "corpus.labeled.jsonl")
        tables = {
            "pandas": table.to_pandas(),
            "polars": pl.from_arrow(table),
            "Arrow": table,
            "Dataset": datasets.Dataset(table),
        }
        labelled = {}
        jobs: dict[str, Callable[[], object]] = {
            "JSON Lines file": partial(label_file, folder / "corpus.jsonl"),
            "Parquet file": partial(label_file, folder / "corpus.parquet"),
        }
        for kind, given in tables.items():
            jobs[kind] = lambda kind=kind, given=given: labelled.update({kind: label_table(given)})
        seconds = [{way: timed(job) for way, job in jobs.items()} for _ in range(rounds)]
    best = {way: min(times[way] for times in seconds) for way in jobs}
    same = {kind: pa.array(found["pred_label"]).to_pylist() == expected for kind, found in labelled.items()}
    print_table(
        ["Rows from", "Seconds", "Against JSON Lines", "Same labels"],
        ([way, f"{best[way]:.2f}", f"{best[way] / best['JSON Lines file']:.2f}", same.get(way, "")] for way in jobs),
    )
    print(f"\n{rows:,} rows; {setting('pandas', 'polars', 'pyarrow', 'datasets')}")
