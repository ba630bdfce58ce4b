"""Where rows come from: files that can be sampled and read again, or a stream that is read once."""

import hashlib
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import Input, Reading, ReadOptions
from toolkit.corpus.paths import list_files
from toolkit.corpus.rows import SAMPLE_BYTES, Block, Row, in_blocks

StrPath = str | os.PathLike[str]

_MODULES = {"json": "arrays", "csv": "delimited", "tsv": "delimited", "parquet": "parquet", "xlsx": "workbook"}


def module_for(format: str) -> Any:
    """Imported on first use, so that JSON Lines waits for no other format's library."""
    return importlib.import_module(f"toolkit.corpus.{_MODULES[format]}")


def _plain_text(file: Input, binary: Any) -> Iterator[Row]:
    return (Row.of(at, {"text": line.rstrip("\r\n")}) for at, line in enumerate(file.text(binary), 1) if line.strip())


def blocks_of(file: Input) -> Iterator[Block]:
    with file.open() as binary:
        format = file.format if file.is_file else file.format_of(binary.peek(1))
        if format == "jsonl":
            yield from jsonl.read(file, binary)
        else:
            yield from in_blocks((_plain_text if format == "txt" else module_for(format).read)(file, binary), file.name)
    file.check_unchanged()


def rows_of(file: Input) -> Iterator[Row]:
    return (jsonl.parse(row) for block in blocks_of(file) for row in block.rows)


@dataclass
class Survey:
    """What one pass over a corpus finds."""

    rows: int = 0
    digest: str = ""
    chosen: list[int] = field(default_factory=list)  # a sample's places among the rows; uniform, seeded and shuffled
    held: dict[int, Row] = field(default_factory=dict)  # the first of them, as many as are small enough to hold

    def keep(self, drawn: list[tuple[float, int]]) -> None:
        self.chosen, held, size = [place for _, place in drawn], {}, 0
        for place in self.chosen:
            if size >= SAMPLE_BYTES:
                break
            held[place] = self.held[place]
            size += len(held[place].raw)
        self.held = held


class Source:
    def __init__(self, path: StrPath | Sequence[StrPath], **reading: Unpack[ReadOptions]) -> None:
        """A file, a folder, a pattern, several of those, or `-` for standard input."""
        named = [Path(path)] if isinstance(path, str | os.PathLike) else [*map(Path, path)]
        paths, self.folders, self.root = list_files(named)
        self.files = [Input(file, Reading(**reading)) for file in paths]
        self.path = named[0] if len(named) == 1 and str(named[0]) != "-" else None
        self.is_file = self.files[0].is_file

    @property
    def name(self) -> str:
        return str(self.path or (f"{len(self.files):,} files" if self.root else self.files[0].name))

    def only(self, files: list[Input]) -> Self:
        """The corpus of some of its files, under the same root."""
        fewer = copy(self)
        fewer.files = files
        return fewer

    def relative(self, file: Input) -> str:
        return Path(os.path.relpath(file.path, self.root)).as_posix()

    def where(self, row: Row) -> str:
        return row.place if row.file else f"{self.name}, {row.place}"

    def _blocks(self) -> Iterator[Block]:
        for file in self.files:
            if self.root:
                yield Block(f"\0{self.relative(file)}\0".encode(errors="backslashreplace"), [])
            for block in blocks_of(file):
                for row in block.rows if self.root else ():
                    row.file = file.name
                yield block

    def records(self) -> Iterator[Row]:
        """Every row in order, some still unparsed."""
        return chain.from_iterable(block.rows for block in self._blocks())

    def rows(self) -> Iterator[Row]:
        """Every row in order: how each command that does not label a corpus reads one."""
        return map(jsonl.parse, self.records())

    def sample(self, size: int) -> list[Row]:
        """A seeded uniform sample in shuffled order. Of a stream, its first rows."""
        if not self.is_file:
            return list(islice(self.rows(), size))
        survey = self.survey(size)
        rows = dict(zip(sorted(survey.chosen), self.chosen_by(survey), strict=True))
        return [jsonl.parse(rows[place]) for place in survey.chosen]

    def chosen_by(self, survey: Survey) -> Iterator[Row]:
        """A survey's sample, in the corpus's order."""
        if len(survey.held) == len(survey.chosen):
            return map(survey.held.__getitem__, sorted(survey.chosen))
        chosen = set(survey.chosen)
        return (row for place, row in enumerate(self.records()) if place in chosen)

    def survey(self, sample_size: int, marker: bytes = b"", inspect: Callable[[Row], object] | None = None) -> Survey:
        """Count, fingerprint and sample the rows. `inspect` sees each one whose bytes contain `marker`."""
        survey, hasher, random = Survey(), hashlib.sha256(), np.random.default_rng(0)
        drawn: list[tuple[float, int]] = []
        bar, size = 1.0, 0
        for content, rows in self._blocks():
            hasher.update(content)
            if inspect and marker in content:
                for row in rows:
                    if marker in row.raw:
                        inspect(jsonl.parse(row))
            # The rows with the lowest random numbers are a uniform sample.
            draws = random.random(len(rows))
            for at in np.flatnonzero(draws < bar).tolist():
                drawn.append((draws.item(at), survey.rows + at))
                survey.held[survey.rows + at] = rows[at]
                size += len(rows[at].raw)
            survey.rows += len(rows)
            if len(drawn) > 2 * sample_size or size > SAMPLE_BYTES:
                survey.keep(drawn := sorted(drawn)[:sample_size])
                bar, size = drawn[-1][0] if drawn and len(drawn) == sample_size else bar, 0
        survey.keep(sorted(drawn)[:sample_size])
        survey.digest = hasher.hexdigest()
        return survey
