"""The fields that a run added to one file's rows, read back to be joined with the input's own."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count

import msgspec

from toolkit.corpus.inputs import Fields

LEFT_OUT = b"\n"  # A part has this line for a row that a filter keeps out of the output.


class TemporaryRows:
    """Pairs a file's rows with their answers.

    Args:
        lines: A JSON object of added fields for each labelled row, or LEFT_OUT.
        columns: The added columns, each with an example of its values.
        keep: The input's fields to copy, or None for all.
        chosen: The positions in the file of the labelled rows, or None for all.
    """

    def __init__(
        self, lines: Iterable[bytes], columns: Fields, keep: Sequence[str] | None, chosen: set[int] | None = None
    ) -> None:
        self.columns = columns
        self.keep = keep and list(dict.fromkeys(keep))
        self._lines = iter(lines)
        self._wanted = None if chosen is None else map(chosen.__contains__, count())

    def beside[InputRow](self, rows: Iterable[InputRow]) -> Iterator[tuple[InputRow, Fields]]:
        """Pair the file's next rows with their answers, leaving out the rows that have none."""
        pairs = zip(rows if self._wanted is None else compress(rows, self._wanted), self._lines, strict=False)
        return ((row, msgspec.json.decode(line)) for row, line in pairs if line != LEFT_OUT)
