"""`toolkit label` and `toolkit fill`: their options, and the way from a corpus to a finished file."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from toolkit.cli import gold, options, tasks
from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit.api.labeler import Runner
    from toolkit.api.multi_task import MultiTaskLabeler
    from toolkit.pipeline.job import LabelJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFlags(options.Hardware):
    exact: options.Exact = False
    min_score: options.MinScore = None
    ray: Annotated[str | None, Option(help="Run on the Ray cluster at this address; `local` starts one.")] = None


@dataclass(frozen=True)
class Files:
    corpus: options.Corpora
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file, a folder, or - for standard output.  [default: NAME.labeled.EXT]"),
    ] = None
    output_format: Annotated[
        str | None, Option(help="Such as parquet or jsonl.gz, for a folder.  [default: the input's]")
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished output.")] = False
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished run's rows, and start again.")] = False
    text_field: options.TextField = None
    limit: Annotated[
        int | None, Option(min=1, help="A trial: label a random sample of this many rows, as NAME.trial.EXT.")
    ] = None
    keep: Annotated[str | None, Option(help="Copy only these fields, with commas between.")] = None
    prefix: Annotated[str | None, Option(help="What the new fields' names begin with.  [default: pred]")] = None

    def job(self, reading: options.ReadFlags, **more: Any) -> "LabelJob":
        """Check the input and the output, so that a wrong path does not wait for a model to download."""
        from toolkit.pipeline.job import LabelJob

        settings = vars(self) | vars(reading) | more
        if self.prefix is None:
            del settings["prefix"]
        settings["keep"] = None if self.keep is None else options.split_commas(self.keep)
        return LabelJob(**settings)


def run_job(load: Callable[[], "Runner | MultiTaskLabeler"], job: "LabelJob", quiet: bool) -> None:
    """Load the model, run the job, and print its summary."""
    on_screen = str(job.output.path) == "-" and sys.stdout.isatty()
    try:
        summary = load().run_job(job, progress=not (quiet or on_screen))
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command %sto go on.", "without --restart " if job.restart else "")
        raise Exit(130) from None
    log.log(logging.WARNING if summary.has_errors else logging.INFO, "%s", summary)
    if summary.has_errors:
        raise Exit(3)


def label(
    *,
    chosen: tasks.LabelTasks,
    learning: gold.Examples,
    files: Files,
    scores: Annotated[
        int | None, Option(min=0, help="Keep only so many of each row's highest scores; 0 for none.  [default: all]")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            help="Write only the rows with this label, or with --min-score those where its score reaches that. "
            "Repeat it for any of several. With several tasks, TASK=LABEL says whose."
        ),
    ] = None,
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
    run: RunFlags,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Put a label on every row of a corpus.

    With no labels, model, task or bundle given, this uses ./bundle or else ./task.toml. The same command resumes an
    unfinished run. Exit status: 0 done, 1 failed, 2 wrong usage, 3 done but some rows have errors.
    """
    from toolkit.api.bundles import given_examples
    from toolkit.config import check_agreement
    from toolkit.storage import lies_in

    check_agreement(agreement, student, run.exact)  # This and the job are checked before a model is fetched.
    job = files.job(reading, scores=scores, only=only or None)
    if agreement:
        job.check_sampleable()
    sources = [reading.source(path, shares_options=True) for path in learning.examples or ()]
    for source in sources:
        if source.is_file and any(lies_in(file.path, job.output.path) for file in source.files):
            raise UsageError(f"The output would replace the examples in {source.name}. Choose another with -o.")
    checked = given_examples(sources or None, learning.gold, learning.class_names, files.text_field)
    settings = vars(run) | {"show_demonstrations": show_demonstrations, "agreement": agreement, "student": student}
    run_job(lambda: chosen.load(checked, files.prefix, **settings), job, quiet)


def fill(
    *,
    chosen: options.FillTask,
    top_k: Annotated[int, Option(min=1, max=100, help="Answers for each row.")] = 5,
    max_length: Annotated[int, Option(min=1, max=10, help="The most tokens in an answer.")] = 1,
    words: Annotated[
        str | None, Option(help="The only answers allowed: a file with one a line, or words with commas between.")
    ] = None,
    files: Files,
    run: RunFlags,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Fill a template's {label} with a masked LM's likeliest words.

    Output, resuming and exit status are those of `toolkit label`.
    """
    from toolkit import Filler

    settings = vars(run) | {"top_k": top_k, "max_length": max_length, "words": options.allowed_words(words)}
    run_job(lambda: chosen.load(Filler, **settings), files.job(reading), quiet)
