"""Sample, evaluate and diagnose."""

from collections.abc import Sequence
from itertools import count
from typing import Any, TypedDict, Unpack, cast, overload

from toolkit.api.bundles import StrPath
from toolkit.api.evaluation_jobs import DiagnosisJob, EvaluationJob
from toolkit.api.evaluation_models import EvaluatedModel
from toolkit.api.examples import Rows, Table, opened
from toolkit.api.labeler import Runner, RunOptions, with_keywords
from toolkit.config import RunConfig
from toolkit.corpus.inputs import FileName
from toolkit.corpus.source import Source
from toolkit.corpus.writing import check_output
from toolkit.errors import UsageError
from toolkit.evaluation.diagnosis import Diagnosis
from toolkit.evaluation.recall_results import RecallEvaluation
from toolkit.evaluation.results import Evaluation
from toolkit.evaluation.sampling import Purpose, Sample, write_sample
from toolkit.evaluation.score_strata import check_recall
from toolkit.reporting import shows_progress
from toolkit.scoring.fill import FillOptions
from toolkit.storage import as_path, default_output
from toolkit.task.answers import ClassNames
from toolkit.task.spec import Task


def sample(
    labelled: StrPath | Source | Table,
    n: int = 200,
    output: StrPath | None = None,
    *,
    purpose: Purpose = "measuring",
    seed: int = 0,
    gold: str = "label",
    prefix: str = "pred",
    overwrite: bool = False,
    progress: bool | None = None,
    for_label: str | None = None,
    recall: float | None = None,
    after: StrPath | Sequence[StrPath] = (),
) -> Sample:
    """Draw rows of a labelled file for a person to check.

    For measuring, each predicted class is a stratum: for multi-label the best label, and for regression the whole file.
    Half the rows go to the strata evenly and half by size, and classes that would get less than one row share a
    stratum. Rows with errors, and rows that the model was trained on, are not drawn. A value that a row already has in
    `gold` is kept, and counts as checked.

    The added fields must be kept. By `sample_stratum`, `sample_stratum_rows` and `sample_corpus_rows`, `evaluate`
    weights each row. By `sample_order` it knows which rows were skipped, and by `sample_row` a row in two files counts
    once. `sample_for` marks rows for learning, which `evaluate` and `diagnose` refuse. There may be up to 2,000 of
    those, the most useful first, and no text is taken twice.

    A spreadsheet begins with the text, the field to fill in, and `pred_likely`, which has the three best labels and
    their scores. Its user may sort the rows, move the columns, change the headings' letter case, and save with any
    separator, with decimal commas, thousands separators or percentages. Times become text, and in CSV a cell that a
    spreadsheet would run as a formula gets a `'` before it.

    Args:
        labelled: A file or a folder that `label` or `fill` wrote, of a whole corpus or of a trial. Or a table
            from `label_table`, whose default output is named as if it were a file called `table`.
        n: How many rows to draw.
        output: The check file, in any format. By default it lies beside the input: NAME.sample.jsonl, or for learning
            the first of NAME.round1.jsonl, NAME.round2.jsonl and so on that does not exist.
        purpose: `measuring` draws a random sample, for `evaluate`. `learning` chooses the rows that teach most, for
            a labeler's `examples`.
        seed: Decides which rows are drawn.
        gold: The empty field to add, for the right labels.
        prefix: What the predictions' fields begin with.
        overwrite: Whether to replace an existing output.
        progress: Whether to show a progress bar for a large file. By default, in a terminal or a notebook.
        for_label: Draws by this label's score, for `evaluate` with the same `for_label`.
        recall: With `for_label`, the recall that the sample should help to assure. By default, 0.95.
        after: With `for_label`, the check files that are filled in already. Their rows are not drawn again, and the
            new ones go where they leave the most doubt. The default output is then NAME.sample2.jsonl and so on.

    Returns:
        The output's path, and how many rows were drawn of each predicted class.

    Raises:
        ToolkitError: The input has no predictions or is a sample already, or the output exists.

    Example:
        >>> sample("corpus.labeled.jsonl", 100, "check.xlsx").rows
        100
    """
    source = opened(labelled)
    if not isinstance(source, Source):
        source = Source(cast(StrPath, labelled))
    path = source.root or source.files[0].path
    stem = FileName.of(path).stem
    if output is not None:
        target = as_path(output)
    elif purpose == "learning":
        rounds = (default_output(path, f"{stem}.round{number}.jsonl") for number in count(1))
        target = next(file for file in rounds if not file.exists())
    elif after:
        sheets = (default_output(path, f"{stem}.sample{number}.jsonl") for number in count(2))
        target = next(file for file in sheets if not file.exists())
    else:
        target = default_output(path, f"{stem}.sample.jsonl")
    wanted_recall = check_recall(for_label, recall)
    earlier = None
    if after:
        if for_label is None:
            raise UsageError("--after adds to a sample for one label. Name it with --for-label.")
        checked = Source(after)
        check_output(target, checked, overwrite, "-o")
        job = EvaluationJob(rows=checked, gold=gold, prefix=prefix, for_label=for_label, recall=recall)
        earlier = job.earlier_sheets()
    return write_sample(
        source,
        target,
        n,
        purpose=purpose,
        seed=seed,
        gold=gold,
        prefix=prefix,
        overwrite=overwrite,
        progress=shows_progress(progress),
        for_label=None if for_label is None else str(for_label),
        recall=wanted_recall,
        earlier=earlier,
    )


