"""Label a corpus from file to file, going on from a checkpoint where there is one."""

import logging
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec

from toolkit.corpus import jsonl
from toolkit.corpus.output import Output
from toolkit.corpus.rows import Row
from toolkit.corpus.sink import Sink, check_target, open_sink
from toolkit.corpus.source import Source, Survey
from toolkit.corpus.spool import Spool
from toolkit.errors import ToolkitError, UsageError
from toolkit.jobs.columns import Columns
from toolkit.jobs.model import Model, usable_share
from toolkit.jobs.parts import Crew, Layout, Part, Work, this_machine
from toolkit.jobs.progress import Progress
from toolkit.jobs.stream import Item
from toolkit.jobs.summary import Summary, Tally, clock
from toolkit.jobs.text_field import find_text_field
from toolkit.scoring.plan import Audit, Plan
from toolkit.storage import digest
from toolkit.task.fields import MissingField

if TYPE_CHECKING:
    from toolkit.jobs.agreement import Sequential

log = logging.getLogger(__name__)

_LONG_RUN, _SECONDS_TO_JUDGE = 15 * 60, 20


@dataclass(frozen=True)
class LabelJob:
    """What to read and write. Making one checks all that can be checked without a model."""

    source: Source
    output: Output
    text_field: str | None = None
    limit: int | None = None
    keep: Sequence[str] | None = None
    prefix: str = "pred"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"The limit is {self.limit}; it must be at least 1.")
        check_target(self.output, self.overwrite)


class _State(msgspec.Struct):
    plan: Plan | None = None
    audit: Audit = Audit()
    tally: Tally = msgspec.field(default_factory=Tally)
    checksum: int = 0  # of the rows read, which is all that can identify a stream

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "_State":
        plan = stored.get("plan") and {"truncates": True} | stored["plan"]
        return msgspec.convert(stored | {"plan": plan}, cls)

    def add(self, part: Part) -> None:
        self.plan, self.audit = part.plan, part.audit
        self.tally.add(part.tally)
        self.checksum = zlib.crc32(b"".join([row.raw for row in part.rows]), self.checksum)


def _read(job: LabelJob, model: Model) -> tuple[Work, Survey]:
    source, prompts = job.source, model.method.scorer.prompts
    columns = Columns(job.prefix, job.keep, source.name, job.output.is_assembled, model.agreement is not None)

    def sampled(rows: Iterator[Row]) -> list[Row]:
        return [item.source for item in model.take_sample(Item(jsonl.parse(row), (), len(row.raw)) for row in rows)]

    rows: Iterator[Row]
    if source.is_file:
        survey = source.survey(job.limit or model.largest_sample, columns.marker, columns.check)
        sample = sampled(iter(survey.held.values()))
        rows, count = (source.chosen_by(survey), len(survey.chosen)) if job.limit else (source.records(), survey.rows)
    else:
        sample = sampled(rest := islice(source.records(), job.limit))
        survey, rows, count = Survey(), chain(sample, rest), None
    columns.check_kept(source.rows() if source.is_file else sample)
    layout = Layout(prompts.reader(find_text_field(source, sample, prompts.fields, job.text_field)), columns)
    return Work(rows, count, model.trimmed(list(map(layout.item, sample))), layout), survey


def _check_sample(source: Source, sample: list[Item]) -> None:
    """Stop where the file as a whole is not what the task reads, before any row is marked as an error."""
    readable = [item for item in sample if item.source.fields is not None]
    if 2 * len(readable) < len(sample) and len(readable) <= 1:
        readable = []  # A stray line of a file in another format can pass for a row.
    lacking = [item for item in readable if isinstance(item.values, MissingField)]
    if not sample:
        log.warning("%s has no rows.", source.name)
    elif len(sample) == 1 and source.files[0].parts.format == "json" and "holds a dict" in sample[0].values:
        raise ToolkitError(f'{source.name} holds columns, not rows. In pandas, save it with orient="records".')
    elif len(lacking) == len(readable) or (source.root and 2 * len(lacking) > len(readable)):
        first = min(lacking or sample, key=lambda item: (item.source.file, item.source.line))
        if readable:
            remedy = "Name the text's field with --text-field, or correct the template."
        elif source.files[0].format in ("jsonl", "json"):
            remedy = (
                'Each row must be a JSON object in UTF-8, such as {"text": "..."}. '
                "If this file is otherwise, say so with --format or --encoding."
            )
        else:
            remedy = "Check --delimiter and --quote."
        raise ToolkitError(f"{source.where(first.source)}: {first.values}. {remedy}")


