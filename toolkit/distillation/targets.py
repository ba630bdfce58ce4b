"""What a student learns: its teacher's task, as plain classification of the row's fields."""

from collections.abc import Sequence

import numpy as np

from toolkit.scoring.decisions import sigmoid, with_none
from toolkit.scoring.scorer import log_softmax
from toolkit.task.spec import Pattern, Task, fields_of
from toolkit.task.template import Field, Part, Values, unparse
from toolkit.tokens import Array


def _plain_template(task: Task, patterns: list[Pattern], choice: str = "") -> str:
    """The row's fields with no prompt. Where it brings its own candidates: the prompt once with each."""
    segments: list[tuple[Part, ...]] = [(Field(name),) for name in (["text"] if task.spans else fields_of(patterns))]
    if task.has_row_words and not task.spans:
        segments = [patterns[0].filled(words[0]) for words in patterns[0].words.values()]
    elif choice:
        segments.append((choice,))
    return "{sep}".join(map(unparse, segments))


def plain_task(task: Task, model: str, most_tokens: int) -> Task:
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


def rearranged(rows: Sequence[Values], source: Task, target: Task) -> list[Values]:
    """From the fields that one task reads to those of another, which may be fewer or in another order."""
    if source.fields == target.fields:
        return list(rows)
    places = [source.fields.index(name) for name in target.fields]
    return [tuple(values[at] for at in places) for values in rows]


def _none_is_a_class(task: Task) -> bool:
    return bool(task.none_label) and not task.multi_label


def student_classes(task: Task, names: Sequence[str]) -> list[str]:
    return [*names, *[str(task.none_label)] * _none_is_a_class(task)]


def soft_targets(task: Task, logits: Array, temperature: float) -> Array:
    """From the teacher's logits to what the student's scores should be. A single number stays itself."""
    if task.multi_label:
        return sigmoid(logits / temperature)
    logits = with_none(logits) if task.none_label else logits
    return logits if logits.shape[1] == 1 else np.exp(log_softmax(logits / temperature))


def as_teachers(task: Task, logits: Array) -> Array:
    """A student's logits in the form of its teacher's, for whom "none" is no class but every label's refusal."""
    logits = logits.astype(float)
    return logits[:, :-1] - logits[:, -1:] if _none_is_a_class(task) else logits
