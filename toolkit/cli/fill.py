"""`toolkit fill`."""

from typing import Annotated

from typer import Option

from toolkit.cli import options, running


@options.reads_rows
def fill(
    corpus: options.Corpora,
    output: options.Output = None,
    output_format: options.OutputFormat = None,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    model: Annotated[str | None, Option(help="A masked LM: a Hugging Face model or a folder.")] = None,
    template: Annotated[str | None, Option(help="The prompt, such as '{subject} was born in {label}.'")] = None,
    top_k: Annotated[int, Option(min=1, max=100, help="Answers for each row.")] = 5,
    max_length: Annotated[int, Option(min=1, max=10, help="The most tokens in an answer.")] = 1,
    words: Annotated[
        str | None, Option(help="The only answers allowed: a file with one a line, or words with commas between.")
    ] = None,
    text_field: options.TextField = None,
    limit: options.Limit = None,
    keep: options.Keep = None,
    prefix: options.Prefix = "pred",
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
    """Fill a template's {label} with a masked LM's likeliest words.

    Output, resuming and exit status are those of `toolkit label`.
    """
    from toolkit.api import Filler

    own = {"top_k": top_k, "max_length": max_length, "words": options.allowed_words(words)}
    run = {"device": device, "threads": threads, "exact": exact, "min_score": min_score, "ray": ray}
    running.run_file(
        lambda: running.load(Filler, bundle, task, {"model": model, "template": template}, own | run).fill_file,
        *(corpus, output, quiet, keep),
        text_field=text_field,
        limit=limit,
        prefix=prefix,
        overwrite=overwrite,
        output_format=output_format,
        **reading,
    )
