"""Draw the rows that discovery reads, in bounded time and memory.

Of a pipe, the first million rows are sampled, and of a corpus above 2 GB, 64 evenly spaced parts. A compressed file is
one part. Texts are cut at 2,000 characters.
"""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import Row, in_groups
from toolkit.corpus.scan import SPLIT_BYTES, Reservoir, ScanSettings, scan_corpus
from toolkit.corpus.source import Source, find_text_field
from toolkit.errors import ToolkitError
from toolkit.pipeline.predictor import Texts
from toolkit.pipeline.run import check_sample
from toolkit.task.spec import Task
from toolkit.task.template import Unusable, Values, row_key
from toolkit.tokens import Array

log = logging.getLogger(__name__)

STREAM_ROWS = 1_000_000  # A stream may never end.
MOST_SPLITS = 64
_FIELD_CHARACTERS = 2000  # A text's start tells its subject.
_SAMPLE_CHARACTERS = 2_000_000


class TextSample(NamedTuple):
    """A random sample's distinct rows, in the order of their hashes, which is that in which a head is fitted."""

    rows: list[Values]
    counts: Array  # how often each was drawn
    unusable: int  # the rows that were drawn and have no text

    @property
    def texts(self) -> list[str]:
        """The rows as an encoder reads them."""
        return list(map(" ".join, self.rows))

    def take(self, indices: Array) -> "TextSample":
        """Keep these rows, and count the others as unusable."""
        dropped = int(self.counts.sum() - self.counts[indices].sum())
        return TextSample([self.rows[index] for index in indices], self.counts[indices], self.unusable + dropped)


def draw_sample(corpus: Source | Iterable[Any], task: Task, text_field: str | None, size: int) -> TextSample:
    """Draw a seeded random sample, which is smaller than asked if the texts are long.

    Args:
        corpus: Files, a stream, or rows from Python.
        task: Says which fields are read.
        text_field: The field that `{text}` reads.
        size: How many rows to draw.

    Raises:
        ToolkitError: The corpus cannot be read, or no row that was drawn has a text.
    """
    if isinstance(corpus, Source):
        name, drawn = corpus.name, _from_source(corpus, task, text_field, size)
    else:
        name, drawn = "The corpus", _from_python(corpus, task, text_field, size)
    counts = Counter[Values]()
    unusable = characters = 0
    for texts in drawn:
        if isinstance(texts, Unusable):
            unusable += 1
            continue
        characters += 0 if texts in counts else sum(map(len, texts))
        if characters > _SAMPLE_CHARACTERS:
            break
        counts[texts] += 1
    if not counts:
        cause = f" In one row, {drawn[0]}." if drawn else ""
        raise ToolkitError(f"{name} has no text to group.{cause} Check the input, and --text-field.")
    rows = sorted(counts, key=row_key)
    return TextSample(rows, np.array([counts[row] for row in rows]), unusable)


def _shortened(texts: Texts) -> Texts:
    return texts if isinstance(texts, Unusable) else tuple(text.lstrip()[:_FIELD_CHARACTERS] for text in texts)


def _from_source(source: Source, task: Task, text_field: str | None, size: int) -> list[Texts]:
    rows = list(map(jsonl.parse, _from_files(source, size) if source.is_file else _from_stream(source, size)))
    read = task.reader(find_text_field(source, rows, task.fields, text_field))
    drawn = [Unusable(row.problem) if row.fields is None else read(row.fields) for row in rows]
    if rows:
        check_sample(source, rows, drawn)
    return list(map(_shortened, drawn))


def _from_files(source: Source, size: int) -> list[Row]:
    try:
        return scan_corpus(source, ScanSettings(size, most_splits=MOST_SPLITS)).sampled_rows()
    except ToolkitError:
        if source.size <= MOST_SPLITS * SPLIT_BYTES:
            raise
        # Only a scan that passes over no split knows the number of the faulty line.
        return scan_corpus(source, ScanSettings(size)).sampled_rows()


def _from_stream(source: Source, size: int) -> list[Row]:
    reservoir = Reservoir(size)
    chance = np.random.default_rng(0)
    position = 0
    for rows in in_groups(_start_of(source.records()), lambda row: len(row.raw)):
        reservoir.offer(rows, position, chance)
        position += len(rows)
    return [row for _, _, row in reservoir.entries() if row]


def _from_python(rows: Iterable[Any], task: Task, text_field: str | None, size: int) -> list[Texts]:
    read = task.reader(text_field)
    chance = random.Random(0)
    if isinstance(rows, Sequence):
        return [_shortened(read(row)) for row in chance.sample(rows, min(size, len(rows)))]
    every_row = (_shortened(read(row)) for row in (rows if isinstance(rows, Sized) else _start_of(rows)))
    return heapq.nsmallest(size, every_row, key=lambda _: chance.random())


def _start_of[AnyRow](stream: Iterable[AnyRow]) -> Iterable[AnyRow]:
    rows = iter(stream)
    yield from islice(rows, STREAM_ROWS)
    for _ in islice(rows, 1):
        log.warning(
            "Only the stream's first %s rows are sampled. To sample all, save it as a file.", f"{STREAM_ROWS:,}"
        )
