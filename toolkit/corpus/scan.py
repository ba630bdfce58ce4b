"""The first pass over a corpus, which counts, fingerprints and samples its rows, and indexes them for the workers.

The corpus is cut into splits that can be scanned at once: byte ranges of JSON Lines, row groups of Parquet, and whole
files otherwise. Each split is indexed as small blocks that can be read again on their own. A block of plain JSON Lines
is a byte range of the input. Other formats are parsed only once, and their blocks go to a temporary file.

So a run reads its input twice, apart from a look at a file's start or footer, and a resumed run repeats the first pass.
These cases read more:

- `--agreement` on plain JSON Lines reads the blocks of its samples, for each round of teaching and each test.
- `--limit` with over 24 MB of sampled rows reads all a third time, to CSV, TSV or xlsx, or from Parquet to Parquet.
- xlsx to xlsx or Parquet reads the sheet a third time, to find its width or its columns' types.
- `--keep` with a field that no sampled row has reads plain JSON Lines as far as the first row that has it.
- A change of plan after an audit, or a lost worker, reads the shards that were under way again.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import BLOCK_BYTES, BUFFER_BYTES, SAMPLE_BYTES, Input, Row, in_groups, weight, zstd
from toolkit.corpus.source import Source, blocks_of, module_for
from toolkit.errors import ToolkitError
from toolkit.storage import digest, open_new, will_read

SPLIT_BYTES = 32 << 20
_NUMBERS_AT_ONCE = 1 << 18

_encode_rows = msgspec.msgpack.Encoder(enc_hook=str).encode
_decode_rows = msgspec.msgpack.Decoder(list[Row]).decode


class StoredBlock(msgspec.Struct, array_like=True, gc=False):
    """Consecutive rows of one input file, as a byte range of that file or of a temporary one."""

    path: Path
    offset: int
    size: int
    checksum: int
    rows: int
    first_row: int  # in the whole corpus
    first_line: int | None  # None in a temporary file, whose rows know their lines
    file: str  # the input's name, where the corpus has several files
    row_bytes: int  # the `weight` of the rows as JSON

    def parse(self, content: bytes) -> list[Row]:
        """Return the rows in the block's bytes.

        Raises:
            ToolkitError: These are not the bytes that were scanned.
        """
        if zlib.crc32(content) != self.checksum:
            raise ToolkitError(f"{self.path} changed while it was being labelled. Put it back, or add --restart.")
        if self.first_line is None:
            return _decode_rows(zstd().decompress(content))
        return jsonl.split_rows(content, self.first_line, self.file)


def read_blocks(blocks: Iterable[StoredBlock]) -> Iterator[list[Row]]:
    """Yield each block's rows. A file stays open for its consecutive blocks."""
    for path, consecutive in groupby(blocks, lambda block: block.path):
        in_file = list(consecutive)
        with path.open("rb", BUFFER_BYTES) as file:
            will_read(file, (range(block.offset, block.offset + block.size) for block in in_file))
            for block in in_file:
                file.seek(block.offset)
                yield block.parse(file.read(block.size))


