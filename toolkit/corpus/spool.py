"""The fields that a run added, read back to be joined with the input's own."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from pathlib import Path
from typing import TypeVar

import msgspec

from toolkit.corpus.rows import Fields

Own = TypeVar("Own")


class Spool:
    def __init__(self, path: Path, usual: Fields, keep: Sequence[str] | None, chosen: set[int] | None) -> None:
        """The file has a JSON object for each row, or for each whose number in the corpus is `chosen`.

        `usual` has an example value for each column that a table gets even if no row fills it.
        """
        self.keep, self._path = keep and list(dict.fromkeys(keep)), path
        self._wanted = None if chosen is None else map(chosen.__contains__, count())
        self._added = self._read()
        filled: Fields = {}
        for added in self._read():
            if not filled.keys() >= added.keys():
                filled |= {name: value for name, value in added.items() if value is not None}
        self.columns = usual | filled  # Each has an example of its values.

    def _read(self) -> Iterator[Fields]:
        with self._path.open("rb") as file:
            yield from map(msgspec.json.decode, file)

    def beside(self, rows: Iterable[Own]) -> Iterator[tuple[Own, Fields]]:
        """Pair the corpus's next rows with their answers, leaving out the rows that were not chosen."""
        return zip(rows if self._wanted is None else compress(rows, self._wanted), self._added, strict=False)
