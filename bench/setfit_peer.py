"""`toolkit train` against SetFit, on the same five examples of each label.

python -m bench setfit-peer run DATA setfit [SET ...] [--seed 13]
python -m bench setfit-peer run DATA toolkit [SET ...] [--seed 13]
python -m bench setfit-peer table
python -m bench setfit-peer corpus DATA [SET ...] [--shots 5] [--rows 1500] [--corpus-rows N] [--method auto]

Each result is kept in bench/out, so the same command goes on. A run has one thread and no corpus. Its CPU time
covers loading the models, training and, for toolkit, writing the bundle; imports, downloads and the first export are
left out. `corpus` gives toolkit alone the training file as `--unlabeled`, and keeps outputs as `bench adaptive` does.
"""

import tempfile
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

import typer

from bench.shared.data import SEEDS, Names, Rows, in_scope, texts_of
from bench.shared.measuring import cpu_timed_call
from bench.shared.metrics import accuracy_of
from bench.shared.report import print_table, spread
from bench.shared.results import recalled, remembered, stored_outputs
from toolkit import Labeler, Plan, Task, train_bundle
from toolkit.api.bundles import load_task
from toolkit.backends import replay
from toolkit.scoring.demonstrations import same_text
from toolkit.train.splits import per_class

SETFIT_MODEL = "sentence-transformers/paraphrase-mpnet-base-v2"
SHOTS = 5
TEST_ROWS = 500
# SetFit's `num_iterations` for each set, the cheapest set first. Its paper has 20, which takes hours with many labels.
ITERATIONS = {"sst2": 20, "trec": 20, "agnews": 20, "hwu64": 5, "banking77": 5}
# The sets that the default NLI model's card lists. SST-2 shares its sentences with Rotten Tomatoes.
SEEN_BY_NLI_MODEL = ("sst2", "agnews", "banking77")

app = typer.Typer()
Seeds = Annotated[list[int] | None, typer.Option()]
Predict = Callable[[list[str]], list[str]]


class Tool(StrEnum):
    SETFIT = "setfit"
    TOOLKIT = "toolkit"


def drawn(rows: Rows, seed: int, shots: int = SHOTS) -> Rows:
    positions, _ = per_class(range(1, len(rows) + 1), [[row["label"]] for row in rows], shots, seed)
    return [rows[position] for position in positions]


def train_setfit(examples: Rows, folder: Path, seed: int, iterations: int) -> tuple[Predict, float]:
    """Return what labels texts, and the CPU seconds that it took to make."""
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    def train() -> SetFitModel:
        model = SetFitModel.from_pretrained(SETFIT_MODEL)
        settings = TrainingArguments(
            str(folder), num_iterations=iterations, seed=seed, report_to="none", save_strategy="no"
        )
        Trainer(model, settings, Dataset.from_list(examples)).train()
        return model

    seconds, model = cpu_timed_call(train)
    return lambda texts: list(model.predict(texts)), seconds


def labelling(bundle: Path) -> Predict:
    """Label in int8 with no reruns, as `bench examples` does."""

    def predict(texts: list[str]) -> list[str]:
        labeler = Labeler.from_bundle(bundle, threads=1)
        assets = labeler.predictor.assets
        plan = Plan([0.0] * len(assets.task.labels), "int8", audit_share=0.0, head=assets.head)
        return [prediction.label for prediction in labeler.label(texts, plan=plan)]

    return predict


def train_toolkit(examples: Rows, folder: Path, seed: int) -> tuple[Predict, float]:
    """As `train_setfit`. No outputs that earlier runs have kept are used."""
    load_task(Task(labels=["one", "other"]))  # This makes the first export, if there is none.
    with patch.object(replay, "cache_folder", folder.joinpath):
        seconds, run = cpu_timed_call(train_bundle, Task(), examples, folder / "bundle", seed=seed, threads=1)
    return labelling(run.bundle), seconds


