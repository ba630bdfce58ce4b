"""`toolkit export`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolkit.cli import options

log = logging.getLogger(__name__)


def export(
    task: Annotated[Path, Argument(help="The task file.")] = Path("task.toml"),
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")] = Path("bundle"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a trained or an unreadable bundle.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a task and its model as a self-contained bundle.

    Labelling with a bundle needs no torch and no network.
    """
    from toolkit import api

    options.be_quiet(quiet)
    folder = api.export(task, output, overwrite=overwrite)
    log.info("Wrote %s. Use it with: toolkit label CORPUS --bundle %s", folder, folder)
