"""The model's outputs in teaching and testing, kept on disk so that an interrupted run does not pay for them twice.

The rounds are seeded, so the same job asks the same questions again. Each answer is filed under a hash of its question
and of the job, so one from another job is never found.
"""

import hashlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from toolkit.runtime.export import Precision
from toolkit.runtime.workers import Workers
from toolkit.tokens import Array, Sequences

log = logging.getLogger(__name__)

_HEAD = struct.Struct("<QI")  # before each entry: its size and its CRC-32


class _Entry(NamedTuple):
    question: bytes
    seconds: float
    shape: list[int]
    lines: bytes


def _sound_entries(path: Path) -> dict[bytes, _Entry]:
    """Those before the first that is torn or damaged, where the file is cut off."""
    content, end, entries = memoryview(path.read_bytes()), 0, {}
    while (start := end + _HEAD.size) <= len(content):
        size, checksum = _HEAD.unpack_from(content, end)
        packed = content[start : start + size]
        if (len(packed), zlib.crc32(packed)) != (size, checksum):
            break
        try:
            entry = msgspec.msgpack.decode(packed, type=_Entry)
        except msgspec.DecodeError:
            break
        entries[entry.question], end = entry, start + size
    os.truncate(path, end)
    return entries


class Journal:
    """For one thread's use."""

    def __init__(self, path: Path, made_for: str) -> None:
        """`made_for` is a digest of the job."""
        self._path, self._made_for, self._spared = path, made_for, 0.0
        self._earlier = _sound_entries(path) if path.exists() else {}

    def clock(self) -> float:
        """Seconds, which pass for an answer from the file as they did when the model gave it."""
        return time.perf_counter() + self._spared

    def answer(self, question: bytes, ask: Callable[[], Array], on_found: Callable[[float], object] | None) -> Array:
        key, started = hashlib.sha256(self._made_for.encode() + question).digest(), time.perf_counter()
        if entry := self._earlier.get(key):
            if not self._spared:
                log.info("\nGoing on with the answers that the model gave before the interruption.")
            self._spared += entry.seconds
            if on_found:
                on_found(1)
            return np.frombuffer(entry.lines, "<f4").reshape(entry.shape).astype(np.float32)
        lines = ask()
        entry = _Entry(key, time.perf_counter() - started, list(lines.shape), lines.astype("<f4").tobytes())
        packed = msgspec.msgpack.encode(entry)
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            file.write(_HEAD.pack(len(packed), zlib.crc32(packed)) + packed)
        return lines


class Journalled(Workers):
    """Stands in for a job's workers, and asks them only what the journal does not hold."""

    def __init__(self, workers: Workers, journal: Journal) -> None:
        super().__init__(workers.engine)
        self.window_tokens, self.behind, self._journal = workers.window_tokens, workers, journal

    def run(
        self,
        sequences: Sequences,
        words: Array | None = None,
        top: int = 1,
        *,
        precision: Precision,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        own = sequences.compact()
        arrays = own.ids.values, own.ids.lengths, own.second, own.picks, own.targets, own.branches, words
        parts = [None if array is None else (array.dtype.str, array.shape, array.tobytes()) for array in arrays]
        ask = partial(self.behind.run, sequences, words, top, precision=precision, rank=rank, on_batch=on_batch)
        return self._journal.answer(msgspec.msgpack.encode([precision, top, parts]), ask, on_batch)
