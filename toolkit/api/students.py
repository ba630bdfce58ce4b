"""Students for the API: choosing how a transformer is trained, and distilling a student into a bundle."""

import importlib.util
import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.bundles import StrPath
from toolkit.backends.export import LEARNED, LINEAR, Export, check_replaceable, write_bundle
from toolkit.backends.replay import replaying
from toolkit.config import ModelAssets
from toolkit.distillation.models import StudentTask, StudentTrainer
from toolkit.distillation.standalone import distill_standalone
from toolkit.errors import UsageError
from toolkit.pipeline.predictor import Predictor
from toolkit.reporting import Printed, Progress, format_summary
from toolkit.scoring.certificate import Share, by_class, worst_classes
from toolkit.scoring.decisions import Regression
from toolkit.scoring.learned import Learned
from toolkit.scoring.tier_fitting import sample_size
from toolkit.storage import as_path, digest, write_record
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array

DEFAULT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
_FEWEST_ROWS = 100
_POOL_FACTOR = 4  # Each row that the teacher answers is chosen from this many.


def _locate(name: str, offline: bool) -> Path:
    from toolkit_export import cache, source

    cache.require_libraries(f"A student such as {name}", ", or use --student linear")
    return source.locate(name, offline)


def student_trainer(
    student: str | None, device: str, threads: int | None, offline: bool = False
) -> StudentTrainer | None:
    """Choose how a transformer student is trained.

    Args:
        student: "linear", a model's name, or None for the default model wherever torch is installed.
        device: Where to train.
        threads: The CPU's threads.
        offline: Whether the default model must be in the cache already.

    Returns:
        The trainer, or None if there is only the linear student.

    Raises:
        ToolkitError: The named model cannot be found, or the libraries for training are missing.
    """
    if student == LINEAR or not (student or importlib.util.find_spec("torch")):
        return None
    name = student or DEFAULT_STUDENT
    named_checkpoint = _locate(student, offline=False) if student else None  # A wrong name fails at once.

    def train(student_task: StudentTask, rows: Sequence[Values], logits: Array, folder: Path) -> Export:
        checkpoint = named_checkpoint or _locate(name, offline)
        from toolkit.train.distill import train_transformer_student

        return train_transformer_student(name, checkpoint, device, threads, student_task, rows, logits, folder)

    return StudentTrainer(name, bool(student), train)


@dataclass(frozen=True)
class Distillation(Printed):
    """What `distill` made. The figures compare the student with its teacher, on rows that it did not learn from.

    Attributes:
        bundle: The student's bundle.
        student: "linear", or the name of the model that was tuned.
        taught: The number of rows that the student learned from.
        agreement: The share of rows with the teacher's answer, or None for a regression.
        classes: The same share, for each of the teacher's labels.
        difference: The share of rows with another answer. For a regression, the mean error as a share of the range.
    """

    bundle: Path
    student: str
    taught: int
    agreement: Share | None
    classes: dict[str, Share]
    difference: float

    def __str__(self) -> str:
        return format_summary(
            {
                "bundle": str(self.bundle),
                "student": f"{self.student}, taught on {self.taught:,} rows",
                "agreement": str(self.agreement or f"a mean difference of {self.difference:.2%} of the range"),
                "by label": worst_classes(self.classes),
            }
        )


def distill(
    predictor: Predictor,
    corpus: reading.Rows,
    output: StrPath,
    rows: int,
    trainer: StudentTrainer | None,
    text_field: str | None,
    overwrite: bool,
    progress: bool,
) -> Distillation:
    """Train a student on a teacher's answers, and write it as a bundle. An interrupted run keeps those answers.

    Args:
        predictor: The teacher.
        corpus: The rows to choose from.
        output: The bundle's folder.
        rows: How many rows the teacher answers.
        trainer: Trains a transformer. Without one, the student is linear.
        text_field: The field that holds the text, if it has to be named.
        overwrite: Whether an earlier bundle may be replaced.
        progress: Whether to draw a progress bar.

    Raises:
        ToolkitError: There are too few rows, or the output cannot be written.
    """
    if rows < _FEWEST_ROWS:
        raise UsageError(f"--rows is {rows}. A student needs at least {_FEWEST_ROWS}, and better some thousands.")
    folder = as_path(output)
    check_replaceable(folder, overwrite)
    pool = reading.unlabelled(reading.opened(corpus) or [], predictor.assets.task, text_field, _POOL_FACTOR * rows)
    random.Random(0).shuffle(pool)  # A stream's first rows may be sorted.
    predictor = predictor.for_sample(pool)
    student_task = predictor.student_task()
    decision = predictor.method.decision
    job_digest = digest([predictor.identity, predictor.device.kind, pool])
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        for name in ("export", "training"):
            Path(scratch, name).mkdir()
        backend = stack.enter_context(predictor.running()).backend
        teacher = predictor.on(stack.enter_context(replaying(backend, job_digest)))
        with Progress(min(rows, len(pool)), 0, progress) as bar:
            sampled = max(min(rows, sample_size(predictor.method)), predictor.method.scorer.sample_rows)
            sample, has_more = teacher.take_sample(pool[:sampled], lambda texts: sum(map(len, texts)))
            cascade = teacher.cascade(teacher.fit(sample, has_more, advance=bar.advance))
            model = distill_standalone(cascade, student_task, pool, rows, trainer, Path(scratch, "export"), bar.advance)
        agrees = model.differences == 0
        result = Distillation(
            bundle=folder,
            student=trainer.model if trainer else LINEAR,
            taught=model.training_rows,
            agreement=None if isinstance(decision, Regression) else Share.of(agrees),
            classes=by_class(agrees, model.classes, decision.names),
            difference=float(model.differences.mean()),
        )
        record = Path(scratch, "training", LEARNED)
        write_record(record, msgspec.to_builtins(_learned(predictor.assets, model.task, result), order="deterministic"))
        write_bundle(folder, model.export, model.task, None, None, record, overwrite=overwrite)
    return result


def _learned(teacher: ModelAssets, task: Task, result: Distillation) -> Learned:
    """Return the record of a distillation, for the bundle of a student with this task."""
    figures = {name: value for name, value in vars(result).items() if name != "bundle"}
    learned = Learned(
        method="distill", settings={"teacher": teacher.task.model, **figures}, source_task=digest(teacher.task)
    )
    if teacher.task.fields == task.fields:  # The teacher's examples shaped the student too.
        return structs.replace(learned, seen=teacher.training_rows)
    return learned
