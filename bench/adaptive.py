"""The adaptive method against entailment alone.

python -m bench adaptive accuracy DATA [SET ...] [--variant plain --variant skewed --variant absent]
python -m bench adaptive none DATA
python -m bench adaptive multi-label DATA
python -m bench adaptive languages DATA
python -m bench adaptive agreement DATA [SET ...]
python -m bench adaptive encoders DATA [MODEL ...]
python -m bench adaptive several DATA SET [--rows 1000]
python -m bench adaptive speed DATA SET [--rows 10000]

All but `encoders`, `several` and `speed` keep the models' outputs in bench/out/outputs.sqlite, for a quick second run.
"""

import gc
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import typer
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from bench.shared.data import NONE, Names, Rows, corpus, in_scope, read_rows, texts_of, write_rows
from bench.shared.measuring import counted_work, cpu_timed_call, timed
from bench.shared.metrics import accuracy_of
from bench.shared.report import print_table
from bench.shared.results import stored_outputs
from toolkit import Labeler, MultiTaskLabeler, Plan, Prediction, Task
from toolkit.backends.base import ENCODER, MAIN
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.scoring.embedding import ENGLISH_ENCODER, Embedder, normalise
from toolkit.scoring.head_fitting import Clusters, Sample
from toolkit.task.spec import DEFAULT_MODEL, as_word
from toolkit_export.cache import cached_export

SETS = ["agnews", "trec", "atis", "hwu64", "banking77", "clinc150", "emotion", "sst2", "mr", "imdb"]
SHORT_SETS = ["agnews", "trec", "hwu64", "banking77", "clinc150", "emotion", "sst2"]
ENCODERS = [
    ENGLISH_ENCODER,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
]
BASELINE_PAIRS = 8000  # Entailment alone scores the first rows, up to so many pairs of a row and a label.
SKEW = 20
LARGE_CORPUS = 10_000

app = typer.Typer()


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
    gc.collect()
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
        labeler = labeler_for(tuple(names), model=DEFAULT_MODEL, **options)
        plan = Plan([0.0] * len(names), "int8", audit_share=0.0)
        return [prediction.label for prediction in labeler.label([row["text"] for row in rows], plan=plan)]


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
def multi_label(data: Path, split: str = "test", rows: int = 300) -> None:
    """goemotions with `multi_label`. The head is fitted on the corpus, and both methods label its first rows."""
    every_row, names = corpus(data, "goemotions", split)
    texts = texts_of(every_row)
    labeler = labeler_for(tuple(names), multi_label=True)
    with stored_outputs():
        plan = labeler.fit(texts)
        labels = [prediction.label for prediction in labeler.label(texts[:rows], plan=plan)]
    alone = entailment(every_row[:rows], names, multi_label=True)
    binarise = MultiLabelBinarizer(classes=names).fit_transform
    gold = binarise([row["label"] for row in every_row[:rows]])

    def line(method: str, found: list[Any]) -> list[object]:
        return [method, rows, f"{100 * f1_score(gold, binarise(found), average='micro'):.1f}"]

    print_table(["Method", "Rows", "Micro-F1"], [line("Entailment", alone), line("Adaptive", labels)])
    print(plan.precision, plan.head and plan.head.description)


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
            texts = [row["text"] for row in every_row]
            labeler = labeler_for(tuple(names))
            with stored_outputs():
                plan = labeler.fit(texts)
                predictions, exact = (list(labeler.label(texts[-rows:], plan=one)) for one in (plan, plan.exact("")))
            same = sum(fast.label == slow.label for fast, slow in zip(predictions, exact, strict=True))
            yield [name, plan.precision, f"{plan.threshold:.3f}", f"{same} of {len(exact)}"]

    print_table(["Set", "Tier", "Threshold", "Equal to fp32"], lines())


