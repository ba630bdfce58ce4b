"""Several tasks in one run, and the yes-or-no tasks of `--ask`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

from toolkit.api import bundles
from toolkit.api.labeler import FileOptions, Labeler, LabelOptions, with_keywords
from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.inputs import Reading
from toolkit.corpus.source import StrPath
from toolkit.errors import UsageError
from toolkit.pipeline.job import Corpus, LabelJob
from toolkit.pipeline.run import label_corpus, own_text_fields
from toolkit.pipeline.summary import MultiTaskSummary
from toolkit.reporting import shows_progress
from toolkit.scoring.entailment import is_nli_model
from toolkit.storage import as_path
from toolkit.task.questions import yes_or_no_task
from toolkit.task.spec import Task


class MultiTaskLabeler:
    """Answers several tasks for each row, in one pass over a corpus. Make one with `from_tasks`.

    Each model is loaded once, and tasks on one sentence encoder share each row's pass through it. A task's columns are
    those that its own run gives.

    Attributes:
        labelers: Each task's `Labeler`, by the name that its new fields begin with.

    Example:
        >>> labeler = MultiTaskLabeler.from_tasks(["intent.toml"], ask={"refund": "The customer asks for a refund."})
        >>> print(labeler.label_file("corpus.jsonl"))
    """

    @with_keywords(RunConfig)
    def __init__(self, tasks: Mapping[str, ModelAssets], **options: Unpack[LabelOptions]) -> None:
        if not tasks:
            raise UsageError("There is no task. Give task files, bundles, or statements to ask.")
        engines: dict[Any, Any] = {}
        has_demonstrations = any(assets.pool for assets in tasks.values())
        self.labelers: dict[str, Labeler] = {}
        for name, assets in tasks.items():
            own_options = options.copy()
            if has_demonstrations and assets.pool is None:
                own_options["show_demonstrations"] = False
            self.labelers[name] = Labeler(assets._replace(engines=engines), **own_options)

    @classmethod
    @with_keywords(RunConfig)
    def from_tasks(
        cls,
        tasks: Iterable[StrPath] | Mapping[str, Task | StrPath] = (),
        *,
        ask: Mapping[str, str] | None = None,
        model: StrPath | None = None,
        **options: Unpack[LabelOptions],
    ) -> Self:
        """Load several tasks.

        Args:
            tasks: Task files and bundles, each named after its file or folder. Or a mapping from names to those, or to
                `Task` objects.
            ask: Statements or questions about a row, by name. Each gives a column of True and False.
            model: The NLI model that judges them. By default, one that suits the rows' languages.

        Raises:
            ToolkitError: Two tasks have one name, or a model cannot be loaded or does not suit its task.
        """
        if isinstance(tasks, str | Path | Task):
            raise UsageError("Give the tasks as a list of paths, or as a dictionary by their names.")
        if model is not None and not ask:
            raise UsageError("`model` judges the statements of `ask`. Give those, or name the model in each task.")
        named = list(tasks.items()) if isinstance(tasks, Mapping) else [(name_of(path), path) for path in tasks]
        check_names([*(name for name, _ in named), *(ask or ())])
        loaded = {name: _load(task, options.get("device", "auto")) for name, task in named}
        return cls(loaded | load_statements(ask or {}, model), **options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(self.labelers)}>"

    @with_keywords(LabelJob, Reading)
    def label_file(
        self,
        corpus: Corpus,
        output: StrPath | None = None,
        *,
        progress: bool | None = None,
        **options: Unpack[FileOptions],
    ) -> MultiTaskSummary:
        """Label a corpus from file to file, resuming an unfinished run.

        The arguments are those of `Labeler.label_file`, but for `prefix`: each task's name is its prefix.
        """
        if "prefix" in options:
            raise UsageError("Each task's name is its prefix. Give the tasks other names in place of `prefix`.")
        return self.run_job(LabelJob(corpus, output, **options), shows_progress(progress))

    def label_table[Table](
        self, table: Table, *, text_field: str | None = None, scores: int | None = None, progress: bool | None = None
    ) -> Table:
        """Return a table with each task's columns. The tasks run in turn, each as `Labeler.label_table` does."""
        text_fields = own_text_fields([labeler.task for labeler in self.labelers.values()], text_field)
        for (name, labeler), own_field in zip(self.labelers.items(), text_fields, strict=True):
            table = labeler.label_table(table, text_field=own_field, prefix=name, scores=scores, progress=progress)
        return table

    def run_job(self, job: LabelJob, progress: bool = False) -> MultiTaskSummary:
        """Answer every row of a job's corpus, as `label_file` does."""
        predictors = {name: labeler.predictor for name, labeler in self.labelers.items()}
        trainer = next(iter(self.labelers.values())).trainer
        return MultiTaskSummary(label_corpus(predictors, job, progress, trainer))


def name_of(path: StrPath) -> str:
    """Return a task file's name without its extension, or a bundle's name."""
    place = as_path(path)
    return (place if place.name not in ("", "..") else place.resolve()).name.removesuffix(".toml")


def check_names(names: list[str]) -> None:
    """Raise UsageError unless these names give each task columns of its own, whatever their letter case."""
    for name, count in Counter(name.casefold() for name in names).items():
        if not name.strip():
            raise UsageError("A task's name is empty. Give it a word, which its new fields will begin with.")
        if count > 1:
            raise UsageError(f"Two tasks are named {name!r}, so both would write {name}_label. Rename one.")


def load_statements(statements: Mapping[str, str], model: StrPath | None) -> dict[str, ModelAssets]:
    """Load a yes-or-no task for each statement or question, by its name.

    Raises:
        ToolkitError: A statement is empty, or the model is no NLI model.
    """
    loaded = {}
    for name, statement in statements.items():
        if not statement.strip():
            raise UsageError(f"There is nothing to ask for {name!r}. Give a statement or a question about a row.")
        assets = bundles.load_task(yes_or_no_task(statement, str(model or "")))
        if not is_nli_model(assets.export):
            raise UsageError(f"--ask needs an NLI model, and {model} is none. Name one with --model, or leave it out.")
        loaded[name] = assets._replace(is_yes_or_no=True)
    return loaded


def _load(task: Task | StrPath, device: str) -> ModelAssets:
    if not isinstance(task, Task) and as_path(task).is_dir():
        return bundles.load_bundle(as_path(task))
    return bundles.load_task(task, device)
