"""`toolkit evaluate`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from toolkit.cli import evaluating, options
from toolkit.cli.gold import ClassNames
from toolkit.errors import UsageError, flag


def evaluate(
    corpus: options.Corpora,
    *,
    chosen: options.LabelTask,
    gold: Annotated[str, Option(help="The field that holds the right answers.")] = "label",
    class_names: ClassNames = None,
    text_field: options.TextField = None,
    prefix: Annotated[str, Option(help="In a labelled file, what the predictions' fields begin with.")] = "pred",
    group_by: Annotated[str | None, Option(help="Add figures for each value of this field, and their mean.")] = None,
    ignore: Annotated[list[str] | None, Option(help="A null class, which the F1 averages leave out.")] = None,
    precision: Annotated[
        float | None, Option(min=0, max=1, help="Find the --min-score that reaches this.  [default: 0.9]")
    ] = None,
    for_label: Annotated[
        str | None, Option(help="Find the --min-score that assures this label's recall, for `label --only`.")
    ] = None,
    recall: Annotated[float | None, Option(help="With --for-label: the recall to assure.  [default: 0.95]")] = None,
    trained_on: Annotated[
        Path | None, Option(help="Leave out the rows that this bundle was trained on, or that this file holds.")
    ] = None,
    top_k: Annotated[int | None, Option(min=1, max=100, help="Filling: the largest k of P@k.  [default: 10]")] = None,
    answering: evaluating.Answering,
    min_score: options.MinScore = None,
    hardware: options.Hardware,
    as_json: options.AsJson = False,
    reporting: evaluating.Reporting,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Compare a model's answers, or a labelled file's, with gold labels.

    With no labels, model, task or bundle given, this evaluates the file's predictions, or where it has none ./bundle
    or ./task.toml. A file from `toolkit sample` gives estimates for the whole corpus.
    """
    from toolkit.api.evaluation_jobs import EvaluationJob

    job = EvaluationJob(
        rows=reading.source(corpus),
        gold=gold,
        class_names=class_names,
        text_field=text_field,
        prefix=prefix,
        group_by=group_by,
        ignore=ignore or (),
        precision=precision,
        trained_on=trained_on,
        for_label=for_label,
        recall=recall,
        progress=not quiet,
        **vars(reporting),
    )
    if for_label is not None and min_score is not None:
        raise UsageError("--for-label finds the minimum score, so it does not go with --min-score. Leave that out.")
    run: dict[str, Any] = {"top_k": top_k, "min_score": min_score} | vars(answering)
    if not chosen.is_given and not job.is_labelled and job.stored_prefixes:
        raise UsageError(
            f"{job.source} has no field '{prefix}_label'. To evaluate the predictions that it has, add --prefix "
            f"{shlex.quote(job.stored_prefixes[0])}. To run a model, give --task or --bundle."
        )
    model = None
    if chosen.is_given or not job.is_labelled:
        model = evaluating.load(chosen, **run, **vars(hardware))
    elif given := [key for key, value in run.items() if value is not None and value is not False]:
        raise UsageError(
            f"{flag(given[0])} changes how a model runs, and {job.source} is labelled already. Leave it out, "
            "or give --task or --bundle. To see what a minimum score would give, use --precision."
        )
    evaluating.show(job.run(model), as_json)
