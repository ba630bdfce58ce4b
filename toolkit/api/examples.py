"""Rows for training and prompt search, from a file or from Python."""

import random
from collections.abc import Iterable, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from toolkit.api.bundles import StrPath
from toolkit.corpus.jsonl import Row
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.jobs.examples import Labelled, read_labelled
from toolkit.task.answers import Answers
from toolkit.task.fields import FieldReader, Unusable, Values

Rows = StrPath | Iterable[str | Mapping[str, Any]]
_FEWEST_UNLABELLED = 32


def opened(rows: Rows | None) -> Source | Iterable[Any] | None:
    """Refuses a wrong path at once, before a model is fetched."""
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        raise UsageError("Give a path or an iterable of rows, such as a data frame's `to_dict('records')`.")
    return Source(Path(rows)) if isinstance(rows, str | PathLike) else rows


def labelled(rows: Source | Iterable[Any], read: FieldReader, answers: Answers, gold: str) -> list[Labelled]:
    if isinstance(rows, Source):
        return read_labelled(rows.rows(), rows.name, read, answers, gold)
    given = (
        Row(line, b"", dict(row)) if isinstance(row, Mapping) else Row(line, b"", None, "the row is not a mapping")
        for line, row in enumerate(rows, 1)
    )
    return read_labelled(given, "The examples", read, answers, gold)


def unlabelled(rows: Source | Iterable[Any], read: FieldReader, size: int) -> list[Values]:
    """The distinct usable rows of a sample: a random one, or the start of what can be read only once."""
    if isinstance(rows, Source):
        name, found = (
            rows.name,
            [Unusable(r.problem) if r.fields is None else read(r.fields) for r in rows.sample(size)],
        )
    else:
        listed = (
            rows if isinstance(rows, list | tuple) else list(rows if hasattr(rows, "__len__") else islice(rows, size))
        )
        name, found = "The unlabelled corpus", list(map(read, random.Random(0).sample(listed, min(size, len(listed)))))
    usable = list(dict.fromkeys(values for values in found if isinstance(values, tuple)))
    if len(usable) < min(_FEWEST_UNLABELLED, size):
        cause = next((f" In one, {values}." for values in found if isinstance(values, Unusable)), "")
        raise ToolkitError(
            f"{name} has {len(usable)} different rows that can be used.{cause} Give at least {_FEWEST_UNLABELLED}, "
            "and better some thousands."
        )
    return usable
