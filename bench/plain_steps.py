"""The default sst2 run beside 150 steps of plain torch on the same examples. Loading and export are left out.

python -m bench.plain_steps sst2/train.jsonl
"""

import random
import sys
import tempfile
from pathlib import Path

import torch

from bench.common import SEEDS, Rows, print_table, read_rows, task_named, timed
from bench.peers import Problem
from toolkit import Task
from toolkit.api.training import train_bundle
from toolkit.train.splits import per_class


def plain_seconds(task: Task, rows: Rows, steps: int) -> float:
    """For steps of 8 rows in fp32, with a label's first token as its word."""
    problem, chance = Problem(task), random.Random(0)
    model = problem.model().train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        batch = chance.sample(rows, 8)
        inputs = problem.tokenizer(problem.prompts([row["text"] for row in batch]), padding=True, return_tensors="pt")
        gold = torch.tensor([problem.names.index(row["label"]) for row in batch])
        torch.nn.functional.cross_entropy(problem.pick(model(**inputs).logits, inputs.input_ids), gold).backward()
        optimiser.step()
        optimiser.zero_grad()

    step()  # The first also makes Adam's moments.
    return sum(timed(step) for _ in range(steps))


if __name__ == "__main__":
    rows = read_rows(path := Path(sys.argv[1]))
    drawn, _ = per_class(range(1, len(rows) + 1), [[row["label"]] for row in rows], 16, SEEDS[0])
    task = task_named("roberta-sst2")
    plain = plain_seconds(task, [rows[at] for at in drawn], 150)
    with tempfile.TemporaryDirectory() as folder:
        ours = train_bundle(task, path, Path(folder) / "bundle", shots=16).seconds
    print_table(
        ["Plain torch, seconds", "toolkit, seconds", "Share"], [[f"{plain:.0f}", f"{ours:.0f}", f"{ours / plain:.2f}"]]
    )
