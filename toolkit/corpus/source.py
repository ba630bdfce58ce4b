"""Where rows come from: files that can be read again, or a stream that is read once."""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self, Unpack

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import Input, Reading, ReadOptions
from toolkit.corpus.paths import list_files
from toolkit.corpus.rows import Block, Row, in_blocks
from toolkit.storage import as_path, remote

StrPath = str | os.PathLike[str]

_MODULES = {"json": "arrays", "csv": "delimited", "tsv": "delimited", "parquet": "parquet", "xlsx": "workbook"}


def module_for(format: str) -> Any:
    """Return a format's reader and writer. It is imported on first use, so JSON Lines waits for no other library."""
    return importlib.import_module(f"toolkit.corpus.{_MODULES[format]}")


def _plain_text(file: Input, binary: Any) -> Iterator[Row]:
    return (Row.of(at, {"text": line.rstrip("\r\n")}) for at, line in enumerate(file.text(binary), 1) if line.strip())


def blocks_of(file: Input, row_groups: range | None = None) -> Iterator[Block]:
    """Yield a file's rows in blocks, some still unparsed. Of Parquet, `row_groups` reads only those groups."""
    with file.open() as binary:
        format = file.format if file.is_file else file.format_of(binary.peek(1))
        if format == "jsonl":
            yield from jsonl.read(file, binary)
        elif format == "txt":
            yield from in_blocks(_plain_text(file, binary), file.name)
        elif row_groups is None:
            yield from in_blocks(module_for(format).read(file, binary), file.name)
        else:
            yield from in_blocks(module_for(format).read(file, binary, row_groups), file.name)


def rows_of(file: Input) -> Iterator[Row]:
    """Yield a file's rows, parsed."""
    return (jsonl.parse(row) for block in blocks_of(file) for row in block.rows)


class Source:
    """A corpus, with how to read it.

    Args:
        path: A file, a folder or a pattern, here or as a URL; several of those; or `-` for standard input.
        **reading: The options that settle an ambiguous file, such as `encoding` or `delimiter`.

    Raises:
        ToolkitError: A path does not exist, or holds no corpus file.

    Example:
        >>> toolkit.evaluate(toolkit.Source("check.csv", encoding="cp1252"))
    """

    def __init__(self, path: StrPath | Sequence[StrPath], **reading: Unpack[ReadOptions]) -> None:
        named = [*map(as_path, path)] if isinstance(path, Iterable) and not isinstance(path, str) else [as_path(path)]
        paths, self.folders, self.root = list_files(named)
        self.files = [Input(file, Reading(**reading)) for file in paths]
        self.path = named[0] if len(named) == 1 and str(named[0]) != "-" else None
        self.is_file = self.files[0].is_file

    @property
    def name(self) -> str:
        """What a message calls the corpus."""
        return str(self.path or (f"{len(self.files):,} files" if self.root else self.files[0].name))

    @property
    def size(self) -> int:
        """The bytes in all its files, or 0 for a stream."""
        return sum(file.size for file in self.files)

    def only(self, files: list[Input]) -> Self:
        """Return the corpus of some of its files, under the same root."""
        fewer = copy(self)
        fewer.files = files
        return fewer

    def relative(self, file: Input) -> str:
        """Return a file's path below the corpus's root."""
        if self.root and remote(self.root):
            return file.path.relative_to(self.root).as_posix()
        return Path(os.path.relpath(file.path, self.root)).as_posix()

    def check_unchanged(self) -> None:
        """Raise ToolkitError if a file may have changed since it was listed."""
        paths: list[Any] = [file.path for file in self.files]
        if url := remote(paths[0]):
            paths = url.looked_up_again(paths)
        for file, path in zip(self.files, paths, strict=True):
            file.check_unchanged(path)

    def where(self, row: Row) -> str:
        """Return a row's file and line, for a message."""
        return row.place if row.file else f"{self.name}, {row.place}"

    def records(self) -> Iterator[Row]:
        """Yield every row in order, some still unparsed."""
        for file in self.files:
            for block in blocks_of(file):
                for row in block.rows if self.root else ():
                    row.file = file.name
                yield from block.rows

    def rows(self) -> Iterator[Row]:
        """Yield every row in order, parsed."""
        return map(jsonl.parse, self.records())
