"""The driver: from a corpus to a finished output, going on from a checkpoint where there is one.

1. The workers scan the corpus, which gives its fingerprint, a sample, and an index of blocks.
2. The driver fits a plan for each task on the sample.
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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import BLOCK_BYTES, Fields, Row, as_text, open_stream, weight
from toolkit.corpus.output import OutputFile, read_lines
from toolkit.corpus.scan import Reservoir, Scan, ScanSettings, StoredBlock, read_blocks, scan_corpus
from toolkit.corpus.source import Source, find_text_field
from toolkit.errors import ToolkitError, UsageError
from toolkit.pipeline.checkpoint import FORMAT, START_OVER, Checkpoint, RunState, open_checkpoint
from toolkit.pipeline.executors import MOST_SHARD_BYTES, Executor, audited_in_order, held_shards, open_executor
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.job import LabelJob
from toolkit.pipeline.predictor import Predictor, Texts
from toolkit.pipeline.shard import Columns, Shard, ShardSettings, Tally, TaskSettings, checksum_of, label_shard
from toolkit.pipeline.summary import Summary
from toolkit.reporting import Progress, format_duration, no_progress
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tier_fitting import largest_sample
from toolkit.scoring.tiers import AuditState, Plan
from toolkit.storage import digest, local_folder, remove_folder
from toolkit.task.spec import Task
from toolkit.task.template import MissingField

if TYPE_CHECKING:
    from toolkit.distillation.models import StudentTrainer

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 15 * 60
_SECONDS_TO_JUDGE = 20
_LEAST_BLOCK_BYTES = 4096
_MOST_BLOCKS = 250_000  # Blocks grow with a huge corpus, so that the driver's index of them stays small.
_LARGEST_SPLIT = 1 << 62


def label_corpus(
    predictors: Mapping[str, Predictor], job: LabelJob, show_progress: bool, trainer: "StudentTrainer | None" = None
) -> dict[str, Summary]:
    """Label a corpus from file to file.

    Args:
        predictors: Each task and its models, by the prefix of its fields.
        job: What to read and write.
        show_progress: Whether to draw progress bars.
        trainer: Under an agreement, trains a transformer as a student.

    Returns:
        What the run did for each task.

    Raises:
        ToolkitError: The job cannot be done as asked. The finished rows are kept.
    """
    names = list(predictors)
    group = PredictorGroup(list(predictors.values()))
    if group.config.agreement:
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
            task_digests = [checkpoint.earlier.identity.get(_identity_key("task", name, names)) for name in names]
            group = PredictorGroup(list(map(Predictor.for_unfinished_run, group.predictors, task_digests)))
        workers = stack.enter_context(ExitStack())
        run = Run(job, names, workers.enter_context(open_executor(group, job.source.size)), checkpoint, folder)
        run.scan()
        scan_seconds = time.perf_counter() - started
        if not run.earlier:
            suited = list(map(Predictor.for_sample, group.predictors, [task.sample for task in run.tasks]))
            if suited != group.predictors:
                workers.close()
                run.change_executor(workers.enter_context(open_executor(PredictorGroup(suited), job.source.size)))
        run.resume()
        resumed_at = run.state.rows
        if group.config.agreement:
            run.certify(trainer, show_progress)
        with Progress(run.total_rows, resumed_at, show_progress) as progress:
            if not group.config.agreement:
                run.fit(progress)
            run.label(progress, stream)
        run.write_output()
        seconds = time.perf_counter() - started
    return {
        task.name: Summary(
            output="standard output" if str(job.output.path) == "-" else str(job.output.path),
            device=run.executor.description,
            plan=audit.plan,
            tally=tally,
            resumed_at=resumed_at,
            seconds=seconds,
            scan_seconds=scan_seconds,
            corpus_rows=run.scanned.rows,
            certificate=task.certificate,
            revision=task.predictor.assets.export.revision,
            matched=None if job.only is None else run.state.matched,
        )
        for task, audit, tally in zip(run.tasks, run.state.audits, run.state.tallies, strict=True)
    }


def _identity_key(key: str, name: str, names: Sequence[str]) -> str:
    """Return what a checkpoint and a message call one task's setting."""
    return key if len(names) == 1 else f"{key} of {name}"


