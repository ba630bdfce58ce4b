"""Rows in, tables out."""

import json
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from toolkit.task.spec import Task, read_task

OUT, TASKS = Path(__file__).parent / "out", Path(__file__).parent / "tasks"
ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-cased"
SEEDS = (13, 21, 42)
TEST_ROWS = 1000
Rows = list[dict[str, Any]]


def task_named(name: str) -> Task:
    return read_task(TASKS / f"{name}.toml")


def read_rows(path: Path, limit: int | None = None) -> Rows:
    with path.open("rb") as file:
        return [json.loads(line) for line in islice(file, limit)]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def label_names(path: Path) -> list[str]:
    return sorted({row["label"] for row in read_rows(path)})


def lama_templates(folder: Path) -> dict[str, str]:
    return {
        row["relation"]: row["template"].replace("[X]", "{subject}").replace("[Y]", "{label}")
        for row in read_rows(folder / "relations.jsonl")
    }


def timed(job: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - started


@contextmanager
def counted_work(backend_class: Any) -> Iterator[list[float]]:
    """Yield a list of the tokens in each call of such a backend. A token in fp32 counts at its usual cost in int8."""
    from toolkit.distillation.costs import EXACT_WORK

    work: list[float] = []
    run = backend_class.run

    def counted(backend, sequences, *arguments, precision, **options):
        work.append(sequences.input_ids.lengths.sum() * (EXACT_WORK if precision == "fp32" else 1))
        return run(backend, sequences, *arguments, precision=precision, **options)

    with patch.object(backend_class, "run", counted):
        yield work


def remembered(name: str, job: Callable[..., Any], *arguments: object) -> Any:
    """A long job's result, which is kept in bench/out. Delete its file there to measure it again."""
    path = OUT / f"{name}.json"
    if not path.exists():
        remember(name, job(*arguments))
    return json.loads(path.read_text())


def remember(name: str, result: object) -> None:
    OUT.mkdir(exist_ok=True)
    (OUT / f"{name}.json").write_text(json.dumps(result))


def labels_in(path: Path) -> list[Any]:
    return [row["pred_label"] for row in read_rows(path)]


def agreement(labels: Sequence[Any], reference: Sequence[Any]) -> float:
    """The share of `labels` that equal the start of `reference`."""
    return sum(a == b for a, b in zip(labels, reference, strict=False)) / len(labels)


def mean_precision(found: Sequence[str], rows: Rows) -> float:
    """P@1 for each relation, averaged over the relations."""
    hits: dict[str, list[bool]] = {}
    for answer, row in zip(found, rows, strict=True):
        hits.setdefault(row["relation"], []).append(answer == row["object"])
    return fmean(map(fmean, hits.values()))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as soon as `rows` gives it."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def setting(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return "; ".join([named[1] if named else platform.machine(), *(f"{name} {version(name)}" for name in packages)])
