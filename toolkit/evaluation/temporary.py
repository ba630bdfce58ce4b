"""Keep rows on disk for the length of a job, so that they can be read again without being held in memory."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_BYTES_IN_MEMORY = 8 << 20


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    return list(value) if isinstance(value, set | frozenset) else str(value)


class TemporaryList(Sequence[Any]):
    """A read-only list of JSON values. Beyond a few megabytes they lie in a nameless temporary file.

    Args:
        values: The list's items. Those of types that JSON lacks come back as texts.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        encode = json.JSONEncoder(default=_as_builtin, skipkeys=True).encode
        for value in values:
            size = self._file.write(encode(value).encode())
            self._offsets.append(self._offsets[-1] + size)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        start, end = self._offsets[position : position + 2]
        self._file.seek(start)
        return json.loads(self._file.read(end - start))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
