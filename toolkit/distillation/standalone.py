"""Distil a student that answers every row by itself, as an export of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.backends.engine import Engine
from toolkit.backends.export import (
    FORMAT,
    LINEAR,
    MANIFEST,
    TOKENIZER,
    Export,
    Manifest,
    ModelConfig,
    ParityCases,
    ParityRow,
    graph_name,
)
from toolkit.backends.linear import WeightTable, ngram_ids
from toolkit.distillation.active_learning import ActiveLearningPool, why_no_student
from toolkit.distillation.models import StudentTask, StudentTrainer, TransformerStudent
from toolkit.errors import ToolkitError
from toolkit.reporting import Advance
from toolkit.scoring.decisions import Regression
from toolkit.scoring.tiers import Cascade
from toolkit.storage import checksums, write_record
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged

_THRESHOLD = 0.02  # the deferral threshold by which rows and their shortlists are chosen
# The teacher scores every label of these rows, so with many labels they are fewer.
_HELD_OUT_PASSES = 16_000
_FIRST_ROUND_PASSES = 8000
_PARITY_TEXT = "The Café's 2 waiters weren't quick, but the food was GOOD!"
_PARITY_TOLERANCE = 0.002


class DistilledModel(NamedTuple):
    """A student, and how it did on held-out rows.

    Attributes:
        task: The student's task.
        export: The student.
        training_rows: The number of rows that it was trained on.
        differences: How far each held-out answer is from the teacher's: [rows].
        classes: The classes of the teacher's answers for those rows: [rows, classes]. A regression has no classes.
    """

    task: Task
    export: Export
    training_rows: int
    differences: Array
    classes: Array


def distill_standalone(
    teacher: Cascade,
    student_task: StudentTask,
    sample: Sequence[Values],
    rows: int,
    trainer: StudentTrainer | None,
    folder: Path,
    advance: Advance,
) -> DistilledModel:
    """Have the teacher answer the most useful rows of a sample, and train a student on them.

    Args:
        teacher: The teacher's tiers.
        student_task: What the student learns.
        sample: A uniform sample of the corpus, in random order.
        rows: How many of its rows the teacher answers.
        trainer: Trains a transformer. Without one, the student is linear.
        folder: An empty folder for the student's export.
        advance: Hears of the rows that the teacher answers.

    Raises:
        ToolkitError: There are too many labels, or too few rows that the teacher can score.
    """
    if reason := why_no_student(student_task):
        raise ToolkitError(f"There are too many labels: {reason}. Merge some.")
    pool = ActiveLearningPool(teacher, student_task, sample, advance)
    decision = teacher.method.decision
    is_regression = isinstance(decision, Regression)
    passes_per_row = teacher.method.scorer.cost
    rows = min(rows, len(pool.rows))
    held_out = min(rows // 5, int(np.clip(_HELD_OUT_PASSES / passes_per_row, 200, 1000)))
    first_round = rows - held_out
    if not is_regression:  # A number has no boundaries by which to choose further rows.
        first_round = min(first_round, int(np.clip(_FIRST_ROUND_PASSES / passes_per_row, 100, 2000)))
    pool.query_random(held_out, first_round)
    if not len(pool.held_out):
        raise ToolkitError("The model could score too few of the rows. Check them with `toolkit label --limit 100`.")
    pool.fit_student()
    while count := min(len(pool.training), rows - int(pool.answered.sum())):
        rule = pool.fit_rule(pool.student, pool.held_out_logits(pool.student)).with_threshold(_THRESHOLD)
        pool.query(pool.least_certain(rule, count), rule)
        pool.fit_student()

    if trainer is None:
        export = export_linear(pool.student.table, student_task.linear_config, student_task.export.tokenizer, folder)
        task = student_task.linear_task
        student_logits = pool.held_out_logits(pool.student)
    else:
        export = trainer.train(student_task, pool.values(pool.training), pool.teacher_logits(pool.training), folder)
        student = TransformerStudent(student_task, trainer.model, Engine(export, teacher.backend.device))
        task = student.task
        student_logits = pool.held_out_logits(student)
    teacher_logits = pool.teacher_logits(pool.held_out)
    classes = np.zeros((len(teacher_logits), 0), bool) if is_regression else decision.classes(teacher_logits)
    differences = decision.difference(student_logits, teacher_logits)
    return DistilledModel(task, export, len(pool.training), differences, classes)


def export_linear(table: WeightTable, config: ModelConfig, tokenizer: Tokenizer, folder: Path) -> Export:
    """Write a linear model as an export. Its parity cases are a fixed sentence, so it holds no text of the corpus.

    Args:
        table: The model's weights.
        config: Its model config.
        tokenizer: Its tokenizer.
        folder: An empty folder.
    """
    table.save(folder / graph_name(LINEAR, "fp32"))
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    text_ids = tokenizer.encode(_PARITY_TEXT, add_special_tokens=False).ids
    inputs = [text_ids[: config.max_tokens], text_ids[-1:]]
    outputs = table.logits(ngram_ids(Ragged.from_lists(inputs))).tolist()
    rows = [ParityRow(ids, len(ids), 0, logits) for ids, logits in zip(inputs, outputs, strict=True)]
    manifest = Manifest(
        **structs.asdict(config),
        format=FORMAT,
        cuda_layout="packed",
        parity_cases=ParityCases(_PARITY_TEXT, text_ids, [], rows, _PARITY_TOLERANCE, _PARITY_TOLERANCE),
        checksums=checksums(folder, [path.name for path in folder.iterdir()]),
    )
    write_record(folder / MANIFEST, manifest)
    return Export.open(folder)
