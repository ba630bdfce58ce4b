"""`toolkit search`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from toolkit.cli import options, train

log = logging.getLogger(__name__)


@options.reads_rows
def search(
    target: Annotated[str, Argument(help="verbalizer (the label words) or template.", show_default=False)],
    examples: Annotated[Path, Option(help="Labelled rows.", show_default=False)],
    task: Annotated[Path, Argument(help="The task file to start from.")] = Path("task.toml"),
    output: Annotated[Path, Option("--output", "-o", help="The task file to write.")] = Path("better.toml"),
    gold: train.Gold = "label",
    text_field: options.TextField = None,
    dev: train.Dev = None,
    shots: train.Shots = None,
    seed: train.Seed = 13,
    preset: train.Preset = "laptop",
    candidates: Annotated[int | None, Option(min=1, help="Prompts to rank.  [default: 12]")] = None,
    no_rerank: Annotated[bool, Option("--no-rerank", help="Rank by zero-shot scores, with no fine-tuning.")] = False,
    steps: train.Steps = None,
    beam: Annotated[int | None, Option(min=1, help="The beam's width.")] = None,
    top_k: Annotated[int, Option(min=1, help="verbalizer: words to consider for each class.")] = 100,
    generator: Annotated[str, Option(help="template: the T5 model that writes them.")] = "google-t5/t5-base",
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output.")] = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Find better label words or a better template for a masked LM, from a few examples.

    Prints the candidates from best to worst, and writes the best as a task file.
    """
    from toolkit.api.search import search_prompts

    options.be_quiet(quiet)
    chosen: dict[str, Any] = {"target": target, "task": task, "output": output}
    chosen |= {"examples": options.source(examples, reading), "dev": options.source(dev, reading)}
    chosen |= {"gold": gold, "text_field": text_field, "shots": shots, "seed": seed, "preset": preset, "steps": steps}
    chosen |= {"candidates": candidates, "rerank": not no_rerank, "beam": beam, "top_k": top_k, "generator": generator}
    print(search_prompts(**chosen, device=device, threads=threads, overwrite=overwrite, progress=not quiet))
    log.info("Wrote %s. Train with it: toolkit train %s --examples %s", output, output, examples)
