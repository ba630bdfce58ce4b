"""A run's output: where it goes, the part files that workers write, and the files that are made from them."""

import io
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import BINARY, FORMATS, TABLES, Fields, FileName, Input, Row, is_stream, zstd
from toolkit.corpus.source import Source, module_for, rows_of
from toolkit.corpus.spool import LEFT_OUT, TemporaryRows
from toolkit.errors import ToolkitError, UsageError
from toolkit.storage import atomic_file, check_parent, default_output, lies_in, listed, remote, write_bytes

_FULL_RUN, _TRIAL = "labeled", "trial"  # the words in a default output's name
_ANY_INPUT = ("jsonl", "json", "parquet")

_PART_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{8})\.part(\.zst)?")  # its rows, and the CRC-32 of its bytes


def _format(name: FileName, file: Input) -> str:
    if name.format in (None, "txt") or (name.format, file.format) == ("json", "jsonl"):
        return "jsonl"
    return str(name.format)


def _name_like(file: Input, extension: str | None) -> FileName:
    """What a file's output is called, but for its stem. Plain text has no room for answers."""
    if extension:
        name = FileName.of(Path(f"stem.{extension.lstrip('.')}"))
        if name.stem != "stem" or name.format in (None, "txt"):
            choices = ", ".join(FORMATS[:-1])
            raise UsageError(f"Unknown output format {extension!r}. Use {choices}; for text, .gz or .zst may follow.")
        return name._replace(stem=file.parts.stem)
    fits = file.parts.format == "jsonl" or _format(file.parts, file) == file.format
    if fits and file.parts.extension.lower() not in ("", ".xlsm"):
        return file.parts
    return file.parts._replace(extension=".jsonl" if file.format == "txt" else f".{file.format}")


def _default_path(source: Source, extension: str | None, word: str) -> Path:
    file = source.files[0]
    if root := source.root:
        beside = source.path and source.path.is_dir()
        folder = default_output(root, f"{root.name}.{word}") if beside else default_output(root / word, word)
        return folder if remote(folder) else Path(os.path.relpath(folder))
    if not source.is_file or is_stream(file.path):
        return Path("-")
    return default_output(file.path, str(_name_like(file, extension)._replace(stem=f"{file.parts.stem}.{word}")))


def without_earlier_output(source: Source) -> Source:
    """Return the corpus less its default output folders, which a pattern such as `**` matches once they are written."""

    def without_extension(path: Path) -> Path:
        return path.parent.resolve() / FileName.of(path).stem

    for word in (_FULL_RUN, _TRIAL):
        if not source.root or not (folder := _default_path(source, None, word)).is_dir():
            continue
        present = {without_extension(file.path) for file in source.files}
        labelled = {file for file in source.files if without_extension(folder / source.relative(file)) in present}
        if labelled:  # Otherwise the folder mirrors nothing, so it is the user's own.
            source = source.only([file for file in source.files if file in labelled or not lies_in(file.path, folder)])
    return source


class Output:
    """A run's output: a stream, a file, or a folder that mirrors the input's files.

    Args:
        source: The corpus.
        path: The output, or None for the default one.
        extension: The format of a default output, or of a folder's files.
        is_trial: Whether only a sample is labelled, which has a default name of its own.

    Attributes:
        resolved_path: The path behind any link. An unfinished run keeps its files beside it.
        names: The name of each file, within a folder where there is one.
        formats: The format of each file.
        is_joined: Whether all rows go into one JSON Lines file or stream.
        needs_input: Whether the input is read again for writing, since its values would not all survive as JSON. The
            parts then hold the answers alone.

    Raises:
        ToolkitError: The output cannot hold the input's values, or would replace the input.
    """

    def __init__(self, source: Source, path: Path | None, extension: str | None = None, is_trial: bool = False) -> None:
        self.path = _default_path(source, extension, _TRIAL if is_trial else _FULL_RUN) if path is None else path
        self.is_stream = is_stream(self.path)
        self._files = source.files
        name = FileName.of(self.path)
        names_file = name.format or name.compression
        self.is_folder = bool(source.root) and not self.is_stream and (self.path.is_dir() or not names_file)
        self.resolved_path = self.path.resolve() if self.path.is_symlink() or self.is_folder else self.path
        self.names = [Path(self.path.name)]
        if self.is_folder:
            self.names = [Path(source.relative(f)).with_name(str(_name_like(f, extension))) for f in source.files]
        pairs = list(zip(map(FileName.of, self.names), source.files, strict=False))
        self.formats = ["jsonl"] if self.is_stream else [_format(name, file) for name, file in pairs]
        self.is_compressed = any(name.compression for name, _ in pairs)
        self.is_joined = not self.is_folder and self.formats == ["jsonl"]
        self.needs_input = any(
            format in (*TABLES, "xlsx") or (format == "parquet" and file.format in BINARY)
            for format, file in zip(self.formats, source.files, strict=False)
        )
        if (
            extension
            and not self.is_folder
            and _name_like(source.files[0], extension).format != (name.format or "jsonl")
        ):
            raise UsageError(f"-o {self.path} is not {extension}. Name a file of that format, or drop --output-format.")
        if not self.is_stream:
            self._check_formats(source, self.formats[0])
            self._check_places(source, is_default=path is None)
        self._check_distinct()

    @property
    def targets(self) -> list[Path]:
        """The path of each file."""
        return self.files_in(self.path) if self.is_folder else [self.path]

    def files_in(self, folder: Path) -> list[Path]:
        """Return the path of each file in a folder, as that is now."""
        folder = listed(folder)
        return [folder / name for name in self.names]

    def _check_formats(self, source: Source, format: str) -> None:
        if not self.is_joined and not source.is_file:
            raise UsageError("Piped input is read only once, so its output is JSON Lines. Name a .jsonl file with -o.")
        if not self.is_joined and source.root and not self.is_folder:
            raise UsageError(
                f"Several files are joined only as JSON Lines. Name a folder with -o, and add --output-format {format}."
            )
        for file, name in zip(self._files, map(FileName.of, self.names), strict=False):
            name.check()
            wanted = _format(name, file)
            if wanted not in (*_ANY_INPUT, file.format) and not (wanted in TABLES and file.format in TABLES):
                raise UsageError(
                    f"{name}: {wanted} cannot hold every value of {file.name} exactly. "
                    "Choose the input's own format, JSON Lines or Parquet."
                )

    def _check_places(self, source: Source, is_default: bool) -> None:
        check_parent(self.path, "choose another output")
        if self.path.is_dir() and not self.is_folder:
            raise ToolkitError(
                f"The output {self.path} is a folder. Name a file, such as {self.path / 'labeled.jsonl'}."
            )
        if self.is_folder and self.path.is_file():
            raise ToolkitError(
                f"Several files give a folder, and {self.path} is a file. Choose another output with -o."
            )
        around = [folder for folder in source.folders if lies_in(self.path, folder)]
        # A later run passes over a default output, and would read any other.
        if around and (not is_default or any(lies_in(file.path, self.path) for file in self._files)):
            raise UsageError(f"The output {self.path} lies in the input, {around[0]}. Choose another output with -o.")

    def _check_distinct(self) -> None:
        inputs = {_file_id(file.path, standard_stream=0): file for file in self._files}
        inputs.pop(None, None)
        makers: dict[Path, Input] = {}
        for file, target in zip(self._files, self.targets, strict=False):
            if same := inputs.get(_file_id(target, standard_stream=1)):
                raise UsageError(f"The output is the input, {same.name}. Choose another output with -o.")
            if (other := makers.setdefault(target, file)) is not file:
                raise UsageError(f"{other.name} and {file.name} would both give {target}. Rename one.")


