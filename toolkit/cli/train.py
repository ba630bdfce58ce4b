"""`toolkit train`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from toolkit.cli import options, running
from toolkit.errors import UsageError

log = logging.getLogger(__name__)

Examples = Annotated[Path | None, Option("--examples", help="Labelled rows.")]
Dev = Annotated[Path | None, Option("--dev", help="Other labelled rows, to choose the best model by.")]
Gold = Annotated[str, Option("--gold", help="The field that holds an example's answer.")]
Shots = Annotated[int | None, Option("--shots", min=1, help="Draw this many of each class, and as many for dev.")]
Seed = Annotated[int, Option("--seed", min=0, max=2**32, help="Decides the draw and the training.")]
Preset = Annotated[str, Option("--preset", help="laptop, or paper for the published settings.")]
Steps = Annotated[int | None, Option("--steps", min=1, help="Updates.  [default: by the number of examples]")]


@options.reads_rows
def train(
    task: Annotated[Path | None, Argument(help="The task file.  [default: task.toml]")] = None,
    examples: Examples = None,
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")] = Path("bundle"),
    method: Annotated[str, Option(help="finetune, soft, pet, ipet or knowprompt.")] = "finetune",
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    gold: Gold = "label",
    text_field: options.TextField = None,
    dev: Dev = None,
    shots: Shots = None,
    total: Annotated[int | None, Option(min=1, help="Draw this many examples in all.")] = None,
    seed: Seed = 13,
    preset: Preset = "laptop",
    steps: Steps = None,
    batch_size: Annotated[int | None, Option(min=1, help="Examples in an update.")] = None,
    rate: Annotated[float | None, Option(help="The learning rate.")] = None,
    demonstrations: Annotated[bool, Option("--demonstrations", help="Show examples beside each row.")] = False,
    random_vectors: Annotated[
        int | None, Option(min=1, max=100, help="soft: this many random vectors, not the template's words.")
    ] = None,
    tune_model: Annotated[bool, Option("--tune-model", help="soft: tune the model's weights too.")] = False,
    unlabeled: Annotated[Path | None, Option(help="pet, ipet: the corpus to learn from.")] = None,
    unlabeled_rows: Annotated[int | None, Option(min=1, help="pet, ipet: how many of its rows to sample.")] = None,
    student: Annotated[str | None, Option(help="pet, ipet: the final classifier's base model.")] = None,
    repeats: Annotated[int | None, Option(min=1, help="pet, ipet: models for each template.")] = None,
    generations: Annotated[int | None, Option(min=1, max=8, help="ipet: generations, the first included.")] = None,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a trained bundle.")] = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Learn from a few examples, and write a bundle for `toolkit label`.

    Give a task file, or --labels as for `toolkit label`.
    """
    from toolkit.api.training import train_bundle
    from toolkit.task.files import task_from

    options.be_quiet(quiet)
    keys = running.task_keys(labels, label, model, template, multi_label, none_label)
    keys = {key: value for key, value in keys.items() if value}
    if keys and task:
        flag = next(iter(keys)).replace("_", "-")
        raise UsageError(f"{task} brings its own model, labels and template, so it cannot be combined with --{flag}.")
    if not keys.keys() & {"labels", "model"} and (keys or not (task or Path("task.toml").is_file())):
        raise UsageError("Say what to train: give a task file, or --labels.")
    chosen: dict[str, Any] = {"method": method, "preset": preset, "seed": seed, "gold": gold, "text_field": text_field}
    chosen |= {
        "dev": options.source(dev, reading),
        "shots": shots,
        "total": total,
        "steps": steps,
        "batch_size": batch_size,
        "rate": rate,
    }
    chosen |= {"demonstrations": demonstrations, "random_vectors": random_vectors, "tune_model": tune_model}
    chosen |= {
        "unlabeled": options.source(unlabeled, reading),
        "unlabeled_rows": unlabeled_rows,
        "student": student,
        "repeats": repeats,
    }
    chosen |= {"generations": generations, "device": device, "threads": threads, "overwrite": overwrite}
    source = task_from(keys) if keys else task or "task.toml"
    try:
        training = train_bundle(source, options.source(examples, reading), output, progress=not quiet, **chosen)
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command to go on from the last finished model.")
        raise Exit(130) from None
    log.info("%s", training)
