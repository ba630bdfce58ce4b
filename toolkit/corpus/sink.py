"""Where rows go. A file grows under a temporary name, beside a checkpoint, and takes its own name when it is whole."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from toolkit.corpus.source import require_jsonl
from toolkit.errors import ToolkitError
from toolkit.storage import read_record, sole_writer, write_record

FORMAT = 1
_CHECKPOINT_SECONDS = 1.0
_START_OVER = "Add --overwrite to start again, or choose another output."


class Checkpoint(msgspec.Struct):
    format: int
    identity: dict[str, Any]  # everything that decides the rows
    size: int  # the bytes that are safely in the partial file
    state: Any
    finished: bool = False


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def _exists(path: Path) -> ToolkitError:
    return ToolkitError(f"{path} already exists. Add --overwrite to replace it, or choose another output with -o.")


class Sink:
    """A stream, which cannot be resumed."""

    resumed: Any = None  # the state that an earlier run left

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, lines: bytes, state: object) -> None:
        self._file.write(lines)
        self._file.flush()

    def finish(self, state: object) -> None:
        pass


class _FileSink(Sink):
    def __init__(self, path: Path, identity: dict[str, Any], overwrite: bool) -> None:
        self._path, self._identity = path, msgspec.to_builtins(identity)
        self._partial, self._checkpoint = _beside(path, "partial"), _beside(path, "checkpoint")
        self._opened, self._saved_at, self._size = False, -_CHECKPOINT_SECONDS, 0
        try:
            earlier = self._earlier_run()
        except ToolkitError:
            if not overwrite:
                raise
            earlier = None
        self._published = earlier is not None and not self._partial.exists()
        if path.exists() and not overwrite and not self._published:
            raise _exists(path)
        if earlier:
            self._size, self.resumed = earlier.size, earlier.state

    def _earlier_run(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            if self._partial.exists() and self._partial.stat().st_size:
                raise ToolkitError(f"{self._partial} has no checkpoint, so it cannot be resumed. {_START_OVER}")
            return None
        earlier = read_record(self._checkpoint, Checkpoint, FORMAT, _START_OVER)
        if not earlier.size:
            return None
        if changed := [key for key, value in self._identity.items() if earlier.identity.get(key) != value]:
            raise ToolkitError(
                f"{self._path} has an unfinished run, and the {' and the '.join(changed)} changed since. "
                f"Put that back to resume. {_START_OVER}"
            )
        written = self._path if earlier.finished and not self._partial.exists() else self._partial
        if not written.exists() or written.stat().st_size < earlier.size:
            raise ToolkitError(f"{self._partial} lacks rows that its checkpoint records. {_START_OVER}")
        return earlier

    def _open(self) -> None:
        """Nothing on disk changes until there is something to write."""
        if not self._opened:
            if not self._size:
                write_record(self._checkpoint, Checkpoint(FORMAT, self._identity, 0, None))
            self._file, self._opened = self._partial.open("ab"), True
            self._file.truncate(self._size)

    def write(self, lines: bytes, state: object) -> None:
        self._open()
        super().write(lines, state)
        self._size += len(lines)
        if time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS:
            self._save(state)

    def _save(self, state: object, finished: bool = False) -> None:
        os.fsync(self._file.fileno())
        write_record(self._checkpoint, Checkpoint(FORMAT, self._identity, self._size, state, finished))
        self._saved_at = time.monotonic()

    def finish(self, state: object) -> None:
        if not self._published:
            self._open()
            self._save(state, finished=True)
            self.close()
            self._partial.replace(self._path)
        self._checkpoint.unlink()

    def close(self) -> None:
        if self._opened:
            self._file.close()


def is_stream(path: Path) -> bool:
    return str(path) == "-" or str(path).startswith(("/dev/std", "/dev/fd/")) or path.is_fifo() or path.is_char_device()


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse at once what `open_sink` would refuse after a long look at the input."""
    if is_stream(path):
        return
    require_jsonl(path)
    if path.is_dir():
        raise ToolkitError(f"The output {path} is a folder. Name a file, such as {path / 'labeled.jsonl'}.")
    if not path.resolve().parent.is_dir():
        raise ToolkitError(f"The folder {path.parent} does not exist. Create it, or choose another output.")
    if path.exists() and not overwrite and not _beside(path.resolve(), "checkpoint").exists():
        raise _exists(path)


@contextmanager
def open_sink(path: Path, identity: dict[str, Any], overwrite: bool) -> Iterator[Sink]:
    if str(path) == "-":
        yield Sink(sys.stdout.buffer)
    elif is_stream(path):
        with path.open("ab") as file:
            yield Sink(file)
    else:
        path = path.resolve() if path.is_symlink() else path
        with sole_writer(path):
            sink = _FileSink(path, identity, overwrite)
            try:
                yield sink
            finally:
                sink.close()
