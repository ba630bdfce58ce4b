"""What students save, and how good they are alone.

python -m bench.students agreement BUNDLE CORPUS --target 0.99 --target 0.95 [--sample N]
python -m bench.students steady BUNDLE TRAIN TEST --target 0.99 --target 0.95
python -m bench.students distill BUNDLE TRAIN TEST

The model's default run on each file is kept in bench/out under the bundle's and the file's names. `steady` and
`distill` replay those scores while teaching, which they do not time.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from bench.common import OUT, agreement, labels_in, print_table, read_rows, remembered, timed, write_rows
from bench.replay import Replayed
from toolkit import Labeler
from toolkit.api import students
from toolkit.distillation.agreement import Certifier
from toolkit.distillation.cascade import StudentCascade
from toolkit.pipeline.agreement import RowPopulation
from toolkit.reporting import no_progress
from toolkit.task.template import Unusable

app = typer.Typer()
Targets = Annotated[list[float], typer.Option("--target")]
_STUDENT_ROWS = 200_000


def _label(corpus: Path, bundle: Path, output: Path, *options: object) -> float:
    """The command's seconds, from start to exit."""
    command = [sys.executable, "-m", "toolkit", "label", corpus, "--bundle", bundle, "-o", output, "--overwrite"]
    return timed(lambda: subprocess.run(list(map(str, [*command, *options])), check=True))


def _default_run(bundle: Path, corpus: Path) -> tuple[Path, float]:
    name = f"default-{bundle.stem}-{corpus.stem}"
    OUT.mkdir(exist_ok=True)
    return OUT / f"{name}.jsonl", remembered(name, _label, corpus, bundle, OUT / f"{name}.jsonl")


@app.command("agreement")
def against_default(bundle: Path, corpus: Path, targets: Targets, sample: int | None = None) -> None:
    """With --sample, the default run takes only the first rows of the corpus, which must be shuffled."""
    rows, lines = len(read_rows(corpus)), []
    with tempfile.TemporaryDirectory() as folder:
        start = write_rows(Path(folder, f"first{sample}.jsonl"), read_rows(corpus, sample)) if sample else corpus
        reference, usual = _default_run(bundle, start)
        expected = labels_in(reference)
        usual *= rows / len(expected)
        for target in targets:
            seconds = _label(corpus, bundle, output := Path(folder, "out.jsonl"), "--agreement", target)
            taken = np.mean([row["pred_by"] == "student" for row in read_rows(output)])
            agreed = agreement(expected, labels_in(output))
            lines.append([target, f"{seconds:,.0f}", f"{usual / seconds:.2f}x", f"{agreed:.2%}", f"{taken:.0%}"])
    header = ["Target", "Seconds", f"Against {usual:,.0f} s", "Labels equal to the default run's", "By the student"]
    print_table(header, lines)


@app.command()
def steady(bundle: Path, train: Path, test: Path, targets: Targets, size: int = 1_000_000, rows: int = 3000) -> None:
    """The rate on rows that are new to the student, under the plan that a corpus of `size` rows would get."""
    with tempfile.TemporaryDirectory() as folder:
        both = [read_rows(_default_run(bundle, corpus)[0]) for corpus in (train, test)]
        saved = Replayed(bundle, write_rows(Path(folder, "both.jsonl"), both[0] + both[1]))
    taught, new = saved.rows[: len(both[0])], saved.rows[len(both[0]) :]
    real, lines = Labeler(saved.parts).predictor, []

    def population() -> RowPopulation:
        """Its first sample, for teaching, is of one file, and its second, for the certificate, of the other."""
        samples = iter([taught, new])
        return RowPopulation(size, taught, lambda places: [*next(samples), *[Unusable()] * len(places)][: len(places)])

    for target in targets:
        _, router, _ = Certifier(
            saved.cascade(), saved.student_task, population(), taught[:512], target, no_progress
        ).run()
        del saved.student_task.read  # so that the student tokenises
        items = new[:rows]
        with real.running() as predictor:
            cascade = StudentCascade(predictor.cascade(predictor.fit(taught[:512], True)), replace(router, known={}))
            started = time.perf_counter()
            records = cascade.score(items, 0, no_progress)
            found = [answer.label for answer in real.method.decision.predictions(records["logits"])]
            seconds = time.perf_counter() - started
        agreed = agreement(found, [row["pred_label"] for row in both[1]])
        lines.append([target, f"{len(items) / seconds:,.0f}", f"{agreed:.2%}"])
        saved.student_task.read = saved.read  # type: ignore[method-assign]
    print_table(["Target", "Rows/s", "Labels equal to the default run's"], lines)


def _tfidf(taught: list[dict[str, Any]]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression(C=30))
    pipeline.fit([row["text"] for row in taught], [row["pred_label"] for row in taught])

    def label_file(corpus: Path, output: Path) -> None:
        rows, names = read_rows(corpus), pipeline.classes_.tolist()
        with output.open("w") as file:
            for row, scores in zip(rows, pipeline.predict_proba([row["text"] for row in rows]).tolist(), strict=True):
                table = dict(zip(names, scores, strict=True))
                row |= {
                    "pred_label": max(table, key=table.__getitem__),
                    "pred_score": max(scores),
                    "pred_scores": table,
                }
                file.write(json.dumps(row) + "\n")

    return label_file


@app.command()
def distill(bundle: Path, train: Path, test: Path, rows: int = 8000) -> None:
    (labelled, seconds), answers = _default_run(bundle, train), labels_in(_default_run(bundle, test)[0])
    saved, tests = Replayed(bundle, labelled), read_rows(test)
    gold, usual = [row["label"] for row in tests], len(saved.rows) / seconds
    lines = [["The teacher", f"{agreement(answers, gold):.1%}", "100%", f"{usual:,.0f}", "1x"]]
    with tempfile.TemporaryDirectory() as name:
        folder, teacher = Path(name), replace(saved.real, method=saved.cascade().method, exact=True)
        students.distill(teacher, saved.parts, train, folder / "student", rows, None, None, False, False)
        # A number keeps the copies apart, since toolkit scores a repeated text once.
        copies = [{"text": f"{tests[at % len(tests)]['text']} {at}"} for at in range(_STUDENT_ROWS)]
        large, peer = write_rows(folder / "large.jsonl", copies), _tfidf(read_rows(labelled, rows))
        own = Labeler.from_bundle(folder / "student").label_file
        for title, label_file in (("toolkit", own), ("TF-IDF", peer)):
            label_file(test, output := folder / f"{title}.jsonl")
            rate, found = _STUDENT_ROWS / timed(label_file, large, folder / f"{title}-large.jsonl"), labels_in(output)
            shares = f"{agreement(found, gold):.1%}", f"{agreement(found, answers):.1%}"
            lines.append([title, *shares, f"{rate:,.0f}", f"{rate / usual:,.0f}x"])
    print_table(["", "Accuracy", "Labels equal to the teacher's", "Rows/s", "Against the teacher"], lines)


if __name__ == "__main__":
    app()
