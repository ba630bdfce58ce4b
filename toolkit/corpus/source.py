"""Where rows come from: a file that can be sampled and read again, or a stream that is read once."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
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
    sample: list[tuple[int, bytes]] = field(default_factory=list)  # uniform and seeded, in random order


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

    def survey(self, sample_size: int, marker: bytes, inspect: Callable[[jsonl.Row], object]) -> Survey:
        """Count, fingerprint and sample a file. `inspect` sees each row whose bytes contain `marker`."""
        survey, hasher, random = Survey(), hashlib.sha256(), np.random.default_rng(0)
        drawn: list[tuple[float, tuple[int, bytes]]] = []
        bar, line = 1.0, 1
        with self._open() as file:
            while lines := file.readlines(_CHUNK_BYTES):
                hasher.update(content := b"".join(lines))
                found = list(jsonl.records(lines, line))
                line, survey.rows = line + len(lines), survey.rows + len(found)
                for record in found if marker in content else ():
                    if marker in record[1]:
                        inspect(jsonl.parse(*record))
                # The rows with the lowest random numbers are a uniform sample.
                draws = random.random(len(found))
                drawn += [(draws[at], found[at]) for at in np.flatnonzero(draws < bar)]
                if len(drawn) > 2 * sample_size:
                    drawn = sorted(drawn)[:sample_size]
                    bar = drawn[-1][0]
        survey.digest, survey.sample = hasher.hexdigest(), [record for _, record in sorted(drawn)[:sample_size]]
        return survey
