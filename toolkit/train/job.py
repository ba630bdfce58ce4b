"""What every training method is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec import structs

from toolkit.backends.export import ModelConfig
from toolkit.errors import ToolkitError
from toolkit.reporting import Progress
from toolkit.scoring.pool import ExamplePool
from toolkit.task.spec import Task
from toolkit.train.data import TrainingData
from toolkit.train.network import Network
from toolkit.train.options import Options
from toolkit_export.checkpoint import load_checkpoint


@dataclass(frozen=True)
class TrainingJob:
    """A task, its model and its examples, with the options of one training run."""

    task: Task
    network: Network
    data: TrainingData
    options: Options
    pool: ExamplePool | None
    show_progress: bool
    model_key: str  # a digest of the model's files
    student: Path  # the checkpoint that distillation starts from
    scratch: Path

    def progress(self, rows: float) -> Progress:
        """Return a progress bar for this many rows."""
        return Progress(round(rows), 0, self.show_progress)


@dataclass(frozen=True)
class TrainedModel:
    """A trained network, and the task that it should be run with."""

    network: Network
    task: Task
    steps: int
    dev_score: float | None = None
    offsets: list[float] | None = None


def load_network(name: str, folder: Path, device: torch.device, **head: object) -> Network:
    """Load a checkpoint for training.

    Args:
        name: What messages call the model.
        folder: The checkpoint.
        device: Where to train.
        **head: The `classes` and `multi_label` of a new classification head, if one is wanted; or `encoder`, to take
            the model as a sentence encoder.

    Raises:
        ToolkitError: The checkpoint cannot be loaded, or is a causal model.
    """
    try:
        checkpoint = load_checkpoint(folder, **head)  # type: ignore[arg-type]
    except ToolkitError as error:
        raise ToolkitError(f"Cannot train {name}: {error}") from None
    if checkpoint.head == "causal-lm":
        raise ToolkitError(
            f"{name} is a causal model, and training takes a masked LM, an NLI model or a classifier. Choose one such "
            "as FacebookAI/roberta-base, or show this model the examples as [demonstrations]."
        )
    return Network(checkpoint, device)


def as_trained(task: Task, model_config: ModelConfig, options: Options) -> Task:
    """Return the task as a tuned model should run it: uncalibrated, and with label words decoded as in training."""
    if not task.labels:
        return task
    task = structs.replace(task, calibration=task.calibration or "none")
    keeps_decoding = {"decoding", "masks"} & set(task.given) or task.has_row_words or options.published
    if model_config.head == "masked-lm" and (task.multi_label or task.none_label or not keeps_decoding):
        return structs.replace(task, decoding="one-pass", masks="longest")
    return task
