"""`Labeler` and `Filler`: a task loaded on a device, and the ways to give it rows."""

import logging
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from toolkit.api import bundles
from toolkit.api.examples import ExampleFiles
from toolkit.backends.export import LINEAR
from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.inputs import ReadOptions
from toolkit.corpus.source import Source, StrPath
from toolkit.errors import UsageError
from toolkit.pipeline.executors import audited_in_order, held_shards, thread_executor
from toolkit.pipeline.predictor import Predicted, Predictor, Texts
from toolkit.pipeline.run import Corpus, LabelJob, Summary, label_corpus
from toolkit.pipeline.shard import Shard
from toolkit.reporting import Advance, format_summary, no_progress
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.tier_fitting import largest_sample
from toolkit.scoring.tiers import AuditState, Plan
from toolkit.storage import as_path
from toolkit.task.answers import ClassNames
from toolkit.task.spec import Task, task_from

if TYPE_CHECKING:
    from toolkit.api.checked import GivenExamples
    from toolkit.api.examples import Rows
    from toolkit.api.students import Distillation
    from toolkit.distillation.models import StudentTrainer
    from toolkit.pipeline.bench import Benchmark

log = logging.getLogger(__name__)

PythonRow = str | Mapping[str, Any]


class RunOptions(TypedDict, total=False):
    """The options of every `Labeler` and `Filler`."""

    device: str  # "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1"
    threads: int | None  # CPU workers; by default one for each allowed core
    exact: bool  # Use fp32 alone.
    min_score: float | None  # Below it, a row's label is None.
    ray: str | None  # The Ray cluster that labels files, or "local". `device` and `threads` are then its workers'.


class LabelOptions(RunOptions, total=False):
    """The options of a `Labeler`."""

    show_demonstrations: bool  # Say which examples each row got.
    agreement: float | None  # Let a student answer rows, so long as this share of labels is certified to equal fp32's.
    student: str | None  # "linear", or a small model to try beside that. By default the work decides.


class TaskOptions(LabelOptions, total=False):
    """The options of the methods that make a `Labeler`."""

    examples: ExampleFiles | None  # Checked rows to learn from: one or more files, or mappings.
    gold: str | None  # the field with their answers; by default `label`
    class_names: ClassNames | None  # the labels of their gold values 0, 1 and so on
    text_field: str | None  # the field with their texts


class FillerOptions(RunOptions, total=False):
    """The options of a `Filler`."""

    top_k: int  # answers for each row
    max_length: int  # of an answer, in tokens
    words: Sequence[str] | None  # the only answers allowed


class FileOptions(ReadOptions, total=False):
    """The options of `label_file` and `fill_file`, which are those of the commands."""

    output_format: str | None  # the extension of a default output, or of a folder's files
    text_field: str | None
    limit: int | None  # Take only a seeded random sample of this many rows.
    keep: Sequence[str] | None  # Copy only these fields.
    prefix: str  # of the new fields' names
    overwrite: bool  # Replace a finished output.
    restart: bool  # Discard an unfinished run's rows.


