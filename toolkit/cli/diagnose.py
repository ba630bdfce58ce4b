"""`toolkit diagnose`."""

from typing import Annotated

from typer import Option

from toolkit.cli import evaluating, options
from toolkit.cli.gold import ClassNames


def diagnose(
    corpus: options.Corpora,
    *,
    chosen: options.LabelTask,
    vary: Annotated[str, Option(help="The factors, with commas between.")] = "template,position,words,form,classes",
    try_template: Annotated[list[str] | None, Option(help="A template of your own to try too. Repeat it.")] = None,
    try_words: Annotated[
        list[str] | None, Option(help="One word for each label, in order, with commas between. Repeat it.")
    ] = None,
    limit: Annotated[int, Option(min=1, help="The size of the random sample that every variant answers.")] = 200,
    gold: Annotated[str | None, Option(help="The field with the right answers.  [default: label, if there]")] = None,
    class_names: ClassNames = None,
    text_field: options.TextField = None,
    answering: evaluating.Answering,
    hardware: options.Hardware,
    as_json: options.AsJson = False,
    reporting: evaluating.Reporting,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Measure how much the wording decides.

    Varies the template, its position, the label words, their form and the number of classes, one at a time. Reports
    flips, class shares and the content-free bias, and with gold labels the spread of accuracy.
    """
    from toolkit.api.evaluation_jobs import DiagnosisJob

    job = DiagnosisJob(
        rows=reading.source(corpus),
        gold=gold,
        class_names=class_names,
        text_field=text_field,
        limit=limit,
        vary=options.split_commas(vary),
        try_templates=try_template or (),
        try_words=[options.split_commas(words) for words in try_words or ()],
        progress=not quiet,
        **vars(reporting),
    )
    evaluating.show(job.run(evaluating.load(chosen, **vars(answering), **vars(hardware))), as_json)
