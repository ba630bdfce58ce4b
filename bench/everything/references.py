"""What the lines of `bench.everything` are set beside: a peer does the same job, and a floor the least part of it."""

import random
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from bench import method_peers, peers
from bench.common import Rows
from bench.plain_steps import plain_seconds
from bench.workbench import Input, Workbench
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


def torch_peer(task: Task, dtype: torch.dtype) -> method_peers.Peer:
    if not task.labels:
        return method_peers.fill(task.model, task.template, task.template_by, stock=False)
    problem = peers.Problem(task)
    if not problem.nli and any(" " in word for word in problem.words):
        phrases = method_peers.max_first(task.model, problem.template, problem.words, stock=False)
        names = dict(zip(problem.words, problem.names, strict=True))
        return lambda rows, budget: [names[word] for word in phrases(rows, budget)]
    scores = peers.torch_sorted(problem, dtype)
    return lambda rows, budget: [problem.names[at] for at in scores([row["text"] for row in rows], budget).argmax(1)]


def labelling(bench: Workbench, given: Input, most: int = 10**9, dtype: torch.dtype = torch.bfloat16) -> Reference:
    """Torch on length-sorted batches. It gets half of a large input, and its time is scaled by the texts' length."""

    def size(rows: Rows) -> int:
        return sum(len(row.get("text", "")) + 30 for row in rows)  # with about a template's characters

    peer = torch_peer(given.task, dtype)
    rows = [{key: value for key, value in row.items() if key != "label"} for row in given.rows]
    part = rows[: min(max(len(rows) // 2, 10), most)]
    peer(part[:1], BUDGET)
    seconds, labels = bench.time(peer, part, BUDGET)
    name = "torch bf16" + f", scaled from {len(part):,} rows" * (len(part) < len(rows))
    return Reference(name, seconds * size(rows) / size(part), labels=tuple(labels))


def one_pass(bench: Workbench, given: Input) -> Reference:
    """The whole vocabulary's scores at each example's mask, which a search for label words starts from."""
    peer = method_peers.fill(given.task.model, {"": str(given.task.template)}, "kind", stock=False)
    rows = [{"text": row["text"], "kind": ""} for row in given.rows]
    peer(rows[:1], BUDGET)
    return Reference("one pass of torch bf16 over the examples", bench.time(peer, rows, BUDGET)[0], floor=True)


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