class Runner:
    """What `Labeler` and `Filler` share.

    Attributes:
        task: The task that was loaded.
        predictor: Its method and its models.
    """

    def __init__(self, assets: ModelAssets, **options: object) -> None:
        config = RunConfig.of(assets, **options)
        if config.ray is not None:
            from toolkit.pipeline.ray_setup import require_ray

            require_ray()
        self.task = assets.task
        self.predictor = Predictor(config, assets)
        self._trainer: StudentTrainer | None = None

    @property
    def device(self) -> str:
        """Where the model runs, such as `cpu (8 threads)`."""
        address = self.predictor.config.ray
        return str(self.predictor.device) if address is None else f"Ray at {address}"

    def fit(self, rows: Iterable[PythonRow], *, text_field: str | None = None) -> Plan:
        """Fit a plan for rows like these, under which a row gets the same answer in every call.

        Args:
            rows: Strings or mappings. The adaptive method learns from a few thousand typical ones, and for other
                methods a few hundred are enough.
            text_field: The key that `{text}` reads in a mapping.

        Example:
            >>> plan = labeler.fit(texts)
            >>> predictions = list(labeler.label(texts[:2], plan=plan))
        """
        sample, has_more, _ = self._sample(_checked(rows), text_field)
        with self.predictor.for_sample(sample).running() as predictor:
            return predictor.fit(sample, has_more, is_random=_is_random(rows, has_more))

    def bench(
        self,
        corpus: Corpus,
        *,
        rows: int | None = None,
        text_field: str | None = None,
        progress: bool = False,
        **reading: Unpack[ReadOptions],
    ) -> "Benchmark":
        """Time a random sample of a corpus on this machine, at the default settings and in fp32.

        Args:
            corpus: A file, a folder, a pattern, or a list of those.
            rows: The sample's size. By default, enough to fill the device.
            text_field: The field that `{text}` reads.
            progress: Whether to draw a progress bar.
            **reading: The options that settle an ambiguous file.

        Returns:
            Both rates, their agreement, and the time that the whole corpus would take.
        """
        from toolkit.pipeline.bench import benchmark

        return benchmark(self.predictor, Source(corpus, **reading), rows, text_field, progress)

    def run_job(self, job: LabelJob, progress: bool = False) -> Summary:
        """Answer every row of a job's corpus, as `label_file` and `fill_file` do."""
        return label_corpus(self.predictor, job, progress, self._trainer)

    def predict(
        self, rows: Iterable[PythonRow], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """Answer rows from Python, as `label` and `fill` do."""
        return self._predictions(_checked(rows), text_field, plan)

    def _sample(self, rows: Any, text_field: str | None) -> tuple[list[Texts], bool, Iterator[Texts]]:
        """Return a sample, whether there are more rows, and all the rows. Rows with no index give their start."""
        read = self.task.reader(text_field)
        every_row = map(read, rows)
        by_position = _by_position(rows)
        if by_position is None:
            sample, has_more = self.predictor.take_sample(every_row, _characters)
            return sample, has_more, chain(sample, every_row)
        size = min(largest_sample(self.predictor.method), len(rows))
        chosen = (read(by_position[at]) for at in random.Random(0).sample(range(len(rows)), size))
        sample, has_more = self.predictor.take_sample(chosen, _characters)
        return sample, has_more, every_row

    def _predictions(self, rows: Any, text_field: str | None, plan: Plan | None) -> Iterator[Prediction]:
        agreement = self.predictor.config.agreement
        if agreement and _by_position(rows) is None:
            raise UsageError(
                "An agreement is certified on a random sample, so it needs rows that can be indexed. "
                "Give a list, or use `distill` for a stream."
            )
        sample, has_more, every_row = self._sample(rows, text_field)
        with ExitStack() as stack:
            suited = self.predictor.for_plan(plan) if plan else self.predictor.for_sample(sample, more_calls=True)
            executor = stack.enter_context(thread_executor(suited))
            predictor = executor.predictor
            if agreement:
                from toolkit.pipeline.agreement import RowPopulation, certify, items_at

                read = self.task.reader(text_field)
                population = RowPopulation(len(rows), sample, lambda positions: map(read, items_at(positions, rows)))
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "student")
                plan, certificate = certify(predictor, population, plan, folder, None, self._trainer, no_progress)
                log.info("%s", format_summary(certificate.lines()))
            else:
                plan = predictor.fit(sample, has_more, plan, is_random=_is_random(rows, has_more))
            cascade = predictor.cascade(plan)
            shards = held_shards(predictor, every_row, 0, executor.shard_tokens * cascade.speedup, _texts_and_size)
            for _, predicted, _ in audited_in_order(executor, _predict_shard, shards, AuditState(plan)):
                yield from predicted.predictions


