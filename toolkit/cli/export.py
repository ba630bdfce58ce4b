"""`toolkit export`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import toolkit
from toolkit.cli import gold, options

log = logging.getLogger(__name__)


def export(
    task: Annotated[Path, Argument(help="The task file, or a trained bundle whose graphs are to be rebuilt.")] = Path(
        "task.toml"
    ),
    output: Annotated[
        Path | None, Option("--output", "-o", help="The bundle's folder.  [default: bundle, or the trained bundle]")
    ] = None,
    corpus: Annotated[
        str | None, Option(help="A corpus that the adaptive method learns from, once and for all.")
    ] = None,
    *,
    learning: gold.Examples,
    text_field: options.TextField = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an unreadable bundle, or a trained one and its weights.")
    ] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a task and its model as a self-contained bundle.

    Labelling with a bundle needs no torch and no network. Given a trained bundle, this exports its tuned weights again.
    """
    folder = toolkit.export(
        task,
        output,
        corpus=corpus,
        examples=learning.examples or None,
        gold=learning.gold,
        class_names=learning.class_names,
        text_field=text_field,
        overwrite=overwrite,
    )
    log.info("Wrote %s. Use it with: toolkit label CORPUS --bundle %s", folder, folder)
