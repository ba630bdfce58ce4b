"""Accuracy of the untrained methods. DATA holds NAME/train.jsonl and NAME/test.jsonl, with `label` as the gold field.

python -m bench.accuracy copa|demonstrations|lengths DATA
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from msgspec import structs

from bench.common import ROBERTA, label_names, print_table, read_rows, write_rows
from toolkit import Demonstrations, Labeler, Task
from toolkit.api.bundles import load_task
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.scoring.method import Method
from toolkit.task.spec import read_task

CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = {"World": "World", "Sports": "Sports", "Business": "Business", "Sci/Tech": "Technology"}
PROMPTS = {
    ("sst2", ROBERTA): ("{text} It was {label}.", {"negative": "terrible", "positive": "great"}),
    ("sst2", CAUSAL): ("Review: {text}\nSentiment: {label}", {"negative": "Negative", "positive": "Positive"}),
    ("agnews", ROBERTA): ("{text} Category: {label}.", TOPICS),
    ("agnews", CAUSAL): ("Article: {text}\nAnswer: {label}", TOPICS),
}


def accuracy(task: Task, rows: list[dict[str, Any]]) -> str:
    found = Labeler.from_task(task).label(rows)
    return f"{100 * np.mean([p.label == row['label'] for p, row in zip(found, rows, strict=True)]):.1f}"


def copa(data: Path, rows: int) -> None:
    task, test = (
        read_task(Path(__file__).parents[1] / "examples" / "copa.toml"),
        read_rows(data / "copa" / "test.jsonl", rows),
    )
    variants = [
        {"decoding": "max-first"},
        {"decoding": "left-to-right"},
        {"decoding": "one-pass"},
        {"masks": "longest"},
        {"model": CAUSAL},
    ]
    print_table(
        ["copa", "accuracy"], [[variant, accuracy(structs.replace(task, **variant), test)] for variant in variants]
    )


def demonstrations(data: Path, rows: int) -> None:
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for (name, model), (template, words) in PROMPTS.items():
            pool = str(write_rows(Path(folder) / "pool.jsonl", read_rows(data / name / "train.jsonl", 1000)))
            choices = [
                None,
                Demonstrations(pool, "random"),
                Demonstrations(pool, "nearest"),
                Demonstrations(pool, sets=4),
            ]
            tasks = [Task(model=model, template=template, labels=words, demonstrations=choice) for choice in choices]
            table.append(
                [name, model, *(accuracy(task, read_rows(data / name / "test.jsonl", rows)) for task in tasks)]
            )
    print_table(["set", "model", "none", "random", "nearest", "sample, 4 sets"], table)


def lengths(data: Path, rows: int) -> None:
    """Do long label names lose? Scored once, in int8, and decided with and without the default calibration."""
    names = label_names(data / "banking77" / "test.jsonl")
    test = read_rows(data / "banking77" / "test.jsonl", rows)
    task, export, *_ = load_task(Task(model=ROBERTA, template="{text} This is about {label}.", labels=names))
    scorer = Method.of(task, export).scorer
    with OnnxBackend(Engine.open(export, "cpu", output_head=scorer.output_head)) as workers:
        rendered = scorer.render([(row["text"],) for row in test])
        logits = scorer.logits(
            rendered, np.ones((len(test), len(names)), bool), partial(workers.run, precision="int8")
        ).values
        bias = scorer.content_free(partial(workers.run, precision="fp32"))
    tokens, gold = (rendered.candidates[0][0] >= 0).sum(axis=1), np.array([names.index(row["label"]) for row in test])
    chosen = {"gold labels": gold, "none": logits.argmax(axis=1), "content-free": (logits - bias).argmax(axis=1)}
    print_table(
        ["calibration", "accuracy", "mean tokens of the label", "labels of 5 tokens or more"],
        [
            [key, f"{100 * (own == gold).mean():.1f}", f"{tokens[own].mean():.1f}", f"{(tokens[own] >= 5).mean():.0%}"]
            for key, own in chosen.items()
        ],
    )


def main(table: str, data: Path, rows: int = 200) -> None:
    {"copa": copa, "demonstrations": demonstrations, "lengths": lengths}[table](data, rows)


if __name__ == "__main__":
    typer.run(main)
