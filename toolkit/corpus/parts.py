"""A run's labelled rows as part files, and the output's files that are written from them."""

import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from toolkit.corpus import jsonl
from toolkit.corpus.formats import Name, zstd
from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import Fields, Row
from toolkit.corpus.source import module_for, rows_of
from toolkit.corpus.spool import Spool
from toolkit.errors import ToolkitError
from toolkit.storage import atomic_file, write_bytes

_PART_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{8})\.part(\.zst)?")  # its rows, and the CRC-32 of its bytes


class Part(NamedTuple):
    """A file with a line of JSON for each of some consecutive rows."""

    path: Path
    rows: range
    checksum: int

    def read(self) -> bytes:
        """Return the lines.

        Raises:
            ToolkitError: The file is not as it was written.
        """
        stored = self.path.read_bytes()
        if zlib.crc32(stored) != self.checksum:
            raise ToolkitError(f"{self.path} is damaged. To discard the run's rows and start again, add --restart.")
        return zstd().decompress(stored) if self.path.suffix == ".zst" else stored


def write_part(folder: Path, rows: range, lines: bytes, compress: bool) -> None:
    """Store the lines of these rows in a folder, in one step."""
    stored = zstd().compress(lines, level=1) if compress else lines
    extension = "part.zst" if compress else "part"
    write_bytes(folder / f"{rows.start:012}-{rows.stop:012}-{zlib.crc32(stored):08x}.{extension}", stored)


def list_parts(folder: Path) -> list[Part]:
    """Return the parts in a folder, in no order."""
    matches = (_PART_NAME.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
    return [
        Part(folder / match[0], range(int(match[1]), int(match[2])), int(match[3], 16)) for match in matches if match
    ]


def read_lines(parts: Iterable[Part]) -> Iterator[bytes]:
    """Yield the parts' lines, with their endings."""
    return chain.from_iterable(io.BytesIO(part.read()) for part in parts)


@dataclass(frozen=True)
class OutputFile:
    """All that a worker needs to write one of the output's files."""

    path: Path
    format: str
    parts: Sequence[Part]  # that hold its rows, and maybe a few before and after
    rows: range  # in the run
    columns: Fields  # the added ones, each with an example of its values
    keep: Sequence[str] | None
    input: Input | None  # to take the rows' own values from, where the parts hold the answers alone
    chosen: set[int] | None  # in a trial, the positions in that input of the labelled rows
    scratch: Path  # for the file while it is being written

    def write(self) -> None:
        """Write the file in one step."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(self.path, self.scratch) as path:
            if self.input is not None:
                self._write_beside_input(path, self.input)
            elif self.format == "parquet":
                self._write_parquet(path, self._split_lines(), self._split_lines())
            elif self.format == "jsonl" and not Name.of(path).compression and self._fills_its_parts():
                with path.open("wb") as file:
                    file.writelines(part.read() for part in self.parts)
            else:
                jsonl.write(path, self.format == "json", self._lines())

    def _fills_its_parts(self) -> bool:
        return sum(len(part.rows) for part in self.parts) == len(self.rows)

    def _lines(self) -> Iterator[bytes]:
        skipped = self.rows.start - self.parts[0].rows.start if self.parts else 0
        return islice(read_lines(self.parts), skipped, skipped + len(self.rows))

    def _split_lines(self) -> Iterator[tuple[Row, Fields]]:
        """Take each whole line apart again, into the input's row and the added fields."""
        for line in self._lines():
            row = jsonl.parse(Row(0, line))
            fields = row.fields or {}
            yield row, {name: fields.pop(name) for name in self.columns if name in fields}

    def _write_beside_input(self, path: Path, file: Input) -> None:
        answers = Spool(self._lines(), self.columns, self.keep, self.chosen)
        if self.format in ("jsonl", "json"):
            lines = (jsonl.extend_all([row], [added], answers.keep) for row, added in answers.beside(rows_of(file)))
            jsonl.write(path, self.format == "json", lines)
        elif self.format == "parquet" and file.format != "parquet":
            self._write_parquet(path, ((row, {}) for row in rows_of(file)), answers.beside(rows_of(file)))
        else:
            module_for(self.format).extend(file, answers, path)

    def _write_parquet(
        self, path: Path, typed_by: Iterable[tuple[Row, Fields]], answered: Iterable[tuple[Row, Fields]]
    ) -> None:
        from toolkit.corpus import schema

        keep = self.keep and list(dict.fromkeys(self.keep))
        schema.write(path, (row.fields or {} for row, _ in typed_by), answered, keep, self.columns)
