"""Rows in, tables out."""

import json
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

OUT = Path(__file__).parent / "out"
SEEDS = (13, 21, 42)
TEST_ROWS = 1000


def read_rows(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    with path.open("rb") as file:
        return [json.loads(line) for line in islice(file, limit)]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def timed(job: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - started


def remembered(name: str, job: Callable[..., Any], *arguments: object) -> Any:
    """A long job's result, which is kept in bench/out. Delete its file there to measure it again."""
    path = OUT / f"{name}.json"
    if not path.exists():
        result = job(*arguments)
        OUT.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def labels_in(path: Path) -> list[Any]:
    return [row["pred_label"] for row in read_rows(path)]


def agreement(labels: Sequence[Any], reference: Sequence[Any]) -> float:
    """The share of `labels` that equal the start of `reference`."""
    return sum(a == b for a, b in zip(labels, reference, strict=False)) / len(labels)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def setting(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return "; ".join([named[1] if named else platform.machine(), *(f"{name} {version(name)}" for name in packages)])
