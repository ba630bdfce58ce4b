"""Peak memory of `toolkit sample` and `toolkit evaluate` on made-up files of a million rows. Linux only.

python -m bench evaluation-memory [--rows 1000000] [--case NAME]...

Each file is written to the temporary folder and then removed. The largest takes about 2 GB.
"""

import json
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.parquet as pq
import typer

from bench.shared.data import write_rows
from bench.shared.made_up import bundle_named, made_up_texts
from bench.shared.measuring import run_toolkit
from bench.shared.report import print_table

Rows = Iterator[dict[str, Any]]
_DISTINCT_TEXTS = 1000
_PARQUET_GROUP_ROWS = 50_000


def _texts(count: int, longest: int) -> Iterator[str]:
    starts = list(made_up_texts(_DISTINCT_TEXTS, longest))
    return (f"{starts[at % _DISTINCT_TEXTS]} {at}" for at in range(count))


def labelled(count: int, labels: int, scored: int, longest: int = 20, multi_label: bool = False) -> Rows:
    """Rows with gold labels, and with scores for `scored` of the labels, as shortlists leave them."""
    chance = random.Random(0)
    names = [f"label{number}" for number in range(labels)]
    for text in _texts(count, longest):
        listed = names if scored == labels else chance.sample(names, scored)
        scores = {name: chance.randrange(10**8) / 10**8 for name in listed}
        best = max(scores, key=scores.__getitem__)
        label: Any = best
        gold: Any = best if chance.random() < 0.8 else chance.choice(names)
        if multi_label:
            label = [name for name, score in scores.items() if score > 0.5]
            gold = [*label[1:], gold]
        yield {"text": text, "label": gold, "pred_label": label, "pred_score": scores[best], "pred_scores": scores}


def numbers(count: int) -> Rows:
    """A regression's rows."""
    chance = random.Random(0)
    for text in _texts(count, 20):
        yield {"text": text, "label": (gold := chance.random()), "pred_label": gold + chance.random()}


def words(count: int) -> Rows:
    """Filled rows, each with a gold word that no other row has."""
    for at, text in enumerate(_texts(count, 20)):
        best = f"word{at + at % 2}"
        yield {"text": text, "label": f"word{at}", "pred_label": best, "pred_score": 0.6, "pred_scores": {best: 0.6}}


def unlabelled(count: int) -> Rows:
    """Rows with gold labels for the tiny model."""
    return ({"text": text, "label": ("good", "bad")[at % 2]} for at, text in enumerate(_texts(count, 3)))


CASES: dict[str, tuple[str, Callable[[int], Rows]]] = {
    "4 labels, long texts": ("jsonl", partial(labelled, labels=4, scored=4, longest=900)),
    "2,000 labels, Parquet": ("parquet", partial(labelled, labels=2000, scored=3)),
    "multi-label, 5 of 100 labels a row": ("jsonl", partial(labelled, labels=100, scored=10, multi_label=True)),
    "regression": ("jsonl", numbers),
    "filling": ("jsonl", words),
    "tiny model": ("jsonl", unlabelled),
}


def write_parquet(path: Path, rows: Rows) -> None:
    """Write rows as `label` does, with their scores as JSON text."""
    cells = (row | {"pred_scores": json.dumps(row["pred_scores"])} for row in rows)
    group = pa.Table.from_pylist(list(islice(cells, _PARQUET_GROUP_ROWS)))
    with pq.ParquetWriter(path, group.schema) as writer:
        while len(group):
            writer.write_table(group)
            group = pa.Table.from_pylist(list(islice(cells, _PARQUET_GROUP_ROWS)))


def peak(*arguments: object) -> str:
    """Return a command's peak memory in MB."""
    return f"{run_toolkit(*arguments, '-q').peak_mb:,.0f}"


def peaks(name: str, count: int) -> list[str]:
    """Return one case's line of the table."""
    extension, make = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"in.{extension}")
        (write_parquet if extension == "parquet" else write_rows)(path, make(count))
        size = f"{path.stat().st_size / 1e6:,.0f}"
        if make is unlabelled:
            return [name, size, "-", peak("evaluate", path, "--bundle", bundle_named("tiny", folder))]
        report = Path(folder, "report.html")
        return [name, size, peak("sample", path), peak("evaluate", path, "--report", report)]


def main(rows: int = 1_000_000, case: Annotated[list[str] | None, typer.Option()] = None) -> None:
    """Print the peak memory of each command in MB, for every case or for those named."""
    print_table(["rows", "file", "sample", "evaluate"], (peaks(name, rows) for name in case or CASES))
