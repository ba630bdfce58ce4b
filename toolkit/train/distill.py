"""Teach a plain classifier to give a teacher's scores."""

import numpy as np
import torch

from toolkit.scoring.decisions import sigmoid, with_none
from toolkit.scoring.scorer import log_softmax
from toolkit.task.fields import Values
from toolkit.task.spec import Pattern, Task, fields_of
from toolkit.task.template import Field, Part, unparse
from toolkit.tokens import Array
from toolkit.train import loop
from toolkit.train.data import Data
from toolkit.train.job import Job, Result, load_network
from toolkit.train.learner import Learner

TEMPERATURE = 2.0


def _plain_template(task: Task, patterns: list[Pattern], choice: str = "") -> str:
    """The row's fields with no prompt. Where it brings its own candidates: the prompt once with each."""
    segments: list[tuple[Part, ...]] = [(Field(name),) for name in (["text"] if task.spans else fields_of(patterns))]
    if task.has_row_words and not task.spans:
        segments = [patterns[0].filled(words[0]) for words in patterns[0].words.values()]
    elif choice:
        segments.append((choice,))
    return "{sep}".join(map(unparse, segments))


def student_task(task: Task, model: str, most_tokens: int) -> Task:
    groups = task.patterns("{text} {label}")
    by_choice = {
        choice: _plain_template(task, group, choice) for choice, group in zip(task.choices, groups, strict=False)
    }
    return Task(
        model=model,
        template=by_choice or _plain_template(task, groups[0]),
        template_by=task.template_by,
        spans=task.spans,
        range=task.range,
        none_label=task.none_label if task.multi_label else None,
        max_tokens=task.max_tokens and min(task.max_tokens, most_tokens),
        prior=task.prior,
        long_text=task.long_text,
    )


def soft_targets(task: Task, logits: Array) -> Array:
    if task.multi_label:
        return sigmoid(logits / TEMPERATURE)
    return np.exp(log_softmax((with_none(logits) if task.none_label else logits) / TEMPERATURE))


def load_student(job: Job) -> Learner:
    task, name = job.task, job.options.student or job.task.model
    classes = [*task.labels, *[task.none_label] * bool(task.none_label and not task.multi_label)]
    torch.manual_seed(job.options.seed)
    network = load_network(name, job.student, job.network.device, classes=classes, multi_label=task.multi_label)
    return Learner(network, student_task(task, name, network.manifest.max_tokens))


def distill(job: Job, student: Learner, rows: list[Values], logits: Array) -> Result:
    """`rows` hold the teacher's fields, and `logits` are the teacher's for them."""
    rows = Data([], [], rows).rearranged(job.task, student.task).unlabelled
    (recipe,) = job.options.recipes("distill", len(rows), student.network.width)
    loss = student.loss_towards(rows, soft_targets(job.task, logits), TEMPERATURE)
    with job.progress(recipe.steps * recipe.batch) as progress:
        loop.fit(student.network, recipe, loss, len(rows), job.options.seed, progress.advance)
    return Result(student.network, student.task, recipe.steps)
