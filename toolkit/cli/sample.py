"""`toolkit sample`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import toolkit
from toolkit.cli import options

log = logging.getLogger(__name__)


def sample(
    labelled: Annotated[
        list[Path], Argument(help="The files that `toolkit label` or `fill` wrote, or a trial's.", show_default=False)
    ],
    rows: Annotated[int, Option("--rows", "-n", min=1, help="How many to draw.")] = 200,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file such as check.xlsx.  [default: NAME.sample.jsonl, or NAME.roundN.jsonl]"),
    ] = None,
    purpose: Annotated[
        Literal["measuring", "learning"],
        Option("--for", help="A random sample for `evaluate`, or the rows that teach `label --examples` most."),
    ] = "measuring",
    for_label: Annotated[
        str | None,
        Option(help="Draw by this label's score, for `evaluate --for-label`. It is spelled as for `label --only`."),
    ] = None,
    recall: Annotated[float | None, Option(help="With --for-label: the recall to assure.  [default: 0.95]")] = None,
    after: Annotated[
        list[Path] | None,
        Option(help="With --for-label: a filled check file that this one adds to. Repeat it for each."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Another seed draws other rows.")] = 0,
    gold: Annotated[str, Option(help="The empty field to add, for the right labels.")] = "label",
    prefix: Annotated[str, Option(help="What the predictions' fields begin with.")] = "pred",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output, and any labels typed into it.")] = False,
    quiet: options.Quiet = False,
    *,
    reading: options.ReadFlags,
) -> None:
    """Draw rows for a person to check, across the predicted classes.

    Fill in the labels, and `toolkit evaluate` estimates the whole corpus's accuracy and class shares from them. Rows
    that were chosen for learning go to `toolkit label --examples` instead.
    """
    from toolkit.task.answers import NONE_OF_THESE

    drawn = toolkit.sample(
        reading.source(labelled),
        rows,
        output,
        purpose=purpose,
        seed=seed,
        gold=gold,
        prefix=prefix,
        overwrite=overwrite,
        progress=not quiet,
        for_label=for_label,
        recall=recall,
        after=after or (),
    )
    log.info("%s", drawn)
    if drawn.already_labelled:
        log.warning(
            "%s of the rows have a value in %r already. It is kept, and counts as checked. For an empty field, name "
            "another with --gold.",
            f"{drawn.already_labelled:,}",
            gold,
        )
    gold_option = [] if gold == "label" else ["--gold", gold]
    if purpose == "learning":
        log.info(
            "Chose %s rows, the most useful first. Fill in %r: where no label fits, write %s. Then label again with "
            "any earlier examples, and add: %s",
            f"{drawn.rows:,}",
            gold,
            NONE_OF_THESE,
            shlex.join(["--examples", str(drawn.output), *gold_option, "--overwrite"]),
        )
        return
    command = ["toolkit", "evaluate", *map(str, after or ()), str(drawn.output), *gold_option]
    if drawn.for_label is not None:
        command += ["--for-label", drawn.for_label]
    if recall is not None:
        command += ["--recall", str(recall)]
    if drawn.prefix != "pred":
        command += ["--prefix", drawn.prefix]
    log.info(
        "Drew %s rows. Fill in %r from the top and skip no row: where %s, write %s. Then run: %s",
        f"{drawn.rows:,}",
        gold,
        "no label fits" if drawn.for_label is None else f"it is not {drawn.for_label!r}",
        NONE_OF_THESE if drawn.for_label is None else f"its label or just {NONE_OF_THESE}",
        shlex.join(command),
    )
