"""The Typer application. Commands import the API only when they run, so that `--help` is quick."""

import typer

from toolkit.cli import bench, diagnose, discover, distill, evaluate, export, label, sample, search, train
from toolkit.cli.options import Command, Group, flattened

app = typer.Typer(
    cls=Group,
    help="Label large text corpora from label names or a few examples.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    label.label,
    label.fill,
    discover.discover,
    export.export,
    train.train,
    search.search,
    distill.distill,
    sample.sample,
    evaluate.evaluate,
    diagnose.diagnose,
    bench.bench,
):
    app.command(cls=Command)(flattened(command))
