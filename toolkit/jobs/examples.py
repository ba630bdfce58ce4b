"""Read labelled examples, and prepare them as a pool of demonstrations."""

import logging
from pathlib import Path

from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, suggest
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import Export
from toolkit.scoring import neighbours, pool
from toolkit.scoring.demonstrations import same_text
from toolkit.scoring.pool import Example, Pool
from toolkit.storage import cached, digest
from toolkit.task.fields import FieldReader, Unusable
from toolkit.task.spec import Demonstrations, Task

log = logging.getLogger(__name__)

_MOST_FIXED = 500


def _label_of(value: object, task: Task) -> int:
    names = list(task.labels)
    if task.range and isinstance(value, int | float):
        return int(value >= sum(task.range) / 2)
    alike = [name for name in names if name.casefold() == str(value).strip().casefold()]
    if value in names or len(alike) == 1:
        return names.index(str(value) if value in names else alike[0])
    raise ValueError(f"{value!r} is no label of the task. {suggest(str(value), names)}")


def read_examples(path: Path, task: Task, gold: str) -> list[Example]:
    """Every example once, in the file's order."""
    read, read_gold = FieldReader(task.fields), FieldReader((gold,))
    examples: dict[tuple[str, int], Example] = {}
    for row in Source(path).rows():
        try:
            if row.fields is None:
                raise ValueError(f"{row.problem}. Correct or remove it.")
            values, given = read(row.fields), read_gold(row.fields)
            if isinstance(values, Unusable) or isinstance(given, Unusable):
                raise ValueError(f"{values if isinstance(values, Unusable) else given}. Correct or remove it.")
            label = _label_of(row.fields.get(gold, given[0]), task)
        except ValueError as error:
            raise ToolkitError(f"{path}, line {row.line}: {error}") from None
        examples.setdefault((same_text(values), label), Example(row.line, label, values))
    present = {label for _, label in examples}
    if absent := [repr(name) for at, name in enumerate(task.labels) if at not in present]:
        raise ToolkitError(f"{path} has no example of {', '.join(absent)}. Add at least one for every label.")
    return list(examples.values())


def check_count(examples: list[Example], settings: Demonstrations) -> None:
    if settings.select == "fixed" and len(examples) > _MOST_FIXED:
        raise ToolkitError(
            f'select = "fixed" shows every example, and {settings.examples} has {len(examples):,}; the limit is '
            f"{_MOST_FIXED}. Keep the few to show, or select otherwise."
        )


def cached_pool(examples: list[Example], settings: Demonstrations, encoder: Export | None, device: str) -> Pool:
    def make(folder: Path) -> None:
        if encoder:
            log.info("Embedding %s examples. This happens once.", f"{len(examples):,}")
        pool.write_pool(folder, examples, Engine.open(encoder, device) if encoder else None)

    key = digest([pool.FORMAT, examples, encoder and encoder.digest, neighbours.has_hnswlib(), neighbours.HNSW_FROM])
    return cached("pools", key, make, lambda folder: Pool(folder, settings))
