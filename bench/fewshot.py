"""Few-shot accuracy through the exported bundle. Finished runs are kept, so the same command goes on.

python -m bench fewshot DATA [NAME ...]
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from msgspec import structs
from sklearn.metrics import f1_score

from bench.shared.data import (
    BERT,
    CHECKOUT,
    ROBERTA,
    SEEDS,
    Names,
    Rows,
    label_names,
    lama_templates,
    read_rows,
    task_named,
)
from bench.shared.measuring import timed_call
from bench.shared.metrics import agreement, mean_precision
from bench.shared.report import print_table
from bench.shared.results import remembered
from toolkit import Demonstrations, Filler, Labeler, Task
from toolkit.api.training import train_bundle
from toolkit.config import ModelAssets
from toolkit.task.spec import read_task
from toolkit.train.job import load_network
from toolkit.train.learner import Learner
from toolkit_export.families.stock import Stock

TEST_ROWS = 1000
RELATIONS = ["P19", "P20", "P27", "P106", "P413", "P495"]


def score(found: Sequence[Any], rows: Rows) -> float:
    if "object" in rows[0]:
        return mean_precision(found, rows)
    gold = [row["label"] for row in rows]
    if "head_span" in rows[0]:
        return f1_score(gold, found, labels=sorted({*gold, *found} - {"Other"}), average="micro")
    return float(np.corrcoef(found, gold)[0, 1]) if isinstance(gold[0], float) else agreement(found, gold)


def answers(runner: Labeler | Filler, rows: Rows) -> list[Any]:
    return list(runner.label(rows) if isinstance(runner, Labeler) else runner.fill(rows))


def parity(bundle: Path, kind: Any, rows: Rows) -> float:
    """How far the bundle's exact scores are from its checkpoint's, run by transformers in fp32."""
    found = answers(kind.from_bundle(bundle, exact=True), rows)
    task, _, pool, learned, *_ = ModelAssets.from_bundle(bundle)
    network = load_network("", bundle / "training" / "checkpoint", torch.device("cpu"))
    network.family, network.bf16 = Stock(network.checkpoint), False
    if pool:
        pool.encoder_engine = Labeler.from_bundle(bundle).predictor.engines["encoder"]
    learner = Learner(network, task, pool)
    learner.offsets += learned.offsets or 0
    expected = learner.method.decision.predictions(learner.logits(list(map(task.reader(), rows))))
    return max(abs(a.scores[name] - b.scores[name]) for a, b in zip(found, expected, strict=True) for name in b.scores)


def trained(task: Task, examples: Any, test: Rows, **options: Any) -> dict[str, float]:
    kind = Filler if "object" in test[0] else Labeler
    with tempfile.TemporaryDirectory() as folder:
        run = train_bundle(task, examples, bundle := Path(folder) / "bundle", progress=True, **options)
        seconds, found = timed_call(answers, kind.from_bundle(bundle), test)
        result = {"score": score([p.label for p in found], test), "seconds": run.seconds, "steps": run.steps}
        return result | {"rate": len(test) / seconds, "parity": parity(bundle, kind, test[:3])}


def untrained(tasks: Sequence[Task], test: Rows) -> dict[str, Any]:
    scores, seconds = [], 0.0
    for task in tasks:
        taken, found = timed_call(answers, (Labeler if task.labels else Filler).from_task(task), test)
        seconds += taken
        scores.append(score([p.label for p in found], test))
    return {"score": float(np.mean(scores)), "each": scores, "rate": len(test) / seconds}


def lama(data: Path, steps: int | None) -> dict[str, Callable[[], dict[str, Any]]]:
    templates = {relation: own for relation, own in lama_templates(data).items() if relation in RELATIONS}
    task = Task(model=BERT, template=templates, template_by="relation")
    train, test = ([r for r in read_rows(data / f"{n}.jsonl") if r["relation"] in RELATIONS] for n in ("train", "test"))
    test, asked = test[:TEST_ROWS], {(row["subject"], row["relation"]) for row in test}
    train = [row for row in train if (row["subject"], row["relation"]) not in asked]
    counts = {own: Counter(row["object"] for row in train if row["relation"] == own) for own in RELATIONS}
    return {
        "lama-manual": partial(untrained, [task], test),
        "lama-majority": lambda: {"score": score([counts[row["relation"]].most_common(1)[0][0] for row in test], test)},
        "lama-soft": partial(trained, task, train, test, method="soft", gold="object", steps=steps),
    }


def experiments(data: Path, steps: int | None) -> dict[str, Callable[[], dict[str, Any]]]:
    def on(name: str, task: Task | None = None, **options: Any) -> Callable[[], dict[str, Any]]:
        examples = options.pop("examples", data / name / "train.jsonl")
        test = read_rows(data / name / "test.jsonl", TEST_ROWS)
        return partial(trained, task or task_named(f"roberta-{name}"), examples, test, steps=steps, **options)

    runs = {f"{name}-{seed}": on(name, shots=16, seed=seed) for seed in SEEDS for name in ("sst2", "agnews", "trec")}
    for name in ("sst2", "trec"):
        shown = Demonstrations(str(data / name / "train.jsonl"), sets=4)
        task = structs.replace(task_named(f"roberta-{name}"), demonstrations=shown)
        runs[f"{name}-demonstrations"] = on(name, task, shots=16)
    runs |= {name: on(name, shots=16) for name in ("snli", "stsb")}
    runs["copa"] = on("copa", read_task(CHECKOUT / "examples" / "copa.toml"), total=32)
    intents = {
        name: f"{{soft:{name.replace('_', ' ').lower()}}}" for name in label_names(data / "banking77" / "train.jsonl")
    }
    runs["banking77"] = on("banking77", Task(model=ROBERTA, template="{text} Topic: {label}.", labels=intents), shots=8)

    pet, corpus = task_named("roberta-agnews-pet"), {"unlabeled": data / "agnews" / "train.jsonl"}
    each = [structs.replace(pet, template=template) for template in pet.template]
    runs["agnews-untrained"] = partial(untrained, each, read_rows(data / "agnews" / "test.jsonl", TEST_ROWS))
    runs["agnews-10-finetune"] = on("agnews", pet, total=10)
    runs["agnews-10-pet"] = on("agnews", pet, method="pet", total=10, **corpus)
    minilm = "sentence-transformers/all-MiniLM-L6-v2"
    runs["agnews-10-pet-minilm"] = on("agnews", pet, method="pet", total=10, student=minilm, **corpus)
    runs["agnews-0-ipet"] = on("agnews", pet, method="ipet", examples=None, **corpus)

    names = label_names(data / "semeval2010" / "train.jsonl")
    relations = Task(model=ROBERTA, labels=names, spans=("head_span", "tail_span"))
    runs["semeval-knowprompt"] = on("semeval2010", relations, method="knowprompt", shots=16)
    runs["semeval-finetune"] = on("semeval2010", relations, shots=16)
    return runs | lama(data / "lama_trex", steps)


def main(data: Path, names: Names = None, steps: int | None = None) -> None:
    """`steps` replaces each method's own number of training steps."""
    every = experiments(data, steps)
    if unknown := set(names or ()) - set(every):
        raise typer.BadParameter(f"There is no run {min(unknown)}. Choose among {', '.join(every)}.")
    results = {name: remembered(f"{name}-{steps}-steps" if steps else name, every[name]) for name in names or every}
    formats = {"score": ".1%", "steps": ",", "seconds": ".0f", "rate": ",.0f", "parity": ".0e"}
    print_table(
        ["Run", "Score", "Steps", "Training, seconds", "Labelling, rows/s", "Distance from torch"],
        [[name, *(format(own[k], f) if k in own else "" for k, f in formats.items())] for name, own in results.items()],
    )
