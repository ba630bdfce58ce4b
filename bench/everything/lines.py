"""The lines of `bench everything`. Together they cover every command, size, length, label count and model size.

Where a line must export a model, it runs only one of the command and Python, and another line runs the other.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import toolkit
from bench.everything import references
from bench.everything.references import Reference
from bench.everything.workbench import Case, Input, Workbench
from bench.shared.data import labels_in
from bench.shared.metrics import agreement
from toolkit import Filler, Labeler

STEPS_A_SECOND = 3  # of training roberta-base on two cores, roughly


@dataclass(frozen=True)
class Result:
    input: str
    command: float | None
    python: float | None
    beside: Reference
    note: str = ""
    start_up: bool = False  # whether the floor, too, is timed from start to exit

    @property
    def by_command(self) -> bool:
        return self.start_up or self.python is None

    @property
    def gap(self) -> float:
        return ((self.command if self.by_command else self.python) or 0) / self.beside.seconds

    @property
    def lost(self) -> float:
        return (self.gap - 1) * self.beside.seconds


def _verb(given: Input) -> tuple[str, Any]:
    return ("label", Labeler) if given.task.labels else ("fill", Filler)


def _loaded(bench: Workbench, case: Case, kind: Any = Labeler, **options: Any) -> Any:
    """With both tiers, which would else be loaded within the timed call."""
    runner = kind.from_bundle(bench.bundle(case), **options)
    for precision in ("fp32", runner.predictor.device.fast):
        runner.predictor.engines["main"].graph(precision)
    return runner


def start_up(bench: Workbench, case: Case) -> Result:
    given, bundle = bench.input(case, None), bench.bundle(case)
    verb, kind = _verb(given)
    arguments = (verb, given.path, "--bundle", bundle, "--overwrite")
    first, again = bench.command(*arguments), bench.command(*arguments)
    python, _ = bench.time(lambda: list(getattr(kind.from_bundle(bundle), verb)(given.rows)))
    note = f"{first:.2f} s the first time; Python's time includes loading"
    return Result(given.title, again, python, references.start_up(bench, given.task), note, start_up=True)


def label(bench: Workbench, case: Case, passes: float | None = 1, fewest: int = 10, **options: float) -> Result:
    given, output = bench.input(case, passes, fewest), bench.folder / "out.jsonl"
    verb, kind = _verb(given)
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = bench.command(verb, given.path, "--bundle", bench.bundle(case), *flags)
    python, summary = bench.time(getattr(_loaded(bench, case, kind, **options), f"{verb}_file"), given.path, output)
    peer = references.labelling(bench, given, most=500 if options else len(given.rows))
    tiers = ", ".join(f"{count / len(given.rows):.0%} {tier}" for tier, count in summary.tally.tiers.items())
    agreed = agreement(peer.labels, labels_in(output))
    note = f"{len(given.rows) / python:,.1f} rows/s; {tiers}; {agreed:.1%} of labels equal the peer's"
    return Result(given.title, command, python, peer, note)


def export(bench: Workbench, case: Case) -> Result:
    task = bench.task(case)
    with patch.dict(os.environ, TOOLKIT_CACHE=str(bench.folder / "cache")):
        command = bench.command("export", bench.task_file(task), "-o", bench.folder / "bundle")
    peer = references.exporting(bench, task)
    return Result(
        f"{task.model}, with an empty cache", command, None, peer, "The command's time includes importing torch"
    )


def export_cached(bench: Workbench, case: Case) -> Result:
    task, bundle = bench.task(case), bench.bundle(case)
    command = bench.command("export", bench.task_file(task), "-o", bench.folder / "command")
    python, _ = bench.time(toolkit.export, task, bench.folder / "python")
    return Result(f"{task.model}, exported before", command, python, references.copying(bench, bundle))


def train_command(bench: Workbench, case: Case, steps: int = 30) -> Result:
    given = bench.examples(case, 5)
    options = ("--examples", given.path, "-o", bench.folder / "bundle", "--steps", steps, "--batch-size", 8)
    command = bench.command("train", bench.task_file(given.task), *options)
    return Result(given.title, command, None, references.training(bench, given, steps))


def train_python(bench: Workbench, case: Case) -> Result:
    steps = math.ceil(bench.seconds * STEPS_A_SECOND)
    given = bench.examples(case, max(steps // 20, 1))
    python, run = bench.time(
        toolkit.train_bundle, given.task, given.path, bench.folder / "bundle", steps=steps, batch_size=8
    )
    note = f"{run.seconds:.1f} s of training; the rest is loading and export"
    return Result(given.title, None, python, references.training(bench, given, run.steps), note)


def _search(bench: Workbench, case: Case, given: Input, *flags: object, **options: Any) -> tuple[float, float, Any]:
    bench.bundle(case)
    files = (bench.task_file(given.task), "--examples", given.path, "-o", bench.folder / "better.toml")
    command = bench.command("search", "verbalizer", *files, *flags)
    return command, *bench.time(toolkit.search_prompts, "verbalizer", given.task, given.path, **options)


def search(bench: Workbench, case: Case, shots: int | None = None) -> Result:
    given = bench.examples(case, shots or math.ceil(bench.seconds / 3))
    command, python, _ = _search(bench, case, given, "--no-rerank", rerank=False)
    return Result(given.title, command, python, references.one_pass(bench, given), "Label words, with no rerank")


def search_rerank(bench: Workbench, case: Case) -> Result:
    given, steps = bench.examples(case, 32), math.ceil(bench.seconds * STEPS_A_SECOND / 4)
    command, python, found = _search(
        bench, case, given, "--candidates=3", f"--steps={steps}", candidates=3, steps=steps
    )
    peer = references.training(bench, given, steps * len(found.candidates))
    return Result(given.title, command, python, peer, f"The peer tunes all {len(found.candidates)} prompts in full")


def from_labelled(bench: Workbench, case: Case, verb: str, rows_a_second: int = 0) -> Result:
    """`sample` or `evaluate`, which need no model."""
    given, count = bench.labelled(case, max(round(bench.seconds * rows_a_second), 10)), 0
    if verb == "sample":
        count = min(200, len(given.rows) // 2)
        command = bench.command(verb, given.path, "-n", count)
        python, _ = bench.time(toolkit.sample, given.path, count, bench.folder / "python.jsonl")
    else:
        command, (python, _) = bench.command(verb, given.path), bench.time(toolkit.evaluate, given.path)
    floor = references.parsing(bench, given, count) if rows_a_second else references.interpreter(bench)
    return Result(given.title, command, python, floor, start_up=not rows_a_second)


def evaluate(bench: Workbench, case: Case) -> Result:
    given = bench.input(case, 1)
    command = bench.command("evaluate", given.path, "--bundle", bench.bundle(case))
    python, _ = bench.time(toolkit.evaluate, given.path, _loaded(bench, case))
    return Result(given.title, command, python, references.labelling(bench, given))


def diagnose(bench: Workbench, case: Case, passes: float | None) -> Result:
    given, bundle = bench.input(case, passes), bench.bundle(case)
    command = bench.command("diagnose", given.path, "--bundle", bundle, "--limit", len(given.rows))
    python, found = bench.time(toolkit.diagnose, given.path, bundle, limit=len(given.rows))
    tasks = [found.baseline.task, *(trial.task for factor in found.factors.values() for trial in factor.trials)]
    once, wordings = references.labelling(bench, given), len(set(map(repr, tasks)))
    peer = Reference(f"{once.name}, times {wordings} wordings", once.seconds * wordings)
    return Result(given.title, command, python, peer, "Python's time includes loading")


def bench_command(bench: Workbench, case: Case, passes: float | None) -> Result:
    given = bench.input(case, passes)
    command = bench.command("bench", given.path, "--bundle", bench.bundle(case), "--limit", len(given.rows))
    python, _ = bench.time(_loaded(bench, case).bench, given.path, rows=len(given.rows))
    fast, exact = references.labelling(bench, given), references.labelling(bench, given, dtype=torch.float32)
    return Result(given.title, command, python, Reference(f"{fast.name}, then fp32", fast.seconds + exact.seconds))


def distill(bench: Workbench, case: Case, by_command: bool) -> Result:
    given, student = bench.input(case, 1, fewest=2000), bench.folder / "student"
    if by_command:
        command, python = bench.command("distill", given.path, "--bundle", bench.bundle(case), "-o", student), None
    else:
        command, python = None, bench.time(_loaded(bench, case).distill, given.path, student)[0]
    peer = references.labelling(bench, given, most=200)
    return Result(given.title, command, python, peer, "The peer only labels the rows")


SHORT, LONG, MANY = Case("base", "mr"), Case("base", "imdb"), Case("base", "clinc150")
LARGE, FACTS = Case("large", "mr"), Case("fill", "lama_trex")
NLI_SHORT, NLI_LONG, NLI_MANY = Case("nli", "mr"), Case("nli", "imdb"), Case("nli", "clinc150")

LINES: dict[str, Callable[[Workbench], Result]] = {
    "label-10": partial(start_up, case=SHORT),
    "label-10-large": partial(start_up, case=LARGE),
    "label-10-nli": partial(start_up, case=NLI_SHORT),
    "label-10-long": partial(label, case=NLI_LONG, passes=None),
    "label": partial(label, case=SHORT),
    "label-long": partial(label, case=LONG),
    "label-large": partial(label, case=LARGE),
    "label-77": partial(label, case=MANY),
    "label-77-nli": partial(label, case=NLI_MANY),
    "fill-10": partial(start_up, case=FACTS),
    "fill": partial(label, case=FACTS),
    "export": partial(export, case=SHORT),
    "export-cached": partial(export_cached, case=LARGE),
    "train-10": partial(train_command, case=SHORT),
    "train-77": partial(train_python, case=MANY),
    "search-10": partial(search, case=SHORT, shots=5),
    "search-77": partial(search, case=MANY),
    "search-rerank": partial(search_rerank, case=SHORT),
    "sample-10": partial(from_labelled, case=SHORT, verb="sample"),
    "sample": partial(from_labelled, case=SHORT, verb="sample", rows_a_second=20_000),
    "evaluate-10": partial(from_labelled, case=SHORT, verb="evaluate"),
    "evaluate-77": partial(from_labelled, case=MANY, verb="evaluate", rows_a_second=2000),
    "evaluate-nli": partial(evaluate, case=NLI_SHORT),
    "diagnose-10": partial(diagnose, case=SHORT, passes=None),
    "diagnose": partial(diagnose, case=SHORT, passes=20),
    "bench-10": partial(bench_command, case=SHORT, passes=None),
    "bench": partial(bench_command, case=SHORT, passes=3.5),
    "distill": partial(distill, case=SHORT, by_command=True),
    "distill-nli": partial(distill, case=NLI_SHORT, by_command=False),
    "label-agreement": partial(label, case=SHORT, fewest=5000, agreement=0.98),
}
