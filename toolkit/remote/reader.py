"""A seekable file over requests for byte ranges."""

import errno
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

WINDOW_BYTES = 16 << 20  # the most that is fetched ahead of a reader


class RangeReader(io.RawIOBase):
    """Reads a file by byte ranges. It fetches ahead within announced ranges, or as far as it has read in a row.

    fsspec's files fetch blocks of one size, so a peek or a small shard would download bytes that nothing reads.

    Args:
        fetch: Returns the bytes from a start to a stop.
        size: The file's size.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._window = memoryview(b"")
        self._window_start = 0
        self._read_in_a_row = 0
        self._announced: list[range] = []

    def announce(self, ranges: Iterable[range]) -> None:
        """Take note of ascending ranges that will be read in full."""
        self._announced = []
        for byte_range in ranges:
            if self._announced and self._announced[-1].stop == byte_range.start:
                self._announced[-1] = range(self._announced[-1].start, byte_range.stop)
            else:
                self._announced.append(byte_range)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            start, stop = self._next_window(len(buffer))
            self._window = memoryview(self._fetch(start, min(stop, self._size)))
            self._window_start = start
        piece = self._window[self._position - self._window_start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _next_window(self, wanted: int) -> tuple[int, int]:
        position = self._position
        at = bisect_right(self._announced, position, key=lambda byte_range: byte_range.start) - 1
        if at >= 0 and position in (announced := self._announced[at]):
            self._read_in_a_row = 0
            start = announced.start if len(announced) <= WINDOW_BYTES else position
            return start, min(announced.stop, start + WINDOW_BYTES)
        if position != self._window_start + len(self._window):
            self._read_in_a_row = 0
        size = min(max(wanted, self._read_in_a_row), WINDOW_BYTES)
        self._read_in_a_row += size
        return position, position + size
