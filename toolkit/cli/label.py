"""`toolkit label`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from toolkit.cli import options

log = logging.getLogger(__name__)


def label(
    corpus: options.Corpus,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A file, or - for standard output.  [default: NAME.labeled.EXT]")
    ] = None,
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    text_field: options.TextField = None,
    limit: Annotated[int | None, Option(min=1, help="Label only a random sample of this many rows.")] = None,
    keep: Annotated[str | None, Option(help="Copy only these fields, with commas between.")] = None,
    prefix: Annotated[str, Option(help="What the new fields' names begin with.")] = "pred",
    min_score: options.MinScore = None,
    exact: Annotated[bool, Option("--exact", help="Use fp32 for every row.")] = False,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished or a different output.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Put a label on every row of a corpus.

    With no labels, model, task or bundle given, this uses ./bundle or else ./task.toml. The same command resumes an
    unfinished run. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some rows have errors.
    """
    from toolkit.api.labeler import label_job

    options.be_quiet(quiet)
    job: dict[str, Any] = {
        "text_field": text_field,
        "limit": limit,
        "keep": None if keep is None else options.split_commas(keep),
        "prefix": prefix,
        "overwrite": overwrite,
    }
    label_job(corpus, output, **job)  # A wrong path should not wait for a model to download.
    settings = {"model": model, "template": template, "multi_label": multi_label, "none_label": none_label}
    try:
        labeler = options.open_labeler(
            bundle, task, labels, label, settings, device=device, threads=threads, exact=exact, min_score=min_score
        )
        summary = labeler.label_file(corpus, output, progress=not quiet, **job)
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command to go on.")
        raise Exit(130) from None
    log.log(logging.WARNING if summary.tally.errors else logging.INFO, "%s", summary)
    if summary.tally.errors:
        raise Exit(3)
