"""`toolkit fill`."""

from typing import Annotated

from typer import Option

from toolkit.cli import loading, options, running


def fill(
    *,
    chosen: loading.FillTask,
    top_k: Annotated[int, Option(min=1, max=100, help="Answers for each row.")] = 5,
    max_length: Annotated[int, Option(min=1, max=10, help="The most tokens in an answer.")] = 1,
    words: Annotated[
        str | None, Option(help="The only answers allowed: a file with one a line, or words with commas between.")
    ] = None,
    files: running.Files,
    run: running.Run,
    quiet: options.Quiet = False,
    reading: options.Reading,
) -> None:
    """Fill a template's {label} with a masked LM's likeliest words.

    Output, resuming and exit status are those of `toolkit label`.
    """
    from toolkit import Filler

    settings = vars(run) | {"top_k": top_k, "max_length": max_length, "words": options.allowed_words(words)}
    running.run_job(lambda: chosen.load(Filler, **settings), files.job(reading), quiet)