class Reservoir:
    """A uniform sample: the rows with the lowest random numbers. Only the first of them are held if rows are long."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[tuple[float, int, Row | None]] = []  # a row's random number, its position, and the row
        self._highest = 1.0  # No row with a higher number can enter the sample any more.
        self._new_bytes = 0

    def offer(self, rows: Sequence[Row], first_position: int, random: np.random.Generator) -> None:
        """Draw a number for each of some consecutive rows."""
        numbers = random.random(len(rows))
        for at in np.flatnonzero(numbers < self._highest).tolist():
            self.add(numbers.item(at), first_position + at, rows[at])

    def add(self, number: float, position: int, row: Row | None) -> None:
        """Add a row whose number is drawn already."""
        self._entries.append((number, position, row))
        self._new_bytes += weight(row.raw) if row else 0
        if len(self._entries) > 2 * self._size or self._new_bytes > SAMPLE_BYTES:
            self.entries()

    def entries(self) -> list[tuple[float, int, Row | None]]:
        """Return the sample in random order, and forget the other rows."""
        lowest = sorted(self._entries, key=itemgetter(0))[: self._size]
        self._entries = []
        self._new_bytes = held_bytes = 0
        for number, position, row in lowest:
            held_bytes += weight(row.raw) if row else SAMPLE_BYTES
            fits = held_bytes <= SAMPLE_BYTES or not self._entries
            self._entries.append((number, position, row if fits else None))
        if lowest and len(lowest) == self._size:
            self._highest = lowest[-1][0]
        return self._entries


class Segment(NamedTuple):
    """A part of one file that can be read alone."""

    file: Input
    relative_path: str  # empty where the corpus is one file
    size: int
    byte_range: range | None = None
    row_groups: range | None = None


class ScanSettings(NamedTuple):
    """What a scan is to find, beside counts and a fingerprint."""

    sample_size: int
    block_bytes: int = BLOCK_BYTES
    temporary_folder: Path | None = None  # Without one, no blocks are indexed.
    copy_all: bool = False  # Plain JSON Lines goes to the temporary files too.
    inspections: Sequence[tuple[bytes, Callable[[Row], object]]] = ()  # Each function sees the rows with its bytes.
    most_splits: int = 0  # If given, only so many evenly spaced splits are read, and only the sample is of use.


@dataclass
class Scan:
    """What the first pass found, in a split or in a whole corpus."""

    sample: Reservoir
    rows: int = 0
    last_line: int = 0  # of the last segment, if that is a byte range
    digest: str = ""
    blocks: list[StoredBlock] = field(default_factory=list)
    file_rows: dict[str, int] = field(default_factory=dict)  # by relative path
    doubtful_headings: list[set[str]] = field(default_factory=list)  # what the reader noted of each segment's file

    def sampled_rows(self) -> list[Row]:
        """Return the sample's rows that are held, in random order."""
        return [row for _, _, row in self.sample.entries() if row]

    def sampled_positions(self) -> list[int]:
        """Return the positions of all the sample's rows, in ascending order."""
        return sorted(position for _, position, _ in self.sample.entries())

    def rows_in_sample(self, source: Source) -> Iterator[Row]:
        """Yield all the sample's rows in the corpus's order. The corpus is read again if they are not all held."""
        by_position = {position: row for _, position, row in self.sample.entries()}
        if all(by_position.values()):
            return filter(None, map(by_position.get, sorted(by_position)))
        return (row for position, row in enumerate(source.records()) if position in by_position)

    def parsed_sample(self, source: Source) -> list[Row]:
        """Return all the sample's rows, parsed and in random order."""
        rows = dict(zip(self.sampled_positions(), self.rows_in_sample(source), strict=True))
        return [jsonl.parse(rows[position]) for _, position, _ in self.sample.entries()]

    def rows_at(self, positions: Sequence[int]) -> Iterator[Row]:
        """Yield the rows at ascending positions, reading only the blocks that hold them."""
        owners = np.searchsorted([block.first_row for block in self.blocks], positions, side="right") - 1
        numbers, counts = np.unique(owners, return_counts=True)
        blocks = [self.blocks[number] for number in numbers]
        remaining = iter(positions)
        for block, rows, count in zip(blocks, read_blocks(blocks), counts.tolist(), strict=True):
            yield from (rows[position - block.first_row] for position in islice(remaining, count))


def _segments(source: Source, file: Input, split_bytes: int, copy_all: bool) -> Iterator[Segment]:
    whole = Segment(file, source.relative(file) if source.root else "", file.size)
    if file.format == "jsonl" and not (file.parts.compression or file.reading.encoding or copy_all):
        for start in range(0, max(file.size, 1), split_bytes):
            size = min(split_bytes, file.size - start)
            yield whole._replace(size=size, byte_range=range(start, start + size))
    elif file.format == "parquet" and file.size > split_bytes // 4:
        sizes = enumerate(size for _, size in module_for("parquet").row_groups(file))
        for groups in filter(None, in_groups(sizes, itemgetter(1), split_bytes)):
            size = sum(size for _, size in groups)
            yield whole._replace(size=size, row_groups=range(groups[0][0], groups[-1][0] + 1))
    else:
        yield whole


