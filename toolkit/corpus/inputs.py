"""One input file, whatever its format: what its name says, how to read it, and the rows that it gives."""

import importlib
import io
import json
import logging
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict, cast

import msgspec

from toolkit.errors import ToolkitError, UsageError, flag, suggest
from toolkit.storage import file_state, remote

log = logging.getLogger(__name__)

ROW_BYTES = 16 << 20
NESTING = 500
ROW_CONTAINERS = 1_000_000  # the most lists and objects in a row
TOO_MANY_CONTAINERS = f"the row has more lists and objects than the limit of {ROW_CONTAINERS:,}"
BUFFER_BYTES = 8192  # With Python's default of 128 KiB, reading a small byte range would read far past its end.
BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 24_000_000  # the most that a sample holds in memory, by `weight`

Fields = dict[str, Any]

to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx", "txt")
BINARY = ("parquet", "xlsx")
TABLES = ("csv", "tsv")
_FORMATS_BY_OPTION = {
    "encoding": ("jsonl", "json", *TABLES, "txt"),
    "no_header": (*TABLES, "xlsx", "txt"),
    "header_line": (*TABLES, "xlsx"),
    "delimiter": TABLES,
    "quote": TABLES,
    "sheet": ("xlsx",),
    "rows_field": ("json",),
}
_EXTENSIONS = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".pq": "parquet", ".xlsm": "xlsx"}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODECS = {".gz": "gzip", ".zst": _ZSTD, ".zstd": _ZSTD}
_UNSUPPORTED = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Use .xlsx or .csv."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz"), "Use the plain files, or gzip or zstd."),
}

# An array of objects, or an object that spans lines.
_JSON_VALUES = re.compile(r'\s*(\[\s*\{\s*["}]|\[\s*\]\s*$|\{\s*\n\s*")')
_UP_TO_CONTAINER = re.compile(rb'(?:[^"\[{]++|"(?:[^"\\]++|\\.)*+"?)*+[\[{]?')
_JSON_LINES = re.compile(r'\s*\{\s*"')
_HEADER = re.compile(r'(?=.*[\t,;])(\S*[,;]|.*\t)?"?text"?([\t,;](?! )|\r?\n)', re.IGNORECASE)
_DELIMITER_NAMES: dict[str | None, str] = {"tab": "\t", r"\t": "\t", r"\x01": "\x01", r"\001": "\x01"}  # Hive's is 1.


class Row(msgspec.Struct, gc=False):  # Millions pass through, and the collector would walk each several times.
    line: int  # where it starts; in Parquet and xlsx, the row's number
    raw: bytes  # as JSON, on one line
    fields: Fields | None = None
    problem: str = ""  # why there are no fields. With neither, `raw` is still to be parsed.
    file: str = ""  # where the corpus has several

    @classmethod
    def of(cls, line: int, fields: Fields) -> "Row":
        raw = to_json(fields)
        return cls(line, raw, None, TOO_MANY_CONTAINERS) if has_too_many_containers(raw) else cls(line, raw, fields)

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


def has_too_many_containers(json_text: bytes) -> bool:
    """Count a row's lists and objects without building them. Brackets within strings do not count."""
    if len(json_text) <= ROW_CONTAINERS or json_text.count(b"[") + json_text.count(b"{") <= ROW_CONTAINERS:
        return False
    # Each match ends with one opening bracket. After the last of those come the row's end, and an empty match.
    return any(islice(_UP_TO_CONTAINER.finditer(json_text), ROW_CONTAINERS + 2, None))


def weight(json_text: bytes) -> int:
    """Return the size by which samples and shards are bounded. Parsed, JSON takes at most about six times this."""
    containers = json_text.count(b"[") + json_text.count(b"{")
    return len(json_text) + 24 * containers + 6 * json_text.count(b",")


class Block(NamedTuple):
    """Consecutive rows, with the bytes that they came from."""

    content: bytes
    rows: list[Row]


def too_large(name: str, line: int) -> ToolkitError:
    return ToolkitError(
        f"{name}, line {line}: the row is over the limit of {ROW_BYTES >> 20} MiB. Shorten or split it. If it is many "
        "rows, look for an unclosed quote or for missing line breaks, or name their list in JSON with --rows-field."
    )


