"""Read labelled examples, and prepare them as a pool of demonstrations."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.backends.engine import Engine
from toolkit.backends.export import Export
from toolkit.corpus.inputs import Row
from toolkit.errors import ToolkitError
from toolkit.examples.gold import LABEL_FIELD, GoldColumn
from toolkit.scoring import neighbours, pool
from toolkit.scoring.demonstrations import same_text
from toolkit.scoring.pool import Example, ExamplePool
from toolkit.storage import cached, digest
from toolkit.task.answers import NONE_OF_THESE, Answers
from toolkit.task.spec import Demonstrations, Task
from toolkit.task.template import FieldReader, MissingField, Unusable, Values, find_field

log = logging.getLogger(__name__)

_MOST_FIXED = 500


class Labelled(NamedTuple):
    """One example: its line in the file, its texts, and its answer in the form of a prediction's label."""

    line: int
    values: Values
    answer: Any


class Examples(NamedTuple):
    """The rows of a file that have an answer."""

    labelled: list[Labelled]
    out_of_scope: list[Values]  # the rows that no label fits, where the task has no way to learn that


def gold_cell(row: Row, field: str) -> Any:
    """Return the value of a row's gold field, or raise a `ValueError` if the row is damaged or lacks the field."""
    if row.fields is None:
        raise ValueError(f"{row.problem}. Correct or remove it.")
    if isinstance(value := find_field(row.fields, field), MissingField):
        raise ValueError(f"{value}. Add it, or name the answers' field with --gold.")
    return value


def _is_only_not_its_label(row: Row, answer: Any, answers: Answers) -> bool:
    """Return whether a row was drawn for one label and answered with none, which leaves its other labels open."""
    is_none = answer in (NONE_OF_THESE, answers.none_label, [], [answers.none_label])
    return is_none and not isinstance(find_field(row.fields or {}, LABEL_FIELD), MissingField)


def read_examples(rows: Iterable[Row], name: str, read: FieldReader, gold: GoldColumn) -> Examples:
    """Read every example once, in order. Rows whose answer is left empty are passed over.

    Args:
        rows: The rows.
        name: What messages call them.
        read: Takes the task's texts from a row.
        gold: The answers' column.

    Raises:
        ToolkitError: A row has no usable text or answer, or no row is labelled.
    """
    examples: dict[tuple[str, str], Labelled] = {}
    out_of_scope: list[Values] = []
    empty = undecided = 0
    for row in rows:
        answers = gold.answers_for(row.file)
        try:
            if (answer := answers.parse(gold_cell(row, gold.field))) is None:
                empty += 1
            elif _is_only_not_its_label(row, answer, answers):
                undecided += 1
            elif isinstance(values := read(row.fields), Unusable):
                raise ValueError(f"{values}. Correct or remove it.")
            elif answer == NONE_OF_THESE and answer not in answers.all_names:
                out_of_scope.append(values)
            else:
                examples.setdefault((same_text(values), repr(answer)), Labelled(row.line, values, answer))
        except ValueError as error:
            raise ToolkitError(f"{row.file or name}, line {row.line}: {error}") from None
    if out_of_scope:
        log.warning(
            "%s: passing over %s rows that no label fits. A task with a none label (--none-label) learns from them.",
            name,
            f"{len(out_of_scope):,}",
        )
    if undecided:
        log.warning("%s: passing over %s rows that only lack the label they were drawn for.", name, f"{undecided:,}")
    if not examples:
        raise ToolkitError(f"{name} has no labelled rows. Give each example its answer in the field {gold.field!r}.")
    if empty:
        log.warning("%s: passing over %s rows whose %r is empty.", name, f"{empty:,}", gold.field)
    return Examples(list(examples.values()), out_of_scope)


def as_demonstrations(labelled: Iterable[Labelled], task: Task, name: str) -> list[Example]:
    """Make a demonstration of each example for each label that it has.

    Raises:
        ToolkitError: A label has no example, or there are too many to show them all.
    """
    answers = Answers.of(task)
    numbers = {label: at for at, label in enumerate(task.labels)}
    examples: dict[tuple[str, int], Example] = {}
    for line, values, answer in labelled:
        for label in filter(numbers.__contains__, answers.classes(answer)):
            examples.setdefault((same_text(values), numbers[label]), Example(line, numbers[label], values))
    present = {label for _, label in examples}
    if absent := [repr(label) for label, at in numbers.items() if at not in present]:
        raise ToolkitError(f"{name} has no example of {', '.join(absent)}. Add at least one for every label.")
    if task.demonstrations and task.demonstrations.select == "fixed" and len(examples) > _MOST_FIXED:
        raise ToolkitError(
            f'select = "fixed" shows every example, and {name} has {len(examples):,}; the limit is '
            f"{_MOST_FIXED}. Keep the few to show, or select otherwise."
        )
    return list(examples.values())


def cached_pool(examples: list[Example], settings: Demonstrations, encoder: Export | None, device: str) -> ExamplePool:
    """Return the pool of these demonstrations, which is embedded on first use and then cached."""

    def make(folder: Path) -> None:
        if encoder:
            log.info("Embedding %s examples. This happens once.", f"{len(examples):,}")
        pool.write_pool(folder, examples, Engine.open(encoder, device) if encoder else None)

    key = digest([pool.FORMAT, examples, encoder and encoder.digest, neighbours.has_hnswlib(), neighbours.HNSW_FROM])
    return cached("pools", key, make, lambda folder: ExamplePool(folder, settings))
