"""Rows for training and prompt search, from a file or from Python."""

import random
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, Protocol, TypeGuard, cast

from toolkit.corpus.inputs import Row, numbered
from toolkit.corpus.scan import sample_rows
from toolkit.corpus.source import Source, StrPath, find_text_field
from toolkit.errors import ToolkitError, UsageError
from toolkit.examples.gold import GoldColumn
from toolkit.examples.labelled import Examples, Labelled, read_examples
from toolkit.task.answers import Answers, ClassNames
from toolkit.task.spec import Task
from toolkit.task.template import FieldReader, Unusable, Values


class Table(Protocol):
    """A pandas or polars DataFrame, an Arrow table, or a Hugging Face `Dataset`."""

    @property
    def shape(self) -> tuple[int, int]: ...


Rows = StrPath | Source | Table | Iterable[str | Mapping[str, Any]]
ExampleFiles = StrPath | Source | Table | Iterable[StrPath | Source] | Iterable[Mapping[str, Any]]
_FEWEST_UNLABELLED = 32
_ROWS_TO_FIND_TEXT = 500


def _holds_rows(rows: Rows) -> TypeGuard[Source | Iterable[Any]]:
    return isinstance(rows, Source | Iterable) and not isinstance(rows, str)


def is_table(rows: object) -> bool:
    """Return whether rows are a table, without importing any library of tables. A streamed dataset has no shape."""
    return hasattr(rows, "columns") or (hasattr(rows, "column_names") and hasattr(rows, "shape"))


def opened(rows: Rows | None) -> Source | Iterable[Any] | None:
    """Return a path or a table as a `Source`, and other rows as they are.

    Raises:
        ToolkitError: The path is wrong, or the rows are a mapping. This does not wait for a model to be fetched.
    """
    if isinstance(rows, Mapping):
        raise UsageError(f"Give a path, a table or an iterable of rows, not a {type(rows).__name__}.")
    if is_table(rows):
        from toolkit.corpus.frames import TableSource

        return TableSource(rows)
    return rows if rows is None or _holds_rows(rows) else Source(cast(StrPath, rows))


def rows_to_read(
    rows: Source | Iterable[Any], task: Task, text_field: str | None, gold: str
) -> tuple[str, Iterable[Row], FieldReader]:
    """Return what messages call some examples, their rows, and the reader of their texts."""
    if not isinstance(rows, Source):
        return "The examples", numbered(rows, text_field or "text"), task.reader(text_field)
    every = rows.rows()
    first = list(islice(every, _ROWS_TO_FIND_TEXT))
    read = task.reader(find_text_field(rows, first, task.fields, text_field, besides=gold))
    return rows.name, chain(first, every), read


def examples_in(
    rows: Source | Iterable[Any],
    task: Task,
    answers: Answers,
    text_field: str | None,
    gold: str,
    class_names: ClassNames | None = None,
) -> Examples:
    """Read the examples in a file or in rows from Python.

    Args:
        rows: What `opened` returned.
        task: The task that reads the texts.
        answers: What counts as an answer.
        text_field: The text's field, if the user named it.
        gold: The answers' field.
        class_names: The names of the gold class numbers, if the user gave them.

    Raises:
        ToolkitError: A row has no usable text or answer, or no row is labelled.
    """
    column = GoldColumn(gold, answers, rows if isinstance(rows, Source) else None, class_names)
    name, every, read = rows_to_read(rows, task, text_field, gold)
    return read_examples(every, name, read, column)


def labelled(
    rows: Source | Iterable[Any],
    task: Task,
    answers: Answers,
    text_field: str | None,
    gold: str,
    class_names: ClassNames | None = None,
) -> list[Labelled]:
    """Return just the examples that the task can learn from. The arguments are those of `examples_in`."""
    return examples_in(rows, task, answers, text_field, gold, class_names).labelled


def unlabelled(rows: Source | Iterable[Any], task: Task, text_field: str | None, size: int) -> list[Values]:
    """The distinct usable rows of a sample: a random one, or the start of what can be read only once."""
    if isinstance(rows, Source):
        name, sample = rows.name, sample_rows(rows, size)
        read = task.reader(find_text_field(rows, sample, task.fields, text_field))
        found = [Unusable(row.problem) if row.fields is None else read(row.fields) for row in sample]
    else:
        name, listed = "The unlabelled corpus", list(rows if hasattr(rows, "__len__") else islice(rows, size))
        found = list(map(task.reader(text_field), random.Random(0).sample(listed, min(size, len(listed)))))
    usable = list(dict.fromkeys(values for values in found if isinstance(values, tuple)))
    if len(usable) < min(_FEWEST_UNLABELLED, size):
        cause = next((f" In one, {values}." for values in found if isinstance(values, Unusable)), "")
        raise ToolkitError(
            f"{name} has {len(usable)} different rows that can be used.{cause} Give at least {_FEWEST_UNLABELLED}, "
            "and better some thousands."
        )
    return usable
