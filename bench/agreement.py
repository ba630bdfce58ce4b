"""How often the default settings give `--exact`'s answer.

python -m bench agreement bench/tasks/default-emotion.toml corpus.jsonl --min-score 0 --min-score 0.9
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from bench.shared.data import labels_in, read_rows, write_rows
from bench.shared.metrics import agreement
from bench.shared.report import print_table
from toolkit import Labeler
from toolkit.api.bundles import load_task
from toolkit.scoring.method import Method


def scores_in(path: Path) -> np.ndarray:
    return np.array([list(row["pred_scores"].values()) for row in read_rows(path)])


def main(
    task: Path, corpus: Path, rows: int = 2000, min_score: Annotated[list[float] | None, typer.Option()] = None
) -> None:
    parts = load_task(task)
    table = []
    with tempfile.TemporaryDirectory() as folder:
        source, output = write_rows(Path(folder) / "in.jsonl", read_rows(corpus, rows)), Path(folder) / "out.jsonl"
        Labeler(parts, exact=True).label_file(source, output)
        expected = scores_in(output)
        for cut in min_score or [0]:
            # The minimum score changes no logit, so one fp32 run serves every cut.
            method = Method.of(parts.task, parts.export, cut, parts.pool)
            odds = np.clip(expected[:, : len(method.scorer.names)], 1e-12, 1 - 1e-12)
            logits = np.log(odds / (1 - odds) if method.scorer.independent else odds)
            reference = [prediction.label for prediction in method.decision.predictions(logits)]
            labeler = Labeler(parts, min_score=cut or None)
            summary = labeler.label_file(source, output, overwrite=True)
            top = np.abs(scores_in(output).max(axis=1) - expected.max(axis=1)).mean()
            table.append(
                [
                    *(task.stem, summary.tally.rows, cut or "none"),
                    f"{agreement(labels_in(output), reference):.2%}",
                    f"{top:.4f}",
                    f"{summary.tally.tiers.get('fp32', 0) / summary.tally.rows:.1%}",
                ]
            )
    print_table(["task", "rows", "min score", "labels equal", "score difference", "rows rerun"], table)
