"""`Labeler` and `Filler`: a task loaded on a device, and the ways to give it rows."""

import inspect
import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict, Unpack, get_args

from msgspec import structs

from toolkit.api import bundles
from toolkit.api.examples import ExampleFiles
from toolkit.api.predictions import Predictions
from toolkit.backends.export import LINEAR
from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.inputs import Reading, ReadOptions
from toolkit.corpus.scan import random_positions
from toolkit.corpus.source import Source, StrPath
from toolkit.errors import UsageError
from toolkit.pipeline.executors import Executor, audited_in_order, held_shards, thread_executor
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.job import Corpus, LabelJob
from toolkit.pipeline.predictor import Predictor, Texts
from toolkit.pipeline.run import label_corpus
from toolkit.pipeline.shard import Shard, as_yes_or_no
from toolkit.pipeline.summary import Summary
from toolkit.reporting import Advance, Progress, format_summary, no_progress, shows_progress
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.tier_fitting import largest_sample
from toolkit.scoring.tiers import AuditedRow, AuditState, Plan
from toolkit.storage import as_path
from toolkit.task.answers import ClassNames
from toolkit.task.spec import Task, task_from
from toolkit.task.template import Unusable

if TYPE_CHECKING:
    from toolkit.api.checked import GivenExamples
    from toolkit.api.examples import Rows
    from toolkit.api.students import Distillation
    from toolkit.distillation.models import StudentTrainer
    from toolkit.pipeline.bench import Benchmark

log = logging.getLogger(__name__)

PythonRow = str | Mapping[str, Any]

_LIST_THE_LABELS = "Give the labels as a list, such as ['sports', 'business']."


class RunOptions(TypedDict, total=False):
    """The options of every `Labeler` and `Filler`.

    Keyword Args:
        device: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:0,1".
        threads: The CPU's workers. By default, one for each allowed core.
        exact: Whether to use fp32 alone.
        min_score: Below this score, a row's label is None.
        ray: The address of a Ray cluster that labels files and tables, or "local". `device` and `threads` are then
            its workers'.
    """

    device: str
    threads: int | None
    exact: bool
    min_score: float | None
    ray: str | None


class LabelOptions(RunOptions, total=False):
    """The options of a `Labeler`.

    Keyword Args:
        show_demonstrations: Whether to say which examples each row got.
        agreement: Lets a student answer rows, so long as this share of labels is certified to equal fp32's.
        student: "linear", or a small model to try beside that. By default the work decides.
    """

    show_demonstrations: bool
    agreement: float | None
    student: str | None


class TaskOptions(LabelOptions, total=False):
    """The options of the methods that make a `Labeler`.

    Keyword Args:
        examples: Checked rows for the adaptive method to learn from: one or more files, a table, or mappings.
        gold: The field with the examples' answers. By default, `label`.
        class_names: The labels of the examples' gold values 0, 1 and so on.
        text_field: The field with the examples' texts.
    """

    examples: ExampleFiles | None
    gold: str | None
    class_names: ClassNames | None
    text_field: str | None


class FillerOptions(RunOptions, total=False):
    """The options of a `Filler`.

    Keyword Args:
        top_k: The number of answers for each row.
        max_length: The most tokens in an answer.
        words: The only answers allowed.
    """

    top_k: int
    max_length: int
    words: Sequence[str] | None


class FileOptions(ReadOptions, total=False):
    """The options of `label_file` and `fill_file`, which are those of the commands.

    Keyword Args:
        output_format: The extension of a default output, or of a folder's files.
        text_field: The field that `{text}` reads.
        limit: Takes only a seeded random sample of this many rows. The default output is then `NAME.trial.EXT`.
        keep: The only fields to copy.
        prefix: What the new fields' names begin with.
        overwrite: Whether to replace a finished output.
        restart: Whether to discard an unfinished run's rows.
        scores: Keeps only so many of each row's highest scores. With 0, their field is left out.
        only: Writes only the rows that have this label, or one of these. With a `min_score`, a row is written where
            the label's score reaches that. With several tasks, "TASK=LABEL" says whose label is meant.
    """

    output_format: str | None
    text_field: str | None
    limit: int | None
    keep: Sequence[str] | None
    prefix: str
    overwrite: bool
    restart: bool
    scores: int | None
    only: str | Sequence[str] | None