class _SharedOptions(TypedDict, total=False):
    text_field: str | None
    class_names: ClassNames | None
    report: StrPath | None
    overwrite: bool
    progress: bool | None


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


@overload
def evaluate(
    rows: Rows, model: Runner | Task | StrPath | None = None, **options: Unpack[EvaluateOptions]
) -> Evaluation: ...


@overload
def evaluate(
    rows: Rows,
    model: Runner | Task | StrPath | None = None,
    *,
    for_label: str,
    recall: float | None = None,
    **options: Unpack[EvaluateOptions],
) -> RecallEvaluation: ...


@with_keywords(EvaluationJob)
def evaluate(
    rows: Rows,
    model: Runner | Task | StrPath | None = None,
    *,
    for_label: str | None = None,
    recall: float | None = None,
    **options: Unpack[EvaluateOptions],
) -> Evaluation | RecallEvaluation:
    r"""Compare a model's answers, or those that rows hold, with gold labels.

    Rows with an empty gold field, rows with errors, and rows that the model was trained on are left out and counted.
    Training, diagnosis and examples read a gold column as this does, and an unknown label stops them before any model
    runs.

        Lost Luggage         The label `lost_luggage`, since letter case, spaces and underscores do not count.
        7, 7.0 or 7,0        The label `7` or `007` if there is one, and else a class number.
        TRUE, WAHR, VRAI     The label `true`, `yes` or `1`, or a task's only label, and else class 1.
                             `yes` and `no` also stand for the labels `true` and `false`.
        (none of these), []  No label fits. Only a null label or the task's none label is then right.
        a, b or a; b or a|b  Several labels. So is a list, or its text in JSON, Python, numpy, R, Spark or PostgreSQL.
                             For filling, a list gives all the right answers.
        [1, 0, 1]            Classes 0 and 2, where there is an entry for each class.
        2,5                  For regression, 2.5.
        nan, NA, NULL, #N/A  Not labelled, like `<NA>`, `\N` and an empty cell, unless a label has that name.

    Class numbers get their names from `class_names`, or else from a Parquet file's `ClassLabel` (where -1 is a row
    without a label), or else from a tuned classifier's own order. The order of a task's labels is never taken for
    theirs.

    Args:
        rows: A path, a table, or an iterable of mappings.
        model: A Labeler, a Filler, a task, a task file or a bundle. Without one, the rows must be labelled already.
        for_label: Finds the minimum score that assures this label's recall, in place of the usual figures. For
            several check files, give `rows` as `Source([first, second])`.
        recall: With `for_label`, the recall to assure. By default, 0.95.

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
        progress: Whether to show a progress bar while a model runs. By default, in a terminal or a notebook.

    Returns:
        The figures, with their 95% intervals. With `for_label`, a `RecallEvaluation`, which has `min_score`.

    Raises:
        ToolkitError: A gold label cannot be read, or no row is left to evaluate.

    Example:
        >>> evaluate([{"label": "sports", "pred_label": "sports"}]).accuracy
        1.0
    """
    job = EvaluationJob(rows=rows, for_label=for_label, recall=recall, **options)
    if model is None and not job.is_labelled:
        remedy = "Give a model, or rows that are labelled."
        if job.stored_prefixes:
            remedy = f"Give a model, or a `prefix`: {' or '.join(job.stored_prefixes)}."
        raise UsageError(f"No row of {job.source} has '{job.prefix}_label'. {remedy}")
    return job.run(None if model is None else EvaluatedModel.of(model))


@with_keywords(DiagnosisJob, RunConfig, FillOptions)
def diagnose(rows: Rows, task: Task | StrPath, **options: Unpack[DiagnoseOptions]) -> Diagnosis:
    """Measure how much the wording of a task decides its answers.

    A random sample is answered under about 20 variants, each of which changes one factor and costs a pass over the
    sample. A factor that does not apply is skipped, with the reason.

        template  Six English paraphrases, and each template of a list alone. Pairs, words from the row and filling get
                  changes of punctuation and quotes.
        position  Each template with the text on the other side, for a masked LM and a single text.
        words     Each of a label's words alone, the labels' names, and synonyms from a list of 36 common labels.
        form      Letter case, a leading space, singular or plural, and adjective, noun, verb or adverb.
        classes   Fewer classes, and one or three more. Two sentiments become three and five levels.

    A row flips if its answer differs from the task's own, or for position from the unmoved template's. A number flips
    if it moves by over a tenth of the range. Without `exact`, a few flips in a thousand can come from the fast tier.
    "content-free" gives the labels' probabilities for an empty text before calibration, and "above chance" is 0 for
    guessing and 100% for no mistakes. In JSON, each variant has its whole `task`. A bundle's frozen head is kept, so
    the variants then change only what the NLI model reads.

    Args:
        rows: A path, a table, or an iterable of texts or mappings.
        task: A task, a task file or a bundle's folder.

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
