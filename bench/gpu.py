"""toolkit beside its peers on one GPU: parity first, then tokens/s and FLOP/s from file to file.

    python -m bench.gpu

It needs no network, and ends within 8 minutes: each step is a child process, stopped when the time is up. The models
have random weights at their real shapes. `--rehearse` runs the same steps on a CPU with small models.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from bench import peers, shapes
from bench.common import agreement, labels_in, print_table, read_rows, write_rows
from toolkit import Labeler, Plan, ToolkitError, export
from toolkit.runtime.devices import gpus_named
from toolkit.task.files import read_task, task_from

SECONDS = 450
LENGTHS = {"short": (8, 48), "long": (150, 450)}
PARITY_ROWS = 48


class Step:
    """The work of one child process, on one model."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.folder, self.rehearse, self.name = folder, rehearse, folder.name
        self.device = "cpu" if rehearse else "cuda:0"
        self.half = torch.float32 if rehearse else torch.float16

    def problem(self) -> peers.Problem:
        task = read_task(self.folder / "task.toml")
        settings = {"template": task.template, "labels": task.labels, "model": str(self.folder / "model")}
        return peers.Problem(task_from(settings))

    def prepare(self) -> None:
        shapes.write_task(self.folder, self.name, self.rehearse)
        export(self.folder / "task.toml", self.folder / "bundle")
        words = (20_000 if self.rehearse else 6_000_000) // {"roberta-base": 1, "roberta-large": 3}.get(self.name, 8)
        for kind, (shortest, longest) in LENGTHS.items():
            shapes.write_corpus(self.folder / f"{kind}.jsonl", words, shortest, longest)

    def toolkit(self) -> None:
        problem, labeler = self.problem(), Labeler.from_bundle(self.folder / "bundle", device=self.device)
        texts = [row["text"] for kind in LENGTHS for row in read_rows(self.folder / f"{kind}.jsonl", PARITY_ROWS // 2)]
        expected = peers.torch_sorted(problem, torch.float32, self.device)(texts, 4096)
        # Random weights give all rows nearly the same scores, so the error must also be small beside their spread.
        spread, fast = np.ptp(expected, axis=0).max(), "int8" if self.rehearse else "fp16"
        for precision, allowed in (("fp32", min(1e-3, spread / 20)), (fast, min(0.03, spread / 2))):
            found = labeler.label(texts, plan=Plan([0.0] * len(problem.names), precision))
            error = np.abs([list(p.scores.values()) for p in found] - expected).max()
            typer.echo(f"{self.name} {precision}: scores differ from torch's fp32 by at most {error:.2g}", err=True)
            if not error <= allowed:
                sys.exit(f"Parity failed: {allowed} is allowed.")
        exact = Labeler.from_bundle(self.folder / "bundle", device=self.device, exact=True)
        for kind in LENGTHS:
            exact.label_file(self.part(kind, 32), self.folder / f"{kind}.exact.jsonl")
        self.time(problem, "toolkit", 1, lambda corpus, output: labeler.label_file(corpus, output, overwrite=True))

    def eager(self) -> None:
        problem = self.problem()
        self.peer(problem, "pipeline fp16", 32, peers.pipeline(problem, self.half, self.device), (32, 128))
        self.peer(problem, "torch fp16, sorted", 4, peers.torch_sorted(problem, self.half, self.device), (16384, 65536))

    def compiled(self) -> None:
        problem = self.problem()
        peer = peers.torch_sorted(problem, self.half, self.device, compiled=True)
        self.peer(problem, "torch.compile fp16, sorted", 4, peer, (32768,))

    def peer(self, problem: peers.Problem, name: str, share: int, peer: peers.Peer, settings: tuple[int, ...]) -> None:
        for setting in settings:
            self.time(
                problem, name, share, lambda corpus, output, s=setting: problem.label_file(peer, s, corpus, output)
            )

    def part(self, kind: str, share: int) -> Path:
        rows = read_rows(self.folder / f"{kind}.jsonl")
        return write_rows(self.folder / f"{kind}.{share}.jsonl", rows[: max(len(rows) // share, 2)])

    def time(self, problem: peers.Problem, name: str, share: int, job: Callable[..., object]) -> None:
        """Print a JSON line for each length. Slow runners get one row in `share`."""
        config = json.loads((self.folder / "model" / "config.json").read_text())
        width, inner, depth = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
        for kind in LENGTHS:
            output = self.folder / "out.jsonl"
            job(self.part(kind, 8 * share), output)
            corpus, started = self.part(kind, share), time.perf_counter()
            job(corpus, output)
            seconds, labels = time.perf_counter() - started, labels_in(output)
            sample = [row["text"] for row in read_rows(corpus, 2000)]
            lengths = np.array([len(ids) for ids in problem.encode(sample)])
            rate = len(labels) / len(sample) / seconds
            flop = depth * (lengths * (8 * width**2 + 4 * width * inner) + 4 * width * lengths**2.0).sum()
            reference = labels_in(self.folder / f"{kind}.exact.jsonl")
            agreed = agreement(labels[: len(reference)], reference)
            print(json.dumps([self.name, kind, name, lengths.sum() * rate, flop * rate, agreed]), flush=True)


def main(rehearse: bool = False, step: Annotated[tuple[str, Path] | None, typer.Option(hidden=True)] = None) -> None:
    if step:
        getattr(Step(step[1], rehearse), step[0])()
        return
    deadline = time.monotonic() + SECONDS
    try:
        print("A rehearsal on the CPU." if rehearse else f"{gpus_named('cuda:0')}: {torch.cuda.get_device_name()}")
    except (ToolkitError, AssertionError, RuntimeError) as error:
        sys.exit(f"{error}\nThis needs a GPU and a CUDA build of torch. --rehearse runs the steps on a CPU.")
    results: dict[tuple[str, str, str], list[Any]] = {}

    def start(action: str, folder: Path) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "bench.gpu", "--step", action, str(folder), *["--rehearse"] * rehearse]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    def finish(child: subprocess.Popen[str], most: float) -> bool:
        try:
            printed = child.communicate(timeout=max(min(most, deadline - time.monotonic()), 0))[0]
        except subprocess.TimeoutExpired as stopped:
            child.kill()
            printed = (stopped.output or b"").decode()
        for line in printed.splitlines():
            if line.startswith("["):
                model, kind, name, *figures = json.loads(line)
                results[model, kind, name] = max(figures, results.get((model, kind, name), figures))
        if child.wait():
            print(f"Unfinished: {' '.join(child.args[4:6])}")
        return not child.returncode

    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TOOLKIT_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        folders = [Path(scratch) / name for name in shapes.SHAPES]
        prepared = [finish(child, 200) for child in [start("prepare", folder) for folder in folders]]
        if not all(prepared) or not all(finish(start("toolkit", folder), 90) for folder in folders):
            sys.exit("toolkit failed, so no figures are given.")
        for action in ("eager", "compiled"):
            for folder in folders:
                finish(start(action, folder), 120)

    table = []
    for (model, kind, name), (tokens, flops, agreed) in sorted(results.items()):
        rivals = [figures[0] for key, figures in results.items() if key[:2] == (model, kind) and key[2] != "toolkit"]
        ratio = f"{tokens / max(rivals):.2f}x" if rivals else ""
        table.append([model, kind, name, f"{tokens:,.0f}", f"{flops / 1e12:.1f}", f"{agreed:.1%}", ratio])
    print_table(["model", "rows", "", "tokens/s", "TFLOP/s", "labels equal to fp32's", "against the best peer"], table)


if __name__ == "__main__":
    typer.run(main)
