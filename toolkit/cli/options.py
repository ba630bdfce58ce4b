"""The options that several commands share."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Corpus = Annotated[Path, Argument(help="A file, folder or pattern, or - for standard input.", show_default=False)]
Corpora = Annotated[
    list[Path], Argument(help="Files, folders or patterns, or - for standard input.", show_default=False)
]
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
TextField = Annotated[
    str | None, Option("--text-field", help="The field that holds the text.  [default: text, or the only text column]")
]
DeviceName = Annotated[str, Option("--device", help="auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")]
Threads = Annotated[int | None, Option("--threads", min=1, help="CPU workers.  [default: the allowed cores]")]
MinScore = Annotated[float | None, Option("--min-score", min=0, max=1, help="Below this score the label is null.")]
Output = Annotated[
    Path | None,
    Option("--output", "-o", help="A file, a folder, or - for standard output.  [default: NAME.labeled.EXT]"),
]
OutputFormat = Annotated[
    str | None, Option("--output-format", help="Such as parquet or jsonl.gz, for a folder.  [default: the input's]")
]
Ray = Annotated[str | None, Option("--ray", help="Run on the Ray cluster at this address; `local` starts one.")]
Limit = Annotated[int | None, Option("--limit", min=1, help="Take only a random sample of this many rows.")]
Keep = Annotated[str | None, Option("--keep", help="Copy only these fields, with commas between.")]
Prefix = Annotated[str, Option("--prefix", help="What the new fields' names begin with.")]
Exact = Annotated[bool, Option("--exact", help="Use fp32 for every row.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished or a different output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]

Reading = dict[str, Any]  # keywords for `Source`; see `reads_rows`
_READING = {
    "format": "jsonl, json, csv, tsv, parquet, xlsx or txt.  [default: by the extension]",
    "encoding": "Such as cp1252 or utf-16.  [default: utf-8]",
    "no_header": "A table's first row is data. Its columns are column1, column2 and so on.",
    "delimiter": "What separates a table's cells: a character, or `tab`.",
    "quote": "What a table's cells are quoted with: \" or ' or `none`.",
    "sheet": "The workbook's sheet to read.",
}


def reads_rows(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that say how to read a file. It gets them in its keyword `reading`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(reading={name: given.pop(name) for name in _READING}, **given)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "reading"]
    for name, text in _READING.items():
        kind, default = (bool, False) if name == "no_header" else (str | None, None)
        option: Any = Annotated[kind, Option(f"--{name.replace('_', '-')}", help=text)]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=option))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def source(paths: Path | list[Path] | None, reading: Reading) -> Any:
    from toolkit.corpus.source import Source

    return paths and Source(paths, **reading)


def allowed_words(given: str | None) -> list[str] | None:
    """From a file with one a line, or from words with commas between."""
    from toolkit.task.files import read_words

    if given is None:
        return None
    return (
        split_commas(given) if "," in given and not given.startswith("@") else read_words(Path(given.removeprefix("@")))
    )


def split_commas(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def be_quiet(quiet: bool) -> None:
    if quiet:
        logging.getLogger("toolkit").setLevel(logging.WARNING)
