"""The command line's entry point, with its logging and its last handler of errors.

It imports almost nothing, so that it is in charge before the slow imports begin.
"""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO, cast

from toolkit.errors import ToolkitError, printable

_INTERRUPTED = 130
# How native libraries, the dynamic loader and the threading module say that memory has run out.
_OUT_OF_MEMORY_SIGNS = (
    "bad_alloc",
    "bad allocation",
    "Failed to allocate memory",
    "can't allocate memory",
    "failed to map segment",
    "can't start new thread",
)
_OUT_OF_MEMORY = "There is not enough memory. Free some or lower --threads, and run the same command again."


class _PrintableStream:
    """A text stream that spells out control characters. Rows of data go to its `buffer`, and stay as they are."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _BesideProgressBars(logging.StreamHandler):
    """A handler that clears any progress bar before each message, and draws it again after."""

    def emit(self, record: logging.LogRecord) -> None:
        from toolkit.reporting import Bar

        with Bar.external_write_mode(sys.stderr):
            super().emit(record)


def _printable_stream(stream: TextIO | None) -> TextIO | None:
    """Wrap a standard stream. Python sets one to None if the process was started with it closed."""
    return None if stream is None else cast(TextIO, _PrintableStream(stream))


@contextmanager
def terminal_output() -> Iterator[None]:
    """Within this block, log to standard error, and make all that is logged or printed safe for a terminal."""
    log = logging.getLogger("toolkit")
    handler = _BesideProgressBars(_printable_stream(sys.stderr))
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


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status. Failures that a user can mend give no traceback."""
    signals_received: list[int] = []

    def interrupt(signal_number: int, _frame: object) -> None:
        signals_received.append(signal_number)
        raise KeyboardInterrupt

    try:
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell's background job ignores Ctrl-C.
            signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        sys.unraisablehook = _report_unraisable
        threading.excepthook = _report_thread_error
        atexit.register(_skip_last_collection)

        from toolkit.cli.commands import app

        with terminal_output():
            app(prog_name="toolkit")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if signals_received:  # An interrupted import of a native module raises ImportError in its place.
            sys.exit(_INTERRUPTED)
        if isinstance(error, ToolkitError):
            _fail(str(error), error.exit_status)
        if _is_out_of_memory(error):
            _fail(_OUT_OF_MEMORY)
        if isinstance(error, OSError):
            place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
            _fail(f"{place}{error.strerror or error}. Put that right, and run the same command again.")
        raise


def _skip_last_collection() -> None:
    """The exit frees all memory anyway, and collecting it first is slow. But torch's extensions would report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def _fail(message: str, exit_status: int = 1) -> NoReturn:
    with suppress(OSError, AttributeError):  # Standard error may be full or closed.
        sys.stderr.write(printable(f"Error: {message}\n"))
    sys.exit(exit_status)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, says that memory ran out."""
    while error is not None:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
            return True
        error = error.__context__
    return False


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python prints and then drops an error in a finaliser, such as the callback that ends each import."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        # Sent again from here, the signal would be raised within this hook, and dropped again.
        with suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
            threading.Timer(0.01, signal.raise_signal, [signal.SIGTERM]).start()
    elif not _is_out_of_memory(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


def _report_thread_error(failure: threading.ExceptHookArgs) -> None:
    if _is_out_of_memory(failure.exc_value):
        sys.stderr.write(f"Error: {_OUT_OF_MEMORY}\n")
    else:
        threading.__excepthook__(failure)


def __getattr__(name: str) -> Any:
    """Import the Typer application on first use, as `toolkit.cli.app`."""
    if name == "app":
        from toolkit.cli.commands import app

        return app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