def in_groups[Item](
    items: Iterable[Item], size_of: Callable[[Item], float], most: float = BLOCK_BYTES
) -> Iterator[list[Item]]:
    """Consecutive items, about `most` in size. There is always a last group, even if it is empty."""
    held: list[Item] = []
    size: float = 0
    for item in items:
        held.append(item)
        if (size := size + size_of(item)) >= most:
            yield held
            held, size = [], 0
    yield held


def in_blocks(rows: Iterable[Row], name: str) -> Iterator[Block]:
    for group in in_groups(rows, lambda row: len(row.raw)):
        if group and len(group[-1].raw) > ROW_BYTES:
            raise too_large(name, group[-1].line)
        yield Block(b"".join([row.raw for row in group]), group)


def as_text(value: object) -> str:
    """A value as a table's cell holds it: a list or an object becomes JSON."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()  # for lone surrogates
    try:
        return "" if value is None else to_json(value).decode().strip('"')
    except UnicodeEncodeError:
        return as_text(json.dumps(value, ensure_ascii=False))


def numbered(rows: Iterable[object], text_field: str) -> Iterator[Row]:
    """Rows that were given in Python."""
    for line, row in enumerate(rows, 1):
        fields = {text_field: row} if isinstance(row, str) else dict(row) if isinstance(row, Mapping) else None
        yield Row(line, b"", fields, f"the row is of type {type(row).__name__}, and must be text or a mapping")


class FileName(NamedTuple):
    stem: str
    extension: str
    compression: str  # its extension

    @classmethod
    def of(cls, path: Path) -> "FileName":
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
        file.writelines(FileName.of(path).compress(b"".join(group)) for group in in_groups(pieces, len))


class ReadOptions(TypedDict, total=False):
    """The keywords that say how to read a corpus.

    Keyword Args:
        format: The corpus's format, where its name does not say.
        encoding: Its text's encoding, such as "cp1252". By default, UTF-8.
        no_header: Whether a table's first row is data.
        header_line: The line of a table's header, counted from 1.
        delimiter: A character, or "tab".
        quote: A character, "backslash" or "none".
        sheet: The name of a workbook's sheet.
        rows_field: Where a JSON object holds the list of rows.
    """

    format: str | None
    encoding: str | None
    no_header: bool
    header_line: int | None
    delimiter: str | None
    quote: str | None
    sheet: str | None
    rows_field: str | None


@dataclass(frozen=True)
class Reading:
    """`ReadOptions`, checked and with their defaults.

    Raises:
        UsageError: An option has no valid value, or contradicts another.
    """

    format: str | None = None
    encoding: str | None = None
    no_header: bool = False
    header_line: int | None = None
    delimiter: str | None = None
    quote: str | None = None
    sheet: str | None = None
    rows_field: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise UsageError(f"Unknown format {self.format!r}. {suggest(self.format, FORMATS)}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"Unknown encoding {self.encoding!r}. Use a name such as cp1252 or utf-16.") from None
        object.__setattr__(self, "delimiter", _DELIMITER_NAMES.get(self.delimiter, self.delimiter))
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in "\r\n\"'"):
            raise UsageError(f"The delimiter is {self.delimiter!r}. Give one character, such as ';', or `tab`.")
        if self.quote not in (None, '"', "'", "backslash", "none"):
            raise UsageError(f"The quote is {self.quote!r}. Give \" or ' or `backslash` or `none`.")
        if self.header_line is not None and (self.header_line < 1 or self.no_header):
            raise UsageError("--header-line takes a line's number from 1 on, and cannot go with --no-header.")


class Input:
    """One file or stream, with how to read it.

    Attributes:
        doubtful_headings: Once a table has been read, its headings that could be a first row's texts.

    Raises:
        ToolkitError: The path does not exist, or its format cannot be read from there.
    """

    def __init__(self, path: Path, reading: Reading) -> None:
        path = cast(Path, url.pinned()) if (url := remote(path)) else path
        self.path = path
        self.reading = reading
        self.parts = FileName.of(path)
        self._piped = str(path) == "-"
        self.name = "standard input" if self._piped else str(path)
        if not self._piped and not path.exists():
            raise ToolkitError(f"{path} does not exist. Check the path.")
        self.parts.check()
        self.is_file = not self._piped and path.is_file()
        self._state = self._stat(path)
        self._notices: set[str] = set()
        self.doubtful_headings: set[str] = set()
        if self.format_of(b"") in BINARY and not self.is_file:
            raise UsageError(f"{self.format} cannot be read from a pipe. Name the file.")

    def _stat(self, path: Path) -> tuple[Any, ...]:
        return file_state(path) if self.is_file else (0,)

    @property
    def size(self) -> int:
        """The file's bytes when it was listed, or 0 for a stream."""
        return self._state[0]

    def check_unchanged(self, now: Path) -> None:
        """Raise ToolkitError if the file may have changed since it was listed. `now` is its path, looked up again."""
        if self._stat(now) != self._state:
            raise ToolkitError(
                f"{self.name} changed while it was being labelled. If its content is the same, run the same command "
                "to go on. Otherwise add --restart."
            )

    def notice(self, message: str) -> None:
        """Warn once, however often the file is read."""
        if message not in self._notices:
            self._notices.add(message)
            log.warning("%s, %s", self.name, message)

    def format_of(self, start: bytes) -> str:
        """Return the format of a file that begins with `start`, which decides for .json, .jsonl and .txt."""
        reading, named = self.reading, self.parts.format
        if reading.format or named in (*TABLES, *BINARY):
            return reading.format or str(named)
        text = start.decode(reading.encoding or "utf-8", "ignore").removeprefix("\ufeff")
        if named in (None, "txt") and (reading.delimiter or (named and _HEADER.match(text))):
            return "tsv" if "\t" in (reading.delimiter or text.partition("\n")[0]) else "csv"
        if reading.rows_field or _JSON_VALUES.match(text) or (named == "json" and text.lstrip().startswith("[")):
            return "json"
        if named != "txt" or _JSON_LINES.match(text):
            return "jsonl"
        tabs = [line.strip().count("\t") for line in text.split("\n")[:-1][:20] if line.strip()]
        if len(tabs) > 1 and len(set(tabs)) == 1 and tabs[0]:
            raise ToolkitError(
                f"{self.name} has tabs in every line. Add --format tsv if it is a table, or --format txt if each line "
                "is one text."
            )
        return "txt"

    @cached_property
    def format(self) -> str:
        if not self.is_file or (remote(self.path) and self.parts.format in (*TABLES, *BINARY)):
            return self.format_of(b"")
        with self.open() as binary:
            return self.format_of(binary.peek(1))

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the file as a buffered stream of bytes, decompressed."""
        codec = self.parts.codec
        damage = (EOFError, zlib.error, getattr(codec, "BadGzipFile", None) or codec.ZstdError) if codec else ()
        try:
            with ExitStack() as stack:
                binary = sys.stdin.buffer if self._piped else stack.enter_context(self.path.open("rb", BUFFER_BYTES))
                yield stack.enter_context(codec.open(binary)) if codec else binary
        except damage as error:
            raise ToolkitError(
                f"{self.name} cannot be decompressed ({error}). Copy it again, or correct its extension."
            ) from None

    def text(self, binary: Any, most: int | None = None) -> Iterator[str]:
        """Yield the lines, with their endings. With `most`, longer lines come in pieces of that many characters."""
        encoding, line = self.reading.encoding or "utf-8", 1
        stream = io.TextIOWrapper(binary, encoding, newline="")
        try:
            piece = stream.readline(most or ROW_BYTES + 2).removeprefix("\ufeff")
            while piece:
                if len(piece) > ROW_BYTES and not most:
                    raise too_large(self.name, line)
                yield piece
                line += piece[-1] in "\r\n"
                piece = stream.readline(most or ROW_BYTES + 2)
        except UnicodeError as error:
            line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise ToolkitError(
                f"{self.name}, line {line}: this is not {encoding.upper()} text. Name its encoding with --encoding: "
                "cp1252 for Excel's plain CSV in Western Europe and America, or utf-16 for what Windows calls Unicode."
            ) from None
        finally:
            if not binary.closed:
                stream.detach()  # or else it would close standard input


def check_options_apply(files: Sequence[Input]) -> None:
    """Raise UsageError for a reading option that none of the files, which share their options, has a use for."""
    for option, formats in _FORMATS_BY_OPTION.items():
        if files and getattr(files[0].reading, option) and not any(file.format in formats for file in files):
            raise UsageError(
                f"{flag(option)} is for {', '.join(formats)}, and {files[0].name} is read as {files[0].format}. "
                "Leave it out, or name the real format with --format."
            )
