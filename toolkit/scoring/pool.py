"""The stored examples that demonstrations are drawn from, with their vectors and the encoder that made them."""

import logging
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from toolkit.backends.base import MAIN
from toolkit.backends.devices import Cpu
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import MANIFEST, REMEDY, Export
from toolkit.extras import install_command
from toolkit.scoring import neighbours
from toolkit.scoring.embedding import Embedder
from toolkit.storage import checksums, read_record, verify, write_record
from toolkit.task.spec import Demonstrations
from toolkit.task.template import Values
from toolkit.tokens import Array

log = logging.getLogger(__name__)

FORMAT = 1
INDEX = "pool.json"
_VECTORS = "vectors.bin"
_ENCODER = "encoder"
_ENCODER_TOKENS = 256


class Example(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A labelled example: its line in its file, the number of its label, and its texts."""

    line: int
    label: int
    values: Values


class _Index(msgspec.Struct, frozen=True):
    format: int
    examples: list[Example]
    ef: int
    checksums: dict[str, str]


def embed(engine: Engine, rows: Sequence[Values]) -> Array:
    """Embed rows with a sentence encoder.

    Args:
        engine: The encoder.
        rows: Each row's texts, which are joined by spaces.

    Returns:
        Rounded unit vectors, as `neighbours` searches them: [rows, dimensions].
    """
    embedder = Embedder(engine.export, MAIN, windows=False, max_tokens=_ENCODER_TOKENS)
    with OnnxBackend(engine) as backend:
        # Always in fp32, so that the examples that a row gets do not depend on the tier.
        return neighbours.rounded(embedder.embed([" ".join(row) for row in rows], backend, "fp32"))


def write_pool(folder: Path, examples: list[Example], encoder: Engine | None) -> None:
    """Store examples in the form that `ExamplePool` reads.

    Args:
        folder: An empty folder.
        examples: The examples.
        encoder: The sentence encoder, if examples are chosen by similarity. It is stored with their vectors.
    """
    if encoder is not None:
        shutil.copytree(encoder.export.folder, folder / _ENCODER)
        vectors = embed(encoder, [example.values for example in examples])
        vectors.astype("<i2").tofile(folder / _VECTORS)
        labels = np.array([example.label for example in examples])
        for label, size in enumerate(np.bincount(labels)):
            if size >= neighbours.HNSW_FROM and neighbours.has_hnswlib():
                neighbours.write_hnsw(vectors[labels == label], folder / f"{label}.hnsw")
    names = [path.name if path.is_file() else f"{_ENCODER}/{MANIFEST}" for path in folder.iterdir()]
    write_record(folder / INDEX, _Index(FORMAT, examples, neighbours.EF, checksums(folder, names)))


class ExamplePool:
    """The stored examples of a task with demonstrations, and the search among them."""

    def __init__(self, folder: Path, settings: Demonstrations) -> None:
        """Read a pool and verify every file in it."""
        self._index = read_record(folder / INDEX, _Index, FORMAT, REMEDY)
        verify(folder, self._index.checksums, REMEDY)
        self.folder, self.settings, self.examples = folder, settings, self._index.examples
        labels = np.array([example.label for example in self.examples])
        self.labels, self.members = labels, [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        self.encoder = Export.open(folder / _ENCODER) if settings.retrieves else None
        self.encoder_engine: Engine | None = None  # A predictor puts its own here; otherwise the CPU is used.
        self._indexed = [
            f"{label}.hnsw" in self._index.checksums and neighbours.has_hnswlib() for label in range(len(self.members))
        ]
        if settings.retrieves and max(map(len, self.members)) >= neighbours.HNSW_FROM and not neighbours.has_hnswlib():
            log.info("So many examples are searched faster with the `hnsw` extra: `%s`.", install_command("hnsw"))
        self.identity = [checksums(folder, [INDEX])[INDEX], any(self._indexed)]

    @cached_property
    def _searches(self) -> list[neighbours.Exact | neighbours.Hnsw]:
        vectors = np.fromfile(self.folder / _VECTORS, "<i2").reshape(len(self.examples), -1)
        return [
            neighbours.Hnsw(self.folder / f"{label}.hnsw", vectors.shape[1], self._index.ef)
            if self._indexed[label]
            else neighbours.Exact(vectors[members])
            for label, members in enumerate(self.members)
        ]

    def nearest(self, rows: Sequence[Values], counts: Sequence[int]) -> list[Array]:
        """For each label, rows by examples, nearest first."""
        if self.encoder_engine is None:
            assert self.encoder is not None
            self.encoder_engine = Engine(self.encoder, Cpu(1))
        queries = embed(self.encoder_engine, rows)
        return [
            members[search.nearest(queries, min(count, len(members)))]
            for members, search, count in zip(self.members, self._searches, counts, strict=True)
        ]