def _file_id(path: Path, standard_stream: int) -> object:
    """Return what tells a regular file from all others, or None. `-` is whatever the shell has put behind a stream."""
    if remote(path):
        return path
    with suppress(OSError):
        status = os.fstat(standard_stream) if str(path) == "-" else path.stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


class PartFile(NamedTuple):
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


def matching_lines(lines: bytes, matches: Sequence[bool], for_part: bool) -> bytes:
    """Return the lines of the rows that match. A part has a line for every row, so there the others are LEFT_OUT."""
    others = LEFT_OUT if for_part else b""
    return b"".join(line if is_match else others for line, is_match in zip(io.BytesIO(lines), matches, strict=True))


def list_parts(folder: Path) -> list[PartFile]:
    """Return the parts in a folder, in no order."""
    matches = (_PART_NAME.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
    return [
        PartFile(folder / match[0], range(int(match[1]), int(match[2])), int(match[3], 16))
        for match in matches
        if match
    ]


def read_lines(parts: Iterable[PartFile]) -> Iterator[bytes]:
    """Yield the parts' lines, with their endings."""
    return chain.from_iterable(io.BytesIO(part.read()) for part in parts)


@dataclass(frozen=True)
class OutputFile:
    """All that a worker needs to write one of the output's files."""

    path: Path
    format: str
    parts: Sequence[PartFile]  # that hold its rows, and maybe a few before and after
    rows: range  # in the run
    columns: Fields  # the added ones, each with an example of its values
    keep: Sequence[str] | None
    input: Input | None  # to take the rows' own values from, where the parts hold the answers alone
    chosen: set[int] | None  # in a trial, the positions in that input of the labelled rows
    scratch: Path  # for the file while it is being written
    is_filtered: bool = False  # Then some of the parts' lines are LEFT_OUT.

    def write(self) -> None:
        """Write the file in one step."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(self.path, self.scratch) as path:
            if self.input is not None:
                self._write_beside_input(path, self.input)
            elif self.format == "parquet":
                self._write_parquet(path, self._split_lines(), self._split_lines())
            elif self.format == "jsonl" and not FileName.of(path).compression and self._fills_its_parts():
                with path.open("wb") as file:
                    file.writelines(part.read() for part in self.parts)
            else:
                jsonl.write(path, self.format == "json", self._matching_lines())

    def _fills_its_parts(self) -> bool:
        return not self.is_filtered and sum(len(part.rows) for part in self.parts) == len(self.rows)

    def _lines(self) -> Iterator[bytes]:
        skipped = self.rows.start - self.parts[0].rows.start if self.parts else 0
        return islice(read_lines(self.parts), skipped, skipped + len(self.rows))

    def _matching_lines(self) -> Iterator[bytes]:
        return filter(LEFT_OUT.__ne__, self._lines())

    def _split_lines(self) -> Iterator[tuple[Row, Fields]]:
        """Take each whole line apart again, into the input's row and the added fields."""
        for line in self._matching_lines():
            row = jsonl.parse(Row(0, line), is_output=True)
            fields = row.fields or {}
            yield row, {name: fields.pop(name) for name in self.columns if name in fields}

    def _write_beside_input(self, path: Path, file: Input) -> None:
        answers = TemporaryRows(self._lines(), self.columns, self.keep, self.chosen)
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
