"""What a command shows as it works and when it ends: a progress bar, durations and a summary table."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Self

from tqdm import tqdm

Advance = Callable[[float], object]  # takes a number of finished rows, which may be a fraction
ShowStep = Callable[[str], object]  # takes what is being done before any row can finish, or "" once that is over

_WITH_TOTAL = "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,} rows [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"
_WITHOUT_TOTAL = "{n:,.0f} rows [{elapsed}, {rate_noinv_fmt}{postfix}]"
_NAME_WIDTH = 11


def no_progress(report: object) -> None:
    """Ignore a report of progress."""


def format_duration(seconds: float) -> str:
    """Return a duration as hours:minutes:seconds."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def format_summary(lines: dict[str, str]) -> str:
    """Return each text that is not empty, beside its name."""
    indent = "\n" + " " * _NAME_WIDTH
    return "\n".join(name.ljust(_NAME_WIDTH) + text.replace("\n", indent) for name, text in lines.items() if text)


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
        self._bar = Bar(
            total=total,
            initial=done,
            unit=" rows",
            bar_format=_WITH_TOTAL if total else without_total,
            smoothing=0,  # Batches differ greatly in rows, so only the mean rate predicts.
            miniters=0,
            mininterval=0.2 if shown and sys.stderr.isatty() else 30,  # A log file gets a line now and then.
            maxinterval=60,
            dynamic_ncols=True,
            disable=not shown,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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
