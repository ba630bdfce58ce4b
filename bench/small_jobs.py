"""Small jobs: how well the export's error bounds keep fp32's labels, start-up, and calls to a loaded labeler.

python -m bench small-jobs agreement DATA
python -m bench small-jobs start-up mr/test.jsonl CHECKOUT
python -m bench small-jobs calls bench/tasks/roberta-sst2.toml mr/test.jsonl
"""

import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from bench.shared.data import (
    CHECKOUT,
    ROBERTA,
    SENTIMENT,
    Names,
    Rows,
    label_names,
    lama_templates,
    read_rows,
    task_named,
    write_rows,
)
from bench.shared.measuring import run_toolkit, timed_call
from bench.shared.report import print_table
from toolkit import Filler, Labeler, Task, export
from toolkit.scoring.embedding import ENGLISH_ENCODER
from toolkit.scoring.scorer import FEW_ROWS
from toolkit.scoring.tiers import Outcome
from toolkit.task.spec import DEFAULT_MODEL, read_task
from toolkit.task.template import row_key

app = typer.Typer()
PEER_BATCH_TOKENS = 1024


def cases(data: Path) -> dict[str, tuple[Task, str, int]]:
    """Each case's task, its set, and how many test rows take about as long as another case's."""

    def names(name: str) -> list[str]:
        return [label.replace("_", " ") for label in label_names(data / name / "test.jsonl")]

    def adaptive(name: str, **keys: str) -> Task:
        labels = [label for label in names(name) if label != keys.get("none_label")]
        return Task(model=DEFAULT_MODEL, encoder=ENGLISH_ENCODER, labels=labels, **keys)

    phrases = Task(model=ROBERTA, template="{text}. This is about {label}.", labels=names("banking77")[:6])
    filling = Task(model=ROBERTA, template=lama_templates(data / "lama_trex"), template_by="relation")
    return {
        "cloze": (Task(model=ROBERTA, template="{text} It was {label}.", labels=SENTIMENT), "mr", 250),
        "cloze, pairs": (task_named("roberta-snli"), "snli", 250),
        "cloze, long texts": (task_named("roberta-sst2"), "imdb", 25),
        "cloze, phrases": (phrases, "banking77", 25),
        "fill": (filling, "lama_trex", 400),
        "entailment": (Task(model=DEFAULT_MODEL, labels=names("sst5")), "sst5", 40),
        "entailment, multi-label": (
            Task(model=DEFAULT_MODEL, labels=names("emotion"), multi_label=True),
            "emotion",
            40,
        ),
        "similarity": (Task(model=ENGLISH_ENCODER, labels=names("banking77")), "banking77", 300),
        "adaptive": (adaptive("hwu64"), "hwu64", 70),
        "adaptive, none label": (adaptive("atis", none_label="other"), "atis", 50),
    }


def compare(task: Task, rows: Rows) -> list[object]:
    """Answer rows under a small job's plan, and in each precision alone. No row is run twice in one precision."""
    values = list(map(task.reader(None), rows))
    with (Labeler if task.labels else Filler).from_task(task, device="cpu").predictor.running() as predictor:
        plan = predictor.fit(values[:FEW_ROWS], False)
        if plan.precision == "fp32":
            raise typer.BadParameter(f"The export of {task.model} has no error bounds. Export it again.")
        cascade = predictor.cascade(plan)
        cache = cascade.logit_cache({row_key(row): row for row in values if isinstance(row, tuple)})
        records = cascade.resolve(cache, None)
        offsets = cache.offsets(plan.offsets)
        fast, exact = (cache.logits(precision, cache.everything) + offsets for precision in ("int8", "fp32"))
    decision = cascade.method.decision
    margins = decision.margins(fast, fast)
    nearest = np.arange(len(margins)), margins.argmin(axis=1)
    errors = np.abs(decision.margins(exact, fast)[nearest] - margins[nearest])
    # Changed labels are too rare to count well, so each margin that is not rerun also meets every row's error.
    unchecked = margins[nearest][records["outcome"] == Outcome.FAST]
    expected = (errors > unchecked[:, None]).mean(axis=1).sum() / 2 / len(margins)
    return [
        len(margins),
        f"{plan.threshold:.2f}",
        f"{np.sqrt(np.square(errors).mean()):.2f}",
        f"{np.mean(records['outcome'] == Outcome.EXACT):.0%}",
        int(decision.difference(fast, exact).sum()),
        int(decision.difference(records["logits"], exact).sum()),
        f"{expected:.2%}",
    ]


