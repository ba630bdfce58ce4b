"""Rows, data sets and task files. A folder of data holds NAME/train.jsonl and NAME/test.jsonl for each set."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from toolkit.task.spec import Task, read_task

CHECKOUT = Path(__file__).resolve().parents[2]
TASKS = CHECKOUT / "bench" / "tasks"
ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-cased"
SENTIMENT = {"negative": "terrible", "positive": "great"}
NONE = "out_of_scope"  # the gold label of a row that no label fits
SEEDS = (13, 21, 42)
MOST_ROWS = {"agnews": 1200, "emotion": 1200, "imdb": 300, "gnad10": 200, "goemotions": 1000}  # The files are shuffled.

Rows = list[dict[str, Any]]
Names = Annotated[list[str] | None, typer.Argument()]


def task_named(name: str) -> Task:
    return read_task(TASKS / f"{name}.toml")


def read_rows(path: Path, limit: int | None = None) -> Rows:
    with path.open("rb") as file:
        return [json.loads(line) for line in islice(file, limit)]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_scores(output: Path, rows: Rows, names: list[str], scores: np.ndarray) -> None:
    """Write rows with the fields that toolkit adds, from their [rows, labels] scores."""
    for row, own in zip(rows, scores, strict=True):
        table = dict(zip(names, own.tolist(), strict=True))
        row.update(pred_label=names[own.argmax()], pred_score=float(own.max()), pred_scores=table)
    write_rows(output, rows)


def texts_of(rows: Iterable[dict[str, Any]]) -> list[str]:
    return [row["text"] for row in rows]


def without_gold(rows: Rows) -> Rows:
    """Return copies of the rows with no `label`, which a peer would else put into its template."""
    return [{key: value for key, value in row.items() if key != "label"} for row in rows]


def label_names(path: Path) -> list[str]:
    return sorted({row["label"] for row in read_rows(path)})


def labels_in(path: Path) -> list[Any]:
    return [row["pred_label"] for row in read_rows(path)]


def in_scope(data: Path, name: str, split: str) -> Rows:
    """Return the texts and gold labels of a set's rows that some label fits."""
    rows = read_rows(data / name / f"{split}.jsonl")
    return [{"text": row["text"], "label": row["label"]} for row in rows if row["label"] != NONE]


def corpus(data: Path, name: str, split: str = "test") -> tuple[Rows, list[str]]:
    """Return a set's first rows that have a label, and all its labels' names."""
    rows = in_scope(data, name, split)
    names = {label for row in rows for label in np.atleast_1d(row["label"]).tolist()}
    return rows[: MOST_ROWS.get(name)], sorted(names)


def lama_templates(folder: Path) -> dict[str, str]:
    return {
        row["relation"]: row["template"].replace("[X]", "{subject}").replace("[Y]", "{label}")
        for row in read_rows(folder / "relations.jsonl")
    }