def accuracy(predict: Predict, rows: Rows) -> float:
    return accuracy_of(rows, predict(texts_of(rows)))


def measure(data: Path, tool: Tool, name: str, seed: int) -> dict[str, float]:
    examples = drawn(in_scope(data, name, "train"), seed)
    train = partial(train_setfit, iterations=ITERATIONS[name]) if tool is Tool.SETFIT else train_toolkit
    with tempfile.TemporaryDirectory() as folder:
        predict, seconds = train(examples, Path(folder), seed)
        with stored_outputs():
            score = accuracy(predict, in_scope(data, name, "test")[:TEST_ROWS])
    return {"accuracy": score, "seconds": seconds}


def result_name(tool: Tool, name: str, seed: int) -> str:
    return f"five-{tool}-{name}-{seed}"


@app.command()
def run(data: Path, tool: Tool, sets: Names = None, seed: Seeds = None) -> None:
    """Make the runs of one tool that are not kept yet: every set with the first seed, and then with the others."""
    for number, name in product(seed or SEEDS, sets or ITERATIONS):
        print(name, number, remembered(result_name(tool, name, number), measure, data, tool, name, number), flush=True)


@app.command()
def table() -> None:
    """Print accuracy and CPU seconds, over the seeds that both tools have finished."""

    def kept(tool: Tool, name: str) -> dict[int, dict[str, float]]:
        results = {seed: recalled(result_name(tool, name, seed)) for seed in SEEDS}
        return {seed: result for seed, result in results.items() if result}

    def lines() -> Iterator[list[object]]:
        for name in ITERATIONS:
            by_tool = [kept(tool, name) for tool in (Tool.TOOLKIT, Tool.SETFIT)]
            if seeds := by_tool[0].keys() & by_tool[1].keys():
                line: list[object] = [name + " †" * (name in SEEN_BY_NLI_MODEL), len(seeds)]
                for results in by_tool:
                    line.append(spread([results[seed]["accuracy"] for seed in seeds]))
                    line.append(f"{fmean(results[seed]['seconds'] for seed in seeds):.0f}")
                yield line

    print_table(["Set", "Seeds", "toolkit", "CPU seconds", "SetFit", "CPU seconds"], lines())
    print("\n† toolkit's default NLI model has seen this set, or its texts, in training.")


@app.command()
def corpus(
    data: Path,
    sets: Names = None,
    seed: Seeds = None,
    shots: int = SHOTS,
    rows: int = 1500,
    corpus_rows: int | None = None,
    method: str = "auto",
) -> None:
    """toolkit's accuracy on the first test rows, with examples and an unlabelled corpus from the training file."""

    def result(name: str, number: int) -> dict[str, Any]:
        test = in_scope(data, name, "test")[:rows]
        test_texts = {same_text((row["text"],)) for row in test}
        training = in_scope(data, name, "train")
        training = [row for row in training if same_text((row["text"],)) not in test_texts]
        texts = [row["text"] for row in training]
        options = {"unlabeled": texts, "unlabeled_rows": corpus_rows, "method": method, "seed": number, "threads": 1}
        with tempfile.TemporaryDirectory() as folder, stored_outputs():
            run = train_bundle(Task(), drawn(training, number, shots), Path(folder, "bundle"), **options)
            return {"accuracy": accuracy(labelling(run.bundle), test), "rows": len(test), **run.selection.lines()}

    def lines() -> Iterator[list[object]]:
        for name in sets or ["hwu64", "banking77", "clinc150", "agnews"]:
            key = f"corpus-{name}-{shots}-{rows}-{corpus_rows}-{method}"
            results = [remembered(f"{key}-{number}", result, name, number) for number in seed or SEEDS]
            methods = ", ".join(own["method"].partition(":")[0] for own in results)
            yield [name, results[0]["rows"], spread([own["accuracy"] for own in results]), methods]

    print_table(["Set", "Test rows", "Accuracy", "Chosen"], lines())