@app.command()
def agreement(data: Path, only: Names = None, scale: float = 1) -> None:
    """Count the labels that differ from fp32's, on random test rows. `scale` multiplies their number."""

    def lines() -> Iterator[list[object]]:
        for name, (task, source, count) in cases(data).items():
            if not only or name in only:
                rows = read_rows(data / source / "test.jsonl")
                chosen = random.Random(0).sample(rows, min(round(scale * count), len(rows)))
                yield [name, source, *compare(task, chosen)]

    changed = ["changed by int8 alone", "changed", "expected to change"]
    print_table(["method", "set", "rows", "threshold", "RMS error", "rows rerun", *changed], lines())


@app.command()
def start_up(corpus: Path, against: Path, rounds: int = 5) -> None:
    """Time ten rows from a bundle, start to exit, in turn with another checkout. The first round is not counted."""
    tasks = {
        "roberta-base": Task(model=ROBERTA, template="{text} It was {label}.", labels=SENTIMENT),
        "NLI model": Task(model=DEFAULT_MODEL, labels=list(SENTIMENT)),
        "adaptive": Task(labels=list(SENTIMENT)),
    }
    checkouts = [against.resolve(), CHECKOUT]

    def line(name: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            bundle = export(tasks[name], Path(folder, "bundle"))
            ten = write_rows(Path(folder, "ten.jsonl"), read_rows(corpus, 10))
            os.sync()  # The disk's writing would slow the first rounds.
            arguments = "label", ten, "--bundle", bundle, "--overwrite", "-q"
            runs = [[run_toolkit(*arguments, checkout=checkout) for checkout in checkouts] for _ in range(rounds + 1)]
        times = [[(run.seconds, run.cpu_seconds) for run in pair] for pair in runs]
        (other, other_cpu), (own, own_cpu) = np.median(times[1:], axis=0)
        return [name, *(f"{value:.2f}" for value in (other, own, own / other, other_cpu, own_cpu))]

    print_table(["", "the other, s", "this, s", "ratio", "the other, CPU s", "this, CPU s"], map(line, tasks))


@app.command()
def calls(task: Path, corpus: Path, sizes: Annotated[list[int] | None, typer.Option()] = None, rows: int = 200) -> None:
    """Time calls of 10, 30 and 100 rows to a loaded labeler, beside torch on sorted batches."""
    from bench.shared import method_peers, peers

    peers.use_all_cores()
    settings = read_task(task)
    texts = [{"text": row["text"]} for row in read_rows(corpus, rows)]
    labeler = Labeler.from_task(settings, device="cpu")
    peer = method_peers.torch_peer(settings)

    def ours(some: Rows) -> list[str]:
        return [prediction.label for prediction in labeler.label(some)]

    def theirs(some: Rows) -> list[str]:
        return peer(some, PEER_BATCH_TOKENS)

    for engine in labeler.predictor.engines.values():
        engine.graph("fp32")  # The first close call would load it within a timed call.
    for runner in (ours, theirs):
        runner(texts[:2])

    def line(size: int) -> list[object]:
        groups = [texts[start : start + size] for start in range(0, len(texts) - size + 1, size)]
        runs = [(timed_call(ours, group), timed_call(theirs, group)) for group in groups]
        own, other = np.mean([(first.seconds, second.seconds) for first, second in runs], axis=0)
        equal = np.mean([np.equal(first.result, second.result) for first, second in runs])
        return [size, f"{own:.3f}", f"{other:.3f}", f"{other / own:.2f}x", f"{equal:.1%}"]

    header = ["rows", "toolkit, s", f"{peers.TORCH}, s", "faster by", "labels equal"]
    print_table(header, map(line, sizes or [10, 30, 100]))
