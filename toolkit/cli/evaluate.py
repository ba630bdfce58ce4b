"""`toolkit evaluate`, and what `toolkit diagnose` shares with it."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Exit, Option

from toolkit.cli import options, running
from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit.api import Diagnosis, Evaluation
    from toolkit.api.evaluation_models import Loaded

AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
Report = Annotated[Path | None, Option("--report", help="Also write a self-contained HTML page.")]
ReplaceReport = Annotated[bool, Option("--overwrite", help="Replace the report.")]
MaxLength = Annotated[int | None, Option(min=1, max=10, help="Filling: the most tokens in an answer.  [default: 1]")]
Words = Annotated[str | None, Option(help="Filling: the only answers allowed, in a file or with commas between.")]


def load(bundle: Path | None, task: Path | None, settings: dict[str, Any], run: dict[str, Any]) -> "Loaded":
    """A task with labels, or one to fill."""
    from toolkit.api.evaluation_models import Loaded

    return running.load(cast(Any, Loaded), bundle, task, settings, run | {"words": options.allowed_words(run["words"])})


def show(result: "Evaluation | Diagnosis", as_json: bool) -> None:
    text = json.dumps(result.to_dict()) if as_json else str(result)
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))  # A pipe on Windows is not UTF-8.
    if result.left_out.errors:
        raise Exit(3)


@options.reads_rows
def evaluate(
    corpus: options.Corpora,
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    gold: Annotated[str, Option(help="The field that holds the right answers.")] = "label",
    text_field: options.TextField = None,
    prefix: Annotated[str, Option(help="In a labelled file, what the predictions' fields begin with.")] = "pred",
    group_by: Annotated[str | None, Option(help="Add figures for each value of this field, and their mean.")] = None,
    ignore: Annotated[list[str] | None, Option(help="A null class, which the F1 averages leave out.")] = None,
    precision: Annotated[float, Option(min=0, max=1, help="Find the --min-score that reaches this.")] = 0.9,
    trained_on: Annotated[
        Path | None, Option(help="Leave out the rows that this bundle was trained on, or that this file holds.")
    ] = None,
    top_k: Annotated[int | None, Option(min=1, max=100, help="Filling: the largest k of P@k.  [default: 10]")] = None,
    max_length: MaxLength = None,
    words: Words = None,
    min_score: options.MinScore = None,
    exact: options.Exact = False,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    as_json: AsJson = False,
    report: Report = None,
    overwrite: ReplaceReport = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Compare a model's answers, or a labelled file's, with gold labels.

    With no labels, model, task or bundle given, this judges the file's own predictions, or where it has none ./bundle
    or ./task.toml. A file from `toolkit sample` gives estimates for the whole corpus.
    """
    from toolkit.api.evaluation import EvaluationJob

    options.be_quiet(quiet)
    judging: dict[str, Any] = {"gold": gold, "group_by": group_by, "ignore": ignore or (), "precision": precision}
    files: dict[str, Any] = {"prefix": prefix, "trained_on": trained_on, "report": report, "overwrite": overwrite}
    job = EvaluationJob(
        rows=options.source(corpus, reading), text_field=text_field, progress=not quiet, **files | judging
    )
    settings = running.task_keys(labels, label, model, template, multi_label, none_label)
    run = {"top_k": top_k, "max_length": max_length, "words": words, "min_score": min_score, "exact": exact}
    runner = None
    if bundle or task or any(settings.values()) or not job.is_labelled:
        runner = load(bundle, task, settings, run | {"device": device, "threads": threads}).runner
    elif given := [f"--{key.replace('_', '-')}" for key, value in run.items() if value]:
        raise UsageError(
            f"{given[0]} changes how a model runs, and {job.source} is labelled already. Leave it out, or give "
            "--task or --bundle. To see what a minimum score would give, use --precision."
        )
    show(job.run(runner), as_json)
