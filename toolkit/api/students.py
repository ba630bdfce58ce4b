"""Students for the API: who may train a transformer, and a student as a bundle of its own."""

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
from toolkit.distillation.models import StudentTask, StudentTrainer
from toolkit.distillation.standalone import distill_standalone
from toolkit.errors import UsageError
from toolkit.pipeline.predictor import Predictor, sample_size
from toolkit.reporting import Progress, format_summary
from toolkit.scoring.certificate import Share, by_class, worst_classes
from toolkit.scoring.decisions import Regression
from toolkit.scoring.learned import Learned
from toolkit.storage import as_path, digest, write_record
from toolkit.task.template import Values
from toolkit.tokens import Array

DEFAULT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
_FEWEST_ROWS = 100
_POOL = 4  # rows to choose from, for each that the teacher answers


def _locate(name: str, offline: bool) -> Path:
    from toolkit_export import cache, source

    cache.require_libraries(f"A student such as {name}", ", or use --student linear")
    return source.locate(name, offline)


def student_trainer(
    student: str | None, device: str, threads: int | None, offline: bool = False
) -> StudentTrainer | None:
    """Unless one is named, the default student is tried where torch is installed. `offline` forbids fetching that."""
    if student == LINEAR or not (student or importlib.util.find_spec("torch")):
        return None
    name, found = student or DEFAULT_STUDENT, student and _locate(student, False)  # A wrong name fails at once.

    def teach(student_task: StudentTask, rows: Sequence[Values], logits: Array, folder: Path) -> Export:
        checkpoint = found or _locate(name, offline)
        from toolkit.train.distill import teach_transformer

        return teach_transformer(name, checkpoint, device, threads, student_task, rows, logits, folder)

    return StudentTrainer(name, bool(student), teach)


@dataclass(frozen=True)
class Distillation:
    """What `distill` made. The figures compare the student with its teacher, on rows that it did not learn from."""

    bundle: Path
    student: str
    taught: int
    agreement: Share | None  # None for regression
    classes: dict[str, Share]  # by the teacher's label
    difference: float  # the mean: a share of the rows, or for regression of the range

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
    parts = predictor.assets
    if rows < _FEWEST_ROWS:
        raise UsageError(f"--rows is {rows}. A student needs at least {_FEWEST_ROWS}, and better some thousands.")
    check_replaceable(folder := as_path(output), overwrite)
    pool = reading.unlabelled(reading.opened(corpus) or [], parts.task, text_field, _POOL * rows)
    random.Random(0).shuffle(pool)  # A stream's first rows may be sorted.
    student_task, decision = predictor.student_task(), predictor.method.decision
    job_digest = digest([predictor.identity, predictor.device.kind, pool])
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        for name in ("export", "training"):
            Path(scratch, name).mkdir()
        backend = stack.enter_context(predictor.running()).backend
        teacher = predictor.on(stack.enter_context(replaying(backend, job_digest)))
        with Progress(min(rows, len(pool)), 0, progress) as bar:
            sampled = min(rows, sample_size(predictor.method))
            sample, has_more = teacher.take_sample(pool[:sampled], lambda texts: sum(map(len, texts)))
            cascade = teacher.cascade(teacher.fit(sample, has_more, advance=bar.advance))
            made = distill_standalone(cascade, student_task, pool, rows, trainer, Path(scratch, "export"), bar.advance)
        same = made.differences == 0
        result = Distillation(
            folder,
            trainer.model if trainer else LINEAR,
            made.taught,
            None if isinstance(decision, Regression) else Share.of(same),
            by_class(same, made.classes, decision.names),
            float(made.differences.mean()),
        )
        settings = {"teacher": parts.task.model} | {key: own for key, own in vars(result).items() if key != "bundle"}
        learned = Learned(method="distill", settings=settings, source_task=digest(parts.task))
        if parts.learned and parts.task.fields == made.task.fields:  # The teacher's examples shaped the student too.
            learned = structs.replace(learned, seen=parts.learned.seen)
        write_record(record := Path(scratch, "training", LEARNED), msgspec.to_builtins(learned, order="deterministic"))
        write_bundle(folder, made.export, made.task, None, None, record, overwrite=overwrite)
    return result
