"""Truncating against windows, on the rows that are too long for the model. The other rows get the same answer.

python -m bench.long_texts DATA
"""

import sys
from pathlib import Path
from typing import Any

from msgspec import structs

from bench.common import agreement, print_table, read_rows, remembered, task_named
from toolkit import Labeler

TASKS = {"imdb": "roberta-sst2", "gnad10": "xlm-roberta-gnad10"}


def run(data: Path, name: str) -> dict[str, Any]:
    rows, task, result = read_rows(data / name / "test.jsonl"), task_named(TASKS[name]), {}
    for mode in ("truncate", "windows"):
        labeler = Labeler.from_task(structs.replace(task, calibration="content-free", long_text=mode))
        shortened = labeler.predictor.method.scorer.render([(row["text"],) for row in rows]).shortened
        long = [row for row, cut in zip(rows, shortened, strict=True) if cut]
        result[mode] = agreement([p.label for p in labeler.label(long)], [row["label"] for row in long])
    return result | {"rows": f"{len(long)} of {len(rows):,}"}


if __name__ == "__main__":
    results = {name: remembered(f"long-{name}", run, Path(sys.argv[1]), name) for name in sys.argv[2:] or TASKS}
    lines = [[name, own["rows"], f"{own['truncate']:.1%}", f"{own['windows']:.1%}"] for name, own in results.items()]
    print_table(["Set", "Long rows", "truncate", "windows"], lines)
