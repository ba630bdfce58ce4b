"""Teach a plain classifier to give a teacher's scores: PET's last stage, and a transformer as a student."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from toolkit.backends.export import Export
from toolkit.distillation.models import StudentTask
from toolkit.distillation.targets import plain_task, rearranged, soft_targets, student_classes
from toolkit.reporting import Progress
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array
from toolkit.train import hardware, loop
from toolkit.train.job import TrainedModel, load_network
from toolkit.train.learner import Learner
from toolkit.train.options import Options
from toolkit_export import cache

TEMPERATURE = 2.0


def load_student(task: Task, names: Sequence[str], name: str, folder: Path, device: torch.device, seed: int) -> Learner:
    """Load the checkpoint in `folder`, with a new head for a teacher that has this task and these logit names."""
    torch.manual_seed(seed)
    network = load_network(name, folder, device, classes=student_classes(task, names), multi_label=task.multi_label)
    return Learner(network, plain_task(task, name, network.manifest.max_tokens))


def distill(
    task: Task, student: Learner, rows: Sequence[Values], logits: Array, options: Options, show_progress: bool
) -> TrainedModel:
    """Train a student on a teacher's soft labels.

    Args:
        task: The teacher's task.
        student: What `load_student` gave.
        rows: The fields that the teacher's task reads.
        logits: The teacher's logits for them: [rows, labels].
        options: The preset and the seed.
        show_progress: Whether to draw a progress bar.
    """
    rows = rearranged(rows, task, student.task)
    (recipe,) = options.recipes("distill", len(rows), student.network.width)
    loss = student.loss_towards(rows, soft_targets(task, logits, TEMPERATURE), TEMPERATURE)
    with Progress(recipe.steps * recipe.batch, 0, show_progress) as progress:
        loop.fit(student.network, recipe, loss, len(rows), options.seed, progress.advance)
    return TrainedModel(student.network, student.task, recipe.steps)


def train_transformer_student(
    name: str,
    checkpoint: Path,
    device: str,
    threads: int | None,
    student_task: StudentTask,
    rows: Sequence[Values],
    logits: Array,
    folder: Path,
) -> Export:
    """Tune a small model on a teacher's logits, and export it.

    Args:
        name: What messages call the model.
        checkpoint: Its folder.
        device: Where to train.
        threads: The CPU's threads.
        student_task: What it learns.
        rows: The fields that the teacher's task reads.
        logits: The teacher's logits for them: [rows, labels].
        folder: An empty folder for the export.

    Raises:
        ToolkitError: The model cannot be trained or exported.
    """
    options = Options()
    processor = hardware.torch_device(device)
    with tempfile.TemporaryDirectory() as tuned:
        with hardware.session(processor, threads, options.seed):
            names = student_task.classes[: logits.shape[1]]
            student = load_student(student_task.task, names, name, checkpoint, processor, options.seed)
            distill(student_task.task, student, rows, logits, options, False).network.save(Path(tuned))
        cache.run_exporter(name, Path(tuned), folder, False)
    return Export.open(folder)
