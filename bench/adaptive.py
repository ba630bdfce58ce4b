"""The adaptive method against entailment alone: the figures of docs/adaptive.md.

    python -m bench.adaptive accuracy DATA [SET ...] [--variant plain --variant skewed --variant absent]
    python -m bench.adaptive none DATA
    python -m bench.adaptive multi-label DATA
    python -m bench.adaptive languages DATA
    python -m bench.adaptive agreement DATA [SET ...]
    python -m bench.adaptive speed DATA SET [--rows 10000]

All but `speed` keep the models' outputs in bench/out/outputs.sqlite, so a second run takes seconds.
"""

import random
import sqlite3
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import typer
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from bench.common import OUT, Rows, print_table, read_rows, timed, write_rows
from toolkit import Labeler, Plan, Prediction
from toolkit.backends.base import OutputMemo
from toolkit.pipeline.predictor import Predictor
from toolkit.task.spec import DEFAULT_MODEL
from toolkit.tokens import Array

SETS = ["agnews", "trec", "atis", "hwu64", "banking77", "clinc150", "emotion", "sst2", "mr", "imdb"]
NONE = "out_of_scope"
MOST_ROWS = {"agnews": 1200, "emotion": 1200, "imdb": 300, "gnad10": 200, "goemotions": 1000}  # The files are shuffled.
BASELINE_PAIRS = 8000  # Entailment alone scores the first rows, up to so many pairs of a row and a label.
SKEW = 20

app = typer.Typer(help=__doc__)
Names = Annotated[list[str] | None, typer.Argument()]


class StoredOutputs(MutableMapping[bytes, Array]):
    """The outputs of a predictor's models, in a database that outlasts the run."""

    def __init__(self, predictor: Predictor) -> None:
        OUT.mkdir(exist_ok=True)
        self._digests = {role.encode(): export.digest for role, export in predictor.assets.exports.items()}
        self._lock = threading.Lock()
        self._database = sqlite3.connect(
            OUT / "outputs.sqlite", timeout=60, isolation_level=None, check_same_thread=False
        )
        self._database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS outputs (model TEXT, key BLOB, output BLOB, PRIMARY KEY (model, key))"
        )

    def _execute(self, statement: str, key: bytes, *more: bytes) -> Any:
        with self._lock:
            return self._database.execute(statement, [self._digests[key.split(b" ")[0]], key, *more]).fetchone()

    def __getitem__(self, key: bytes) -> Array:
        if (found := self._execute("SELECT output FROM outputs WHERE model = ? AND key = ?", key)) is None:
            raise KeyError(key)
        return np.frombuffer(found[0], np.float32)

    def __setitem__(self, key: bytes, output: Array) -> None:
        self._execute("REPLACE INTO outputs VALUES (?, ?, ?)", key, output.astype(np.float32).tobytes())

    def __delitem__(self, key: bytes) -> None:
        self._execute("DELETE FROM outputs WHERE model = ? AND key = ?", key)

    def __iter__(self) -> Iterator[bytes]:
        return (key for (key,) in self._database.execute("SELECT key FROM outputs"))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@contextmanager
def stored_outputs() -> Iterator[None]:
    """Within the block, no predictor runs a sequence that any has run before."""
    running = Predictor.running

    @contextmanager
    def running_with_memo(predictor: Predictor) -> Iterator[Predictor]:
        with running(predictor) as inner:
            yield predictor.on(OutputMemo(inner.backend, StoredOutputs(predictor)))

    with patch.object(Predictor, "running", running_with_memo):
        yield


def corpus(data: Path, name: str, split: str = "test") -> tuple[Rows, list[str]]:
    """Return a set's rows that have a label, and all its labels' names."""
    rows = [row for row in read_rows(data / name / f"{split}.jsonl") if row["label"] != NONE]
    names = {label for row in rows for label in np.atleast_1d(row["label"]).tolist()}
    return rows[: MOST_ROWS.get(name)], sorted(names)