@app.command()
def encoders(data: Path, models: Names = None) -> None:
    """Each encoder's accuracy on training rows with no NLI model: by the nearest label's vector, and after k-means."""

    def lines() -> Iterator[list[object]]:
        for model in models or ENCODERS:
            export = cached_export(model, True)
            with OnnxBackend(Engine.open(export, "cpu")) as backend:
                embed = partial(Embedder(export, MAIN).embed, backend=backend, precision="int8")
                figures = [without_teacher(embed, *corpus(data, name, "train")) for name in SHORT_SETS]
            cells = [f"{nearest:.0f}, {clustered:.0f}" for nearest, clustered, _ in figures]
            nearest, clustered, seconds = np.mean(figures, axis=0)
            yield [model, *cells, f"{nearest:.1f}, {clustered:.1f}", f"{1000 * seconds:.1f}"]

    print_table(["Encoder", *SHORT_SETS, "Mean", "CPU ms a row"], lines())


def without_teacher(embed: Callable[[list[str]], Any], rows: Rows, names: list[str]) -> tuple[float, float, float]:
    """Return the accuracy of the labels' vectors, that of the clusters, and the CPU seconds to embed a row."""
    rows = rows[: max(300, 6 * len(names))]
    words = list(map(as_word, names))
    label_vectors = normalise(embed(words) + embed([f"This is about {word}." for word in words]))
    seconds, vectors = cpu_timed_call(embed, texts_of(rows))
    clustered = Clusters(Sample(vectors, label_vectors, 1.0)).grown_from_names()
    by_names, by_clusters = (np.take(names, found.argmax(axis=1)) for found in (vectors @ label_vectors.T, clustered))
    return accuracy_of(rows, by_names.tolist()), accuracy_of(rows, by_clusters.tolist()), seconds / len(rows)


@app.command()
def several(data: Path, name: str, rows: int = 1000) -> None:
    """The encoder's work for three tasks in one run, beside that for one. Each task has a third of the labels."""
    every_row, names = corpus(data, name)
    chance = random.Random(0)
    tasks = {f"task{number}": Task(labels=chance.sample(names, max(len(names) // 3, 2))) for number in range(3)}
    work = []
    with tempfile.TemporaryDirectory() as folder:
        source = write_rows(Path(folder, "corpus.jsonl"), every_row[:rows])
        for count in (1, 3):
            labeler = MultiTaskLabeler.from_tasks(dict(list(tasks.items())[:count]))
            with counted_work(OnnxBackend, ENCODER) as tokens:
                labeler.label_file(source, overwrite=True)
            work.append(sum(tokens))
    print_table(["Tokens for one task", "For three", "Ratio"], [[*map(round, work), f"{work[1] / work[0]:.2f}"]])


@app.command()
def speed(
    data: Path,
    name: str,
    rows: int = LARGE_CORPUS,
    baseline_pairs: int = 3000,
    reruns: bool = False,
    threads: int | None = None,
) -> None:
    """Rows a second from file to file, with fitting and without loading. Training rows fill up the test file.

    Entailment alone is timed on fewer rows, in int8 with no fitting and no reruns, which flatters it. With `--reruns`
    it has its default plan, whose fitting is still not timed.
    """
    names = corpus(data, name)[1]
    pool = [row for split in ("test", "train") for row in in_scope(data, name, split)][:rows]
    options: dict[str, Any] = {"multi_label": isinstance(pool[0]["label"], list), "threads": threads}
    with tempfile.TemporaryDirectory() as folder:
        labeler = Labeler.from_labels(names, **options)
        for engine in labeler.predictor.engines.values():
            engine.graph(engine.device.fast)
        summary = labeler.label_file(write_rows(Path(folder, "corpus.jsonl"), pool))
    print(summary)
    alone = Labeler.from_labels(names, model=DEFAULT_MODEL, **options)
    plan = Plan([0.0] * len(names), alone.predictor.engines["main"].fastest, audit_share=0.0)
    if reruns:
        plan = alone.fit(texts_of(pool))
    texts = [row["text"] for row in random.Random(0).sample(pool, min(baseline_pairs // len(names) + 40, len(pool)))]
    rate = len(texts) / timed(lambda: list(alone.label(texts, plan=plan)))
    line = [name, summary.tally.rows, f"{summary.rate:.1f}", f"{rate:.2f}", f"{summary.rate / rate:.1f}x"]
    print_table(["Set", "Rows", "Adaptive rows/s", "Entailment rows/s", "Faster by"], [line])
