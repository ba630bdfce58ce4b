"""`toolkit distill`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from toolkit.cli import options

log = logging.getLogger(__name__)


def distill(
    corpus: options.Corpora,
    *,
    chosen: options.LabelTask,
    output: options.BundleOutput = Path("student"),
    rows: Annotated[int, Option(min=100, help="How many rows the teacher labels.")] = 8000,
    student: Annotated[
        str, Option(help="`linear`, or a small model to fine-tune, which needs the export extra.")
    ] = "linear",
    text_field: options.TextField = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a trained bundle.")] = False,
    hardware: options.Hardware,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Teach a very fast student on a model's own answers, and write it as a bundle.

    The student answers every row alone. Its agreement with the model is measured, and is no promise: for one, see
    `toolkit label --agreement`.
    """
    from toolkit import Labeler
    from toolkit.backends.export import check_replaceable

    source = reading.source(corpus)  # A wrong path should not wait for a model to download.
    check_replaceable(output, overwrite)
    result = chosen.load(Labeler, **vars(hardware)).distill(
        source, output, rows=rows, student=student, text_field=text_field, overwrite=overwrite, progress=not quiet
    )
    log.info("%s", result)
