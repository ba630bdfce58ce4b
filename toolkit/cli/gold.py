"""The options that name checked rows and say how to read a gold column, for the commands that share them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from toolkit.cli.options import split_commas
from toolkit.errors import UsageError


def _split_names(given: list[str] | None) -> list[str] | None:
    if not given:
        return None
    if names := [name for entry in given for name in split_commas(entry)]:
        return names
    raise UsageError("--class-names holds no names. Write them as in --class-names negative,positive.")


ClassNames = Annotated[
    list[str] | None,
    Option(
        callback=_split_names,
        help="The labels of the gold values 0, 1 and so on, with commas between; or pairs, as in 1=bad,2=good.",
    ),
]


@dataclass(frozen=True)
class Examples:
    """The options for the rows that the adaptive method learns from."""

    examples: Annotated[
        list[Path] | None, Option(help="A file of checked rows to learn from. Repeat it for each, the newest last.")
    ] = None
    gold: Annotated[str | None, Option(help="The field that holds the examples' answers.  [default: label]")] = None
    class_names: ClassNames = None