@dataclass
class RunTask:
    """What the driver knows of one of a run's tasks, once the corpus is scanned."""

    name: str
    predictor: Predictor
    settings: TaskSettings
    student_folder: Path
    sample: Sequence[Texts]
    has_more: bool  # whether the run has rows beyond the sample
    certificate: Certificate | None = None


class Run:
    """One run of a job on an executor. Its public methods are the steps, in the order that `label_corpus` calls them.

    Args:
        job: What to read and write.
        names: The name of each of the executor's tasks, which is the prefix of its fields.
        executor: The workers.
        checkpoint: None where the output is a stream, which cannot be resumed.
        folder: For the files that the run keeps until it ends.
    """

    # The first step, `scan`, sets these.
    scanned: Scan
    tasks: list[RunTask]
    total_rows: int | None  # None for a pipe
    held_rows: Iterator[Row] | None  # a pipe's or a trial's rows, which have no blocks: the driver hands them out
    sample_rows: list[Row]  # Each task's sample is what it reads of the first of these.

    def __init__(
        self, job: LabelJob, names: Sequence[str], executor: Executor, checkpoint: Checkpoint | None, folder: Path
    ) -> None:
        self.job = job
        self.names = names
        self.executor = executor
        self.checkpoint = checkpoint
        self.folder = folder
        predictors = dict(zip(names, executor.group.predictors, strict=True))
        self.columns = [Columns(own, name, job.keep, job.source.name, job.scores) for name, own in predictors.items()]
        self.row_filter = None
        if job.only is not None:
            from toolkit.pipeline.filtering import RowFilter

            self.row_filter = RowFilter(job.only, predictors)
        self.identity = self._identity()
        self.state = RunState(tallies=[Tally() for _ in names])
        self.earlier = checkpoint.earlier if checkpoint else None  # the record of an unfinished run
        self.split_bytes = self.earlier.split_bytes if self.earlier else 0
        if checkpoint:  # If the tasks differ, so does every setting, and a message that listed those would not help.
            checkpoint.check_identity({"list of tasks": self.identity["list of tasks"]})
        if checkpoint and self.earlier and self.earlier.format == FORMAT:
            checkpoint.check_identity(self.identity)  # A changed option is refused before the long first pass.
        elif self.earlier and job.limit:
            self.split_bytes = _LARGEST_SPLIT  # Format 1 drew a trial's rows as one split does.

    def _identity(self) -> dict[str, Any]:
        """Return all that decides the output's rows but the input itself, under names that a message can use."""
        names = self.names
        config = self.executor.group.config
        identity = {
            _identity_key(key, name, names): value
            for name, predictor in zip(names, self.executor.group.predictors, strict=True)
            for key, value in predictor.identity.items()
        }
        identity |= {
            "list of tasks": list(names) if len(names) > 1 else None,
            "--exact setting": config.exact,
            "--agreement setting": config.agreement,
            "--student setting": config.student,
        }
        return dict(msgspec.to_builtins(identity | self.job.identity))

    def scan(self) -> None:
        """Make the first pass, and find the number of rows, and each task's sample and text field."""
        predictors = self.executor.group.predictors
        # One sample serves all tasks, so it is drawn for the one that wants the most rows.
        sampler = max(predictors, key=lambda predictor: largest_sample(predictor.method))
        sample = self._scan_files(sampler) if self.job.source.is_file else self._start_pipe(sampler)
        self.identity["input"] = self.scanned.digest
        self.sample_rows = list(map(jsonl.parse, sample))
        text_fields = own_text_fields([predictor.assets.task for predictor in predictors], self.job.text_field)
        self.tasks = list(map(self._scanned_task, range(len(predictors)), predictors, text_fields))

    def _scanned_task(self, number: int, predictor: Predictor, text_field: str | None) -> RunTask:
        source, task = self.job.source, predictor.assets.task
        rows, is_full = predictor.take_sample(self.sample_rows, _size_of)
        reader = task.reader(find_text_field(source, rows, task.fields, text_field))
        settings = TaskSettings(reader, self.columns[number])
        sample = list(map(settings.texts_of, rows))
        check_sample(source, rows, sample)
        has_more = is_full if self.total_rows is None else self.total_rows > len(rows)
        return RunTask(self.names[number], predictor, settings, self.folder / f"student-{number}", sample, has_more)

    @property
    def shard_settings(self) -> ShardSettings:
        """What a worker needs to label this run's shards."""
        return ShardSettings(
            tasks=[task.settings for task in self.tasks],
            copied_fields=[] if self.job.output.needs_input else self.job.keep,
            parts_folder=self.folder if self.checkpoint else None,
            compress=self.job.output.is_compressed,
            row_filter=self.row_filter,
        )

    def _scan_files(self, sampler: Predictor) -> list[Row]:
        """Have the workers read every row once, and return a random sample."""
        job, source = self.job, self.job.source
        settings = ScanSettings(
            sample_size=job.limit or largest_sample(sampler.method),
            block_bytes=BLOCK_BYTES if job.limit else self._block_bytes(),
            temporary_folder=None if job.limit else self.folder / "input",
            # Where the last step reads the input again, the shards read a copy, so that the input is read only twice.
            copy_all=job.output.needs_input,
            # A row that has one of the new fields already is refused now, before any output.
            inspections=[(columns.prefix.encode(), columns.check) for columns in self.columns],
        )
        scanned = self.scanned = scan_corpus(source, settings, self.executor.map, self.split_bytes)
        self.total_rows = min(job.limit or scanned.rows, scanned.rows)
        self.held_rows = scanned.rows_in_sample(source) if job.limit else None
        sample, _ = sampler.take_sample(scanned.sampled_rows(), _size_of)
        every_row = chain.from_iterable(read_blocks(scanned.blocks)) if scanned.blocks else source.records()
        self.columns[0].check_kept(map(jsonl.parse, chain(sample, every_row)))
        return sample

    def _start_pipe(self, sampler: Predictor) -> list[Row]:
        """A pipe has no first pass. Return its first rows as the sample."""
        self.scanned = Scan(Reservoir(0))
        self.total_rows = None
        rows = islice(self.job.source.records(), self.job.limit)
        sample, _ = sampler.take_sample(rows, _size_of)
        self.held_rows = chain(sample, rows)
        self.columns[0].check_kept(map(jsonl.parse, sample))
        return sample

    def _block_bytes(self) -> int:
        """Return a size at which several blocks fit in a shard, even if the rows are all text and 40 bytes long."""
        group = self.executor.group
        short_row = [("a" * 40,) * len(predictor.assets.task.fields) for predictor in group.predictors]
        by_work = min(int(10 * self.executor.shard_tokens / group.row_tokens(short_row)), BLOCK_BYTES)
        return max(by_work, _LEAST_BLOCK_BYTES, min(self.job.source.size // _MOST_BLOCKS, MOST_SHARD_BYTES))

    def change_executor(self, executor: Executor) -> None:
        """Go on with workers that hold other models for the same labels."""
        self.executor = executor
        for task, predictor in zip(self.tasks, executor.group.predictors, strict=True):
            task.predictor = predictor
        self.identity |= self._identity()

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
            finished = islice(self.held_rows or (), self.state.rows)
            if self.held_rows and checksum_of(finished) != self.state.checksum:
                raise self.input_changed()
        self.checkpoint.begin(self.identity, self.state, self.split_bytes)
        if self.state.rows:
            log.info("Resuming after row %s.", f"{self.state.rows:,}")

    def input_changed(self) -> ToolkitError:
        """Return the refusal for finished rows that are not the input's first ones."""
        return ToolkitError(
            f"{self.job.output.path} has an unfinished run, and the input changed since. Put that back to resume. "
            f"{START_OVER}"
        )

    def certify(self, trainer: "StudentTrainer | None", show_progress: bool) -> None:
        """Under `--agreement`, fit each task's plan, and teach and test its student, unless an earlier run has."""
        from toolkit.distillation import store
        from toolkit.pipeline.agreement import RowPopulation, certify

        plans = []
        for task, tally, earlier_plan in zip(self.tasks, self.state.tallies, self._earlier_plans(), strict=True):
            texts_at, labels_at = partial(self._texts_at, task), partial(self._labels_at, task)
            has_student_rows = "student" in tally.tiers
            population = RowPopulation(
                self.total_rows or 0, task.sample, texts_at, labels_at, tally.rows, has_student_rows
            )
            with (
                Progress(None, 0, show_progress, "Teaching and testing") as progress,
                local_folder(task.student_folder, store.INDEX) as local,
            ):
                plan, task.certificate = certify(
                    task.predictor,
                    population,
                    earlier_plan,
                    local,
                    self.student_digest(task),
                    trainer,
                    progress.advance,
                )
            task.settings = replace(task.settings, student_folder=task.student_folder)
            task.predictor.follow_student(task.student_folder)
            plans.append(plan)
        self._set_plans(plans)

    def student_digest(self, task: RunTask) -> str:
        """Return a digest of all that a task's student is certified for."""
        return digest([self.identity, task.name])

    def _texts_at(self, task: RunTask, positions: Sequence[int]) -> Iterator[Texts]:
        from toolkit.pipeline.agreement import items_at

        if self.job.limit:
            return map(task.settings.texts_of, items_at(positions, self.scanned.rows_in_sample(self.job.source)))
        return map(task.settings.texts_of, self.scanned.rows_at(positions))

    def _labels_at(self, task: RunTask, positions: Sequence[int]) -> Iterator[Any]:
        """Yield the labels of some finished rows."""
        from toolkit.pipeline.agreement import items_at

        parts = self.checkpoint.finished_parts(self.state.rows) if self.checkpoint else []
        if parts and self.job.only:
            raise UsageError(
                "--agreement must check the finished rows' labels, and --only has not kept them all. Go on without "
                f"--agreement. {START_OVER}"
            )
        for line in items_at(positions, read_lines(parts)):
            label = (jsonl.parse(Row(0, line)).fields or {})[task.settings.columns.prefix + "label"]
            yield as_text(label) if isinstance(label, bool) else label

    def fit(self, progress: Progress) -> None:
        """Fit each task's plan, or check that the plan of an earlier run can be followed here."""

        def advance(rows: float) -> None:
            progress.advance(rows / len(self.tasks))

        reported = advance if self.executor.in_process else no_progress  # Other processes score the sample again.
        plans = []
        for task, earlier_plan in zip(self.tasks, self._earlier_plans(), strict=True):
            remove_folder(task.student_folder)  # Its certificate would know nothing of the rows to come.
            is_random = self.job.source.is_file or not task.has_more
            fit = partial(task.predictor.fit, advance=reported, is_random=is_random, show_step=progress.show_step)
            plans.append(fit(task.sample, task.has_more, earlier_plan))
        self._set_plans(plans)

    def _earlier_plans(self) -> Sequence[Plan | None]:
        return [audit.plan for audit in self.state.audits] or [None] * len(self.tasks)

    def _set_plans(self, plans: Sequence[Plan]) -> None:
        """Label the rows to come under these plans. A plan that is new gets a new audit."""
        audits = [AuditState(plan, total=tally.audit) for plan, tally in zip(plans, self.state.tallies, strict=True)]
        for number, earlier in enumerate(self.state.audits):
            if earlier.plan == plans[number]:
                audits[number] = earlier
        self.state = msgspec.structs.replace(self.state, audits=audits)
        self.executor.group.keep_sample_outputs()

    def label(self, progress: Progress, stream: BinaryIO | None) -> None:
        """Have the workers label the remaining rows."""

        def on_redo() -> None:
            progress.rewind(self.state.rows)
            if self.checkpoint:
                self.checkpoint.drop_parts_from(self.state.rows)

        group = self.executor.group
        shards = self._shards(self.executor.shard_tokens * group.speedup([audit.plan for audit in self.state.audits]))
        worker_task = partial(label_shard, self.shard_settings)
        results = audited_in_order(self.executor, worker_task, shards, self.state.audits, progress.advance, on_redo)
        is_plain_run = bool(self.total_rows) and not (stream or self.job.only or group.config.agreement)
        may_suggest_student = is_plain_run and all(predictor.could_use_student for predictor in group.predictors)
        try:
            for shard, result, audits in results:
                tallies = list(map(Tally.__add__, self.state.tallies, result.tallies))
                for tally, audit in zip(tallies, audits, strict=True):
                    tally.audit = audit.total
                checksum = checksum_of(shard.held, self.state.checksum)
                self.state = RunState(shard.stop, list(audits), tallies, self.state.matched + result.matched, checksum)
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
        group = self.executor.group

        def texts_and_size(row: Row) -> tuple[list[Texts], int]:
            return [task.settings.texts_of(row) for task in self.tasks], _size_of(row)

        if self.held_rows is not None:
            return held_shards(group, self.held_rows, self.state.rows, shard_tokens, texts_and_size)
        shared_sample = list(zip(*(task.sample for task in self.tasks), strict=False))
        sample_tokens = sum(map(group.row_tokens, shared_sample)) or 1
        sample_bytes = sum(map(_size_of, self.sample_rows[: len(shared_sample)]))
        shard_bytes = min(shard_tokens * sample_bytes / sample_tokens, MOST_SHARD_BYTES)
        return _stored_shards(self.scanned.blocks, self.state.rows, shard_bytes, self.executor.workers)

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
        parts = checkpoint.finished_parts(self.state.rows)
        part_starts = [part.rows.start for part in parts]
        # Each file's first row, in the input and then in the run. The two differ in a trial.
        input_bounds = [0, *accumulate(self.scanned.file_rows.values())] if output.is_folder else [0, self.scanned.rows]
        positions = self.scanned.sampled_positions() if self.job.limit else []
        bounds = [bisect_left(positions, bound) for bound in input_bounds] if self.job.limit else input_bounds
        bounds[-1] = self.state.rows  # A pipe's rows were not counted beforehand.
        columns: Fields = {}
        for task, tally in zip(self.tasks, self.state.tallies, strict=True):
            columns |= task.settings.columns.of_table(tally)
        for number, name in enumerate(output.names):
            start, stop = bounds[number : number + 2]
            chosen = {position - input_bounds[number] for position in positions[start:stop]}
            yield OutputFile(
                path=checkpoint.staging_folder / name,
                format=output.formats[number],
                parts=parts[max(bisect_right(part_starts, start) - 1, 0) : bisect_left(part_starts, stop)],
                rows=range(start, stop),
                columns=columns,
                keep=self.job.keep,
                input=self.job.source.files[number] if output.needs_input else None,
                chosen=chosen if self.job.limit else None,
                scratch=checkpoint.parts_folder,
                is_filtered=self.job.only is not None,
            )


def own_text_fields(tasks: Sequence[Task], text_field: str | None) -> list[str | None]:
    """Return each task's `text_field`. Beside a task that reads `{text}`, the others keep the fields that they name."""
    if not any("text" in task.fields for task in tasks):
        return [text_field] * len(tasks)
    return [text_field if "text" in task.fields else None for task in tasks]


def _size_of(row: Row) -> int:
    return weight(row.raw)


def _stored_shards(blocks: Sequence[StoredBlock], start: int, shard_bytes: float, workers: int) -> Iterator[Shard]:
    """Group the blocks from row `start` on. Shards shrink towards the end, so that several workers finish together."""
    blocks = [block for block in blocks if block.first_row + block.rows > start]
    bytes_left = sum(block.row_bytes for block in blocks)
    taken: list[StoredBlock] = []
    taken_bytes = 0
    for block in blocks:
        taken.append(block)
        taken_bytes += block.row_bytes
        bytes_left -= block.row_bytes
        if taken_bytes >= shard_bytes or taken_bytes * 2 * (workers - 1) >= bytes_left:
            stop = block.first_row + block.rows
            yield Shard(start, stop, taken)
            start = stop
            taken = []
            taken_bytes = 0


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