class Labeler(Runner):
    """Puts a label on rows. Make one with `from_labels`, `from_model`, `from_task` or `from_bundle`.

    Each of those takes the keywords `device`, `threads`, `exact`, `min_score`, `ray`, `show_demonstrations`,
    `agreement` and `student`, which mean what the options of `toolkit label` do. Each raises `ToolkitError` if the
    model cannot be loaded or does not suit the task.

    The adaptive method also learns from `examples`: a file of checked rows, a list of such files, or mappings. `gold`,
    `class_names` and `text_field` say how to read them.

    Example:
        >>> labeler = Labeler.from_labels(["sports", "business"])
        >>> [prediction.label for prediction in labeler.label(["They won 3-2.", "Shares fell."])]
        ['sports', 'business']
    """

    def __init__(self, assets: ModelAssets, **options: Unpack[LabelOptions]) -> None:
        super().__init__(assets, **options)
        config = self.predictor.config
        if config.agreement is not None:
            from toolkit.api.students import student_trainer

            if assets.export.manifest.model_type == LINEAR:
                raise UsageError("This bundle is a student already. Leave out --agreement, or use its teacher.")
            if not self.predictor.could_use_student:
                raise UsageError("--agreement counts equal labels, and this task gives numbers. Try `toolkit distill`.")
            device = config.device if config.ray is None else "auto"
            self._trainer = student_trainer(config.student, device, config.threads, assets.bundled)

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str] | Mapping[str, str | list[str]],
        *,
        model: StrPath | None = None,
        encoder: StrPath | None = None,
        template: str | Sequence[str] | None = None,
        multi_label: bool = False,
        none_label: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Self:
        """Make a labeler from label names.

        Args:
            labels: The names, or a mapping from each name to the words that stand for it in the prompt.
            model: A Hugging Face model or a folder. It is exported on first use, and then cached. Without one, the
                adaptive method is used, with models that suit the rows' languages.
            encoder: A sentence encoder for the adaptive method. `model` must then be an NLI model.
            template: The prompt, or several whose scores are averaged. By default, the model's usual one.
            multi_label: Whether to give every label that applies.
            none_label: The name to give where no label applies.
            **options: See `Labeler`.
        """
        named = dict(labels) if isinstance(labels, Mapping) else list(labels)
        if isinstance(labels, str) or not (named or options.get("examples") is not None):
            raise UsageError("Give the labels as a list, such as ['sports', 'business'].")
        keys = {"labels": named, "template": template, "multi_label": multi_label, "none_label": none_label}
        models = {key: str(name) for key, name in (("model", model), ("encoder", encoder)) if name is not None}
        return cls.from_task(task_from(models | keys), **options)

    @classmethod
    def from_model(cls, model: StrPath, **options: Unpack[LabelOptions]) -> Self:
        """Make a labeler from a tuned classifier, which has its own labels. See `Labeler` for the options."""
        return cls.from_task(Task(model=str(model)), **options)

    @classmethod
    def from_task(cls, task: Task | StrPath, **options: Unpack[TaskOptions]) -> Self:
        """Make a labeler from a task or its file, exporting its model on first use. See `Labeler` for the options."""
        checked, run_options = _split_examples(options)
        return cls(bundles.load_task(task, options.get("device", "auto"), checked), **run_options)

    @classmethod
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[TaskOptions]) -> Self:
        """Make a labeler from a bundle, which needs neither torch nor a network.

        Args:
            bundle: The folder that `export`, `train_bundle` or `distill` wrote.
            check_task_file: Whether to refuse a bundle whose task file has changed since it was made.
            **options: See `Labeler`.
        """
        checked, run_options = _split_examples(options)
        return cls(bundles.load_bundle(as_path(bundle), check_task_file, checked), **run_options)

    @property
    def labels(self) -> list[str]:
        """The names that a row can get."""
        return list(self.predictor.method.decision.names)

    def label(
        self, rows: Iterable[PythonRow], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """Label rows, lazily and in order. Pass many to one call: a call with few runs in fp32.

        Args:
            rows: Strings or mappings, from any iterable.
            text_field: The key that `{text}` reads in a mapping.
            plan: From `fit`. Without one, each call fits its own.

        Returns:
            A prediction for each row. One that cannot be scored has an `error`, and no label.

        Raises:
            UsageError: `rows` is a single row or a table, or the plan is another labeler's.

        Example:
            >>> for prediction in labeler.label(["They won 3-2.", "Shares fell."]):
            ...     print(prediction.label, prediction.score)
        """
        return self.predict(rows, text_field=text_field, plan=plan)

    def label_file(
        self, corpus: Corpus, output: StrPath | None = None, *, progress: bool = False, **options: Unpack[FileOptions]
    ) -> Summary:
        """Label a corpus from file to file as `toolkit label` does, resuming an unfinished run.

        Args:
            corpus: A file, a folder, a pattern, or a list of those.
            output: A file or a folder. By default, `NAME.labeled.EXT` beside the input.
            progress: Whether to draw a progress bar.
            **options: See `FileOptions`.

        Returns:
            What the run did.

        Raises:
            ToolkitError: The corpus cannot be read, or the output cannot be written. Finished rows are kept.

        Example:
            >>> print(labeler.label_file("corpus.jsonl", keep=["id"]))
        """
        return self.run_job(LabelJob(corpus, output, **options), progress)

    def distill(
        self,
        corpus: "Rows",
        output: StrPath = "student",
        *,
        rows: int = 8000,
        student: str = LINEAR,
        text_field: str | None = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> "Distillation":
        """Label some rows of a corpus, teach a student on them, and write it as a bundle.

        After an interruption, the same call goes on with the answers that the model has given.

        Args:
            corpus: A path, a `Source`, or an iterable of rows.
            output: The bundle's folder.
            rows: How many rows this labeler answers.
            student: `linear`, or a small model to fine-tune.
            text_field: The field that `{text}` reads.
            overwrite: Whether a trained bundle may be replaced.
            progress: Whether to draw a progress bar.

        Returns:
            The student's agreement with this labeler, on rows that it did not learn from.

        Example:
            >>> print(labeler.distill("corpus.jsonl", "student"))
        """
        from toolkit.api import students

        trainer = students.student_trainer(student, self.predictor.config.device, self.predictor.config.threads)
        return students.distill(self.predictor, corpus, output, rows, trainer, text_field, overwrite, progress)


class Filler(Runner):
    """Fills the `{label}` slot of a task that has no labels, with a masked LM's likeliest words.

    Make one with `from_task` or `from_bundle`. Both take the keywords `top_k`, `max_length`, `words`, `device`,
    `threads`, `exact`, `min_score` and `ray`, which mean what the options of `toolkit fill` do.

    Example:
        >>> filler = Filler.from_task(Task(model="google-bert/bert-base-cased", template="{text} is in {label}."))
        >>> next(filler.fill(["Paris"])).label
        'France'
    """

    def __init__(self, assets: ModelAssets, **options: Unpack[FillerOptions]) -> None:
        fill = FillOptions(options.pop("top_k", 5), options.pop("max_length", 1), options.pop("words", None))
        super().__init__(assets, fill=fill, **options)

    @classmethod
    def from_task(cls, task: Task | StrPath, **options: Unpack[FillerOptions]) -> Self:
        """Make a filler from a task or its file, exporting its model on first use."""
        return cls(bundles.load_task(task), **options)

    @classmethod
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[FillerOptions]) -> Self:
        """Make a filler from a bundle. The arguments are those of `Labeler.from_bundle`."""
        return cls(bundles.load_bundle(as_path(bundle), check_task_file), **options)

    def fill(
        self, rows: Iterable[PythonRow], *, text_field: str | None = None, plan: Plan | None = None
    ) -> Iterator[Prediction]:
        """Give each row's likeliest words, lazily and in order. The arguments are those of `Labeler.label`."""
        return self.predict(rows, text_field=text_field, plan=plan)

    def fill_file(
        self, corpus: Corpus, output: StrPath | None = None, *, progress: bool = False, **options: Unpack[FileOptions]
    ) -> Summary:
        """Fill a corpus from file to file as `toolkit fill` does. The arguments are those of `Labeler.label_file`."""
        return self.run_job(LabelJob(corpus, output, **options), progress)


def _split_examples(options: TaskOptions) -> "tuple[GivenExamples | None, LabelOptions]":
    """Read the examples that the options name, and return them with the other options."""
    others: Any = dict(options)
    examples, gold, class_names, text_field = (
        others.pop(key, None) for key in ("examples", "gold", "class_names", "text_field")
    )
    if examples is None and text_field is not None:
        raise UsageError("Here `text_field` says how to read `examples`. For the rows to label, give it to `label`.")
    return bundles.given_examples(examples, gold, class_names, text_field), others


def _predict_shard(predictor: Predictor, plan: Plan, shard: Shard, advance: Advance) -> Predicted:
    return predictor.predict(shard.held, plan, shard.start, advance)


def _characters(texts: Texts) -> int:
    return 0 if isinstance(texts, str) else sum(map(len, texts))


def _texts_and_size(texts: Texts) -> tuple[Texts, int]:
    return texts, _characters(texts)


def _by_position(rows: Any) -> Any:
    """Return what gives the rows by position, if anything does. A pandas column's own indices are not positions."""
    indexed = getattr(rows, "iloc", rows)
    return indexed if hasattr(rows, "__len__") and hasattr(indexed, "__getitem__") else None


def _is_random(rows: Any, has_more: bool) -> bool:
    """Return whether the sample of these rows stands for them all. That of a long stream is only its start."""
    return _by_position(rows) is not None or not has_more


def _checked(rows: Iterable[PythonRow]) -> Iterable[PythonRow]:
    # Iterating over these gives characters, keys or column names, which would be labelled without complaint.
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
        raise UsageError(
            f"Give an iterable of rows, not a {type(rows).__name__}: wrap one row in a list, or pass a table's column."
        )
    return rows