def with_keywords[Function: Callable[..., Any]](*receivers: Callable[..., Any]) -> Callable[[Function], Function]:
    """Show the keys of a function's `**options: Unpack[...]` to `help` and to a notebook, as keyword arguments.

    Editors read them from the annotation. The "Keyword Args" of the options' classes join the function's docstring.

    Args:
        *receivers: The classes that the options are passed on to, which have their defaults. Other defaults are None.
            Options that are annotated as `Any` are all the receivers' parameters.
    """
    taken = [parameter for receiver in receivers for parameter in inspect.signature(receiver).parameters.values()]
    defaults = {parameter.name: parameter.default for parameter in taken if parameter.default is not parameter.empty}

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        (options,) = get_args(rest.annotation) or [None]
        types = options.__annotations__ if options else {parameter.name: parameter.annotation for parameter in taken}
        keywords = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults.get(name), annotation=annotation)
            for name, annotation in types.items()
        ]
        function.__signature__ = signature.replace(parameters=[*named, *keywords])
        if function.__doc__ and options and (described := _keyword_descriptions(options)):
            docstring = inspect.cleandoc(function.__doc__)
            later = (docstring.find(f"\n\n{heading}:") for heading in ("Returns", "Raises", "Example"))
            end = next((start for start in later if start >= 0), len(docstring))
            heading = "" if "Keyword Args:" in docstring else "\n\nKeyword Args:"
            function.__doc__ = docstring[:end] + heading + described + docstring[end:]
        return function

    return decorate


def _keyword_descriptions(options: Any) -> str:
    """Return the lines under "Keyword Args" in a TypedDict's docstring, and then those of its bases."""
    own = inspect.cleandoc(options.__doc__ or "").partition("Keyword Args:")[2]
    return own + "".join(map(_keyword_descriptions, getattr(options, "__orig_bases__", ())))


class HeldRows(NamedTuple):
    """What fitting needs of rows that were given in Python."""

    sample: list[Texts]
    has_more: bool  # than the sample
    size: int | None  # None for a stream, whose sample is its start
    texts_at: Callable[[Sequence[int]], Iterable[Texts]] | None = None  # takes ascending positions

    @property
    def is_random(self) -> bool:
        """Whether the sample stands for all the rows."""
        return self.size is not None or not self.has_more


class Planned(NamedTuple):
    """Running workers, with the plan for one call."""

    executor: Executor
    plan: Plan
    student_folder: Path | None  # under an agreement

    @property
    def shard_tokens(self) -> float:
        """The work that a shard should hold."""
        return self.executor.shard_tokens * self.executor.group.speedup([self.plan])


