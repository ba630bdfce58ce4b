"""The driver: from a corpus to a finished output, going on from a checkpoint where there is one.

1. The workers scan the corpus, which gives its fingerprint, a sample, and an index of blocks.
2. The driver fits a plan on the sample.
3. It groups the blocks into shards. A worker labels each, and writes it as a part.
4. The driver audits the results in order, adds up their tallies, and saves checkpoints.
5. The workers write the output's files from the parts.

A block is a few consecutive rows of the input that can be read alone. A shard is the rows that a worker takes at once,
and a part is the file of one shard's answers.
"""

import logging
import tempfile
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Unpack

import msgspec

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import BLOCK_BYTES, ReadOptions, Row, open_stream, weight
from toolkit.corpus.output import Output, OutputFile, read_lines, without_earlier_output
from toolkit.corpus.scan import Reservoir, Scan, ScanSettings, StoredBlock, read_blocks, scan_corpus
from toolkit.corpus.source import Source, StrPath, find_text_field
from toolkit.errors import ToolkitError, UsageError
from toolkit.pipeline.checkpoint import FORMAT, START_OVER, Checkpoint, RunState, has_checkpoint, open_checkpoint
from toolkit.pipeline.executors import MOST_SHARD_BYTES, Executor, audited_in_order, held_shards, open_executor
from toolkit.pipeline.predictor import Predictor, Texts
from toolkit.pipeline.shard import Columns, Shard, ShardSettings, Tally, checksum_of, label_shard
from toolkit.reporting import Printed, Progress, format_duration, format_summary, no_progress
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tier_fitting import largest_sample
from toolkit.scoring.tiers import AuditState, Plan
from toolkit.storage import as_path, check_free, digest, local_folder, remove_folder
from toolkit.task.template import MissingField

if TYPE_CHECKING:
    from toolkit.distillation.models import StudentTrainer

log = logging.getLogger(__name__)

Corpus = StrPath | Sequence[StrPath]

_LONG_RUN_SECONDS = 15 * 60
_SECONDS_TO_JUDGE = 20
_LABELS_SHOWN = 12
_LEAST_BLOCK_BYTES = 4096
_MOST_BLOCKS = 250_000  # Blocks grow with a huge corpus, so that the driver's index of them stays small.
_LARGEST_SPLIT = 1 << 62


def label_corpus(
    predictor: Predictor, job: "LabelJob", show_progress: bool, trainer: "StudentTrainer | None" = None
) -> "Summary":
    """Label a corpus from file to file.

    Args:
        predictor: The task and its models.
        job: What to read and write.
        show_progress: Whether to draw progress bars.
        trainer: Under an agreement, trains a transformer as a student.

    Raises:
        ToolkitError: The job cannot be done as asked. The finished rows are kept.
    """
    if predictor.config.agreement:
        job.check_sampleable()
    started = time.perf_counter()
    with ExitStack() as stack:
        checkpoint = stream = None
        if job.output.is_stream:
            stream = stack.enter_context(open_stream(job.output.path))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "input").mkdir()
        else:
            checkpoint = stack.enter_context(open_checkpoint(job.output, job.overwrite, job.restart))
            folder = checkpoint.parts_folder
        if checkpoint and checkpoint.earlier:
            predictor = predictor.for_unfinished_run(checkpoint.earlier.identity.get("task"))
        workers = stack.enter_context(ExitStack())
        run = Run(job, workers.enter_context(open_executor(predictor, job.source.size)), checkpoint, folder)
        run.scan()
        scan_seconds = time.perf_counter() - started
        if not run.earlier and (suited := predictor.for_sample(run.sample)) is not predictor:
            workers.close()
            predictor = suited
            run.change_executor(workers.enter_context(open_executor(predictor, job.source.size)))
        run.resume()
        resumed_at = run.state.tally.rows
        if predictor.config.agreement:
            run.certify(trainer, show_progress)
        with Progress(run.total_rows, resumed_at, show_progress) as progress:
            run.label(progress, stream)
        run.write_output()
        seconds = time.perf_counter() - started
    assert run.state.audit is not None
    return Summary(
        output="standard output" if str(job.output.path) == "-" else str(job.output.path),
        device=run.executor.description,
        plan=run.state.audit.plan,
        tally=run.state.tally,
        resumed_at=resumed_at,
        seconds=seconds,
        scan_seconds=scan_seconds,
        corpus_rows=run.scanned.rows,
        certificate=run.certificate,
        revision=predictor.assets.export.revision,
    )