def _splits(source: Source, split_bytes: int, copy_all: bool) -> list[list[Segment]]:
    """A full segment ends its split, so only a split's first segment can begin in the middle of a file."""
    segments = (segment for file in source.files for segment in _segments(source, file, split_bytes, copy_all))
    return [split for split in in_groups(segments, lambda segment: segment.size, split_bytes) if split]


def scan_split(settings: ScanSettings, number: int, segments: list[Segment], lines_before: int = 0) -> Scan:
    """Scan one split.

    Args:
        settings: What to find.
        number: The split's number, which seeds its sample and names its temporary file.
        segments: The split. Only the first segment can begin in the middle of a file's lines.
        lines_before: The lines of that file before the split, if they are known.

    Returns:
        The findings, with rows counted from the split's start.
    """
    scan = Scan(Reservoir(settings.sample_size))
    random = np.random.default_rng([0, number] if number else 0)
    hasher = hashlib.sha256()
    with ExitStack() as stack:
        temporary_file = None
        for segment in segments:
            rows_before = scan.rows
            hasher.update(f"\0{segment.relative_path}\0".encode(errors="backslashreplace"))
            for block, content, rows in _read_segment(segment, settings, lines_before, scan):
                hasher.update(content)
                if settings.temporary_folder and rows:
                    if block.first_line is None:
                        block.path = settings.temporary_folder / f"{number}.rows"
                        temporary_file = temporary_file or stack.enter_context(open_new(block.path))
                        _copy_block(block, rows, temporary_file)
                    scan.blocks.append(block)
                for marker, inspect in settings.inspections:
                    if marker in content:
                        _inspect(rows, marker, inspect)
                scan.sample.offer(rows, scan.rows, random)
                scan.rows += len(rows)
            earlier_rows = scan.file_rows.get(segment.relative_path, 0)
            scan.file_rows[segment.relative_path] = earlier_rows + scan.rows - rows_before
            scan.doubtful_headings.append(segment.file.doubtful_headings)
            lines_before = 0
    scan.sample.entries()
    scan.digest = hasher.hexdigest()
    return scan


def _read_segment(
    segment: Segment, settings: ScanSettings, lines_before: int, scan: Scan
) -> Iterator[tuple[StoredBlock, bytes, list[Row]]]:
    """Yield each block with its bytes and its rows. A block with no first line is still to be stored."""
    file = segment.file
    name = file.name if segment.relative_path else ""
    if segment.byte_range is not None:
        scan.last_line = lines_before
        for offset, content in jsonl.read_range(file, segment.byte_range, settings.block_bytes, lines_before + 1):
            first_line = scan.last_line + 1
            rows = jsonl.split_rows(content, first_line, name)
            scan.last_line += content.count(b"\n")
            place = file.path, offset, len(content), zlib.crc32(content)
            yield StoredBlock(*place, len(rows), scan.rows, first_line, name, weight(content)), content, rows
        return
    every_row = (row for block in blocks_of(file, segment.row_groups) for row in block.rows)
    for rows in in_groups(every_row, lambda row: len(row.raw), settings.block_bytes):
        for row in rows if name else ():
            row.file = name
        content = b"".join([row.raw for row in rows])
        yield StoredBlock(file.path, 0, 0, 0, len(rows), scan.rows, None, name, weight(content)), content, rows


def _copy_block(block: StoredBlock, rows: list[Row], temporary_file: Any) -> None:
    stored = zstd().compress(_encode_rows(rows), level=1)
    block.offset = temporary_file.tell()
    block.size = len(stored)
    block.checksum = zlib.crc32(stored)
    temporary_file.write(stored)


