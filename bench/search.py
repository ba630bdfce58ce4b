"""Prompt search from a poor start, then default training. Finished runs are kept, so the same command goes on.

python -m bench.search DATA [NAME ...]
"""

import string
import sys
import time
from pathlib import Path
from typing import Any

from msgspec import structs

from bench.common import ROBERTA, TEST_ROWS, label_names, print_table, read_rows, remembered, task_named
from bench.fewshot import trained
from toolkit import Task
from toolkit.api.search import search_prompts

NAMES = ["sst2-verbalizer", "sst2-template", "trec-verbalizer", "trec-template", "banking77-verbalizer"]


def run(data: Path, name: str, target: Any) -> dict[str, Any]:
    examples, options = data / name / "train.jsonl", {"shots": 16}
    if name == "banking77":  # for the time that 77 classes take before any fine-tuning
        labels = label_names(examples)
        task, options = (
            Task(model=ROBERTA, template="{text} Topic: {label}.", labels=labels),
            {"shots": 8, "rerank": False},
        )
    elif target == "verbalizer":
        task = task_named(f"roberta-{name}")
        task = structs.replace(task, labels=dict(zip(task.labels, string.ascii_uppercase, strict=False)))
    else:
        task = structs.replace(task_named(f"roberta-{name}"), template="{text} {label}")
    started = time.perf_counter()
    found = search_prompts(target, task, examples, progress=True, **options)
    result = {"search": time.perf_counter() - started, "table": str(found)}
    print(found, file=sys.stderr)
    test = read_rows(data / name / "test.jsonl", TEST_ROWS)
    return result | ({} if name == "banking77" else trained(found.best, examples, test, **options))


if __name__ == "__main__":
    results = {n: remembered(f"search-{n}", run, Path(sys.argv[1]), *n.split("-")) for n in sys.argv[2:] or NAMES}
    print_table(
        ["Search", "Seconds", "Best", "Accuracy after training"],
        [
            [
                name,
                f"{own['search']:.0f}",
                own["table"].splitlines()[1][31:],
                f"{own['score']:.1%}" if "score" in own else "",
            ]
            for name, own in results.items()
        ],
    )