class LabelJob:
    """What to read and write. Making one checks all that can be checked without a model.

    The arguments are those of `Labeler.label_file`.
    """

    def __init__(
        self,
        corpus: Corpus | Source,
        output: StrPath | None = None,
        *,
        output_format: str | None = None,
        text_field: str | None = None,
        limit: int | None = None,
        keep: Sequence[str] | None = None,
        prefix: str = "pred",
        overwrite: bool = False,
        restart: bool = False,
        **reading: Unpack[ReadOptions],
    ) -> None:
        if limit is not None and limit < 1:
            raise UsageError(f"The limit is {limit}; it must be at least 1.")
        source = corpus if isinstance(corpus, Source) else Source(corpus, **reading)
        self.source = without_earlier_output(source) if output is None else source
        self.output = Output(self.source, None if output is None else as_path(output), output_format, bool(limit))
        self.text_field = text_field
        self.limit = limit
        self.keep = keep
        self.prefix = prefix
        self.overwrite = overwrite
        self.restart = restart
        if not (self.output.is_stream or overwrite or has_checkpoint(self.output)):
            check_free(self.output.targets)

    def check_sampleable(self) -> None:
        """Raise UsageError if the corpus cannot be sampled for a certificate."""
        if not self.source.is_file:
            raise UsageError(
                f"--agreement samples the whole corpus first, and {self.source.name} can be read only once. Save it as "
                "a file, or make a student with `toolkit distill` and label the stream with that."
            )

    def identity(self, predictor: Predictor) -> dict[str, Any]:
        """Return all that decides the output's rows but the input itself, under names that a message can use."""
        identity = predictor.identity | {
            "--exact setting": predictor.config.exact,
            "--agreement setting": predictor.config.agreement,
            "--student setting": predictor.config.student,
            "text field": self.text_field,
            "limit": self.limit,
            "kept fields": self.keep and list(self.keep),
            "prefix": self.prefix,
            "kind of output": "answers" if self.output.needs_input else "rows",
        }
        return dict(msgspec.to_builtins(identity))


