"""Batches that wait on disk, so that a file of any size can be read many times."""

import os
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np


def _encode_array(array: np.ndarray) -> tuple[str, memoryview]:
    return array.dtype.str, np.ascontiguousarray(array).data


def _decode_array(_: type, stored: Any) -> np.ndarray:
    dtype, data = stored
    return np.frombuffer(data, dtype)


class Spool[Record]:
    """A list of records in a file, of which one at a time is in memory.

    Args:
        kind: The records' type. It may hold numpy arrays of one dimension.
        file: An empty binary file that can be read and written.
    """

    def __init__(self, kind: type[Record], file: IO[bytes]) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind, dec_hook=_decode_array)
        self._file = file
        self._extents: list[tuple[int, int]] = []

    def append(self, record: Record) -> None:
        """Add a record at the end."""
        start = self._file.seek(0, os.SEEK_END)
        self._extents.append((start, self._file.write(msgspec.msgpack.encode(record, enc_hook=_encode_array))))

    def __iter__(self) -> Iterator[Record]:
        for start, size in self._extents:
            self._file.seek(start)
            yield self._decoder.decode(self._file.read(size))
