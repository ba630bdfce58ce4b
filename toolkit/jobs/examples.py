"""Read labelled examples, and prepare them as a pool of demonstrations."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.corpus.rows import Row
from toolkit.errors import ToolkitError
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import Export
from toolkit.scoring import neighbours, pool
from toolkit.scoring.demonstrations import same_text
from toolkit.scoring.pool import Example, Pool
from toolkit.storage import cached, digest
from toolkit.task.answers import Answers, gold_of
from toolkit.task.fields import FieldReader, Unusable, Values
from toolkit.task.spec import Demonstrations, Task

log = logging.getLogger(__name__)

_MOST_FIXED = 500


class Labelled(NamedTuple):
    line: int
    values: Values
    answer: Any  # in the form of a prediction's label


def read_labelled(rows: Iterable[Row], name: str, read: FieldReader, answers: Answers, gold: str) -> list[Labelled]:
    """Every example once, in order. Rows whose answer is left empty are passed over."""
    examples: dict[tuple[str, str], Labelled] = {}
    empty = 0
    for row in rows:
        try:
            if row.fields is None:
                raise ValueError(f"{row.problem}. Correct or remove it.")
            if (answer := answers.parse(gold_of(row.fields, gold))) is None:
                empty += 1
            elif isinstance(values := read(row.fields), Unusable):
                raise ValueError(f"{values}. Correct or remove it.")
            else:
                examples.setdefault((same_text(values), repr(answer)), Labelled(row.line, values, answer))
        except ValueError as error:
            raise ToolkitError(f"{row.file or name}, line {row.line}: {error}") from None
    if not examples:
        raise ToolkitError(f"{name} has no labelled rows. Give each example its answer in the field {gold!r}.")
    if empty:
        log.warning("%s: passing over %s rows whose %r is empty.", name, f"{empty:,}", gold)
    return list(examples.values())


def as_demonstrations(labelled: Iterable[Labelled], task: Task, name: str) -> list[Example]:
    answers, numbers = Answers.of(task), {label: at for at, label in enumerate(task.labels)}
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


def cached_pool(examples: list[Example], settings: Demonstrations, encoder: Export | None, device: str) -> Pool:
    def make(folder: Path) -> None:
        if encoder:
            log.info("Embedding %s examples. This happens once.", f"{len(examples):,}")
        pool.write_pool(folder, examples, Engine.open(encoder, device) if encoder else None)

    key = digest([pool.FORMAT, examples, encoder and encoder.digest, neighbours.has_hnswlib(), neighbours.HNSW_FROM])
    return cached("pools", key, make, lambda folder: Pool(folder, settings))
