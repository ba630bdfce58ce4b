"""How often the 95% intervals of `toolkit sample` and `toolkit evaluate` hold a whole corpus's true figures.

python -m bench coverage [--replays 1000] [--case NAME]...

Each replay takes a random trial of a made-up labelled corpus, as `label --limit` does. The product's code then draws a
check file from the trial, a simulated checker fills it in, and `toolkit.evaluate` reads it. No model runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import typer
from sklearn.metrics import precision_recall_fscore_support

from bench.shared.report import print_table
from toolkit import evaluate
from toolkit.corpus.inputs import Row
from toolkit.evaluation.sampling import Population, check_rows, draw
from toolkit.task.answers import NONE_OF_THESE

CORPUS_ROWS = 200_000
SKEWED = (0.94, 0.02, 0.02, 0.02)
CLASS_METRICS = ("share", "precision", "recall", "f1")
OUT_OF_SCOPE = -1


@dataclass(frozen=True)
class Corpus:
    """A made-up corpus with gold and predicted classes.

    Attributes:
        shares: Each predicted class's share of the rows.
        right: The share of right predictions among the rows that some label fits, in all or for each predicted class.
        out_of_scope: The share of rows that no label fits, in all or for each predicted class.
    """

    shares: Sequence[float]
    right: Sequence[float] | float
    out_of_scope: Sequence[float] | float = 0.0

    @cached_property
    def classes(self) -> tuple[np.ndarray, np.ndarray]:
        """The [rows] gold and predicted classes. A wrong row's gold class is any other, evenly."""
        random = np.random.default_rng(0)
        count = len(self.shares)
        predicted = random.choice(count, CORPUS_ROWS, p=self.shares)
        wrong = random.random(CORPUS_ROWS) > np.broadcast_to(self.right, count)[predicted]
        gold = (predicted + wrong * random.integers(1, count, CORPUS_ROWS)) % count
        gold[random.random(CORPUS_ROWS) < np.broadcast_to(self.out_of_scope, count)[predicted]] = OUT_OF_SCOPE
        return gold, predicted

    @cached_property
    def names(self) -> list[str]:
        """The classes' names."""
        return [f"class{number}" for number in range(len(self.shares))]

    @cached_property
    def truth(self) -> dict[tuple[str, str], float]:
        """The whole corpus's figures by scikit-learn, under their class (empty for the overall ones) and metric."""
        gold, predicted = self.classes
        precision, recall, f1, support = precision_recall_fscore_support(gold, predicted, labels=range(len(self.names)))
        figures = {("", "accuracy"): np.mean(gold == predicted), ("", "macro_f1"): f1.mean()}
        for metric, values in zip(CLASS_METRICS, (support / CORPUS_ROWS, precision, recall, f1), strict=True):
            figures |= {(name, metric): value for name, value in zip(self.names, values, strict=True)}
        return figures


@dataclass(frozen=True)
class Procedure:
    """What a user does.

    Attributes:
        limit: The rows of the trial.
        drawn: The rows of the check file.
        reached: How many of those the checker goes through, from the top. By default, all.
        unfit: What the checker does with a row that no label fits.
    """

    limit: int
    drawn: int
    reached: int | None = None
    too_long: Literal["answered", "skipped"] = "answered"


def check_file(corpus: Corpus, procedure: Procedure, seed: int) -> list[dict[str, Any]]:
    """Return the rows of one replay's check file, filled in."""
    gold, predicted = corpus.classes
    scores = [dict.fromkeys(corpus.names, 0.1 / (len(corpus.names) - 1)) | {name: 0.9} for name in corpus.names]
    trial = []
    for index in np.sort(np.random.default_rng([seed, 2]).choice(CORPUS_ROWS, procedure.limit, replace=False)).tolist():
        label = predicted[index]
        fields = {"id": index, "pred_label": corpus.names[label], "pred_score": 0.9, "pred_scores": scores[label]}
        trial.append(Row(index, b"", fields))
    population = Population(trial, "the trial", "pred")
    rows = check_rows(population.pick(trial, draw(population.counts, procedure.drawn, seed), seed), "label")
    for row in rows[: procedure.reached]:
        if (answer := gold[row["id"]]) != OUT_OF_SCOPE:
            row["label"] = corpus.names[answer]
        elif procedure.too_long == "answered":
            row["label"] = NONE_OF_THESE
    return rows


def measure(corpus: Corpus, procedure: Procedure, replays: int) -> dict[str, float]:
    """Return accuracy's true value, mean estimate and mean width, and each metric's coverage in its worst class."""
    held = defaultdict(list)
    accuracies = []
    for seed in range(replays):
        result = evaluate(check_file(corpus, procedure, seed))
        accuracy = result.figures["accuracy"]
        accuracies.append((accuracy.value, accuracy.high - accuracy.low))
        for (name, metric), truth in corpus.truth.items():
            if estimate := (result.classes[name] if name else result).figures.get(metric):
                held[name, metric].append(estimate.low <= truth <= estimate.high)
    mean, width = np.mean(accuracies, axis=0)
    figures = {"true accuracy": corpus.truth["", "accuracy"], "mean estimate": mean, "mean width": width}
    for wanted in ("accuracy", "macro_f1", *CLASS_METRICS):
        figures[f"covers {wanted}"] = min(np.mean(hits) for (_, metric), hits in held.items() if metric == wanted)
    return figures


EVEN = Corpus([0.25] * 4, 0.75)
UNFIT = Corpus([0.25] * 4, 0.93, out_of_scope=0.2)
CASES = {
    "4 even classes": (EVEN, Procedure(60, 100)),
    "4 even classes, a larger trial": (EVEN, Procedure(1000, 200)),
    "The same, a quarter filled in": (EVEN, Procedure(1000, 200, reached=50)),
    "94/2/2/2, 99% right in the large class and 60% in the others": (
        Corpus(SKEWED, [0.99, 0.6, 0.6, 0.6]),
        Procedure(1000, 200),
    ),
    "2 classes, one 98% right and one 30%": (Corpus([0.6, 0.4], [0.98, 0.3]), Procedure(100, 100)),
    "77 even classes": (Corpus([1 / 77] * 77, 0.8), Procedure(300, 100)),
    "No label fits a fifth, and those are answered so": (UNFIT, Procedure(100, 100)),
    "No label fits a fifth, and those are skipped": (UNFIT, Procedure(100, 100, too_long="skipped")),
    "The same, 60 rows filled in": (UNFIT, Procedure(500, 200, reached=60, too_long="skipped")),
    "94/2/2/2, no label fits a tenth of the large class, skipped": (
        Corpus(SKEWED, 0.99, out_of_scope=[0.1, 0, 0, 0]),
        Procedure(500, 100, too_long="skipped"),
    ),
}


def main(replays: int = 1000, case: Annotated[list[str] | None, typer.Option()] = None) -> None:
    """Print, in percent, the figures of each corpus and procedure over so many replays, with seeds from 0."""

    def line(name: str) -> list[object]:
        corpus, procedure = CASES[name]
        figures = measure(corpus, procedure, replays)
        return [name, procedure.limit, procedure.drawn, *(f"{100 * value:.1f}" for value in figures.values())]

    covers = [f"covers {metric}" for metric in ("accuracy", "macro_f1", *CLASS_METRICS)]
    header = ["corpus and checker", "--limit", "-n", "true accuracy", "mean estimate", "mean width", *covers]
    print_table(header, map(line, case or CASES))