class Run:
    """One run of a job on an executor. Its public methods are the steps, in the order that `label_corpus` calls them.

    Args:
        job: What to read and write.
        executor: The workers.
        checkpoint: None where the output is a stream, which cannot be resumed.
        folder: For the files that the run keeps until it ends.
    """

    # The first step, `scan`, sets these.
    scanned: Scan
    total_rows: int | None  # None for a pipe
    held_rows: Iterator[Row] | None  # a pipe's or a trial's rows, which have no blocks: the driver hands them out
    sample_rows: list[Row]
    sample: list[Texts]  # what the task reads of those
    has_more: bool  # whether the run has rows beyond the sample
    shard_settings: ShardSettings

    def __init__(self, job: LabelJob, executor: Executor, checkpoint: Checkpoint | None, folder: Path) -> None:
        self.job = job
        self.executor = executor
        self.predictor = executor.predictor
        self.checkpoint = checkpoint
        self.folder = folder
        self.student_folder = folder / "student"
        self.identity = job.identity(self.predictor)
        self.columns = Columns(self.predictor, job.prefix, job.keep, job.source.name)
        self.state = RunState()
        self.certificate: Certificate | None = None
        self.earlier = checkpoint.earlier if checkpoint else None  # the record of an unfinished run
        self.split_bytes = self.earlier.split_bytes if self.earlier else 0
        if checkpoint and self.earlier and self.earlier.format == FORMAT:
            checkpoint.check_identity(self.identity)  # A changed option is refused before the long first pass.
        elif self.earlier and job.limit:
            self.split_bytes = _LARGEST_SPLIT  # Format 1 drew a trial's rows as one split does.

    def scan(self) -> None:
        """Make the first pass, and find the sample, the text's field and the number of rows."""
        job, source = self.job, self.job.source
        sample = self._scan_files() if source.is_file else self._start_pipe()
        self.identity["input"] = self.scanned.digest
        self.sample_rows = list(map(jsonl.parse, sample))
        task = self.predictor.assets.task
        self.shard_settings = ShardSettings(
            reader=task.reader(find_text_field(source, self.sample_rows, task.fields, job.text_field)),
            columns=self.columns,
            copied_fields=[] if job.output.needs_input else job.keep,
            parts_folder=self.folder if self.checkpoint else None,
            compress=job.output.is_compressed,
        )
        self.sample = list(map(self.shard_settings.texts_of, self.sample_rows))
        check_sample(source, self.sample_rows, self.sample)

    def _scan_files(self) -> list[Row]:
        """Have the workers read every row once, and return a random sample."""
        job, source = self.job, self.job.source
        settings = ScanSettings(
            sample_size=job.limit or largest_sample(self.predictor.method),
            block_bytes=BLOCK_BYTES if job.limit else self._block_bytes(),
            temporary_folder=None if job.limit else self.folder / "input",
            # Where the last step reads the input again, the shards read a copy, so that the input is read only twice.
            copy_all=job.output.needs_input,
            # A row that has one of the new fields already is refused now, before any output.
            marker=self.columns.prefix.encode(),
            inspect=self.columns.check,
        )
        scanned = self.scanned = scan_corpus(source, settings, self.executor.map, self.split_bytes)
        self.total_rows = min(job.limit or scanned.rows, scanned.rows)
        self.held_rows = scanned.rows_in_sample(source) if job.limit else None
        sample, _ = self.predictor.take_sample(scanned.sampled_rows(), _size_of)
        self.has_more = self.total_rows > len(sample)
        every_row = chain.from_iterable(read_blocks(scanned.blocks)) if scanned.blocks else source.records()
        self.columns.check_kept(map(jsonl.parse, chain(sample, every_row)))
        return sample

    def _start_pipe(self) -> list[Row]:
        """A pipe has no first pass. Return its first rows as the sample."""
        self.scanned = Scan(Reservoir(0))
        self.total_rows = None
        rows = islice(self.job.source.records(), self.job.limit)
        sample, self.has_more = self.predictor.take_sample(rows, _size_of)
        self.held_rows = chain(sample, rows)
        self.columns.check_kept(map(jsonl.parse, sample))
        return sample

    def _block_bytes(self) -> int:
        """Return a size at which several blocks fit in a shard, even if the rows are all text and 40 bytes long."""
        row_tokens = self.predictor.row_tokens(("a" * 40,) * len(self.predictor.assets.task.fields))
        by_work = min(int(10 * self.executor.shard_tokens / row_tokens), BLOCK_BYTES)
        return max(by_work, _LEAST_BLOCK_BYTES, min(self.job.source.size // _MOST_BLOCKS, MOST_SHARD_BYTES))

    def change_executor(self, executor: Executor) -> None:
        """Go on with workers that hold other models for the same labels."""
        self.executor = executor
        self.predictor = executor.predictor
        self.identity |= self.job.identity(self.predictor)

    def resume(self) -> None:
        """Take over an earlier run's finished rows, if it is the same job."""
        if self.checkpoint is None:
            return
        if self.earlier and self.earlier.format < FORMAT:
            from toolkit.pipeline.migration import migrate

            self.state = migrate(self, self.checkpoint, self.earlier)
        elif self.earlier:
            self.checkpoint.check_identity(self.identity)
            self.state = self.earlier.state
            finished = islice(self.held_rows or (), self.state.tally.rows)
            if self.held_rows and checksum_of(finished) != self.state.checksum:
                raise self.input_changed()
        self.checkpoint.begin(self.identity, self.state, self.split_bytes)
        if self.state.tally.rows:
            log.info("Resuming after row %s.", f"{self.state.tally.rows:,}")

    def input_changed(self) -> ToolkitError:
        """Return the refusal for finished rows that are not the input's first ones."""
        return ToolkitError(
            f"{self.job.output.path} has an unfinished run, and the input changed since. Put that back to resume. "
            f"{START_OVER}"
        )

    def certify(self, trainer: "StudentTrainer | None", show_progress: bool) -> None:
        """Under `--agreement`, teach and test a student, unless an earlier run has."""
        from toolkit.distillation import store
        from toolkit.pipeline.agreement import RowPopulation, certify, items_at

        tally = self.state.tally

        def texts_at(positions: Sequence[int]) -> Iterator[Texts]:
            if self.job.limit:
                return map(
                    self.shard_settings.texts_of, items_at(positions, self.scanned.rows_in_sample(self.job.source))
                )
            return map(self.shard_settings.texts_of, self.scanned.rows_at(positions))

        def labels_at(positions: Sequence[int]) -> Iterator[Any]:
            parts = self.checkpoint.finished_parts(tally.rows) if self.checkpoint else []
            for line in items_at(positions, read_lines(parts)):
                yield (jsonl.parse(Row(0, line)).fields or {})[self.columns.prefix + "label"]

        population = RowPopulation(
            self.total_rows or 0, self.sample, texts_at, labels_at, tally.rows, "student" in tally.tiers
        )
        folder = self.student_folder
        self.shard_settings = replace(self.shard_settings, student_folder=folder)
        with (
            Progress(None, 0, show_progress, "Teaching and testing") as progress,
            local_folder(folder, store.INDEX) as local,
        ):
            plan, self.certificate = certify(
                self.predictor,
                population,
                self._earlier_plan(),
                local,
                digest(self.identity),
                trainer,
                progress.advance,
            )
        self.predictor.follow_student(folder)
        self._set_plan(plan)

    def _earlier_plan(self) -> Plan | None:
        return self.state.audit.plan if self.state.audit else None

    def _set_plan(self, plan: Plan) -> None:
        """Label the rows to come under this plan. A plan that is new gets a new audit."""
        audit = self.state.audit
        if audit is None or audit.plan != plan:
            self.state = msgspec.structs.replace(self.state, audit=AuditState(plan, total=self.state.tally.audit))

    def label(self, progress: Progress, stream: BinaryIO | None) -> None:
        """Fit a plan if there is none, and have the workers label the remaining rows."""
        if not self.certificate:
            remove_folder(self.student_folder)  # Its certificate would know nothing of the rows to come.
            reported = progress.advance if self.executor.in_process else no_progress  # Workers score the sample again.
            is_random = self.job.source.is_file or not self.has_more
            plan = self.predictor.fit(
                self.sample,
                self.has_more,
                self._earlier_plan(),
                reported,
                is_random=is_random,
                show_step=progress.show_step,
            )
            self._set_plan(plan)
        assert self.state.audit is not None
        cascade = self.predictor.cascade(self.state.audit.plan)

        def on_redo() -> None:
            progress.rewind(self.state.tally.rows)
            if self.checkpoint:
                self.checkpoint.drop_parts_from(self.state.tally.rows)

        shards = self._shards(self.executor.shard_tokens * cascade.speedup)
        worker_task = partial(label_shard, self.shard_settings)
        results = audited_in_order(self.executor, worker_task, shards, self.state.audit, progress.advance, on_redo)
        is_file_to_file = bool(self.total_rows) and not stream
        may_suggest_student = is_file_to_file and self.predictor.could_use_student and not self.certificate
        try:
            for shard, result, audit in results:
                tally = self.state.tally + result.tally
                tally.audit = audit.total
                self.state = RunState(audit, tally, checksum_of(shard.held, self.state.checksum))
                if stream:
                    stream.write(result.lines)
                    stream.flush()
                if self.checkpoint:
                    self.checkpoint.save(self.state, only_if_due=True)
                if may_suggest_student and _suggest_student(progress):
                    may_suggest_student = False
        finally:
            if self.checkpoint and not self.checkpoint.is_staged:
                self.checkpoint.save(self.state)

    def _shards(self, shard_tokens: float) -> Iterator[Shard]:
        """Cut the remaining rows into shards of about so much work. The sample tells how many bytes that is."""
        start = self.state.tally.rows
        if self.held_rows is not None:
            texts_of = self.shard_settings.texts_of
            return held_shards(
                self.predictor, self.held_rows, start, shard_tokens, lambda row: (texts_of(row), _size_of(row))
            )
        sample_tokens = sum(map(self.predictor.row_tokens, self.sample)) or 1
        shard_bytes = min(shard_tokens * sum(map(_size_of, self.sample_rows)) / sample_tokens, MOST_SHARD_BYTES)
        return _stored_shards(self.scanned.blocks, start, shard_bytes, self.executor.workers)

    def write_output(self) -> None:
        """Have the workers write the output's files from the parts, and then give those their names."""
        if self.checkpoint is None:
            return
        if not self.checkpoint.is_staged:
            remove_folder(self.checkpoint.input_folder)
            remove_folder(self.checkpoint.staging_folder)
            if not self.job.output.is_joined:
                log.info("Writing %s.", self.job.output.path)
            list(self.executor.map(OutputFile.write, self._output_files(self.checkpoint)))
            self.job.source.check_unchanged()
        self.checkpoint.publish()

    def _output_files(self, checkpoint: Checkpoint) -> Iterator[OutputFile]:
        output = self.job.output
        parts = checkpoint.finished_parts(self.state.tally.rows)
        part_starts = [part.rows.start for part in parts]
        # Each file's first row, in the input and then in the run. The two differ in a trial.
        input_bounds = [0, *accumulate(self.scanned.file_rows.values())] if output.is_folder else [0, self.scanned.rows]
        positions = self.scanned.sampled_positions() if self.job.limit else []
        bounds = [bisect_left(positions, bound) for bound in input_bounds] if self.job.limit else input_bounds
        bounds[-1] = self.state.tally.rows  # A pipe's rows were not counted beforehand.
        for number, name in enumerate(output.names):
            start, stop = bounds[number : number + 2]
            chosen = {position - input_bounds[number] for position in positions[start:stop]}
            yield OutputFile(
                path=checkpoint.staging_folder / name,
                format=output.formats[number],
                parts=parts[max(bisect_right(part_starts, start) - 1, 0) : bisect_left(part_starts, stop)],
                rows=range(start, stop),
                columns=self.columns.of_table(self.state.tally),
                keep=self.job.keep,
                input=self.job.source.files[number] if output.needs_input else None,
                chosen=chosen if self.job.limit else None,
                scratch=checkpoint.parts_folder,
            )


@dataclass(frozen=True)
class Summary(Printed):
    """What a run did. It prints as the command's closing summary.

    Attributes:
        output: The output's path.
        device: What ran the model.
        plan: The plan of the last row.
        tally: The counts of the whole output.
        resumed_at: The rows that an earlier run had finished.
        seconds: From the first row read to the last one written, in this run.
        scan_seconds: The part of those that the first pass took.
        corpus_rows: The rows in the input's files, whatever the limit.
        certificate: Under an agreement, its promise and evidence.
        revision: The commit of a model from Hugging Face.
    """

    output: str
    device: str
    plan: Plan
    tally: Tally
    resumed_at: int
    seconds: float
    scan_seconds: float
    corpus_rows: int
    certificate: Certificate | None = None
    revision: str | None = None

    @property
    def rate(self) -> float:
        """The rows that this run labelled in a second."""
        return (self.tally.rows - self.resumed_at) / self.seconds

    @property
    def seconds_saved(self) -> float | None:
        """By a student, against an estimate of the default run from the rows that the model answered first."""
        certificate = self.certificate
        if not certificate or not certificate.student or certificate.row_seconds is None:
            return None
        return certificate.row_seconds * (self.tally.rows - self.resumed_at) - self.seconds

    def __str__(self) -> str:
        return format_summary(self._lines())

    def _repr_html_(self) -> str:
        from toolkit.display import result_html

        scored = max(self.tally.rows - self.tally.errors, 1)
        shares = {name: count / scored for name, count in self.tally.labels.items()}
        return result_html([line for line in self._lines().items() if line[1]], shares)

    def _lines(self) -> dict[str, str]:
        tally = self.tally
        scored = max(tally.rows - tally.errors, 1)
        resumed = f", resumed after row {self.resumed_at:,}" if self.resumed_at else ""
        tiers = ", ".join(f"{tier} {count / scored:.1%}" for tier, count in tally.tiers.items())
        lines = {
            "output": self.output,
            "rows": f"{tally.rows:,} in {self.seconds:,.1f} s ({self.rate:,.1f} rows/s{resumed})",
            "labels": self._label_shares(scored),
            "mean": "" if tally.total is None else f"{tally.total / scored:.4g}",
            "method": self._method(),
            **self._examples(),
            "models": ", ".join(self.plan.models),
            "device": self.device,
            "revision": self.revision or "",
            "tiers": f"{tiers} ({self.plan.reason})" if tiers and self.plan.reason else tiers,
            "audit": self._audit(),
            **(self.certificate.lines() if self.certificate else {}),
        }
        if (saved := self.seconds_saved) is not None:
            usual = f"a default run would take about {format_duration(saved + self.seconds)}"
            lines["saved"] = f"about {format_duration(saved)}: {usual}" if saved > 0 else f"no time: {usual}"
        if tally.shortened:
            lines["shortened"] = f"{tally.shortened:,} rows, to fit the token limit"
        if tally.errors:
            lines["errors"] = f"{tally.errors:,} rows could not be scored; the first is {tally.first_error}"
        return lines

    def _method(self) -> str:
        if head := self.plan.head:
            return f"adaptive: {head.description} ({head.passes:.1f} NLI passes a row)"
        return "entailment alone" if self.plan.models else ""

    def _examples(self) -> dict[str, str]:
        head = self.plan.head
        if head is None or head.checked is None:
            return {}
        from toolkit.scoring.example_summary import summary_lines

        return summary_lines(head.checked, len(head.linear.biases))

    def _label_shares(self, scored: int) -> str:
        ranked = Counter(self.tally.labels).most_common()
        shares = [f"{name} {count / scored:.1%}" for name, count in ranked[:_LABELS_SHOWN]]
        if rest := ranked[_LABELS_SHOWN:]:
            shares.append(f"{len(rest)} others {sum(count for _, count in rest) / scored:.1%}")
        if self.tally.unlabelled:
            shares.append(f"no label {self.tally.unlabelled / scored:.1%}")
        return ", ".join(shares)

    def _audit(self) -> str:
        audit = self.tally.audit
        if not audit.rows:
            return ""
        if self.tally.total is not None:
            return f"{audit.rows:,} rows also run in fp32 differ by {audit.difference / audit.rows:.2%} of the range"
        return f"{audit.rows - audit.difference:,.0f} of {audit.rows:,} rows also run in fp32 got the same answer"


def _size_of(row: Row) -> int:
    return weight(row.raw)


def _stored_shards(blocks: Sequence[StoredBlock], start: int, shard_bytes: float, workers: int) -> Iterator[Shard]:
    """Group the blocks from row `start` on. Shards shrink towards the end, so that several workers finish together."""
    blocks = [block for block in blocks if block.first_row + block.rows > start]
    bytes_left = sum(block.row_bytes for block in blocks)
    group: list[StoredBlock] = []
    group_bytes = 0
    for block in blocks:
        group.append(block)
        group_bytes += block.row_bytes
        bytes_left -= block.row_bytes
        if group_bytes >= shard_bytes or group_bytes * 2 * (workers - 1) >= bytes_left:
            stop = block.first_row + block.rows
            yield Shard(start, stop, group)
            start = stop
            group = []
            group_bytes = 0


def _suggest_student(progress: Progress) -> bool:
    """Say that a long run could be shorter, and return whether that was said."""
    spent, left = progress.seconds()
    if spent < _SECONDS_TO_JUDGE or spent + left < _LONG_RUN_SECONDS:
        return False
    log.info(
        "This will take about %s more. With `--agreement 0.98`, a student takes the easy rows, and 98%% of "
        "labels are still the model's. Stop this run and add the option: the finished rows are kept.",
        format_duration(left),
    )
    return True


def check_sample(source: Source, rows: Sequence[Row], sample: Sequence[Texts]) -> None:
    """Stop where the file as a whole is not what the task reads, before any row is marked as an error."""
    pairs = list(zip(rows, sample, strict=True))
    readable = [(row, texts) for row, texts in pairs if row.fields is not None]
    if 2 * len(readable) < len(pairs) and len(readable) <= 1:
        readable = []  # A stray line of a file in another format can pass for a row.
    lacking = [(row, texts) for row, texts in readable if isinstance(texts, MissingField)]
    if not pairs:
        log.warning("%s has no rows.", source.name)
    elif len(pairs) == 1 and source.files[0].parts.format == "json" and "holds a dict" in sample[0]:
        raise ToolkitError(f'{source.name} holds columns, not rows. In pandas, save it with orient="records".')
    elif len(lacking) == len(readable) or (source.root and 2 * len(lacking) > len(readable)):
        row, cause = min(lacking or pairs, key=lambda pair: (pair[0].file, pair[0].line))
        if readable:
            remedy = "Name the text's field with --text-field, or correct the template."
        elif source.files[0].format in ("jsonl", "json"):
            remedy = (
                'Each row must be a JSON object in UTF-8, such as {"text": "..."}. '
                "If this file is otherwise, say so with --format or --encoding."
            )
        else:
            remedy = "Check --delimiter and --quote."
        raise ToolkitError(f"{source.where(row)}: {cause}. {remedy}")
