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
    run: running.Run,
    quiet: options.Quiet = False,
    reading: options.Reading,
) -> None:
    """Put a label on every row of a corpus.

    With no labels, model, task or bundle given, this uses ./bundle or else ./task.toml. The same command resumes an
    unfinished run. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some rows have errors.
    """
    from toolkit import Labeler

    settings = vars(run) | {"show_demonstrations": show_demonstrations}
    running.run_file(lambda: chosen.load(Labeler, **settings).label_file, files, reading, quiet)
