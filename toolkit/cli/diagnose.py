"""`toolkit diagnose`."""

from typing import Annotated

from typer import Option

from toolkit.cli import evaluate, options, running


@options.reads_rows
def diagnose(
    corpus: options.Corpora,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    vary: Annotated[str, Option(help="The factors, with commas between.")] = "template,position,words,form,classes",
    try_template: Annotated[list[str] | None, Option(help="A template of your own to try too. Repeat it.")] = None,
    try_words: Annotated[
        list[str] | None, Option(help="One word for each label, in order, with commas between. Repeat it.")
    ] = None,
    limit: Annotated[int, Option(min=1, help="The size of the random sample that every variant answers.")] = 200,
    gold: Annotated[str | None, Option(help="The field with the right answers.  [default: label, if there]")] = None,
    text_field: options.TextField = None,
    max_length: evaluate.MaxLength = None,
    words: evaluate.Words = None,
    exact: options.Exact = False,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    as_json: evaluate.AsJson = False,
    report: evaluate.Report = None,
    overwrite: evaluate.ReplaceReport = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Measure how much the wording decides.

    Varies the template, its position, the label words, their form and the number of classes, one at a time. Reports
    flips, class shares and the content-free bias, and with gold labels the spread of accuracy.
    """
    from toolkit.api.evaluation import DiagnosisJob

    options.be_quiet(quiet)
    job = DiagnosisJob(
        rows=options.source(corpus, reading),
        gold=gold,
        text_field=text_field,
        limit=limit,
        vary=options.split_commas(vary),
        try_templates=try_template or (),
        try_words=[options.split_commas(own) for own in try_words or ()],
        report=report,
        overwrite=overwrite,
        progress=not quiet,
    )
    settings = running.task_keys(labels, label, model, template, multi_label, none_label)
    run = {"max_length": max_length, "words": words, "exact": exact, "device": device, "threads": threads}
    evaluate.show(job.run(evaluate.load(bundle, task, settings, run)), as_json)
