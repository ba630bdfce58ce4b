"""`toolkit label`."""

from typing import Annotated

from typer import Option

from toolkit.cli import options, running


@options.reads_rows
def label(
    corpus: options.Corpora,
    output: options.Output = None,
    output_format: options.OutputFormat = None,
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    text_field: options.TextField = None,
    limit: options.Limit = None,
    keep: options.Keep = None,
    prefix: options.Prefix = "pred",
    show_demonstrations: Annotated[
        bool, Option("--show-demonstrations", help="Add the examples that each row got.")
    ] = False,
    min_score: options.MinScore = None,
    exact: options.Exact = False,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    ray: options.Ray = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Put a label on every row of a corpus.

    With no labels, model, task or bundle given, this uses ./bundle or else ./task.toml. The same command resumes an
    unfinished run. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some rows have errors.
    """
    from toolkit.api import Labeler

    settings = running.task_keys(labels, label, model, template, multi_label, none_label)
    run = {"device": device, "threads": threads, "exact": exact, "min_score": min_score, "ray": ray}
    run["show_demonstrations"] = show_demonstrations
    running.run_file(
        lambda: running.load(Labeler, bundle, task, settings, run).label_file,
        *(corpus, output, quiet, keep),
        text_field=text_field,
        limit=limit,
        prefix=prefix,
        overwrite=overwrite,
        output_format=output_format,
        **reading,
    )
