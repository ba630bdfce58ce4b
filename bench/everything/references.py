"""What the lines of `bench everything` are set beside: a peer does the same job, and a floor the least part of it."""

import random
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from bench.everything.workbench import Input, Workbench
from bench.shared import method_peers, peers
from bench.shared.data import Rows, texts_of, without_gold
from bench.shared.measuring import timed
from toolkit import Task
from toolkit_export.files import weight_files
from toolkit_export.source import locate

BUDGET = 1024  # tokens in a peer's batch
TIMED_STEPS = 2
START_UP = """
import sys, onnxruntime, tokenizers
for path in sys.argv[1:]:
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass
"""


class Reference(NamedTuple):
    name: str
    seconds: float
    floor: bool = False
    labels: tuple[str, ...] = ()  # of the first rows


def start_up(bench: Workbench, task: Task) -> Reference:
    folder = locate(task.model)
    weights = [folder / name for name in weight_files(folder)]
    seconds = min(bench.python("-c", START_UP, *weights) for _ in range(2))  # The first may read from the disk.
    return Reference("import onnxruntime and tokenizers, read the weights", seconds, floor=True)


def labelling(bench: Workbench, given: Input, most: int = 10**9, dtype: torch.dtype = peers.CPU_DTYPE) -> Reference:
    """Torch on length-sorted batches. It gets half of a large input, and its time is scaled by the texts' length."""

    def size(rows: Rows) -> int:
        return sum(len(row.get("text", "")) + 30 for row in rows)  # with about a template's characters

    peer = method_peers.torch_peer(given.task, dtype)
    rows = without_gold(given.rows)
    part = rows[: min(max(len(rows) // 2, 10), most)]
    peer(part[:1], BUDGET)
    seconds, labels = bench.time(peer, part, BUDGET)
    name = peers.TORCH + f", scaled from {len(part):,} rows" * (len(part) < len(rows))
    return Reference(name, seconds * size(rows) / size(part), labels=tuple(labels))


def one_pass(bench: Workbench, given: Input) -> Reference:
    """The whole vocabulary's scores at each example's mask, which a search for label words starts from."""
    peer = method_peers.fill(given.task.model, {"": str(given.task.template)}, "kind", stock=False)
    rows = [{"text": row["text"], "kind": ""} for row in given.rows]
    peer(rows[:1], BUDGET)
    return Reference(f"one pass of {peers.TORCH} over the examples", bench.time(peer, rows, BUDGET)[0], floor=True)


def plain_seconds(task: Task, rows: Rows, steps: int) -> float:
    """Time steps of 8 rows in fp32, with a label's first token as its word."""
    problem, chance = peers.Problem(task), random.Random(0)
    model = problem.model().train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        batch = chance.choices(rows, k=8)
        inputs = problem.tokenizer(problem.prompts(texts_of(batch)), padding=True, return_tensors="pt")
        gold = torch.tensor([problem.names.index(row["label"]) for row in batch])
        torch.nn.functional.cross_entropy(problem.pick(model(**inputs).logits, inputs.input_ids), gold).backward()
        optimiser.step()
        optimiser.zero_grad()

    step()  # The first also makes Adam's moments.
    return sum(timed(step) for _ in range(steps))


def training(bench: Workbench, given: Input, steps: int) -> Reference:
    seconds = bench.time(plain_seconds, given.task, given.rows, TIMED_STEPS)[1] * steps / TIMED_STEPS
    return Reference(f"{steps} steps of plain fp32 torch, scaled from {TIMED_STEPS}, with no export", seconds)


def exporting(bench: Workbench, task: Task) -> Reference:
    seconds, _ = bench.time(peers.optimum, peers.Problem(task), bench.folder, int8=True)
    return Reference("Optimum's export and int8 rewrite, loaded", seconds)


def copying(bench: Workbench, bundle: Path) -> Reference:
    return Reference("copy the bundle", bench.time(shutil.copytree, bundle, bench.folder / "copy")[0], floor=True)


def parsing(bench: Workbench, given: Input, write: int = 0) -> Reference:
    def bare() -> None:
        pairs, kept, chance = Counter[Any](), [], write / len(given.rows)
        with given.path.open("rb") as lines:
            for row in map(msgspec.json.decode, lines):
                pairs[row["label"], row["pred_label"]] += 1
                if write and random.random() < chance:
                    kept.append(row)
        (bench.folder / "bare.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(kept))

    return Reference("parse, count" + " and write" * bool(write), bench.time(bare)[0], floor=True)


def interpreter(bench: Workbench) -> Reference:
    return Reference("import msgspec and numpy", bench.python("-c", "import msgspec, numpy"), floor=True)
