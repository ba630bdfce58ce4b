"""`toolkit discover`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from toolkit.cli import evaluating, options


def discover(
    corpus: options.Corpora,
    *,
    chosen: options.LabelTask,
    groups: Annotated[
        int | None, Option(min=1, max=1000, help="How many groups to find.  [default: as the rows suggest]")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, max=10_000, help="The size of the random sample.  [default: 2,048 to 8,192]")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the labels, and one for each group that has none, for --labels @FILE."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the label file.")] = False,
    text_field: options.TextField = None,
    hardware: options.Hardware,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Show a corpus's main groups, and those that no label fits.

    Each group has keywords, a share and typical rows. With labels, a task or a bundle, the groups that no label fits
    come first, and then the labels that are confused with each other. Without any, only --encoder applies.
    """
    from toolkit.api.discovery import DiscoveryJob
    from toolkit.api.labeler import Labeler

    job = DiscoveryJob(
        corpus=reading.source(corpus),
        groups=groups,
        limit=limit,
        output=output,
        overwrite=overwrite,
        text_field=text_field,
        progress=not quiet,
    )
    if chosen.is_given and chosen != options.LabelTask(encoder=chosen.encoder or None):
        found = job.with_labels(chosen.load(Labeler, **vars(hardware)).predictor)
    else:
        found = job.without_labels(chosen.encoder, **vars(hardware))
    evaluating.print_result(found, as_json)
