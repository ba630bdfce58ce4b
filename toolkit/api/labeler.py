"""The Labeler: a task and its model, loaded on a device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from toolkit.api.bundles import StrPath, load_bundle, load_task
from toolkit.corpus.source import Source
from toolkit.errors import UsageError
from toolkit.jobs.bench import Benchmark, benchmark
from toolkit.jobs.label import LabelJob, default_output, label_file
from toolkit.jobs.model import Model
from toolkit.jobs.summary import Summary
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import Export
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.storage import digest
from toolkit.task.files import task_from
from toolkit.task.spec import DEFAULT_MODEL, Task

Row = str | Mapping[str, Any]


class RunOptions(TypedDict, total=False):
    device: str
    threads: int | None
    exact: bool
    min_score: float | None


def label_job(corpus: StrPath, output: StrPath | None, **options: Any) -> LabelJob:
    source = Source(Path(corpus))
    return LabelJob(source, default_output(source) if output is None else Path(output), **options)


class Labeler:
    """Labels rows. Make one with `from_labels`, `from_model`, `from_task` or `from_bundle`, which all take:

    device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1".
    threads: CPU workers; by default one for each allowed core.
    exact: use fp32 alone.
    min_score: below it, a row's label is None.
    """

    def __init__(
        self,
        task: Task,
        export: Export,
        *,
        device: str = "auto",
        threads: int | None = None,
        exact: bool = False,
        min_score: float | None = None,
    ) -> None:
        self.task = task
        method = Method.of(task, export, min_score)
        identity: dict[str, object] = {
            "model": export.digest,
            "task": digest(task),
            "--exact setting": exact,
            "minimum score": min_score,
        }
        self._model = Model(method, Engine.open(export, device, threads), exact, identity)

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str] | Mapping[str, str | list[str]],
        *,
        model: StrPath = DEFAULT_MODEL,
        template: str | Sequence[str] | None = None,
        multi_label: bool = False,
        none_label: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Self:
        """From label names, or a mapping from each name to the words that stand for it in the prompt."""
        if isinstance(labels, str) or not (named := dict(labels) if isinstance(labels, Mapping) else list(labels)):
            raise UsageError("Give the labels as a list, such as ['sports', 'business'].")
        settings = {"labels": named, "template": template, "multi_label": multi_label, "none_label": none_label}
        return cls.from_task(task_from({"model": str(model), **settings}), **options)

    @classmethod
    def from_model(cls, model: StrPath, **options: Unpack[RunOptions]) -> Self:
        """From a tuned classifier, with its own labels."""
        return cls.from_task(Task(model=str(model)), **options)

    @classmethod
    def from_task(cls, task: Task | StrPath, **options: Unpack[RunOptions]) -> Self:
        """From a task or its file. The model is exported on first use, and then cached."""
        return cls(*load_task(task), **options)

    @classmethod
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[RunOptions]) -> Self:
        """From a bundle. `check_task_file` refuses one whose task file has changed since it was made."""
        return cls(*load_bundle(Path(bundle), check_task_file), **options)

    @property
    def labels(self) -> list[str]:
        return list(self._model.method.decision.names)

    @property
    def device(self) -> str:
        return str(self._model.engine.device)

    def label(
        self, rows: Iterable[Row], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """A prediction for each row, lazily and in order. Each call fits a plan of its own unless it is given one."""
        return self._model.label(_many(rows), text_field, plan)

    def fit(self, rows: Iterable[Row], *, text_field: str | None = None) -> Plan:
        """A plan for rows like these, with which `label` gives a row the same answer in every call."""
        return self._model.fit(_many(rows), text_field)

    def label_file(
        self,
        corpus: StrPath,
        output: StrPath | None = None,
        *,
        text_field: str | None = None,
        limit: int | None = None,
        keep: Sequence[str] | None = None,
        prefix: str = "pred",
        overwrite: bool = False,
        progress: bool = False,
    ) -> Summary:
        """Label a JSON Lines file as `toolkit label` does, resuming an unfinished run."""
        job = label_job(
            corpus, output, text_field=text_field, limit=limit, keep=keep, prefix=prefix, overwrite=overwrite
        )
        return label_file(self._model, job, progress)

    def bench(
        self, corpus: StrPath, *, rows: int | None = None, text_field: str | None = None, progress: bool = False
    ) -> Benchmark:
        """Time a random sample of a JSON Lines file, at the default settings and in fp32."""
        return benchmark(self._model, Source(Path(corpus)), rows, text_field, progress)


def _many(rows: Iterable[Row]) -> Iterable[Row]:
    # Iterating over these gives characters, keys or column names, which would be labelled without complaint.
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
        raise UsageError(
            f"Give an iterable of rows, not a {type(rows).__name__}: wrap one row in a list, or pass a table's column."
        )
    return rows
