"""The options that several commands share. Each dataclass is a group of them: see `groups.py`."""

import csv
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit import Source


def _be_quiet(quiet: bool) -> bool:
    if quiet:
        logging.getLogger("toolkit").setLevel(logging.WARNING)
    return quiet


Corpora = Annotated[
    list[Path], Argument(help="Files, folders or patterns, or - for standard input.", show_default=False)
]
TextField = Annotated[
    str | None, Option(help="The field that holds the text.  [default: text, or the only text column]")
]
MinScore = Annotated[float | None, Option(min=0, max=1, help="Below this score the label is null.")]
Exact = Annotated[bool, Option("--exact", help="Use fp32 for every row.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
BundleOutput = Annotated[Path, Option("--output", "-o", help="The bundle's folder.")]
Quiet = Annotated[bool, Option("--quiet", "-q", callback=_be_quiet, help="Show only warnings and errors.")]


@dataclass(frozen=True)
class Hardware:
    """What to run a model on."""

    device: Annotated[str, Option(help="auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")] = "auto"
    threads: Annotated[int | None, Option(min=1, help="CPU workers.  [default: the allowed cores]")] = None


@dataclass(frozen=True)
class Reading:
    """How to read a corpus whose form is ambiguous."""

    format: Annotated[
        str | None, Option(help="jsonl, json, csv, tsv, parquet, xlsx or txt.  [default: by the extension]")
    ] = None
    encoding: Annotated[str | None, Option(help="Such as cp1252 or utf-16.  [default: utf-8]")] = None
    no_header: Annotated[
        bool, Option("--no-header", help="A table's first row is data. Its columns are column1, column2 and so on.")
    ] = False
    header_line: Annotated[
        int | None, Option(min=1, help="The number of the line that holds a table's header. Lines above are left out.")
    ] = None
    delimiter: Annotated[str | None, Option(help="What separates a table's cells: a character, or `tab`.")] = None
    quote: Annotated[
        str | None, Option(help="What a table's cells are quoted with: \" or ' or `none`, or `backslash` for \\\".")
    ] = None
    sheet: Annotated[str | None, Option(help="The workbook's sheet to read.")] = None
    rows_field: Annotated[
        str | None, Option(help="The field of a JSON object that lists the rows, such as data.items.")
    ] = None

    def source(self, paths: Path | list[Path]) -> "Source":
        """Open the files, folders or patterns in `paths` with these options."""
        from toolkit import Source

        return Source(paths, **vars(self))


def allowed_words(given: str | None) -> list[str] | None:
    """From a file with one a line, or from words with commas between."""
    from toolkit.storage import local_path
    from toolkit.task.files import read_words

    if given is None:
        return None
    return (
        split_commas(given)
        if "," in given and not given.startswith("@")
        else read_words(local_path(given.removeprefix("@")))
    )


def split_commas(text: str) -> list[str]:
    """Split an option's value at its commas. Double quotes work as in CSV, so a name in them may hold commas.

    Args:
        text: The value, such as `"arts, culture",sports`.

    Returns:
        The names without their outer spaces. Empty ones are left out.

    Raises:
        UsageError: If a quote is not closed, or text follows a closing quote.
    """
    # The csv module takes no line break outside quotes, and no space between a closing quote and its comma.
    line = re.sub(r'" +,', '",', " ".join(text.strip().splitlines()))
    try:
        names = next(csv.reader([line], skipinitialspace=True, strict=True))
    except csv.Error:
        raise UsageError(
            f"The quotes in {text!r} do not enclose whole names. Quote a name as in CSV, such as "
            '"arts, culture",sports, and double any quote inside it.'
        ) from None
    return [name.strip() for name in names if name.strip()]
