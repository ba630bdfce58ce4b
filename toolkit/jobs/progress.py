"""A progress bar that several threads may advance by fractions of a row."""

import sys
import threading
import time
from typing import Self

from tqdm import tqdm

_KNOWN = "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,} rows [{elapsed}<{remaining}, {rate_noinv_fmt}]"
_UNKNOWN = "{n:,.0f} rows [{elapsed}, {rate_noinv_fmt}]"


class Progress:
    def __init__(self, total: int | None, done: int, shown: bool, title: str = "") -> None:
        self._lock, self._done = threading.Lock(), float(done)
        self._started, self._first, self._total = time.monotonic(), done, total or 0
        self._bar = tqdm(
            total=total,
            initial=done,
            unit=" rows",
            bar_format=_KNOWN if total else f"{title}: " * bool(title) + _UNKNOWN,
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
        with self._lock:
            self._done += rows
            self._bar.update(min(round(self._done), self._bar.total or sys.maxsize) - self._bar.n)

    def seconds(self) -> tuple[float, float]:
        """Those spent, and about how many remain."""
        spent = time.monotonic() - self._started
        return spent, spent * max(self._total - self._done, 0) / max(self._done - self._first, 1)
