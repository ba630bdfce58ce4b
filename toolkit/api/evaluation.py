"""Sample, evaluate and diagnose."""

from collections.abc import Sequence
from itertools import count
from typing import Any, TypedDict, Unpack

from toolkit.api.bundles import StrPath
from toolkit.api.evaluation_jobs import DiagnosisJob, EvaluationJob
from toolkit.api.evaluation_models import EvaluatedModel
from toolkit.api.examples import Rows
from toolkit.api.labeler import Runner, RunOptions
from toolkit.corpus.inputs import FileName
from toolkit.corpus.source import Source
from toolkit.errors import UsageError
from toolkit.evaluation.diagnosis import Diagnosis
from toolkit.evaluation.results import Evaluation
from toolkit.evaluation.sampling import Purpose, Sample, write_sample
from toolkit.storage import as_path, default_output
from toolkit.task.answers import ClassNames
from toolkit.task.spec import Task


def sample(
    labelled: StrPath | Source,
    n: int = 200,
    output: StrPath | None = None,
    *,
    purpose: Purpose = "measuring",
    seed: int = 0,
    gold: str = "label",
    prefix: str = "pred",
    overwrite: bool = False,
    progress: bool = False,
) -> Sample:
    """Draw rows of a labelled file for a person to check.

    Args:
        labelled: A file or a folder that `label` or `fill` wrote, of a whole corpus or of a trial.
        n: How many rows to draw.
        output: The check file, in any format. By default it lies beside the input: NAME.sample.jsonl, or for learning
            the first of NAME.round1.jsonl, NAME.round2.jsonl and so on that does not exist.
        purpose: `measuring` draws a random sample, for `evaluate`. `learning` chooses the rows that teach most, for
            a labeler's `examples`.
        seed: Decides which rows are drawn.
        gold: The empty field to add, for the right labels.
        prefix: What the predictions' fields begin with.
        overwrite: Whether to replace an existing output.
        progress: Whether to show a progress bar for a large file.

    Returns:
        The output's path, and how many rows were drawn of each predicted class.

    Raises:
        ToolkitError: The input has no predictions or is a sample already, or the output exists.

    Example:
        >>> sample("corpus.labeled.jsonl", 100, "check.xlsx").rows
        100
    """
    source = labelled if isinstance(labelled, Source) else Source(labelled)
    path = source.root or source.files[0].path
    stem = FileName.of(path).stem
    if output is not None:
        target = as_path(output)
    elif purpose == "learning":
        rounds = (default_output(path, f"{stem}.round{number}.jsonl") for number in count(1))
        target = next(file for file in rounds if not file.exists())
    else:
        target = default_output(path, f"{stem}.sample.jsonl")
    return write_sample(
        source, target, n, purpose=purpose, seed=seed, gold=gold, prefix=prefix, overwrite=overwrite, progress=progress
    )


class _SharedOptions(TypedDict, total=False):
    text_field: str | None
    class_names: ClassNames | None
    report: StrPath | None
    overwrite: bool
    progress: bool


class EvaluateOptions(_SharedOptions, total=False):
    """The keywords of `evaluate`."""

    gold: str
    prefix: str
    group_by: str | None
    ignore: Sequence[str]
    precision: float
    trained_on: StrPath | None


class DiagnoseOptions(_SharedOptions, RunOptions, total=False):
    """The keywords of `diagnose`."""

    gold: str | None
    limit: int
    vary: Sequence[str]
    try_templates: Sequence[str]
    try_words: Sequence[Sequence[str]]
    max_length: int
    words: Sequence[str] | None


def evaluate(
    rows: Rows, model: Runner | Task | StrPath | None = None, **options: Unpack[EvaluateOptions]
) -> Evaluation:
    """Compare a model's answers, or those that rows hold, with gold labels.

    Args:
        rows: A path, or an iterable of mappings.
        model: A Labeler, a Filler, a task, a task file or a bundle. Without one, the rows must be labelled already.
        **options: The keywords below.

    Keyword Args:
        gold: The field with the right answers. By default, `label`.
        class_names: The labels of the gold values 0, 1 and so on, or a mapping from gold values to labels.
        text_field: The field with the text.
        prefix: What the fields of stored predictions begin with. By default, `pred`.
        group_by: A field whose values each get figures too.
        ignore: The classes that the F1 averages leave out.
        precision: The precision that the suggested minimum score should reach. By default, 0.9.
        trained_on: A trained bundle or a file of examples, whose rows are left out.
        report: An HTML page to write.
        overwrite: Whether to replace an existing report.
        progress: Whether to show a progress bar while a model runs.

    Returns:
        The figures, with their 95% intervals.

    Raises:
        ToolkitError: A gold label cannot be read, or no row is left to evaluate.

    Example:
        >>> evaluate([{"label": "sports", "pred_label": "sports"}]).accuracy
        1.0
    """
    job = EvaluationJob(rows=rows, **options)
    if model is None and not job.is_labelled:
        raise UsageError(f"No row of {job.source} has '{job.prefix}_label'. Give a model, or rows that are labelled.")
    return job.run(None if model is None else EvaluatedModel.of(model))


def diagnose(rows: Rows, task: Task | StrPath, **options: Unpack[DiagnoseOptions]) -> Diagnosis:
    """Measure how much the wording of a task decides its answers.

    Args:
        rows: A path, or an iterable of texts or mappings.
        task: A task, a task file or a bundle's folder.
        **options: The keywords below, and those of a Labeler that say how the model runs.

    Keyword Args:
        limit: The size of the random sample that every variant answers. By default, 200.
        vary: The factors to vary, out of template, position, words, form and classes.
        try_templates: Further templates to try.
        try_words: Further label words to try, each entry with one word for each label.
        gold: The field with the right answers. By default `label`, if that holds the task's labels.
        class_names: As for `evaluate`, like `text_field`, `report`, `overwrite` and `progress`.
        max_length: For filling, the most tokens in an answer.
        words: For filling, the only answers allowed.

    Returns:
        Each variant's flips and class shares, and with gold labels its accuracy.

    Raises:
        ToolkitError: The task has no wording to vary, or no row can be scored.

    Example:
        >>> diagnosis = diagnose("corpus.jsonl", "task.toml", try_words=[["bad", "good"]])
        >>> print(diagnosis.factors["words"].flips)
    """
    if isinstance(task, Runner):
        raise UsageError("Give a Task, a task file or a bundle's folder, such as `labeler.task`.")
    job_options: dict[str, Any] = dict(options)
    model_keys = (*RunOptions.__annotations__, "max_length", "words")
    model_options = {key: job_options.pop(key) for key in model_keys if key in job_options}
    return DiagnosisJob(rows=rows, **job_options).run(EvaluatedModel.of(task, **model_options))