class Runner:
    """What `Labeler` and `Filler` share.

    A pickle of one holds its task, its options and the paths of its models, which are loaded again from there.

    Attributes:
        task: The task that was loaded.
        predictor: Its method and its models.
        trainer: Under an agreement, what trains a transformer as a student.
    """

    def __init__(self, assets: ModelAssets, **options: object) -> None:
        config = RunConfig.of(assets, **options)
        if config.ray is not None:
            from toolkit.pipeline.ray_setup import require_ray

            require_ray()
        self.task = assets.task
        self.predictor = Predictor(config, assets)
        self.trainer: StudentTrainer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        from toolkit.api import pickling

        return pickling.restore, (type(self), pickling.describe(self.predictor))

    def __repr__(self) -> str:
        labels = "" if self.predictor.config.fill else f" of {len(self.predictor.method.decision.names):,} labels"
        return f"<{type(self).__name__}{labels} with {' and '.join(self.task.models)} on {self.device}>"

    @property
    def device(self) -> str:
        """Where the model runs, such as `cpu (8 threads)`."""
        address = self.predictor.config.ray
        return str(self.predictor.device) if address is None else f"Ray at {address}"

    def fit(self, rows: Iterable[PythonRow], *, text_field: str | None = None, progress: bool | None = None) -> Plan:
        """Fit a plan for rows like these, under which a row gets the same answer in every call.

        Args:
            rows: Strings or mappings. The adaptive method learns from a few thousand typical ones, and for other
                methods a few hundred are enough.
            text_field: The key that `{text}` reads in a mapping.
            progress: Whether to show how far it has come. By default, in a terminal or a notebook.

        Example:
            >>> plan = labeler.fit(texts)
            >>> predictions = list(labeler.label(texts[:2], plan=plan))
        """
        held, _ = self._sample(_checked(rows), text_field)
        if held.sample and all(isinstance(texts, Unusable) for texts in held.sample):
            raise UsageError(f"No row has a text to fit to: {held.sample[0]}. Check the rows and `text_field`.")
        with (
            Progress(None, 0, shows_progress(progress), "Fitting") as bar,
            self.predictor.for_sample(held.sample).running() as predictor,
        ):
            return predictor.fit(
                held.sample, held.has_more, None, bar.advance, is_random=held.is_random, show_step=bar.show_step
            )

    @with_keywords(Reading)
    def bench(
        self,
        corpus: Corpus,
        *,
        rows: int | None = None,
        text_field: str | None = None,
        progress: bool | None = None,
        **reading: Unpack[ReadOptions],
    ) -> "Benchmark":
        """Time a random sample of a corpus on this machine, at the default settings and in fp32.

        Args:
            corpus: A file, a folder, a pattern, or a list of those.
            rows: The sample's size. By default, enough to fill the device.
            text_field: The field that `{text}` reads.
            progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

        Returns:
            Both rates, their agreement, and the time that the whole corpus would take.
        """
        from toolkit.pipeline.bench import benchmark

        return benchmark(self.predictor, Source(corpus, **reading), rows, text_field, shows_progress(progress))

    def run_job(self, job: LabelJob, progress: bool = False) -> Summary:
        """Answer every row of a job's corpus, as `label_file` and `fill_file` do."""
        return label_corpus({job.prefix: self.predictor}, job, progress, self.trainer)[job.prefix]

    def predict(
        self,
        rows: Iterable[PythonRow],
        *,
        text_field: str | None = None,
        plan: Plan | None = None,
        progress: bool = False,
    ) -> Predictions:
        """Answer rows from Python, as `label` and `fill` do."""
        return Predictions(self._predictions(_checked(rows), text_field, plan, progress))

    @contextmanager
    def planned(
        self,
        rows: HeldRows,
        plan: Plan | None,
        bar: Progress,
        open_executor: Callable[[PredictorGroup], AbstractContextManager[Executor]] = thread_executor,
    ) -> Iterator[Planned]:
        """Start the workers for one call, and fit its plan or check the given one."""
        sample = rows.sample
        with ExitStack() as stack:
            suited = self.predictor.for_plan(plan) if plan else self.predictor.for_sample(sample, more_calls=True)
            executor = stack.enter_context(open_executor(PredictorGroup([suited])))
            [predictor] = executor.group.predictors
            folder = None
            if predictor.config.agreement:
                from toolkit.pipeline.agreement import RowPopulation, certify

                assert rows.size is not None and rows.texts_at is not None
                population = RowPopulation(rows.size, sample, rows.texts_at)
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "student")
                plan, certificate = certify(predictor, population, plan, folder, None, self.trainer, no_progress)
                log.info("%s", format_summary(certificate.lines()))
            else:
                reported = bar.advance if executor.in_process else no_progress  # Workers score the sample again.
                plan = predictor.fit(
                    sample, rows.has_more, plan, reported, is_random=rows.is_random, show_step=bar.show_step
                )
            yield Planned(executor, plan, folder)

    def _sample(self, rows: Any, text_field: str | None) -> tuple[HeldRows, Iterator[Texts]]:
        """Return a sample and all the rows. Rows that can be indexed give the sample that their file would."""
        read = self.task.reader(text_field)
        every_row = map(read, rows)
        by_position = _by_position(rows)
        if by_position is None:
            sample, has_more = self.predictor.take_sample(every_row, characters_in)
            return HeldRows(sample, has_more, None), chain(sample, every_row)

        def texts_at(positions: Sequence[int]) -> Iterator[Texts]:
            return (read(by_position[int(at)]) for at in positions)

        chosen = texts_at(random_positions(len(rows), largest_sample(self.predictor.method)))
        sample, _ = self.predictor.take_sample(chosen, characters_in)
        return HeldRows(sample, len(rows) > len(sample), len(rows), texts_at), every_row

    def _predictions(
        self, rows: Any, text_field: str | None, plan: Plan | None, progress: bool
    ) -> Generator[tuple[Texts, Prediction]]:
        if self.predictor.config.agreement and _by_position(rows) is None:
            raise UsageError(
                "An agreement is certified on a random sample, so it needs rows that can be indexed. "
                "Give a list, or use `distill` for a stream."
            )
        held, every_row = self._sample(rows, text_field)
        with Progress(held.size, 0, progress) as bar, self.planned(held, plan, bar) as run:
            shards = held_shards(run.executor.group, every_row, 0, run.shard_tokens, _texts_and_size)
            done = 0
            results = audited_in_order(
                run.executor, _predict_shard, shards, [AuditState(run.plan)], bar.advance, lambda: bar.rewind(done)
            )
            for shard, predicted, _ in results:
                done = shard.stop
                is_yes_or_no = self.predictor.assets.is_yes_or_no
                predictions = map(as_yes_or_no, predicted.predictions) if is_yes_or_no else predicted.predictions
                yield from zip(shard.held, predictions, strict=True)


