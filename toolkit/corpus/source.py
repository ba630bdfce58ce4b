"""Where rows come from: a file that can be sampled and read again, or a stream that is read once."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, islice, starmap
from pathlib import Path
from typing import BinaryIO

import numpy as np

from toolkit.corpus import jsonl
from toolkit.errors import ToolkitError

_CHUNK_BYTES = 1 << 20
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".gz", ".zst", ".zip"}


def require_jsonl(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ToolkitError(
            f"{path}: only uncompressed JSON Lines is supported, one JSON object a line, in a .jsonl file."
        )


@dataclass
class Survey:
    """What one pass over a file finds."""

    rows: int = 0
    digest: str = ""
    sample: list[tuple[int, int]] = field(default_factory=list)  # lines and offsets; uniform, seeded and shuffled


class Source:
    def __init__(self, path: Path) -> None:
        self.path = None if str(path) == "-" else path
        self.name = str(self.path or "standard input")
        if self.path is not None:
            if not path.exists():
                raise ToolkitError(f"{path} does not exist. Check the path.")
            if path.is_dir():
                raise ToolkitError(f"{path} is a folder. Name a JSON Lines file in it.")
            require_jsonl(path)
        self.is_file = self.path is not None and path.is_file()
        self._state = self._stat()

    def _stat(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path and self.is_file else None
        return status and (status.st_size, status.st_mtime_ns)

    def _open(self) -> AbstractContextManager[BinaryIO]:
        return self.path.open("rb") if self.path else nullcontext(sys.stdin.buffer)

    def records(self) -> Iterator[tuple[int, bytes]]:
        with self._open() as file:
            yield from jsonl.records(file)
        if self._stat() != self._state:
            raise ToolkitError(f"{self.name} changed while it was being labelled. Run again with --overwrite.")

    def rows(self) -> Iterator[jsonl.Row]:
        """Every row in order: how each command that does not label a corpus reads one."""
        return starmap(jsonl.parse, self.records())

    def sample(self, size: int) -> list[jsonl.Row]:
        """A seeded uniform sample in shuffled order. Of a stream, its first rows."""
        if not self.is_file:
            return list(islice(self.rows(), size))
        return list(starmap(jsonl.parse, self.records_at(self.survey(size, b"\0", lambda _: None).sample)))

    def records_at(self, places: Iterable[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
        with self._open() as file:
            for line, offset in places:
                file.seek(offset)
                yield from jsonl.records([file.readline()], line)

    def survey(self, sample_size: int, marker: bytes, inspect: Callable[[jsonl.Row], object]) -> Survey:
        """Count, fingerprint and sample a file. `inspect` sees each row whose bytes contain `marker`."""
        survey, hasher, random = Survey(), hashlib.sha256(), np.random.default_rng(0)
        drawn: list[tuple[float, tuple[int, int]]] = []
        bar, line, offset = 1.0, 1, 0
        with self._open() as file:
            while lines := file.readlines(_CHUNK_BYTES):
                hasher.update(content := b"".join(lines))
                found, offsets = list(jsonl.records(lines, line)), list(accumulate(map(len, lines), initial=offset))
                for record in found if marker in content else ():
                    if marker in record[1]:
                        inspect(jsonl.parse(*record))
                # The rows with the lowest random numbers are a uniform sample.
                draws = random.random(len(found))
                drawn += [
                    (draws[at], (found[at][0], offsets[found[at][0] - line])) for at in np.flatnonzero(draws < bar)
                ]
                line, offset, survey.rows = line + len(lines), offsets[-1], survey.rows + len(found)
                if len(drawn) > 2 * sample_size:
                    drawn = sorted(drawn)[:sample_size]
                    bar = drawn[-1][0]
        survey.digest, survey.sample = hasher.hexdigest(), [place for _, place in sorted(drawn)[:sample_size]]
        return survey