def _inspect(rows: list[Row], marker: bytes, inspect: Callable[[Row], object]) -> None:
    for row in rows:
        if marker in row.raw:
            inspect(jsonl.parse(row))


def _try_scan_split(settings: ScanSettings, number: int, segments: list[Segment]) -> Scan | None:
    """Give None in place of an error whose line number would be wrong."""
    if segments[0].byte_range and segments[0].byte_range.start:
        with suppress(ToolkitError):
            return scan_split(settings, number, segments)
        return None
    return scan_split(settings, number, segments)


def scan_corpus(
    source: Source, settings: ScanSettings, map_splits: Callable[..., Iterable[Any]] = map, split_bytes: int = 0
) -> Scan:
    """Scan a corpus of files.

    Args:
        source: The corpus.
        settings: What to find.
        map_splits: Works like `map`, and may share the splits among workers. The result does not depend on it.
        split_bytes: About the size of a split, which the sample depends on. By default, SPLIT_BYTES.

    Raises:
        ToolkitError: A file cannot be read, or one of `settings.inspections` refuses a row.
    """
    split_bytes = split_bytes or SPLIT_BYTES
    splits = _splits(source, split_bytes, settings.copy_all)
    if 0 < settings.most_splits < len(splits):
        splits = [splits[number] for number in np.linspace(0, len(splits) - 1, settings.most_splits, dtype=int)]
    whole = Scan(Reservoir(settings.sample_size))
    digests = []
    found = map_splits(partial(_try_scan_split, settings), range(len(splits)), splits)
    for number, (split, scan) in enumerate(zip(splits, found, strict=True)):
        first = split[0]
        lines_before = whole.last_line if first.byte_range and first.byte_range.start else 0
        if scan is None:
            scan = scan_split(settings, number, split, lines_before)
        elif lines_before:
            _shift_lines(scan, split, lines_before)
        for block in scan.blocks:
            block.first_row += whole.rows
        for random_number, position, row in scan.sample.entries():
            whole.sample.add(random_number, whole.rows + position, row)
        for relative_path, rows in scan.file_rows.items():
            whole.file_rows[relative_path] = whole.file_rows.get(relative_path, 0) + rows
        for segment, headings in zip(split, scan.doubtful_headings, strict=True):
            segment.file.doubtful_headings = headings  # A worker has read its own copy of the file's description.
        whole.blocks += scan.blocks
        whole.rows += scan.rows
        whole.last_line = scan.last_line
        digests.append(scan.digest)
    whole.digest = digest(digests)
    return whole


def _shift_lines(scan: Scan, split: list[Segment], lines_before: int) -> None:
    """Correct the lines in a split's first segment, which was scanned before the earlier lines were counted."""
    rows_in_segment = scan.file_rows[split[0].relative_path]
    for block in scan.blocks:
        if block.first_row < rows_in_segment and block.first_line:
            block.first_line += lines_before
    for _, position, row in scan.sample.entries():
        if row and position < rows_in_segment:
            row.line += lines_before
    if len(split) == 1:
        scan.last_line += lines_before


def random_positions(rows: int, size: int) -> list[int]:
    """Return, in random order, the positions of the sample that a scan draws from one split of so many rows."""
    random = np.random.default_rng(0)
    numbers, positions = np.empty(0), np.empty(0, int)
    for start in range(0, rows, _NUMBERS_AT_ONCE):
        new_positions = np.arange(start, min(start + _NUMBERS_AT_ONCE, rows))
        numbers = np.concatenate([numbers, random.random(len(new_positions))])
        lowest = np.argsort(numbers)[:size]
        numbers, positions = numbers[lowest], np.concatenate([positions, new_positions])[lowest]
    return positions.tolist()


def sample_rows(source: Source, size: int) -> list[Row]:
    """Return a seeded uniform sample of parsed rows, in random order. Of a stream, return its first rows."""
    if not source.is_file:
        return list(islice(source.rows(), size))
    return scan_corpus(source, ScanSettings(size)).parsed_sample(source)