class Labeler(Runner):
    """Puts a label on rows. Make one with `from_labels`, `from_model`, `from_task` or `from_bundle`.

    Each of those raises `ToolkitError` if the model cannot be loaded or does not suit the task. Then `label` takes
    texts, `label_table` a data frame, and `label_file` a corpus of any size. A labeler can be pickled.

    Example:
        >>> labeler = Labeler.from_labels(["sports", "business"])
        >>> [prediction.label for prediction in labeler.label(["They won 3-2.", "Shares fell."])]
        ['sports', 'business']
    """

    @with_keywords(RunConfig)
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
            self.trainer = student_trainer(config.student, device, config.threads, assets.bundled)

    @classmethod
    @with_keywords(RunConfig)
    def from_labels(
        cls,
        labels: Iterable[str] | Mapping[str, str | list[str]],
        *,
        model: StrPath | None = None,
        encoder: StrPath | None = None,
        template: str | Sequence[str] | None = None,
        multi_label: bool = False,
        none_label: str | None = None,
        chat: bool | None = None,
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
            chat: Whether a causal model uses its chat template. By default it does, unless `template` is given.
        """
        task = label_task(labels, model, encoder, template, multi_label, none_label)
        if not task.labels and options.get("examples") is None:
            raise UsageError(_LIST_THE_LABELS)
        return cls.from_task(structs.replace(task, chat=chat), **options)

    @classmethod
    @with_keywords(RunConfig)
    def from_model(cls, model: StrPath, **options: Unpack[LabelOptions]) -> Self:
        """Make a labeler from a tuned classifier, which has its own labels. `model` is its name or its folder."""
        return cls.from_task(Task(model=str(model)), **options)

    @classmethod
    @with_keywords(RunConfig)
    def from_task(cls, task: Task | StrPath, **options: Unpack[TaskOptions]) -> Self:
        """Make a labeler from a task or its file, exporting its model on first use."""
        checked, run_options = _split_examples(options)
        return cls(bundles.load_task(task, options.get("device", "auto"), checked), **run_options)

    @classmethod
    @with_keywords(RunConfig)
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[TaskOptions]) -> Self:
        """Make a labeler from a bundle, which needs neither torch nor a network.

        Args:
            bundle: The folder that `export`, `train_bundle` or `distill` wrote.
            check_task_file: Whether to refuse a bundle whose task file has changed since it was made.
        """
        checked, run_options = _split_examples(options)
        return cls(bundles.load_bundle(as_path(bundle), check_task_file, checked), **run_options)

    @property
    def labels(self) -> list[str]:
        """The names that a row can get."""
        return list(self.predictor.method.decision.names)

    def label(
        self,
        rows: Iterable[PythonRow],
        *,
        text_field: str | None = None,
        plan: Plan | None = None,
        progress: bool | None = None,
    ) -> Predictions:
        """Label rows, lazily and in order. A call of few rows fits nothing, and a larger one adapts to its own.

        Args:
            rows: Strings or mappings, from any iterable.
            text_field: The key that `{text}` reads in a mapping.
            plan: From `fit`. Without one, each call fits its own.
            progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

        Returns:
            A prediction for each row. One that cannot be scored has an `error`, and no label.

        Raises:
            UsageError: `rows` is a single row or a table, or the plan is another labeler's.

        Example:
            >>> for prediction in labeler.label(["They won 3-2.", "Shares fell."]):
            ...     print(prediction.label, prediction.score)
        """
        return self.predict(rows, text_field=text_field, plan=plan, progress=shows_progress(progress))

    def label_table[Table](
        self,
        table: Table,
        *,
        text_field: str | None = None,
        prefix: str = "pred",
        scores: int | None = None,
        plan: Plan | None = None,
        progress: bool | None = None,
    ) -> Table:
        """Return a table with the columns that `label_file` adds to a Parquet file. The given table is not changed.

        Args:
            table: A pandas or polars DataFrame, an Arrow table, or a Hugging Face `Dataset`.
            text_field: The column that `{text}` reads, or a path into one, such as `data.text`.
            prefix: What the new columns' names begin with.
            scores: Keeps only so many of each row's highest scores. With 0, their column is left out.
            plan: From `fit`. Without one, a plan is fitted on a random sample of the whole table.
            progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

        Returns:
            A table of the same kind, with the same index and column types. A row that cannot be scored has no label,
            and `pred_error` says why.

        Raises:
            ToolkitError: The table has no text column, or has one of the new columns already.

        Example:
            >>> labeler.label_table(frame)["pred_label"].value_counts()
        """
        from toolkit.api.tables import answer_table

        return answer_table(self, table, text_field, prefix, plan, shows_progress(progress), scores)

    @with_keywords(LabelJob, Reading)
    def label_file(
        self,
        corpus: Corpus,
        output: StrPath | None = None,
        *,
        progress: bool | None = None,
        **options: Unpack[FileOptions],
    ) -> Summary:
        """Label a corpus from file to file as `toolkit label` does, resuming an unfinished run.

        Each row comes back once, in order, with its own fields and the following. An input that has one of them already
        is refused.

            pred_label           A name, a list of names, a number, or null.
            pred_score           The highest score. It is null for a number.
            pred_scores          Each label's probability, to 8 decimals. In a table it is JSON text.
            pred_by              With `agreement`, what answered: `student`, `int8`, `fp16`, `fp32` or `examples`.
            pred_trained_on      With examples or a trained bundle, true where the row was an example.
            pred_demonstrations  With `show_demonstrations`, each prompt's examples by their lines in their file.
            pred_error           The line and the cause, where a row cannot be scored. A table always has this column.
            pred_raw             The content of a line that is no JSON object, or has too many cells.

        A row cannot be scored if its text is missing, null or blank, or if the tokenizer reads nothing of it, as with
        emoji or Thai for an English BERT. Numbers are read as text, and a lone surrogate as U+FFFD.

        The output's extension chooses its format: the input's own, JSON Lines, a JSON array or Parquet. CSV and TSV can
        become each other. Plain text, piped input and standard output give JSON Lines, and so does a `.json` output of
        JSON Lines. Several files give a folder that mirrors them, by default `NAME.labeled` beside a folder or
        `labeled` in the files' common folder. An output that names a file joins their rows instead. A row's own fields
        are kept like this:

        - JSON stays the same byte for byte, less its line breaks.
        - CSV keeps its cells and delimiter, in UTF-8 with standard quoting. A label or heading that a spreadsheet would
          run as a formula gets a `'` before it, which is taken off again on reading. A list of labels is JSON text, as
          in xlsx.
        - xlsx keeps the sheet's stored values and number formats, without styles, formulas or other sheets. A cell is
          cut at 32,767 characters, with a warning.
        - Parquet keeps its types, values and metadata, less the copies of the schema that Spark, Avro and Iceberg add.
          INTERVAL, VARIANT and BSON columns keep their bytes and lose their type, with a warning, and INT96 times
          become INT64 in a file that has both kinds.
        - From Parquet or xlsx to JSON, times become ISO text, bytes base64, and NaN null.
        - From other formats to Parquet, each column gets a type that holds all its values exactly, or else is text.

        Args:
            corpus: A file, a folder, a pattern, or a list of those.
            output: A file or a folder. By default, `NAME.labeled.EXT` beside the input.
            progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

        Returns:
            What the run did.

        Raises:
            ToolkitError: The corpus cannot be read, or the output cannot be written. Finished rows are kept.

        Example:
            >>> print(labeler.label_file("corpus.jsonl", keep=["id"]))
        """
        return self.run_job(LabelJob(corpus, output, **options), shows_progress(progress))

    def distill(
        self,
        corpus: "Rows",
        output: StrPath = "student",
        *,
        rows: int = 8000,
        student: str = LINEAR,
        text_field: str | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> "Distillation":
        """Label some rows of a corpus, teach a student on them, and write it as a bundle.

        After an interruption, the same call goes on with the answers that the model has given.

        The rows are chosen from a sample four times as large, which for a stream is its start. Up to 1,000 random ones
        are held out, and the agreement on them is stored in `training/training.json`. A linear student runs on the CPU.
        Its bundle holds no text, but its weights show which words the corpus had. It does not hold the teacher's
        `min_score`, so give the student the same one, as the measured agreement assumes.

        Args:
            corpus: A path, a `Source`, a table, or an iterable of rows.
            output: The bundle's folder.
            rows: How many rows this labeler answers.
            student: `linear`, or a small model to fine-tune.
            text_field: The field that `{text}` reads.
            overwrite: Whether a trained bundle may be replaced.
            progress: Whether to draw a progress bar. By default, in a terminal or a notebook.

        Returns:
            The student's agreement with this labeler, on rows that it did not learn from.

        Example:
            >>> print(labeler.distill("corpus.jsonl", "student"))
        """
        from toolkit.api import students

        trainer = students.student_trainer(student, self.predictor.config.device, self.predictor.config.threads)
        shown = shows_progress(progress)
        return students.distill(self.predictor, corpus, output, rows, trainer, text_field, overwrite, shown)


class Filler(Runner):
    """Fills the `{label}` slot of a task that has no labels, with a masked LM's likeliest words.

    Make one with `from_task` or `from_bundle`. A filler can be pickled.

    Scores are the model's probabilities over its whole vocabulary, so they do not sum to one. There may be up to 100
    answers of up to 10 tokens. Each length gets a beam of `top_k`, which fills its most confident mask first, and
    lengths compete by total probability, which favours short answers. Of the allowed `words`, at most 1,000 may have
    several tokens. In int8 the best few are scored again in fp32, so `top_k` can move a score a little.

    Example:
        >>> filler = Filler.from_task(Task(model="google-bert/bert-base-cased", template="{text} is in {label}."))
        >>> next(filler.fill(["Paris"])).label
        'France'
    """

    @with_keywords(RunConfig, FillOptions)
    def __init__(self, assets: ModelAssets, **options: Unpack[FillerOptions]) -> None:
        fill = FillOptions(options.pop("top_k", 5), options.pop("max_length", 1), options.pop("words", None))
        super().__init__(assets, fill=fill, **options)

    @classmethod
    @with_keywords(RunConfig, FillOptions)
    def from_task(cls, task: Task | StrPath, **options: Unpack[FillerOptions]) -> Self:
        """Make a filler from a task or its file, exporting its model on first use."""
        return cls(bundles.load_task(task), **options)

    @classmethod
    @with_keywords(RunConfig, FillOptions)
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[FillerOptions]) -> Self:
        """Make a filler from a bundle. The arguments are those of `Labeler.from_bundle`."""
        return cls(bundles.load_bundle(as_path(bundle), check_task_file), **options)

    def fill(
        self,
        rows: Iterable[PythonRow],
        *,
        text_field: str | None = None,
        plan: Plan | None = None,
        progress: bool | None = None,
    ) -> Predictions:
        """Give each row's likeliest words, lazily and in order. The arguments are those of `Labeler.label`."""
        return self.predict(rows, text_field=text_field, plan=plan, progress=shows_progress(progress))

    def fill_table[Table](
        self,
        table: Table,
        *,
        text_field: str | None = None,
        prefix: str = "pred",
        scores: int | None = None,
        plan: Plan | None = None,
        progress: bool | None = None,
    ) -> Table:
        """Return a table with each row's likeliest words. The arguments are those of `Labeler.label_table`."""
        from toolkit.api.tables import answer_table

        return answer_table(self, table, text_field, prefix, plan, shows_progress(progress), scores)

    @with_keywords(LabelJob, Reading)
    def fill_file(
        self,
        corpus: Corpus,
        output: StrPath | None = None,
        *,
        progress: bool | None = None,
        **options: Unpack[FileOptions],
    ) -> Summary:
        """Fill a corpus from file to file as `toolkit fill` does. The arguments are those of `Labeler.label_file`."""
        return self.run_job(LabelJob(corpus, output, **options), shows_progress(progress))


def label_task(
    labels: Iterable[str] | Mapping[str, str | list[str]],
    model: StrPath | None,
    encoder: StrPath | None,
    template: str | Sequence[str] | None,
    multi_label: bool = False,
    none_label: str | None = None,
) -> Task:
    """Return the task that the arguments of `Labeler.from_labels` describe."""
    if isinstance(labels, str):
        raise UsageError(_LIST_THE_LABELS)
    named = dict(labels) if isinstance(labels, Mapping) else list(labels)
    keys = {"labels": named, "template": template, "multi_label": multi_label, "none_label": none_label}
    models = {key: str(name) for key, name in (("model", model), ("encoder", encoder)) if name is not None}
    return task_from(models | keys)


def _split_examples(options: TaskOptions) -> "tuple[GivenExamples | None, LabelOptions]":
    """Read the examples that the options name, and return them with the other options."""
    others: Any = dict(options)
    examples, gold, class_names, text_field = (
        others.pop(key, None) for key in ("examples", "gold", "class_names", "text_field")
    )
    if examples is None and text_field is not None:
        raise UsageError("Here `text_field` says how to read `examples`. For the rows to label, give it to `label`.")
    return bundles.given_examples(examples, gold, class_names, text_field), others


class _PredictedShard(NamedTuple):
    predictions: list[Prediction]
    audited: list[list[AuditedRow]]


def _predict_shard(group: PredictorGroup, plans: Sequence[Plan], shard: Shard, advance: Advance) -> _PredictedShard:
    [predicted] = group.predict([shard.held], plans, shard.start, advance)
    return _PredictedShard(predicted.predictions, [predicted.audited])


def characters_in(texts: Texts) -> int:
    """Return the length of what a task reads of a row."""
    return 0 if isinstance(texts, str) else sum(map(len, texts))


def _texts_and_size(texts: Texts) -> tuple[list[Texts], int]:
    return [texts], characters_in(texts)


def _by_position(rows: Any) -> Any:
    """Return what gives the rows by position, if anything does. A pandas column's own indices are not positions."""
    indexed = getattr(rows, "iloc", rows)
    return indexed if hasattr(rows, "__len__") and hasattr(indexed, "__getitem__") else None


def _checked(rows: Iterable[PythonRow]) -> Iterable[PythonRow]:
    # Iterating over these gives characters, keys or column names, which would be labelled without complaint.
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
        raise UsageError(
            f"Give an iterable of rows, not a {type(rows).__name__}: wrap one row in a list, or pass a table's column. "
            "`label_table` takes a whole table."
        )
    return rows
