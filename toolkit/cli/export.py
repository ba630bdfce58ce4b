"""`toolkit export`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import toolkit
from toolkit.cli import options

log = logging.getLogger(__name__)


def export(
    task: Annotated[Path, Argument(help="The task file.")] = Path("task.toml"),
    output: options.BundleOutput = Path("bundle"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a trained or an unreadable bundle.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a task and its model as a self-contained bundle.

    Labelling with a bundle needs no torch and no network.
    """
    folder = toolkit.export(task, output, overwrite=overwrite)
    log.info("Wrote %s. Use it with: toolkit label CORPUS --bundle %s", folder, folder)
