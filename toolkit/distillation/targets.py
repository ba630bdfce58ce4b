"""What a student learns: its teacher's task, as plain classification of the row's fields."""

from collections.abc import Sequence

import numpy as np

from toolkit.scoring.decisions import sigmoid, with_none
from toolkit.scoring.scorer import log_softmax
from toolkit.task.spec import Pattern, Task, fields_of
from toolkit.task.template import Field, Part, Values, unparse
from toolkit.tokens import Array


def _plain_template(task: Task, patterns: list[Pattern], choice: str = "") -> str:
    """Return a template of the row's fields alone. If the row brings its own labels, the prompt is given with each."""
    segments: list[tuple[Part, ...]]
    if task.has_row_words and not task.spans:
        segments = [patterns[0].filled(words[0]) for words in patterns[0].words.values()]
    else:
        names = ["text"] if task.spans else fields_of(patterns)
        segments = [(Field(name),) for name in names]
        if choice:
            segments.append((choice,))
    return "{sep}".join(map(unparse, segments))


def plain_task(task: Task, model: str, most_tokens: int) -> Task:
    """Return the task of a classifier that imitates a teacher.

    Args:
        task: The teacher's task.
        model: The student's name.
        most_tokens: The longest input that the student takes.
    """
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
        max_tokens=min(task.max_tokens, most_tokens) if task.max_tokens else None,
        prior=task.prior,
        long_text=task.long_text,
    )


def rearranged(rows: Sequence[Values], source: Task, target: Task) -> list[Values]:
    """Convert rows from the fields that `source` reads to those of `target`, which may be fewer or in another order."""
    if source.fields == target.fields:
        return list(rows)
    columns = [source.fields.index(name) for name in target.fields]
    return [tuple(values[column] for column in columns) for values in rows]


def _none_is_a_class(task: Task) -> bool:
    return bool(task.none_label) and not task.multi_label


def student_classes(task: Task, names: Sequence[str]) -> list[str]:
    """Return a student's classes: the names of the teacher's logits, and "none" if that rivals them."""
    return [*names, str(task.none_label)] if _none_is_a_class(task) else list(names)


def soft_targets(task: Task, logits: Array, temperature: float) -> Array:
    """Turn the teacher's logits [rows, labels] into the student's targets [rows, classes]. A number stays itself."""
    if task.multi_label:
        return sigmoid(logits / temperature)
    if task.none_label:
        logits = with_none(logits)
    if logits.shape[1] == 1:
        return logits
    return np.exp(log_softmax(logits / temperature))


def as_teacher_logits(task: Task, logits: Array) -> Array:
    """Turn a student's logits [rows, classes] into [rows, labels], where "none" means that all labels are below 0."""
    logits = logits.astype(float)
    return logits[:, :-1] - logits[:, -1:] if _none_is_a_class(task) else logits
