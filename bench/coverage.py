"""How often the 95% intervals of `toolkit sample` and `toolkit evaluate` hold the truth.

python -m bench.coverage LABELLED [--draws 2000] [--rows 200]

LABELLED is a file that `toolkit label` wrote, with the gold label of every row in `label`. Simulated corpora follow it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from bench.common import print_table, read_rows
from toolkit.evaluation.classes import Labelled
from toolkit.evaluation.design import Design
from toolkit.evaluation.results import Figures
from toolkit.evaluation.sampling import draw

CORPUS_ROWS = 100_000
SKEWED = [0.94, 0.02, 0.02, 0.02]
KINDS = ("accuracy", "share", "macro_f1", "precision", "recall", "f1")


def simulated(shares: Sequence[float], right: Sequence[float] | float) -> Labelled:
    """Predicted classes with these shares and precisions. A wrong row's gold class is any other, evenly."""
    random, count = np.random.default_rng(0), len(shares)
    predicted = random.choice(count, CORPUS_ROWS, p=shares)
    wrong = random.random(CORPUS_ROWS) > np.broadcast_to(right, count)[predicted]
    gold = (predicted + wrong * random.integers(1, count, CORPUS_ROWS)) % count
    return Labelled.of(list(map(str, range(count))), *([[str(own)] for own in side] for side in (gold, predicted)))


def from_file(path: Path) -> Labelled:
    rows = read_rows(path)
    sides = ([[row[field]] for row in rows] for field in ("label", "pred_label"))
    return Labelled.of(list(rows[0]["pred_scores"]), *sides)


def figures(rows: Labelled, design: Design) -> Figures:
    by_class = rows.classes(design).items()
    return rows.figures(design) | {f"{key} {name}": own for name, part in by_class for key, own in part.figures.items()}


def measure(corpus: Labelled, draws: int, size: int, filled: int) -> list[str]:
    """Of `size` rows drawn, `filled` get checked. For a figure of each class, the worst class's coverage."""
    truth = figures(corpus, Design.of([None] * len(corpus.gold)))
    members = {name: np.flatnonzero(corpus.predicted[:, at]) for at, name in enumerate(corpus.names)}
    counts = {name: len(rows) for name, rows in members.items() if len(rows)}
    held: dict[str, list[bool]] = {}
    accuracies = []
    for seed in range(draws):
        drawn = [
            (row, own.stratum)
            for own in draw(counts, size, seed)
            for row in np.concatenate([members[name] for name in own.classes])[list(own.ranks)]
        ]
        checked = [drawn[at] for at in np.random.default_rng([seed, 1]).permutation(len(drawn))[:filled]]
        rows, strata = zip(*checked, strict=True)
        found = figures(corpus.among(np.array(rows)), Design.of(strata))
        accuracies.append((found["accuracy"].value, found["accuracy"].high - found["accuracy"].low))
        for name, own in found.items():
            if own.low is not None:
                held.setdefault(name, []).append(own.low <= truth[name].value <= own.high)
    worst = [min(np.mean(own) for name, own in held.items() if name.split()[0] == kind) for kind in KINDS]
    mean, width = np.mean(accuracies, axis=0)
    return [f"{100 * value:.1f}" for value in (truth["accuracy"].value, mean, width, *worst)]


def main(labelled: Path, draws: int = 2000, rows: int = 200) -> None:
    real = from_file(labelled)
    cases = {
        labelled.name: (real, rows),
        "the same, a quarter filled in": (real, rows // 4),
        "97% right, four even classes": (simulated([0.25] * 4, 0.97), rows),
        "94/2/2/2, 97% right": (simulated(SKEWED, 0.97), rows),
        "94/2/2/2, 99% right in the large class and 60% in the others": (simulated(SKEWED, [0.99, *[0.6] * 3]), rows),
        "77 even classes, 80% right": (simulated([1 / 77] * 77, 0.8), rows),
    }
    print_table(
        ["corpus", "true accuracy", "mean estimate", "mean width", *(f"covers {kind}" for kind in KINDS)],
        [[name, *measure(corpus, draws, rows, filled)] for name, (corpus, filled) in cases.items()],
    )


if __name__ == "__main__":
    typer.run(main)
