"""What labelling and filling share: a method loaded on a device, and the ways to give it rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import msgspec

from toolkit.api.bundles import Parts, StrPath
from toolkit.corpus.inputs import ReadOptions
from toolkit.corpus.output import Output, without_earlier_output
from toolkit.corpus.source import Source
from toolkit.errors import UsageError
from toolkit.jobs.bench import Benchmark, benchmark
from toolkit.jobs.label import LabelJob, label_file
from toolkit.jobs.model import Model
from toolkit.jobs.summary import Summary
from toolkit.runtime.devices import check_device_name
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import LINEAR, Export
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.learned import fingerprint
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.scoring.pool import Pool
from toolkit.storage import digest
from toolkit.task.fields import Values
from toolkit.task.files import task_from

Row = str | Mapping[str, Any]
Corpus = StrPath | Sequence[StrPath]


class RunOptions(TypedDict, total=False):
    device: str  # "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1"
    threads: int | None  # CPU workers; by default one for each allowed core
    exact: bool  # Use fp32 alone.
    min_score: float | None  # Below it, a row's label is None.
    ray: str | None  # The Ray cluster that labels files, or "local". `device` and `threads` are then its workers'.


class FileOptions(ReadOptions, total=False):
    output_format: str | None  # the extension of a default output, or of a folder's files
    text_field: str | None
    limit: int | None
    keep: Sequence[str] | None
    prefix: str
    overwrite: bool


def label_job(corpus: Corpus, output: StrPath | None, **options: Unpack[FileOptions]) -> LabelJob:
    rest: dict[str, Any] = dict(options)
    source = Source(corpus, **{name: rest.pop(name) for name in ReadOptions.__annotations__ if name in rest})
    if output is None:
        source = without_earlier_output(source)
    target = Output(source, None if output is None else Path(output), rest.pop("output_format", None))
    return LabelJob(source, target, **rest)


def _stored(parts: Any) -> Any:
    """The parts in a form that can be sent. Pickling would change a task's digest, and reset a tokenizer's switches."""
    export, pool = (part and part.folder.resolve() for part in (parts.export, parts.pool))
    return parts._replace(task=msgspec.json.encode(parts.task), export=(export, parts.export.formerly), pool=pool)


def _load_elsewhere(kind: Any, stored: Any, options: dict[str, Any], device: str, threads: int | None) -> Model:
    """Make a runner again in a worker."""
    task = task_from(msgspec.json.decode(stored.task))
    pool = task.demonstrations and stored.pool and Pool(stored.pool, task.demonstrations)
    folder, formerly = stored.export
    parts = stored._replace(task=task, export=replace(Export.open(folder), formerly=formerly), pool=pool)
    own = {"student": LINEAR} if options.get("student") else {}  # The driver does the teaching.
    return kind(parts, **options | own | {"device": device, "threads": threads, "ray": None})._model


class Runner:
    _made_from: tuple[Any, dict[str, Any]]

    def __new__(cls, parts: Parts, *_: object, **options: Any) -> Self:
        runner = super().__new__(cls)
        runner._made_from = parts, options  # before a subclass takes out its own
        return runner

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
        ray: str | None = None,
    ) -> None:
        self.task, export, pool, self._learned, *_ = parts
        self._ray, self._hardware = ray, (device, threads)
        if ray is not None:
            from toolkit.jobs.ray_setup import require_ray

            require_ray()
            check_device_name(device)
            if device.startswith("cuda:"):
                raise UsageError("Ray gives each worker its GPU, so they cannot be chosen. Use --device cuda.")
            device = "cpu"
        engines, ending = {} if parts.engines is None else parts.engines, method.scorer.ending
        if ending not in engines:
            engines[ending] = Engine.open(export, device, threads, ending)
        engine = engines[ending].knowing(method.scorer.prompts.prefixes)
        identity = {"model": export.digest, "task": digest(self.task), "minimum score": min_score, **identity}
        if pool:
            pool.load_encoder(engine.device)
            identity["demonstrations"] = pool.identity
        if self._learned:
            identity["learned offsets"] = self._learned.offsets
        self._model = Model(method, engine, exact, identity)

    @property
    def device(self) -> str:
        return str(self._model.engine.device) if self._ray is None else f"Ray at {self._ray}"

    def _was_trained_on(self, values: Values) -> bool:
        return self._learned is not None and fingerprint(values) in self._learned.seen

    def _answer(
        self, rows: Iterable[Row], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """A prediction for each row, lazily and in order. Each call fits a plan of its own unless it is given one."""
        return self._model.label(_many(rows), text_field, plan)

    def _answer_file(
        self, corpus: Corpus, output: StrPath | None = None, *, progress: bool = False, **options: Unpack[FileOptions]
    ) -> Summary:
        """Answer every row of a corpus as the command does, resuming an unfinished run."""
        job = label_job(corpus, output, **options)
        if self._ray is None:
            return label_file(self._model, job, progress)
        from toolkit.jobs.cluster import cluster

        parts, given = self._made_from
        load = partial(_load_elsewhere, type(self), _stored(parts), given)
        return label_file(self._model, job, progress, partial(cluster, self._ray, *self._hardware, load))

    def fit(self, rows: Iterable[Row], *, text_field: str | None = None) -> Plan:
        """A plan for rows like these, under which a row gets the same answer in every call."""
        return self._model.fit(_many(rows), text_field)

    def bench(
        self,
        corpus: Corpus,
        *,
        rows: int | None = None,
        text_field: str | None = None,
        progress: bool = False,
        **reading: Unpack[ReadOptions],
    ) -> Benchmark:
        """Time a random sample of a corpus on this machine, at the default settings and in fp32."""
        return benchmark(self._model, Source(corpus, **reading), rows, text_field, progress)


def _many(rows: Iterable[Row]) -> Iterable[Row]:
    # Iterating over these gives characters, keys or column names, which would be labelled without complaint.
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
        raise UsageError(
            f"Give an iterable of rows, not a {type(rows).__name__}: wrap one row in a list, or pass a table's column."
        )
    return rows
