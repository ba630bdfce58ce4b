"""A student that answers every row by itself, as an export of its own."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from toolkit.backends.engine import Engine
from toolkit.backends.export import FORMAT, LINEAR, MANIFEST, TOKENIZER, Export, Manifest, graph_name
from toolkit.backends.linear import ngram_ids
from toolkit.distillation.active_learning import ActiveLearningPool, check_labels
from toolkit.distillation.models import LinearStudent, StudentTask, StudentTrainer, TransformerStudent
from toolkit.errors import ToolkitError
from toolkit.scoring.decisions import Regression
from toolkit.scoring.tiers import Cascade
from toolkit.storage import checksums, write_record
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged

_LEVEL = 0.02  # of doubt, in choosing rows and their shortlists
_HELD_PASSES, _FIRST_PASSES = 16_000, 8000  # Rows with all their labels cost most, so with many labels they are fewer.


class DistilledModel(NamedTuple):
    task: Task
    export: Export
    taught: int
    differences: Array  # from the teacher's answers, on rows that it has not seen
    classes: Array  # those rows by the classes of the teacher's answers; none for a number


def distill_standalone(
    teacher: Cascade,
    student_task: StudentTask,
    pool: Sequence[Values],
    rows: int,
    trainer: StudentTrainer | None,
    folder: Path,
    advance: Callable[[float], object],
) -> DistilledModel:
    """The teacher answers `rows` of the pool. The student's export goes into `folder`, which is empty."""
    if reason := check_labels(student_task):
        raise ToolkitError(f"There are too many labels: {reason}. Merge some.")
    lessons, decision = ActiveLearningPool(teacher, student_task, pool, advance), teacher.method.decision
    rows, cost, is_number = min(rows, len(lessons.rows)), teacher.method.scorer.cost, isinstance(decision, Regression)
    held = min(rows // 5, int(np.clip(_HELD_PASSES / cost, 200, 1000)))
    lessons.begin(held, rows - held if is_number else min(rows - held, int(np.clip(_FIRST_PASSES / cost, 100, 2000))))
    if not len(lessons.held):
        raise ToolkitError("The model could score too few of the rows. Check them with `toolkit label --limit 100`.")
    lessons.learn()
    while count := min(len(lessons.taught), rows - int(lessons.answered.sum())):
        rule = lessons.rule(lessons.student, lessons.guesses[lessons.held]).at(_LEVEL)
        lessons.ask(lessons.hardest(rule, count), rule)
        lessons.learn()

    if trainer is None:
        task, export, guesses = (
            student_task.linear_task,
            _export(lessons.student, folder),
            lessons.guesses[lessons.held],
        )
    else:
        export = trainer.teach(student_task, lessons.values(lessons.taught), lessons.logits(lessons.taught), folder)
        student = TransformerStudent(student_task, trainer.model, Engine(export, teacher.backend.device))
        task, guesses = student.task, np.nan_to_num(student.logits(lessons.values(lessons.held)))
    truth = lessons.logits(lessons.held)
    classes = np.zeros((len(truth), 0), bool) if is_number else decision.classes(truth)
    return DistilledModel(task, export, len(lessons.taught), decision.difference(guesses, truth), classes)


def _export(student: LinearStudent, folder: Path) -> Export:
    """Its reference rows are the teacher's, so that it holds no text of the corpus."""
    teacher = student.student_task.export
    student.table.save(folder / graph_name(LINEAR, "fp32"))
    shutil.copyfile(teacher.folder / TOKENIZER, folder / TOKENIZER)
    rows = teacher.manifest.parity_cases.rows
    logits = student.table.logits(ngram_ids(Ragged.from_lists([row.ids for row in rows]))).tolist()
    references = [structs.replace(row, logits=own, normaliser=0.0) for row, own in zip(rows, logits, strict=True)]
    manifest = Manifest(
        **structs.asdict(student.student_task.linear_config),
        format=FORMAT,
        cuda_layout="packed",
        parity_cases=structs.replace(teacher.manifest.parity_cases, words=[], rows=references),
        checksums=checksums(folder, [path.name for path in folder.iterdir()]),
    )
    write_record(folder / MANIFEST, manifest)
    return Export.open(folder)
