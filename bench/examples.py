"""The adaptive method with examples.

python -m bench examples few DATA [SET ...] [--per-label 5] [--rows N] [--no-entailment]
python -m bench examples rounds DATA [SET ...] [--size 100] [--rows N] [--no-entailment]
python -m bench examples time DATA SET [--rows 10000]

`few` and `rounds` keep the models' outputs as `bench adaptive` does, and answer in int8 with no reruns. With
--no-entailment the head is fitted as usual, and then answers alone.
"""

import random
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import typer
from msgspec import structs

from bench.shared.data import Names, Rows, corpus
from bench.shared.measuring import timed
from bench.shared.metrics import accuracy_of
from bench.shared.report import print_table, spread
from bench.shared.results import stored_outputs
from toolkit import Labeler, Plan, Prediction, Task
from toolkit.api.bundles import given_examples, load_task
from toolkit.config import ModelAssets
from toolkit.evaluation.choosing import choose, draw_pool

# So many rows of each training file, which is shuffled, are the corpus that the examples come from.
CORPUS_ROWS = {"banking77": 2500, "clinc150": 3000, "hwu64": 1500, "agnews": 500}
INTENT_SETS = ["banking77", "clinc150", "hwu64"]

app = typer.Typer()


@cache
def models() -> ModelAssets:
    """The default models, whose graphs all labelers share."""
    return load_task(Task(labels=["one", "other"]))._replace(engines={}, open_models=None)


def labeler_with(names: list[str], examples: Rows) -> Labeler:
    task = structs.replace(models().task, labels=names)
    given = given_examples(examples or None, None, None, None)
    return Labeler(models()._replace(task=task, examples=given.read(task)[1] if given else None))


def fitted(names: list[str], examples: Rows, rows: Rows, entailment: bool) -> tuple[Labeler, Plan]:
    """Fit a head to examples and to the texts of a corpus."""
    labeler = labeler_with(names, examples)
    with stored_outputs(), labeler.predictor.running() as predictor:
        head = predictor.fit_head([(row["text"],) for row in rows], predictor.backend)
    assert head is not None
    if not entailment:
        head = structs.replace(head, band=1e-6)
    return labeler, Plan([0.0] * len(names), "int8", audit_share=0.0, head=head)


def predict(labeler: Labeler, plan: Plan, rows: Rows) -> list[Prediction]:
    with stored_outputs():
        return list(labeler.label([row["text"] for row in rows], plan=plan))


def accuracy(rows: Rows, predictions: list[Prediction]) -> float:
    return accuracy_of(rows, [prediction.label for prediction in predictions])


@app.command()
def few(
    data: Path, sets: Names = None, per_label: int = 5, rows: int | None = None, seeds: int = 3, entailment: bool = True
) -> None:
    """Accuracy on test rows, from some examples of each label and a corpus, both from the training file."""

    def lines() -> Iterator[list[object]]:
        for name in sets or CORPUS_ROWS:
            training, names = corpus(data, name, "train")
            training = training[: CORPUS_ROWS.get(name, 500)]
            test = corpus(data, name)[0][:rows]
            accuracies, estimates, passes = [], [], []
            for seed in range(seeds):
                shuffled = random.Random(seed).sample(training, len(training))
                by_label = ([row for row in shuffled if row["label"] == label] for label in names)
                examples = [row for group in by_label for row in group[:per_label]]
                labeler, plan = fitted(names, examples, training, entailment)
                # A test text that is an example too would get its checked label, so the record of those is dropped.
                head = structs.replace(plan.head, checked=None)
                accuracies.append(accuracy(test, predict(labeler, structs.replace(plan, head=head), test)))
                estimates.append(100 * plan.head.checked.validation.accuracy)
                passes.append(head.passes * entailment)
            yield [name, len(training), len(test), spread(accuracies), spread(estimates), f"{fmean(passes):.1f}"]

    print_table(["Set", "Corpus rows", "Test rows", "Accuracy", "Cross-validated", "NLI passes"], lines())


@app.command()
def rounds(
    data: Path, sets: Names = None, size: int = 100, rows: int | None = None, seeds: int = 3, entailment: bool = True
) -> None:
    """Accuracy on a corpus, the test file, after three rounds in which gold labels stand in for the checker."""

    def lines() -> Iterator[list[object]]:
        for name in sets or INTENT_SETS:
            test, names = corpus(data, name)
            test = test[:rows]
            at_first = predict(*fitted(names, [], test, entailment), test)
            figures = []
            for seed in range(seeds):
                checked: list[int] = []
                predictions = at_first
                accuracies = []
                for _ in range(3):
                    unchecked = sorted({*range(len(test))} - {*checked})
                    pool = draw_pool(((at, test[at]["text"], predictions[at]) for at in unchecked), seed)
                    checked += choose(pool, size, seed)
                    labeler, plan = fitted(names, [test[at] for at in checked], test, entailment)
                    predictions = predict(labeler, plan, test)
                    accuracies.append(accuracy(test, predictions))
                drawn = random.Random(seed).sample(test, 3 * size)
                at_random = accuracy(test, predict(*fitted(names, drawn, test, entailment), test))
                figures.append([*accuracies, at_random, 100 * plan.head.checked.validation.accuracy])
            yield [name, len(test), f"{accuracy(test, at_first):.1f}", *map(spread, zip(*figures, strict=True))]

    header = ["Set", "Rows", "No examples", "Round 1", "Round 2", "Round 3", "As many at random", "Cross-validated"]
    print_table(header, lines())


@app.command()
def time(data: Path, name: str, rows: int = 10_000, size: int = 100) -> None:
    """The seconds to fit a plan with ever more random examples, after a run without any has filled the cache."""
    training, names = corpus(data, name, "train")
    texts = [row["text"] for row in training[:rows]]
    labeler_with(names, []).fit(texts)
    labelers = {count: labeler_with(names, training[:count]) for count in (size, 2 * size, 3 * size)}
    lines = ([count, f"{timed(partial(labeler.fit, texts)):.1f}"] for count, labeler in labelers.items())
    print_table(["Examples", "Seconds to fit"], lines)
