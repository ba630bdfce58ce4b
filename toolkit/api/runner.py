"""What labelling and filling share: a method loaded on a device, and the ways to give it rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from toolkit.api.bundles import Parts, StrPath
from toolkit.corpus.source import Source
from toolkit.errors import UsageError
from toolkit.jobs.bench import Benchmark, benchmark
from toolkit.jobs.label import LabelJob, default_output, label_file
from toolkit.jobs.model import Model
from toolkit.jobs.summary import Summary
from toolkit.runtime.engine import Engine
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.learned import fingerprint
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.storage import digest
from toolkit.task.fields import Values

Row = str | Mapping[str, Any]


class RunOptions(TypedDict, total=False):
    device: str  # "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1"
    threads: int | None  # CPU workers; by default one for each allowed core
    exact: bool  # Use fp32 alone.
    min_score: float | None  # Below it, a row's label is None.


class FileOptions(TypedDict, total=False):
    text_field: str | None
    limit: int | None
    keep: Sequence[str] | None
    prefix: str
    overwrite: bool


def label_job(corpus: StrPath, output: StrPath | None, **options: Unpack[FileOptions]) -> LabelJob:
    source = Source(Path(corpus))
    return LabelJob(source, default_output(source) if output is None else Path(output), **options)


class Runner:
    def __init__(
        self,
        parts: Parts,
        method: Method,
        identity: dict[str, object],
        *,
        device: str = "auto",
        threads: int | None = None,
        exact: bool = False,
        min_score: float | None = None,
    ) -> None:
        self.task, export, pool, self._learned = parts
        engine = Engine.open(export, device, threads, method.scorer.ending, method.scorer.prompts.prefixes)
        identity = {"model": export.digest, "task": digest(self.task), "minimum score": min_score, **identity}
        if pool:
            pool.load_encoder(engine.device)
            identity["demonstrations"] = pool.identity
        if self._learned:
            identity["learned offsets"] = self._learned.offsets
        self._model = Model(method, engine, exact, identity)

    @property
    def device(self) -> str:
        return str(self._model.engine.device)

    def _was_trained_on(self, values: Values) -> bool:
        return self._learned is not None and fingerprint(values) in self._learned.seen

    def _answer(
        self, rows: Iterable[Row], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """A prediction for each row, lazily and in order. Each call fits a plan of its own unless it is given one."""
        return self._model.label(_many(rows), text_field, plan)

    def _answer_file(
        self, corpus: StrPath, output: StrPath | None = None, *, progress: bool = False, **options: Unpack[FileOptions]
    ) -> Summary:
        """Answer every row of a JSON Lines file as the command does, resuming an unfinished run."""
        return label_file(self._model, label_job(corpus, output, **options), progress)

    def fit(self, rows: Iterable[Row], *, text_field: str | None = None) -> Plan:
        """A plan for rows like these, under which a row gets the same answer in every call."""
        return self._model.fit(_many(rows), text_field)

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
