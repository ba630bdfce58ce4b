"""Label a corpus from file to file, going on from a checkpoint where there is one."""

import logging
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, starmap
from pathlib import Path

import msgspec

from toolkit.corpus import jsonl
from toolkit.corpus.sink import check_target, is_stream, open_sink
from toolkit.corpus.source import Source, Survey
from toolkit.errors import ToolkitError, UsageError
from toolkit.jobs.columns import Columns, describe
from toolkit.jobs.model import Model
from toolkit.jobs.progress import Progress
from toolkit.jobs.stream import Item, Scored, score_stream
from toolkit.jobs.summary import Summary, Tally
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.task.fields import MissingField, Unusable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelJob:
    """What to read and write. Making one checks all that can be checked without a model."""

    source: Source
    output: Path
    text_field: str | None = None
    limit: int | None = None
    keep: Sequence[str] | None = None
    prefix: str = "pred"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"The limit is {self.limit}; it must be at least 1.")
        path = self.source.path
        if path and not is_stream(self.output) and self.output.exists() and self.output.samefile(path):
            raise UsageError(f"The output is the input, {path}. Choose another output with -o.")
        check_target(self.output, self.overwrite)


def default_output(source: Source) -> Path:
    if source.path is None or not source.is_file or is_stream(source.path):
        return Path("-")
    return source.path.with_name(f"{source.path.stem}.labeled{source.path.suffix or '.jsonl'}")


class _State(msgspec.Struct):
    plan: Plan | None = None
    audit: Audit = Audit()
    tally: Tally = msgspec.field(default_factory=Tally)
    checksum: int = 0  # of the rows read, which is all that can identify a stream

    def add(self, scored: Scored) -> None:
        self.plan, self.audit = scored.plan, scored.audit
        self.tally.add(scored)
        self.checksum = zlib.crc32(b"".join([item.source.raw for item in scored.items]), self.checksum)
        if self.tally.errors and self.tally.first_error is None:
            pairs = zip(scored.items, scored.predictions, strict=True)
            self.tally.first_error = next(describe(item.source, answer.error) for item, answer in pairs if answer.error)


@dataclass(frozen=True)
class _Input:
    items: Iterator[Item]
    sample: list[Item]
    total: int | None = None
    survey: Survey = field(default_factory=Survey)


def _read(job: LabelJob, model: Model, columns: Columns) -> _Input:
    source, read = job.source, model.method.scorer.prompts.reader(job.text_field)

    def item(line: int, raw: bytes) -> Item:
        row = jsonl.parse(line, raw)
        columns.check(row)
        return Item(row, Unusable(row.problem) if row.fields is None else read(row.fields), len(raw))

    if not source.is_file:
        items = starmap(item, islice(source.records(), job.limit))
        sample = model.take_sample(items)
        columns.check_kept(item.source for item in sample)
        return _Input(chain(sample, items), sample)
    survey = source.survey(job.limit or model.sample_size, columns.marker, columns.check)
    columns.check_kept(starmap(jsonl.parse, source.records()))
    sample = model.take_sample(starmap(item, source.records_at(survey.sample)))
    if job.limit:
        return _Input(starmap(item, source.records_at(sorted(survey.sample))), sample, len(survey.sample), survey)
    return _Input(starmap(item, source.records()), sample, survey.rows, survey)


def _check_sample(source: Source, sample: list[Item]) -> None:
    """Stop where the file as a whole is not what the task reads, before any row is marked as an error."""
    readable = [item for item in sample if item.source.fields is not None]
    if 2 * len(readable) < len(sample) and len(readable) <= 1:
        readable = []  # The last element of a JSON array, alone on its line, passes for a row.
    if not sample:
        log.warning("%s has no rows.", source.name)
    elif all(isinstance(item.values, MissingField) for item in readable):
        first = min(readable or sample, key=lambda item: item.source.line)
        remedy = (
            "Name the text's field with --text-field, or correct the template."
            if readable
            else 'The input must be JSON Lines in UTF-8: one JSON object a line, such as {"text": "..."}.'
        )
        raise ToolkitError(f"{source.name}, {describe(first.source, str(first.values))}. {remedy}")


def _skip_done(items: Iterator[Item], state: _State, job: LabelJob) -> None:
    checksum = 0
    for item in islice(items, state.tally.rows):
        checksum = zlib.crc32(item.source.raw, checksum)
    if checksum != state.checksum:
        raise ToolkitError(
            f"{job.output} has an unfinished run, and the input changed since. Put that back to resume, or delete "
            f"{job.output}.checkpoint and add --overwrite to start again."
        )


def label_file(model: Model, job: LabelJob, show_progress: bool) -> Summary:
    started = time.perf_counter()
    columns = Columns(job.prefix, job.keep, job.source.name)
    corpus = _read(job, model, columns)
    _check_sample(job.source, corpus.sample)
    surveyed = time.perf_counter()
    identity = model.identity | {
        "--exact setting": model.exact,
        "input": corpus.survey.digest,
        "text field": job.text_field,
        "limit": job.limit,
        "kept fields": job.keep and list(job.keep),
        "prefix": job.prefix,
    }
    with open_sink(job.output, identity, job.overwrite) as sink, Workers(model.engine) as workers:
        state = msgspec.convert(sink.resumed or {}, _State)
        if resumed_at := state.tally.rows:
            log.info("Resuming after row %s.", f"{resumed_at:,}")
            _skip_done(corpus.items, state, job)
        with Progress(corpus.total, resumed_at, show_progress) as progress:
            cascade = model.cascade(workers, corpus.sample, state.plan, progress.advance)
            for scored in score_stream(corpus.items, cascade, state.audit, progress.advance):
                state.add(scored)
                rows = [item.source for item in scored.items]
                sink.write(b"".join(map(columns.line, rows, scored.predictions)), state)
        sink.finish(state)
    output = "standard output" if str(job.output) == "-" else str(job.output)
    plan, seconds = state.plan or cascade.plan, time.perf_counter() - started
    return Summary(
        output, str(model.engine.device), plan, state.tally, resumed_at, seconds, surveyed - started, corpus.survey.rows
    )
