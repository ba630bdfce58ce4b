"""Keep a model's outputs on disk, so that neither interrupted teaching nor a later round pays for them twice.

The outputs for the adaptive method's sample and examples are in `samples/outputs.sqlite` in the cache folder, which
only its owner can open. The file holds about 250 MB at most, and what has gone unused for longest gives way. It has
hashes in place of texts, but a vector still says much about its text. A labelling run without examples writes there if
its sample has 512 rows or more, and never reads there.
"""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from toolkit.backends.base import MAIN, Backend, OutputMemo
from toolkit.backends.export import Precision
from toolkit.storage import cache_folder
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

_TABLE = "outputs (key BLOB PRIMARY KEY, seconds REAL, width INTEGER, content BLOB, checksum INTEGER)"
_MOST_SAMPLE_BYTES = 250_000_000  # The outputs for the largest sample take about 35 MB.


class StoredOutputs(NamedTuple):
    """A model's outputs, [positions, columns], and the seconds that it took to give them."""

    outputs: Array
    seconds: float = 0.0


class OutputStore:
    """Outputs in an SQLite database, each under a key and with a checksum. It is for one thread's use.

    Args:
        path: The database. With an empty string, SQLite keeps it in a temporary file.
    """

    def __init__(self, path: Path | str) -> None:
        self._database = sqlite3.connect(path, isolation_level=None)
        self.close = self._database.close
        try:
            self._database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        except sqlite3.Error:
            self.close()
            raise

    def get(self, key: bytes) -> StoredOutputs | None:
        """Return what is stored under a key, unless that is missing or damaged."""
        query = "SELECT seconds, width, content, checksum FROM outputs WHERE key = ?"
        for seconds, width, content, checksum in self._database.execute(query, [key]).fetchall():
            if zlib.crc32(content) == checksum:
                return StoredOutputs(np.frombuffer(content, "<f4").reshape(-1, width).astype(np.float32), seconds)
        return None

    def put(self, entries: Iterable[tuple[bytes, StoredOutputs]]) -> None:
        """Store entries as the newest, in one transaction."""
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            for key, (outputs, seconds) in entries:
                if content := outputs.astype("<f4").tobytes():
                    entry = [key, seconds, outputs.shape[1], content, zlib.crc32(content)]
                    self._database.execute("REPLACE INTO outputs VALUES (?, ?, ?, ?, ?)", entry)

    def trim(self, most_bytes: int) -> None:
        """Delete the oldest entries until the others take no more than so many bytes. Their room is used again."""
        used = "SELECT (page_count - freelist_count) * page_size FROM " + ", ".join(
            f"pragma_{name}" for name in ("page_count", "freelist_count", "page_size")
        )
        oldest = "SELECT rowid FROM outputs ORDER BY rowid LIMIT (SELECT count(*) / 16 + 1 FROM outputs)"
        while self._database.execute(used).fetchall()[0][0] > most_bytes:
            if not self._database.execute(f"DELETE FROM outputs WHERE rowid IN ({oldest})").rowcount:
                return


class ReplayCache:
    """Asks another backend only for the outputs that its store lacks. It is for one thread's use.

    Teaching is seeded, so the same job makes the same calls again. An output is filed under a hash of its call.
    """

    def __init__(self, backend: Backend, store: OutputStore) -> None:
        self.device = backend.device
        self.window_tokens = backend.window_tokens
        self.supports = backend.supports
        self._backend = backend
        self._store = store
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
        if stored := self._store.get(key):
            if not self._seconds_saved:
                log.info("Going on with the answers that the model gave before the interruption.")
            self._seconds_saved += stored.seconds
            if on_batch:
                on_batch(1)
            return stored.outputs
        started = time.perf_counter()
        outputs = self._backend.run(
            sequences, words, top, precision=precision, model=model, rank=rank, on_batch=on_batch
        )
        self._store.put([(key, StoredOutputs(outputs, time.perf_counter() - started))])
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


@contextmanager
def replaying(backend: Backend, job_digest: str | None) -> Iterator[ReplayCache]:
    """Put a cache before a backend. Its file is in the user's cache folder, and is deleted once the block succeeds.

    Args:
        backend: Runs what the cache lacks.
        job_digest: A digest of the models and the job, so that another job's outputs are never found. With None,
            nothing outlasts the block.
    """
    if job_digest is None:
        with closing(OutputStore("")) as store:
            yield ReplayCache(backend, store)
        return
    path = cache_folder("replays", job_digest).with_suffix(".sqlite")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(OutputStore(path)) as store:
            yield ReplayCache(backend, store)
    except sqlite3.DatabaseError as error:
        _delete_if_damaged(path, error)
        raise OSError(0, f"the model's saved answers cannot be used ({error})", str(path)) from None
    path.unlink(missing_ok=True)


def _delete_if_damaged(path: Path, error: Exception) -> None:
    """Delete a database after an error, unless that says only that it is locked or that the disk is full."""
    if isinstance(error, sqlite3.DatabaseError) and not isinstance(error, sqlite3.OperationalError):
        path.unlink(missing_ok=True)


class SampleCache:
    """The outputs for the latest fitting samples, by sequence, in one file of bounded size in the user's cache folder.

    The file holds hashes in place of texts. A fault in it costs only time, so no method raises an error for one.

    Args:
        backend: The backend whose outputs are kept.
        models: The digest of each of its models, by role.
        path: Another file to keep the outputs in.
    """

    def __init__(self, backend: Backend, models: Mapping[str, str], path: Path | None = None) -> None:
        self._path = path or cache_folder("samples", "outputs.sqlite")
        self._origins = {role.encode(): f"{model} {backend.device.kind} ".encode() for role, model in models.items()}

    def _key(self, memo_key: bytes) -> bytes:
        role, _, _ = memo_key.partition(b" ")
        return hashlib.sha256(self._origins[role] + memo_key).digest()

    @contextmanager
    def _opened(self) -> Iterator[OutputStore]:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(OutputStore(self._path)) as store:
                yield store
        except sqlite3.DatabaseError as error:
            _delete_if_damaged(self._path, error)
            raise OSError(0, str(error)) from None

    def load(self, memo_keys: Iterable[bytes]) -> dict[bytes, Array]:
        """Return the outputs that are kept for any of these keys of an `OutputMemo`."""
        found = {}
        with suppress(OSError), self._opened() as store:
            for memo_key in memo_keys:
                if stored := store.get(self._key(memo_key)):
                    found[memo_key] = stored.outputs[0]
        return found

    def save(self, memo: OutputMemo) -> None:
        """Keep a memo's outputs, and drop those that have gone unused for longest."""
        try:
            with self._opened() as store:
                store.put((self._key(key), StoredOutputs(output[None])) for key, output in memo.outputs.items())
                store.trim(_MOST_SAMPLE_BYTES)
        except OSError as error:
            log.info("The sample's vectors are not kept for a next round: %s (%s).", self._path, error.strerror)
