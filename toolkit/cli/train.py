"""`toolkit train`, and the options that `toolkit search` shares with it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from toolkit.cli import options
from toolkit.cli.gold import ClassNames
from toolkit.errors import UsageError, flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learning:
    gold: Annotated[str, Option(help="The field that holds an example's answer.")] = "label"
    class_names: ClassNames = None
    text_field: options.TextField = None
    dev: Annotated[Path | None, Option(help="Other labelled rows, to choose the best model by.")] = None
    shots: Annotated[int | None, Option(min=1, help="Draw this many of each class, and as many for dev.")] = None
    seed: Annotated[int, Option(min=0, max=2**32, help="Decides the draw and the training.")] = 13
    preset: Annotated[str, Option(help="laptop, or paper for the published settings.")] = "laptop"
    steps: Annotated[int | None, Option(min=1, help="Updates.  [default: by the number of examples]")] = None


@dataclass(frozen=True)
class Tuning:
    total: Annotated[int | None, Option(min=1, help="Draw this many examples in all.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="Examples in an update.")] = None
    rate: Annotated[float | None, Option(help="The learning rate.")] = None
    demonstrations: Annotated[bool, Option("--demonstrations", help="Show examples beside each row.")] = False
    random_vectors: Annotated[
        int | None, Option(min=1, max=100, help="soft: this many random vectors, not the template's words.")
    ] = None
    tune_model: Annotated[bool, Option("--tune-model", help="soft: tune the model's weights too.")] = False
    unlabeled: Annotated[Path | None, Option(help="A corpus to learn from too.")] = None
    unlabeled_rows: Annotated[int | None, Option(min=1, help="How many of its rows to sample.")] = None
    student: Annotated[str | None, Option(help="pet, ipet: the final classifier's base model.")] = None
    repeats: Annotated[int | None, Option(min=1, help="pet, ipet: models for each template.")] = None
    generations: Annotated[int | None, Option(min=1, max=8, help="ipet: generations, the first included.")] = None


def with_sources(settings: dict[str, Any], reading: options.ReadFlags) -> dict[str, Any]:
    """The same settings, with the files of rows among them opened. Each reading option must apply to one of those."""
    from toolkit.corpus.inputs import check_options_apply

    names = [name for name in ("examples", "dev", "unlabeled") if settings.get(name)]
    sources = {name: reading.source(settings[name], shares_options=True) for name in names}
    check_options_apply([file for source in sources.values() for file in source.files])
    return settings | sources


def train(
    task: Annotated[Path | None, Argument(help="The task file.  [default: task.toml]")] = None,
    *,
    examples: Annotated[Path | None, Option(help="Labelled rows.")] = None,
    output: options.BundleOutput = Path("bundle"),
    method: Annotated[
        str, Option(help="auto, adaptive, contrastive, finetune, soft, pet, ipet, knowprompt or linear.")
    ] = "auto",
    given: options.TaskKeys,
    learning: Learning,
    tuning: Tuning,
    hardware: options.Hardware,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a trained bundle.")] = False,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Learn from examples, and write a bundle for `toolkit label`.

    The labels are those of a task file, of --labels, or else of the examples. With no model named, a head is fitted to
    a sentence encoder's vectors (--method adaptive), and the encoder is tuned too (--method contrastive) if held-out
    examples show that it helps. A named --model is tuned. --method linear takes a file of any size, and gives the
    fastest bundle.
    """
    from toolkit import train_bundle
    from toolkit.task.spec import task_from
    from toolkit.train.options import ENCODER_METHODS

    if (keys := given.keys()) and task:
        raise options.conflict(task, flag(next(iter(keys))))
    finds_labels = method in (*ENCODER_METHODS, "linear")
    has_task = keys.keys() & {"labels", "model"} if keys else task or Path("task.toml").is_file()
    if not has_task and not finds_labels:
        raise UsageError(f"Say what --method {method} is to train: give a task file or --labels.")
    source = task_from(keys) if keys else task
    settings = with_sources({"examples": examples} | vars(learning) | vars(tuning) | vars(hardware), reading)
    try:
        training = train_bundle(
            source, output=output, method=method, overwrite=overwrite, progress=not quiet, **settings
        )
    except KeyboardInterrupt:
        remedy = "go on from the last finished model" if method in ("pet", "ipet") else "try again"
        log.error("Interrupted. Run the same command to %s.", remedy)
        raise Exit(130) from None
    log.info("%s", training)
