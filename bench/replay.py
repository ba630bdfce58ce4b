"""Whether the certificate holds: many seeded runs of `--agreement` on scores that were saved once.

python -m bench replay BUNDLE LABELLED.jsonl [--replays 200] [--rows 15000]

LABELLED is the bundle's output for a corpus, and stands for fp32. The bundle's method has no fitted head: cloze, or
entailment alone. All but the model is the product's own code.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from joblib import Parallel, delayed

from bench.shared.data import read_rows
from bench.shared.report import print_table
from toolkit import Labeler, Plan
from toolkit.backends.base import MAIN
from toolkit.backends.devices import allowed_cores
from toolkit.backends.engine import OnnxBackend
from toolkit.config import ModelAssets
from toolkit.distillation.agreement import Certifier
from toolkit.distillation.cascade import StudentCascade
from toolkit.distillation.costs import EXACT_WORK
from toolkit.distillation.models import StudentTask
from toolkit.pipeline.agreement import RowPopulation, items_at
from toolkit.reporting import no_progress
from toolkit.scoring.scorer import Logits, Scorer
from toolkit.scoring.tier_fitting import sample_size
from toolkit.scoring.tiers import Cascade
from toolkit.task.render import Rendered
from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged

CORPORA = ("shuffled", "class-sorted", "rare-class")
TARGETS = (0.95, 0.99)
RARE = 0.005


class Saved(Scorer):
    """Looks logits up, and counts the work that they would have been."""

    def __init__(self, real: Scorer, numbers: dict[Values, int], table: Array) -> None:
        self.names, self.prompts, self.separable = real.names, real.prompts, real.separable
        self._numbers, self._table, self.work = numbers, table, 0.0
        self._known_bias = np.zeros((1, len(self.names)))  # The saved scores are calibrated already.

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        nothing: Any = None
        numbers, none = np.array([self._numbers[row] for row in rows]), np.zeros(len(rows), bool)
        return Rendered(nothing, none, none, none.astype(int), [numbers])

    def logits(self, rendered: Rendered, wanted: Array, run: Any) -> Logits:
        self.work += wanted.mean(axis=1).sum() * (EXACT_WORK if run.keywords["precision"] == "fp32" else 1)
        return Logits(self._table[rendered.candidates[0]])


class Replayed:
    """A bundle's model, replaced by the scores in a file that it labelled."""

    def __init__(self, bundle: Path, labelled: Path) -> None:
        self.parts, saved = ModelAssets.from_bundle(bundle), read_rows(labelled)
        self.real = Labeler(self.parts, threads=1).predictor
        self.rows: list[Values] = [(row["text"],) for row in saved]
        self.numbers = {row: at for at, row in enumerate(self.rows)}
        # Probabilities have lost the logits' level. Left at zero, it would tell a shortlist when it has the winner.
        level = np.random.default_rng(0).normal(0, 10, (len(saved), 1))
        self.table = np.log(np.array([list(row["pred_scores"].values()) for row in saved]) + 1e-9) + level
        self.labels = self.table.argmax(axis=1)[[self.numbers[row] for row in self.rows]]
        self.student_task = StudentTask(self.parts.task, self.real.method, self.parts.export)
        self._ngrams = self.student_task.ngrams(self.rows)
        self.student_task.read = self.read  # type: ignore[method-assign]

    def read(self, rows: Sequence[Values]) -> tuple[Ragged, Array]:
        return self._ngrams.take(np.array([self.numbers[row] for row in rows])), np.zeros(len(rows), bool)

    def cascade(self) -> Cascade:
        method = replace(self.real.method, scorer=Saved(self.real.method.scorer, self.numbers, self.table))
        return Cascade(method, Plan([0.0] * self.table.shape[1], "int8"), OnnxBackend(self.real.engines[MAIN]))


def replay(bundle: Path, labelled: Path, size: int, kind: str, seed: int) -> tuple[float, float, float]:
    """The output's agreement, the share of one class's rows that kept it, and the model's work for a row."""
    saved, random = cache_replayed(bundle, labelled), np.random.default_rng([seed, CORPORA.index(kind)])
    order, watched = random.permutation(len(saved.rows)), seed // len(TARGETS) % saved.table.shape[1]
    if kind == "rare-class":
        count, own = round(RARE * size), saved.labels[order] == watched
        order = random.permutation(np.concatenate([order[own][:count], order[~own][: size - count]]))
    order = order[:size]
    order = order[np.argsort(saved.labels[order], kind="stable")] if kind == "class-sorted" else order
    rows, model = [saved.rows[at] for at in order], saved.cascade()
    sample = [rows[at] for at in random.choice(len(rows), sample_size(saved.real.method), replace=False)]
    population, target = (
        RowPopulation(len(rows), sample, lambda positions: items_at(positions, rows)),
        TARGETS[seed % len(TARGETS)],
    )
    plan, router, _ = Certifier(model, saved.student_task, population, sample, target, no_progress, seed=seed).run()
    records = StudentCascade(model.under(plan), router).score(rows, 0, no_progress)
    same = records["logits"].argmax(axis=1) == saved.labels[order]
    return same.mean(), same[saved.labels[order] == watched].mean(), vars(model.method.scorer)["work"] / len(rows)


cache_replayed = cache(Replayed)


def main(
    bundle: Path,
    labelled: Path,
    replays: int = 200,
    rows: int = 15_000,
    corpus: Annotated[list[str] | None, typer.Option()] = None,
    jobs: Annotated[int | None, typer.Option(help="Processes. By default, one for each core.")] = None,
) -> None:
    def lines() -> Any:
        for kind in corpus or CORPORA:
            found = np.array(pool(delayed(replay)(bundle, labelled, rows, kind, seed) for seed in range(replays)))
            for at, target in enumerate(TARGETS):
                agreed, kept, work = found[at :: len(TARGETS)].T
                broken = f"{(agreed < target).sum()} of {len(agreed)}"
                yield kind, target, broken, f"{agreed.mean():.2%}", f"{kept.mean():.1%}", f"{1 / work.mean():.1f}x"

    with Parallel(jobs or allowed_cores()) as pool:
        print_table(
            ["Corpus", "Target", "Promise broken", "Mean agreement", "One class's rows kept", "Less work"], lines()
        )
