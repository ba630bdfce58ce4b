"""A backend that keeps a model's outputs on disk, so that interrupted teaching does not pay for them twice."""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from toolkit.backends.base import MAIN, Backend
from toolkit.backends.export import Precision
from toolkit.storage import cache_folder
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

_TABLE = "outputs (key BLOB PRIMARY KEY, seconds REAL, width INTEGER, content BLOB, checksum INTEGER)"


class ReplayCache:
    """Asks another backend only for the outputs that its database lacks. It is for one thread's use.

    Teaching is seeded, so the same job makes the same calls again. An output is filed under a hash of its call.
    """

    def __init__(self, backend: Backend, database: sqlite3.Connection) -> None:
        self.device = backend.device
        self.window_tokens = backend.window_tokens
        self.supports = backend.supports
        self._backend = backend
        self._database = database
        self._seconds_saved = 0.0

    def clock(self) -> float:
        """Return a time in seconds, which passes for a stored output as it did when the model gave that output."""
        return time.perf_counter() + self._seconds_saved

    def run(
        self,
        sequences: Sequences,
        words: Array | None = None,
        top: int = 1,
        *,
        precision: Precision,
        model: str = MAIN,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        """Return stored outputs, or else run the sequences and store theirs. See `Backend.run`."""
        key = _call_key(sequences.compact(), words, [precision, model, top])
        stored = self._database.execute("SELECT * FROM outputs WHERE key = ?", [key]).fetchone()
        if stored and zlib.crc32(stored["content"]) == stored["checksum"]:
            if not self._seconds_saved:
                log.info("\nGoing on with the answers that the model gave before the interruption.")
            self._seconds_saved += stored["seconds"]
            if on_batch:
                on_batch(1)
            return np.frombuffer(stored["content"], "<f4").reshape(-1, stored["width"]).astype(np.float32)
        started = time.perf_counter()
        outputs = self._backend.run(
            sequences, words, top, precision=precision, model=model, rank=rank, on_batch=on_batch
        )
        content = outputs.astype("<f4").tobytes()
        if content:
            entry = [key, time.perf_counter() - started, outputs.shape[1], content, zlib.crc32(content)]
            self._database.execute("REPLACE INTO outputs VALUES (?, ?, ?, ?, ?)", entry)
        return outputs


def _call_key(sequences: Sequences, words: Array | None, settings: list[Any]) -> bytes:
    ids = sequences.input_ids
    arrays = (
        ids.values,
        ids.lengths,
        sequences.segment_start,
        sequences.output_positions,
        sequences.targets,
        sequences.branches,
        words,
    )
    contents = [None if array is None else (array.dtype.str, array.shape, array.tobytes()) for array in arrays]
    return hashlib.sha256(msgspec.msgpack.encode([settings, contents])).digest()


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    database.row_factory = sqlite3.Row
    database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
    return database


@contextmanager
def replaying(backend: Backend, job_digest: str | None) -> Iterator[ReplayCache]:
    """Put a cache before a backend. Its file is in the user's cache folder, and is deleted once the block succeeds.

    Args:
        backend: Runs what the cache lacks.
        job_digest: A digest of the models and the job, so that another job's outputs are never found. With None,
            nothing outlasts the block.
    """
    if job_digest is None:
        with closing(_connect("")) as database:  # SQLite keeps it in a temporary file.
            yield ReplayCache(backend, database)
        return
    path = cache_folder("replays", job_digest).with_suffix(".sqlite")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(_connect(path)) as database:
            yield ReplayCache(backend, database)
    except sqlite3.DatabaseError as error:
        if not isinstance(error, sqlite3.OperationalError):  # The file is damaged, and not just locked or full.
            path.unlink()
        raise OSError(0, f"the model's saved answers cannot be used ({error})", str(path)) from None
    path.unlink(missing_ok=True)
