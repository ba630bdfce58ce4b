"""What students save, and how good they are alone.

python -m bench students agreement BUNDLE CORPUS --target 0.99 --target 0.95 [--sample N]
python -m bench students steady BUNDLE TRAIN TEST --target 0.99 --target 0.95
python -m bench students distill BUNDLE TRAIN TEST
python -m bench students linear TRAIN TEST [--rows 3000]
python -m bench students linear-memory TRAIN --rows 100000 --rows 1000000

The model's default run on each file is kept in bench/out under the bundle's and the file's names. `steady` and
`distill` replay those scores while teaching, which they do not time.
"""

import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from bench.replay import Replayed
from bench.shared.data import SEEDS, Rows, labels_in, read_rows, texts_of, write_rows, write_scores
from bench.shared.measuring import Finished, run_toolkit, timed
from bench.shared.metrics import agreement
from bench.shared.report import print_table
from bench.shared.results import kept_path, remembered
from toolkit import Labeler
from toolkit.distillation.agreement import Certifier
from toolkit.distillation.cascade import StudentCascade
from toolkit.pipeline.agreement import RowPopulation
from toolkit.reporting import no_progress
from toolkit.task.template import Unusable

app = typer.Typer()
Targets = Annotated[list[float], typer.Option("--target")]
TimedRows = Annotated[int, typer.Option(help="The rows on which a linear model is timed.")]


def _label(corpus: Path, bundle: Path, output: Path, *options: object) -> float:
    """The command's seconds, from start to exit."""
    return run_toolkit("label", corpus, "--bundle", bundle, "-o", output, "--overwrite", *options).seconds


def _default_run(bundle: Path, corpus: Path) -> tuple[Path, float]:
    name = f"default-{bundle.stem}-{corpus.stem}"
    output = kept_path(f"{name}.jsonl")
    return output, remembered(name, _label, corpus, bundle, output)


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


def _fit_tfidf(rows: Rows, field: str, longest_ngram: int = 2) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    vectorizer = TfidfVectorizer(ngram_range=(1, longest_ngram), sublinear_tf=True)
    pipeline = make_pipeline(vectorizer, LogisticRegression(C=30))
    return pipeline.fit([row["text"] for row in rows], [row[field] for row in rows])


def _large_corpus(path: Path, rows: Rows, count: int) -> Path:
    """A number keeps the copies apart, since toolkit scores a repeated text once."""
    return write_rows(path, ({"text": f"{rows[at % len(rows)]['text']} {at}"} for at in range(count)))


def _tfidf(taught: Rows) -> Any:
    pipeline = _fit_tfidf(taught, "pred_label")

    def label_file(corpus: Path, output: Path) -> None:
        rows, names = read_rows(corpus), pipeline.classes_.tolist()
        write_scores(output, rows, names, pipeline.predict_proba(texts_of(rows)))

    return label_file


@app.command()
def distill(bundle: Path, train: Path, test: Path, rows: int = 8000, timed_rows: TimedRows = 200_000) -> None:
    """A linear student beside its teacher, and beside TF-IDF that learns from the same labels."""
    (labelled, seconds), answers = _default_run(bundle, train), labels_in(_default_run(bundle, test)[0])
    saved, tests = Replayed(bundle, labelled), read_rows(test)
    gold, usual = [row["label"] for row in tests], len(saved.rows) / seconds
    lines = [["The teacher", f"{agreement(answers, gold):.1%}", "100%", f"{usual:,.0f}", "1x"]]
    with tempfile.TemporaryDirectory() as name:
        folder, teacher = Path(name), Labeler(saved.parts, exact=True)
        teacher.predictor.method = saved.cascade().method
        teacher.distill(train, folder / "student", rows=rows, progress=False)
        large, peer = _large_corpus(folder / "large.jsonl", tests, timed_rows), _tfidf(read_rows(labelled, rows))
        own = Labeler.from_bundle(folder / "student").label_file
        for title, label_file in (("toolkit", own), ("TF-IDF", peer)):
            label_file(test, output := folder / f"{title}.jsonl")
            rate, found = timed_rows / timed(label_file, large, folder / f"{title}-large.jsonl"), labels_in(output)
            shares = f"{agreement(found, gold):.1%}", f"{agreement(found, answers):.1%}"
            lines.append([title, *shares, f"{rate:,.0f}", f"{rate / usual:,.0f}x"])
    print_table(["", "Accuracy", "Labels equal to the teacher's", "Rows/s", "Against the teacher"], lines)


def _train_linear(examples: Path, bundle: Path) -> Finished:
    return run_toolkit("train", "--examples", examples, "--method", "linear", "-o", bundle, "--overwrite", "-q")


@app.command()
def linear(train: Path, test: Path, rows: int = 3000, timed_rows: TimedRows = 200_000) -> None:
    """`toolkit train --method linear` against TF-IDF, on three random draws of gold-labelled rows."""
    pool, tests = read_rows(train), read_rows(test)
    texts, gold = [row["text"] for row in tests], [row["label"] for row in tests]
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in SEEDS:
            drawn = random.Random(seed).sample(pool, rows)
            seconds = _train_linear(write_rows(folder / "drawn.jsonl", drawn), folder / "bundle").seconds
            found = [[answer.label for answer in Labeler.from_bundle(folder / "bundle").label(texts)]]
            found += [_fit_tfidf(drawn, "label", longest).predict(texts) for longest in (1, 2)]
            lines.append([*(100 * agreement(labels, gold) for labels in found), seconds])
        titled = zip([*SEEDS, "Mean"], [*lines, np.mean(lines, axis=0)], strict=True)
        header = ["Seed", "toolkit", "TF-IDF of words", "Of words and pairs", "Seconds to train"]
        print_table(header, ([title, *(f"{figure:.1f}" for figure in line)] for title, line in titled))
        if timed_rows:
            seconds = _label(
                _large_corpus(folder / "large.jsonl", tests, timed_rows), folder / "bundle", folder / "out.jsonl", "-q"
            )
            print(f"Labels {timed_rows / seconds:,.0f} rows/s, from start to exit on {timed_rows:,} rows.")


@app.command()
def linear_memory(train: Path, rows: Annotated[list[int], typer.Option()], words: int = 10) -> None:
    """Time and peak memory on large files. Each made-up row has so many words of a real one, with its label."""
    pool = [(row["text"].split(), row["label"]) for row in read_rows(train)]
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as name:

        def measured(count: int) -> list[str]:
            drawn = (chance.choice(pool) for _ in range(count))
            made_up = ({"text": " ".join(chance.choices(text, k=words)), "label": label} for text, label in drawn)
            run = _train_linear(write_rows(Path(name, "in.jsonl"), made_up), Path(name, "bundle"))
            return [f"{count:,}", f"{run.seconds:.2f}", f"{run.peak_mb:,.0f}"]

        print_table(["Rows", "Seconds", "Peak MB"], map(measured, rows))
