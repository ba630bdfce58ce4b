"""`toolkit search`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolkit.cli import options, train

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Searching:
    target: Annotated[str, Argument(help="verbalizer (the label words) or template.", show_default=False)]
    task: Annotated[Path, Argument(help="The task file to start from.")] = Path("task.toml")
    candidates: Annotated[int | None, Option(min=1, help="Prompts to rank.  [default: 12]")] = None
    beam: Annotated[int | None, Option(min=1, help="The beam's width.")] = None
    top_k: Annotated[int, Option(min=1, help="verbalizer: words to consider for each class.")] = 100
    generator: Annotated[str, Option(help="template: the T5 model that writes them.")] = "google-t5/t5-base"


def search(
    *,
    examples: Annotated[Path, Option(help="Labelled rows.", show_default=False)],
    output: Annotated[Path, Option("--output", "-o", help="The task file to write.")] = Path("better.toml"),
    learning: train.Learning,
    searching: Searching,
    no_rerank: Annotated[bool, Option("--no-rerank", help="Rank by zero-shot scores, with no fine-tuning.")] = False,
    hardware: options.Hardware,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output.")] = False,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Find better label words or a better template for a masked LM, from a few examples.

    Prints the candidates from best to worst, and writes the best as a task file.
    """
    from toolkit import search_prompts

    settings = train.with_sources({"examples": examples} | vars(learning) | vars(searching) | vars(hardware), reading)
    print(search_prompts(output=output, rerank=not no_rerank, overwrite=overwrite, progress=not quiet, **settings))
    log.info("Wrote %s. Train with it: toolkit train %s --examples %s", output, output, examples)
