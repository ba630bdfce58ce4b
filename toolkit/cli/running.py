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
    from toolkit import Summary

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
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished or a different output.")] = False
    text_field: options.TextField = None
    limit: Annotated[int | None, Option(min=1, help="Take only a random sample of this many rows.")] = None
    keep: Annotated[str | None, Option(help="Copy only these fields, with commas between.")] = None
    prefix: Annotated[str, Option(help="What the new fields' names begin with.")] = "pred"


def run_file(
    prepare: Callable[[], Callable[..., "Summary"]], files: Files, reading: options.Reading, quiet: bool
) -> None:
    """`prepare` loads the model, and gives its method for files."""
    from toolkit.api.runner import label_job

    job = vars(files) | vars(reading)
    job["keep"] = None if files.keep is None else options.split_commas(files.keep)
    target = label_job(**job).output.path  # A wrong path should not wait for a model to download.
    on_screen = str(target) == "-" and sys.stdout.isatty()
    try:
        summary = prepare()(**job, progress=not (quiet or on_screen))
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command to go on.")
        raise Exit(130) from None
    log.log(logging.WARNING if summary.tally.errors else logging.INFO, "%s", summary)
    if summary.tally.errors:
        raise Exit(3)
