"""roberta-large, untrained, uncalibrated and in fp32, beside the figures that LM-BFF and PET published.

python -m bench zero-shot DATA [NAME ...] [--rows 2000]

Finished runs are kept, so the same command goes on.
"""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import typer
from msgspec import structs

from bench.shared.data import Names, Rows, read_rows, task_named
from bench.shared.report import print_table
from bench.shared.results import remembered
from toolkit import Labeler


def as_in_glue(rows: Rows) -> Rows:
    """GLUE writes brackets as they are."""
    return [row | {"text": row["text"].replace("-lrb-", "(").replace("-rrb-", ")")} for row in rows]


def without_last_character(rows: Rows) -> Rows:
    """LM-BFF drops it whatever it is, where `trim_end` would drop only punctuation."""
    return [row | {"premise": row["premise"][:-1]} for row in rows]


def among_patterns(rows: Rows) -> Rows:
    """PET's figure is a mean over its six patterns, so they take the rows in turn. It reads backslashes as spaces."""
    return [
        row | {"pattern": f"P{at % 6 + 1}"} | {field: row[field].replace("\\", " ") for field in ("title", "text")}
        for at, row in enumerate(rows)
    ]


class Published(NamedTuple):
    accuracy: float
    task: str
    file: str
    size: int  # of the split that the paper scored
    prepare: Callable[[Rows], Rows] = list


SETS = {
    "sst2": Published(83.6, "sentiment", "sst2/test.jsonl", 872, as_in_glue),
    "sst5": Published(35.0, "sst5", "sst5/test.jsonl", 2210),
    "mr": Published(80.8, "sentiment", "mr/test.jsonl", 2000),
    "trec": Published(32.0, "trec", "trec/test.jsonl", 500),
    # LM-BFF tests on SNLI's development split, which this file is a sample of.
    "snli": Published(49.5, "snli", "snli/train.jsonl", 9842, without_last_character),
    "rte": Published(51.3, "rte", "rte/test.jsonl", 277, without_last_character),
    "agnews": Published(69.5, "agnews", "agnews/test.jsonl", 7600, among_patterns),
}


def run(data: Path, paper: Published, limit: int, model: str) -> dict[str, Any]:
    task = structs.replace(task_named(f"paper-{paper.task}"), model=model)
    rows = paper.prepare(read_rows(data / paper.file, limit))
    hits: dict[str, list[bool]] = {}
    for row, found in zip(rows, Labeler.from_task(task, exact=True).label(rows), strict=True):
        hits.setdefault(row.get("pattern", ""), []).append(found.label == row["label"])
    return {"rows": len(rows), "patterns": {pattern: 100 * fmean(own) for pattern, own in hits.items()}}


def cells(paper: Published, rows: int, patterns: dict[str, float]) -> list[str]:
    accuracy = fmean(patterns.values())
    # What drawing these rows from the paper's split can explain, at 95%. The whole split leaves nothing to chance.
    chance = 1.96 * math.sqrt(accuracy * (100 - accuracy) / rows * max(1 - rows / paper.size, 0))
    figures = [f"{accuracy:.1f}", f"{paper.accuracy:.1f}", f"{accuracy - paper.accuracy:+.1f}", f"{chance:.1f}"]
    return [f"{rows:,} of {paper.size:,}", *figures, ", ".join(f"{own:.1f}" for key, own in patterns.items() if key)]


def main(
    data: Path,
    names: Names = None,
    rows: Annotated[int, typer.Option(min=1, max=2000)] = 2000,
    model: str = "FacebookAI/roberta-large",
) -> None:
    if unknown := set(names or ()) - set(SETS):
        raise typer.BadParameter(f"There is no set {min(unknown)}. Choose among {', '.join(SETS)}.")

    def line(name: str) -> list[str]:
        key = f"zero-shot-{Path(model).name}-{name}-{min(rows, SETS[name].size)}"
        return [name, *cells(SETS[name], **remembered(key, run, data, SETS[name], rows, model))]

    header = ["Set", "Rows", "Accuracy", "Published", "Difference", "Sampling error", "By pattern"]
    print_table(header, map(line, names or SETS))
