"""SetFit on the splits that `bench.fewshot` trains on. Finished runs are kept, so the same command goes on.

python -m bench.setfit_peer DATA
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from bench.common import SEEDS, TEST_ROWS, agreement, print_table, read_rows, remembered
from toolkit.train.splits import per_class

MODEL = "sentence-transformers/paraphrase-mpnet-base-v2"
# Examples of each class, and pairs drawn for each example. The paper draws 20.
SETS = {"sst2": (16, 20), "agnews": (16, 20), "banking77": (8, 5)}


def run(data: Path, name: str) -> dict[str, float]:
    shots, iterations = SETS[name]
    rows, test = read_rows(data / name / "train.jsonl"), read_rows(data / name / "test.jsonl", TEST_ROWS)
    drawn, _ = per_class(range(1, len(rows) + 1), [[row["label"]] for row in rows], shots, SEEDS[0])
    examples = Dataset.from_list([{"text": rows[at]["text"], "label": rows[at]["label"]} for at in drawn])
    model = SetFitModel.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, num_iterations=iterations, report_to="none", save_strategy="no")
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            Trainer(model, settings, examples).train()
        seconds = time.perf_counter() - started
    found = model.predict([row["text"] for row in test])
    return {"score": agreement(list(found), [row["label"] for row in test]), "seconds": seconds}


if __name__ == "__main__":
    results = {name: remembered(f"setfit-{name}", run, Path(sys.argv[1]), name) for name in sys.argv[2:] or SETS}
    lines = [(name, f"{100 * own['score']:.1f}", f"{own['seconds']:.0f}") for name, own in results.items()]
    print_table(["Set", "Accuracy", "Training, seconds"], lines)
