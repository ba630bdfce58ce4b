"""The options that several commands share."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Corpus = Annotated[Path, Argument(help="A JSON Lines file, or - for standard input.", show_default=False)]
BundleFolder = Annotated[Path | None, Option("--bundle", help="A folder made by `toolkit export`.")]
TaskFile = Annotated[Path | None, Option("--task", help="A task file. Its model is exported once, then cached.")]
Labels = Annotated[
    list[str] | None, Option("--labels", help="Label names with commas between, or @FILE with one name a line.")
]
Label = Annotated[list[str] | None, Option("--label", help="One label name, commas and all. Repeat it for each.")]
ModelName = Annotated[
    str | None, Option("--model", help="A Hugging Face model or a folder. Without labels, a tuned classifier.")
]
Template = Annotated[
    list[str] | None, Option("--template", help="The prompt, such as '{text}{sep}It is about {label}.'")
]
MultiLabel = Annotated[bool, Option("--multi-label", help="Give every label that applies.")]
NoneLabel = Annotated[str | None, Option("--none-label", help="The name to give where no label applies.")]
TextField = Annotated[str | None, Option("--text-field", help="The field that holds the text.  [default: text]")]
DeviceName = Annotated[str, Option("--device", help="auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")]
Threads = Annotated[int | None, Option("--threads", min=1, help="CPU workers.  [default: the allowed cores]")]
MinScore = Annotated[float | None, Option("--min-score", min=0, max=1, help="Below this score the label is null.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="A file, or - for standard output.  [default: NAME.labeled.EXT]")
]
Limit = Annotated[int | None, Option("--limit", min=1, help="Take only a random sample of this many rows.")]
Keep = Annotated[str | None, Option("--keep", help="Copy only these fields, with commas between.")]
Prefix = Annotated[str, Option("--prefix", help="What the new fields' names begin with.")]
Exact = Annotated[bool, Option("--exact", help="Use fp32 for every row.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished or a different output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]


def split_commas(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def be_quiet(quiet: bool) -> None:
    if quiet:
        logging.getLogger("toolkit").setLevel(logging.WARNING)
