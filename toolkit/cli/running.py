"""What `label` and `fill` share: their options, and the way from a corpus to a finished file."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from toolkit.cli import options

if TYPE_CHECKING:
    from toolkit.api.labeler import Runner
    from toolkit.pipeline.run import LabelJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run(options.Hardware):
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
    prefix: Annotated[str, Option(help="What the new fields' names begin with.")] = "pred"

    def job(self, reading: options.Reading) -> "LabelJob":
        """Check the input and the output, so that a wrong path does not wait for a model to download."""
        from toolkit.pipeline.run import LabelJob

        settings = vars(self) | vars(reading)
        settings["keep"] = None if self.keep is None else options.split_commas(self.keep)
        return LabelJob(**settings)


def run_job(load: Callable[[], "Runner"], job: "LabelJob", quiet: bool) -> None:
    """Load the model, run the job, and print its summary."""
    on_screen = str(job.output.path) == "-" and sys.stdout.isatty()
    try:
        summary = load().run_job(job, progress=not (quiet or on_screen))
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command %sto go on.", "without --restart " if job.restart else "")
        raise Exit(130) from None
    log.log(logging.WARNING if summary.tally.errors else logging.INFO, "%s", summary)
    if summary.tally.errors:
        raise Exit(3)
