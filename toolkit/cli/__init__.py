"""The command line. Commands import the API only when they run, so that `--help` is quick."""

import logging
import os
import signal
import sys

import typer

from toolkit.cli import bench, diagnose, distill, evaluate, export, fill, label, sample, search, train
from toolkit.cli.groups import flattened
from toolkit.errors import ToolkitError

app = typer.Typer(
    help="Label large text corpora from label names or a few examples.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    label.label,
    fill.fill,
    export.export,
    train.train,
    search.search,
    distill.distill,
    sample.sample,
    evaluate.evaluate,
    diagnose.diagnose,
    bench.bench,
):
    app.command()(flattened(command))


def main() -> None:
    log = logging.getLogger("toolkit")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="toolkit")
    except ToolkitError as error:
        log.error("Error: %s", error)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        log.error("Error: %s%s. Put that right, and run the same command again.", place, error.strerror or error)
        sys.exit(1)