def _skip_done(rows: Iterator[Row], state: _State, job: LabelJob) -> None:
    checksum = 0
    for row in islice(rows, state.tally.rows):
        checksum = zlib.crc32(row.raw, checksum)
    if checksum != state.checksum:
        raise ToolkitError(
            f"{job.output.path} has an unfinished run, and the input changed since. Put that back to resume, or delete "
            f"{job.output.path}.checkpoint and add --overwrite to start again."
        )


def check_sampleable(source: Source) -> None:
    if not source.is_file:
        raise UsageError(
            f"--agreement samples the whole corpus first, and {source.name} can be read only once. Save it as a "
            "file, or make a student with `toolkit distill` and label the stream with that."
        )


def _identity(model: Model, job: LabelJob, survey: Survey) -> tuple[dict[str, Any], dict[str, Sequence[Any]]]:
    """All that decides the rows, and the other values that an unfinished run may have begun with."""
    identity = model.identity | {
        "--exact setting": model.exact,
        "--agreement setting": model.agreement and model.agreement.target,
        "--student setting": model.agreement and model.agreement.student,
        "input": survey.digest,
        "text field": job.text_field,
        "limit": job.limit,
        "kept fields": job.keep and list(job.keep),
        "prefix": job.prefix,
        "kind of output": "assembled" if job.output.is_assembled else None,
    }
    return identity, {"--agreement setting": [None], "--student setting": [None], "model": model.engine.export.formerly}


def _population(job: LabelJob, work: Work, survey: Survey, state: _State, sink: Sink) -> "Sequential":
    from toolkit.jobs.agreement import Sequential

    return Sequential(
        size=work.total or 0,
        items=partial(job.source.chosen_by, survey) if job.limit else job.source.records,
        read=lambda row: work.layout.item(row).values,
        usable=usable_share(work.sample),
        finished=state.tally.rows,
        guessed="student" in state.tally.tiers,
        lines=sink.lines,
        label_in=work.layout.columns.label_in,
    )


def _mentioning_agreement(parts: Iterator[Part], progress: Progress, allowed: bool) -> Iterator[Part]:
    """Say once that a long run could be shorter."""
    for part in parts:
        yield part
        spent, left = progress.seconds()
        if allowed and spent > _SECONDS_TO_JUDGE and spent + left > _LONG_RUN:
            allowed = False
            log.info(
                "\nThis will take about %s more. With `--agreement 0.98`, a student takes the easy rows, and 98%% of "
                "labels are still the model's. Stop this run and add the option: the finished rows are kept.",
                clock(left),
            )


def label_file(
    model: Model,
    job: LabelJob,
    show_progress: bool,
    hire: Callable[[Model], AbstractContextManager[Crew]] = this_machine,
) -> Summary:
    if model.agreement:
        check_sampleable(job.source)
    started = time.perf_counter()
    work, survey = _read(job, model)
    _check_sample(job.source, work.sample)
    surveyed, (identity, formerly) = time.perf_counter(), _identity(model, job, survey)
    with open_sink(job.output, identity, job.overwrite, formerly) as sink:
        state, cascade, certificate = _State.of(sink.resumed or {}), None, None
        if resumed_at := state.tally.rows:
            log.info("Resuming after row %s.", f"{resumed_at:,}")
            _skip_done(work.rows, state, job)
        left = work._replace(total=work.total and work.total - resumed_at)
        with hire(model) as crew:
            if model.agreement:
                with Progress(None, 0, show_progress, "Teaching and testing") as teaching:
                    population = _population(job, work, survey, state, sink)
                    cascade, certificate = model.agreement.resumable(
                        crew, state.plan, population, work.sample, sink.folder, digest(identity), teaching.advance
                    )
                left = left._replace(shortcut=sink.folder)
            else:  # An earlier run's certificate would know nothing of the rows to come.
                shutil.rmtree(sink.folder, ignore_errors=True)
            with Progress(work.total, resumed_at, show_progress) as progress:
                cascade = cascade or crew.cascade(work.sample, progress.advance, state.plan)
                parts = crew.label(left, cascade, state.audit, progress.advance)
                could_switch = model.could_agree and job.source.is_file and not job.output.is_stream
                for part in _mentioning_agreement(parts, progress, could_switch):
                    state.add(part)
                    sink.write(part.lines, state)
        chosen = set(survey.chosen) if job.limit else None
        sink.finish(state, lambda path: Spool(path, work.layout.columns.usual, job.keep, chosen))
    output = "standard output" if str(job.output.path) == "-" else str(job.output.path)
    seconds = time.perf_counter() - started, surveyed - started
    plan = state.plan or cascade.plan
    return Summary(output, crew.device, plan, state.tally, resumed_at, *seconds, survey.rows, certificate)
