"""What a command shows as it works and when it ends: a progress bar, durations and a summary table."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from tqdm import tqdm

from toolkit.errors import printable

Advance = Callable[[float], object]  # takes a number of finished rows, which may be a fraction
ShowStep = Callable[[str], object]  # takes what is being done before any row can finish, or "" once that is over

_WITH_TOTAL = "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,} rows [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"
_WITHOUT_TOTAL = "{n:,.0f} rows [{elapsed}, {rate_noinv_fmt}{postfix}]"
_NAME_WIDTH = 11
_QUIET_SECONDS = 1.0  # In a terminal or a notebook, shorter work draws no bar.


def no_progress(report: object) -> None:
    """Ignore a report of progress."""


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook's cell, where a bar can be redrawn."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def shows_progress(asked: bool | None) -> bool:
    """Return whether to draw a bar. If the caller has not said, one is drawn in a terminal or a notebook."""
    return _is_interactive() if asked is None else asked


def format_duration(seconds: float) -> str:
    """Return a duration as hours:minutes:seconds."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def format_summary(lines: dict[str, str]) -> str:
    """Return each text that is not empty, beside its name."""
    indent = "\n" + " " * _NAME_WIDTH
    return "\n".join(name.ljust(_NAME_WIDTH) + text.replace("\n", indent) for name, text in lines.items() if text)


class Printed:
    """A result that IPython and Jupyter show as it prints, in place of all its attributes."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a class's own `__repr__`, which every dataclass has, to a `_repr_pretty_` that it inherits.
        cls._repr_pretty_ = Printed._repr_pretty_  # type: ignore[method-assign]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(printable(str(self)))


class Bar(tqdm):
    """A tqdm bar with a thread lock. tqdm's own lock starts a resource tracker process, which warns after a kill."""

    _lock = threading.RLock()


class Progress:
    """A progress bar that several threads may advance by fractions of a row.

    Args:
        total: The number of rows, or None where it is unknown.
        done: The rows that were finished before the bar began.
        shown: Whether to draw the bar.
        title: Shown before the count where the total is unknown.
    """

    def __init__(self, total: int | None, done: int, shown: bool, title: str = "") -> None:
        self._lock = threading.Lock()
        self._done = float(done)
        self._first = done
        self._total = total or 0
        self._started = time.monotonic()
        without_total = f"{title}: {_WITHOUT_TOTAL}" if title else _WITHOUT_TOTAL
        is_redrawn = shown and _is_interactive()
        self._bar = Bar(
            total=total,
            initial=done,
            unit=" rows",
            bar_format=_WITH_TOTAL if total else without_total,
            smoothing=0,  # Batches differ greatly in rows, so only the mean rate predicts.
            miniters=0,
            mininterval=0.2 if is_redrawn else 30,  # A log file gets a line now and then.
            maxinterval=60,
            dynamic_ncols=True,
            delay=_QUIET_SECONDS if is_redrawn else 0,
            disable=not shown,
        )
        # Fitting can take long before it finishes a row, and a delayed bar is drawn only when it is advanced.
        self._first_drawing = threading.Timer(_QUIET_SECONDS * 1.1, self.advance, [0])
        self._first_drawing.daemon = True
        if is_redrawn:
            self._first_drawing.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._first_drawing.cancel()
        self._bar.close()

    def advance(self, rows: float) -> None:
        """Count more rows as finished."""
        with self._lock:
            self._done += rows
            self._bar.update(min(round(self._done), self._bar.total or sys.maxsize) - self._bar.n)

    def show_step(self, step: str) -> None:
        """Say beside the bar what is being done."""
        with self._lock:
            self._bar.set_postfix_str(step, refresh=False)
            self._bar.update(0)

    def rewind(self, rows: int) -> None:
        """Go back to a count of finished rows, because the later ones are to be done again."""
        self.advance(rows - self._done)

    def seconds(self) -> tuple[float, float]:
        """Return the seconds spent, and about how many remain."""
        spent = time.monotonic() - self._started
        return spent, spent * max(self._total - self._done, 0) / max(self._done - self._first, 1)
