"""`toolkit label`."""

from typing import Annotated

from typer import Option

from toolkit.cli import loading, options, running


def label(
    *,
    chosen: loading.LabelTask,
    files: running.Files,
    show_demonstrations: Annotated[
        bool, Option("--show-demonstrations", help="Add the examples that each row got.")
    ] = False,
    agreement: Annotated[
        float | None,
        Option(help="Let a student take the easy rows. At least this share of labels, such as 0.98, equal fp32's."),
    ] = None,
    student: Annotated[
        str | None, Option(help="With --agreement: `linear`, or a small model to try too.  [default: by the work]")
    ] = None,
    run: running.Run,
    quiet: options.Quiet = False,
    reading: options.Reading,
) -> None:
    """Put a label on every row of a corpus.

    With no labels, model, task or bundle given, this uses ./bundle or else ./task.toml. The same command resumes an
    unfinished run. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some rows have errors.
    """
    from toolkit.api.labeler import Labeler
    from toolkit.config import check_agreement

    check_agreement(agreement, student, run.exact)  # This and the job are checked before a model is fetched.
    job = files.job(reading)
    if agreement:
        job.check_sampleable()
    settings = vars(run) | {"show_demonstrations": show_demonstrations, "agreement": agreement, "student": student}
    running.run_job(lambda: chosen.load(Labeler, **settings), job, quiet)
