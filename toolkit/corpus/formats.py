"""What a file's name says: its format, and its compression."""

import importlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from toolkit.corpus.rows import in_groups
from toolkit.errors import ToolkitError

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx", "txt")
BINARY, TABLES = ("parquet", "xlsx"), ("csv", "tsv")
_EXTENSIONS = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".pq": "parquet", ".xlsm": "xlsx"}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODECS = {".gz": "gzip", ".zst": _ZSTD, ".zstd": _ZSTD}
_UNSUPPORTED = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Use .xlsx or .csv."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz"), "Use the plain files, or gzip or zstd."),
}


class Name(NamedTuple):
    stem: str
    extension: str
    compression: str  # its extension

    @classmethod
    def of(cls, path: Path) -> "Name":
        if path.suffix.lower() in _CODECS:
            return cls(Path(path.stem).stem, Path(path.stem).suffix, path.suffix)
        return cls(path.stem, path.suffix, "")

    def __str__(self) -> str:
        return "".join(self)

    @property
    def format(self) -> str | None:
        return _EXTENSIONS.get(self.extension.lower())

    @property
    def codec(self) -> Any:
        """The module that compresses it, if any."""
        return importlib.import_module(_CODECS[self.compression.lower()]) if self.compression else None

    def compress(self, content: bytes) -> bytes:
        """A piece of the file. Both codecs read joined pieces as one, so a compressed file can be resumed too."""
        if not self.compression:
            return content
        return self.codec.compress(content, **{"compresslevel": 4, "mtime": 0} if self.codec.__name__ == "gzip" else {})

    def check(self) -> None:
        if remedy := _UNSUPPORTED.get(self.extension.lower()):
            raise ToolkitError(f"{self}: {self.extension} files are not supported. {remedy}")
        if self.compression and self.format in BINARY:
            raise ToolkitError(f"{self}: {self.format} is compressed already. Use it without {self.compression}.")


def zstd() -> Any:
    """Return the Zstandard module, which is imported on first use."""
    return importlib.import_module(_ZSTD)


def is_stream(path: Path) -> bool:
    return str(path) == "-" or str(path).startswith(("/dev/std", "/dev/fd/")) or path.is_fifo() or path.is_char_device()


def open_stream(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open standard output, a pipe or a device for writing."""
    return nullcontext(sys.stdout.buffer) if str(path) == "-" else path.open("ab")


def write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file, compressed as its name says."""
    with path.open("wb") as file:
        file.writelines(Name.of(path).compress(b"".join(group)) for group in in_groups(pieces, len))