def resampled(rows: Rows, variant: str) -> Rows:
    """Return all rows, rows whose classes shrink evenly on a log scale, or those of two thirds of the classes."""
    sizes = Counter(row["label"] for row in rows)
    names = sorted(sizes)
    random.Random(0).shuffle(names)
    if variant == "absent":
        return [row for row in rows if row["label"] not in names[: max(len(names) // 3, 1)]]
    if variant == "skewed":
        names.sort(key=lambda name: name != sizes.most_common(1)[0][0])
        left = {name: max(sizes[names[0]] / SKEW ** (rank / (len(names) - 1)), 1) for rank, name in enumerate(names)}
        seen = Counter[str]()
        return [row for row in rows if seen.update([row["label"]]) or seen[row["label"]] <= round(left[row["label"]])]
    return rows


@cache
def labeler_for(names: tuple[str, ...], **options: Any) -> Labeler:
    labeler_for.cache_clear()  # One pair of models is enough to hold.
    return Labeler.from_labels(names, **options)


def adaptive(rows: Rows, names: list[str], **options: Any) -> tuple[list[Prediction], Plan]:
    """Label rows at the default settings."""
    texts = [row["text"] for row in rows]
    labeler = labeler_for(tuple(names), **options)
    with stored_outputs():
        plan = labeler.fit(texts)
        return list(labeler.label(texts, plan=plan)), plan


def entailment(rows: Rows, names: list[str], **options: Any) -> list[Any]:
    """Return the labels of entailment alone, in int8 with no reruns."""
    with stored_outputs():
        labeler = Labeler.from_labels(names, model=DEFAULT_MODEL, **options)
        plan = Plan([0.0] * len(names), "int8", audit_share=0.0)
        return [prediction.label for prediction in labeler.label([row["text"] for row in rows], plan=plan)]


def accuracy_of(rows: Rows, labels: list[Any]) -> float:
    return 100 * fmean(row["label"] == label for row, label in zip(rows, labels, strict=False))


def calibration_error(rows: Rows, predictions: list[Prediction]) -> float:
    """The mean distance between score and accuracy, over ten equally large groups of rows, in points."""
    pairs = zip(rows, predictions, strict=True)
    ordered = np.array(sorted((found.score or 0, found.label == row["label"]) for row, found in pairs))
    return 100 * fmean(abs(np.subtract(*group.mean(axis=0))) for group in np.array_split(ordered, 10))


def baseline_accuracy(rows: Rows, scored: Rows, labels: list[Any]) -> float:
    """Entailment's accuracy on `rows`. Where it scored only some, each class's are weighted by its share of `rows`."""
    answers = {id(row): label for row, label in zip(scored, labels, strict=True)}
    if all(id(row) in answers for row in rows):
        return accuracy_of(rows, [answers[id(row)] for row in rows])
    wanted, held = (Counter(row["label"] for row in group) for group in (rows, scored))
    weights = [wanted[row["label"]] / held[row["label"]] for row in scored]
    return 100 * fmean([row["label"] == answers[id(row)] for row in scored], weights)


@app.command()
def accuracy(
    data: Path,
    sets: Names = None,
    variant: list[str] | None = None,
    split: str = "test",
    encoder: str | None = None,
    baseline: bool = True,
) -> None:
    """Accuracy on each set, as it is and resampled."""

    def lines() -> Iterator[list[object]]:
        for name in sets or SETS:
            every_row, names = corpus(data, name, split)
            scored = every_row[: BASELINE_PAIRS // len(names)] if baseline else []
            alone = entailment(scored, names) if scored else []
            for kind in variant or ["plain", "skewed", "absent"]:
                rows = resampled(every_row, kind)
                predictions, plan = adaptive(rows, names, encoder=encoder)
                assert plan.head is not None
                labels = [prediction.label for prediction in predictions]
                recall = 100 * balanced_accuracy_score([row["label"] for row in rows], list(map(str, labels)))
                figures = accuracy_of(rows, labels), recall, calibration_error(rows, predictions), plan.head.passes
                before = f"{baseline_accuracy(rows, scored, alone):.1f} ({len(scored)})" if scored else ""
                yield [name, kind, len(rows), before, *(f"{figure:.1f}" for figure in figures), plan.head.description]

    header = ["Set", "Variant", "Rows", "Entailment (rows)", "Adaptive", "Mean recall", "Calibration error", "Passes"]
    print_table([*header, "Chosen"], lines())


@app.command()
def none(data: Path) -> None:
    """All of clinc150 with a `none_label`."""
    rows = read_rows(data / "clinc150" / "test.jsonl")
    predictions, _ = adaptive(rows, corpus(data, "clinc150")[1], none_label=NONE)
    right = [(row["label"] == NONE, row["label"] == found.label) for row, found in zip(rows, predictions, strict=True)]
    shares = [100 * fmean(is_right for is_none, is_right in right if is_none == wanted) for wanted in (True, False)]
    print_table(["Out of scope found", "Right in scope"], [[f"{share:.1f}" for share in shares]])


@app.command()
def multi_label(data: Path, split: str = "test") -> None:
    """goemotions with `multi_label`, on the rows that entailment alone scores too, and on all."""
    rows, names = corpus(data, "goemotions", split)
    binarise = MultiLabelBinarizer(classes=names).fit_transform
    predictions, plan = adaptive(rows, names, multi_label=True)
    labels = [prediction.label or [] for prediction in predictions]
    alone = [found or [] for found in entailment(rows[: 2 * BASELINE_PAIRS // len(names)], names, multi_label=True)]

    def line(method: str, found: list[Any]) -> list[object]:
        score = f1_score(binarise([row["label"] for row in rows[: len(found)]]), binarise(found), average="micro")
        return [method, len(found), f"{100 * score:.1f}"]

    lines = [line("Entailment", alone), line("Adaptive", labels[: len(alone)]), line("Adaptive", labels)]
    print_table(["Method", "Rows", "Micro-F1"], lines)
    print(plan.head and plan.head.description)


@app.command()
def languages(data: Path, baseline_rows: int = 60) -> None:
    """Corpora in other languages. Entailment alone has the English model."""

    def lines() -> Iterator[list[object]]:
        for name, split in [("xsid", "de"), ("xsid", "tr"), ("xsid", "zh"), ("gnad10", "test")]:
            rows, names = corpus(data, name, split)
            predictions, plan = adaptive(rows, names)
            labels = [prediction.label for prediction in predictions]
            alone = entailment(rows[:baseline_rows], names)
            figures = (f"{accuracy_of(rows, found):.1f} ({len(found)})" for found in (alone, labels))
            yield [f"{name}/{split}", *figures, plan.head and plan.head.description]

    print_table(["Set", "Entailment (rows)", "Adaptive (rows)", "Chosen"], lines())


@app.command()
def agreement(data: Path, sets: Names = None, rows: int = 1000) -> None:
    """The share of the default run's labels that the same plan gives in fp32."""

    def lines() -> Iterator[list[object]]:
        for name in sets or SETS:
            every_row, names = corpus(data, name)
            predictions, plan = adaptive(every_row, names)
            with stored_outputs():
                texts = [row["text"] for row in every_row[:rows]]
                exact = list(labeler_for(tuple(names)).label(texts, plan=plan.exact("")))
            same = sum(fast.label == slow.label for fast, slow in zip(predictions, exact, strict=False))
            yield [name, plan.precision, f"{plan.threshold:.3f}", f"{same} of {len(exact)}"]

    print_table(["Set", "Tier", "Threshold", "Equal to fp32"], lines())


@app.command()
def speed(data: Path, name: str, rows: int = 10_000, baseline_pairs: int = 3000, threads: int | None = None) -> None:
    """Rows a second from file to file, with fitting and without loading. Training rows fill up the test file.

    Entailment alone is timed on fewer rows, in int8 with no fitting and no reruns, which flatters it.
    """
    names = corpus(data, name)[1]
    pool = [row for split in ("test", "train") for row in read_rows(data / name / f"{split}.jsonl")]
    pool = [row for row in pool if row["label"] != NONE][:rows]
    options: dict[str, Any] = {"multi_label": isinstance(pool[0]["label"], list), "threads": threads}
    with tempfile.TemporaryDirectory() as folder:
        labeler = Labeler.from_labels(names, **options)
        for engine in labeler.predictor.engines.values():
            engine.graph(engine.device.fast)
        summary = labeler.label_file(write_rows(Path(folder, "corpus.jsonl"), pool))
    print(summary)
    alone = Labeler.from_labels(names, model=DEFAULT_MODEL, **options)
    plan = Plan([0.0] * len(names), alone.predictor.engines["main"].fastest, audit_share=0.0)
    texts = [row["text"] for row in random.Random(0).sample(pool, min(baseline_pairs // len(names) + 40, len(pool)))]
    rate = len(texts) / timed(lambda: list(alone.label(texts, plan=plan)))
    line = [name, summary.tally.rows, f"{summary.rate:.1f}", f"{rate:.2f}", f"{summary.rate / rate:.1f}x"]
    print_table(["Set", "Rows", "Adaptive rows/s", "Entailment rows/s", "Faster by"], [line])


if __name__ == "__main__":
    app()
