"""The command line's logging and printing, through which no control character reaches the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from toolkit.errors import printable


class _PrintableStream:
    """A text stream that spells out control characters. Rows of data go to its `buffer`, and stay as they are."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _printable_stream(stream: TextIO | None) -> TextIO | None:
    """Wrap a standard stream. Python sets one to None if the process was started with it closed."""
    return None if stream is None else cast(TextIO, _PrintableStream(stream))


@contextmanager
def terminal_output() -> Iterator[None]:
    """Within this block, log to standard error, and make all that is logged or printed safe for a terminal."""
    log = logging.getLogger("toolkit")
    handler = logging.StreamHandler(_printable_stream(sys.stderr))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with redirect_stdout(_printable_stream(sys.stdout)):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
