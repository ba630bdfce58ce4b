"""Tell what tables of scores in falling order hold: the best labels that `--scores` kept, or the best words of `fill`.

A file does not say which command wrote it, so the tables' names and sums decide.
"""

import re
from collections import Counter
from collections.abc import Mapping
from statistics import fmean, median

from toolkit.task.answers import plain

SCORE_TOLERANCE = 1e-6
_MOST_TABLES = 2000  # The first so many decide.
_JOINED_WORDS = re.compile(r"[^\W_]_[^\W_]")
_NOVEL_SHARE = 0.05  # of the entries, above which a vocabulary looks open
_CONFIDENT_SUM = 0.7  # A language model's best few words seldom have this much of its probability on average.


class RankedTables:
    """Keeps the first tables of a file whose tables are all in falling order of score."""

    def __init__(self) -> None:
        self._tables: list[Mapping[str, float]] = []

    def add(self, table: Mapping[str, float]) -> None:
        """Take one row's table, which must not be empty."""
        if len(self._tables) < _MOST_TABLES:
            self._tables.append(table)

    def look_like_words(self) -> bool:
        """Return whether the names seem to come from a vocabulary, and not from a task's labels."""
        counts = Counter(str(name) for table in self._tables for name in table)
        if self._are_independent() or any(map(_JOINED_WORDS.search, counts)):
            return False
        # No task has labels that differ only in letter case, and a tokenizer has punctuation.
        if len({*map(plain, counts)}) < len(counts) or not counts.keys().isdisjoint(["", *".,;:"]):
            return True
        # The labels that a table lacks score no more than its last, so a few labels cannot hide much probability.
        unexplained = (
            1 - sum(table.values()) - (len(counts) - len(table)) * min(table.values()) for table in self._tables
        )
        if median(unexplained) > len(counts) * SCORE_TOLERANCE:
            return True
        novel_share = sum(count == 1 for count in counts.values()) / counts.total()
        return novel_share > _NOVEL_SHARE and fmean(sum(table.values()) for table in self._tables) < _CONFIDENT_SUM

    def none_label(self) -> str | None:
        """Return the name whose score is always one minus the best of the others, if scores are independent."""
        if not self._are_independent():
            return None
        fits: dict[str, bool] = {}
        for table in self._tables:
            scores = list(table.values())
            for place, (name, score) in enumerate(table.items() if len(table) > 1 else ()):
                best_other = scores[1] if place == 0 else scores[0]
                fits[name] = fits.get(name, True) and abs(score + best_other - 1) < SCORE_TOLERANCE
        names = [name for name, always in fits.items() if always]
        return str(names[0]) if len(names) == 1 else None

    def _are_independent(self) -> bool:
        """Whether some table sums to over one, which competing answers never do."""
        return any(sum(table.values()) > 1 + len(table) * SCORE_TOLERANCE for table in self._tables)
