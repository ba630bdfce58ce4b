"""The size of the batches that fit in one processor's memory."""

import logging
import threading

log = logging.getLogger(__name__)

_SHORTEST_WAIT = 8  # batches that must succeed before a larger budget is tried
_LONGEST_WAIT = 256


class TokenBudget:
    """The most tokens in a batch. It halves when memory runs out, and grows back, since memory may come free again.

    Each attempt to grow that fails doubles the wait for the next, so a lasting shortage wastes few batches.

    Args:
        full: The budget where memory is ample.
    """

    def __init__(self, full: int) -> None:
        self.full = full
        self.tokens = full
        self._wait = _SHORTEST_WAIT
        self._successes = 0
        self._grew_last = False
        self._lock = threading.Lock()

    def record_success(self) -> None:
        """Note that a batch ran."""
        with self._lock:
            self._successes += 1
            if self.tokens == self.full or self._successes < self._wait:
                return
            if self._grew_last:
                self._wait = _SHORTEST_WAIT
            self.tokens = min(2 * self.tokens, self.full)
            self._successes = 0
            self._grew_last = True

    def record_failure(self, tried: int) -> None:
        """Note that a batch that was cut to a budget of `tried` tokens ran out of memory."""
        with self._lock:
            if tried > self.tokens:  # Another worker has lowered the budget since.
                return
            if self._grew_last:
                self._wait = min(2 * self._wait, _LONGEST_WAIT)
            self.tokens = max(tried // 2, 1)
            self._successes = 0
            report = log.debug if self._grew_last else log.info
            report("Out of memory: going on with batches of %d tokens.", self.tokens)
            self._grew_last = False
