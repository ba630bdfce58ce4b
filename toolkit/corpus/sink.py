"""Where rows go. They grow under a temporary name, beside a checkpoint, and take their own name when whole."""

import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from toolkit.corpus.formats import Name
from toolkit.corpus.output import Output
from toolkit.corpus.spool import Spool
from toolkit.errors import ToolkitError
from toolkit.storage import read_record, sole_writer, write_record

log = logging.getLogger(__name__)

FORMAT = 1
_CHECKPOINT_SECONDS = 1.0
_START_OVER = "Add --overwrite to start again, or choose another output."

ReadSpool = Callable[[Path], Spool]
Formerly = Mapping[str, Sequence[Any]]  # other values that an unfinished run may have for keys of the identity


class Checkpoint(msgspec.Struct):
    format: int
    identity: dict[str, Any]  # everything that decides the rows
    size: int  # the bytes that are safely in the partial file
    state: Any
    finished: bool = False  # Only renaming remains.


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def _staging_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """An empty hidden folder beside `path`, which is removed if the block fails. Hold the path's lock."""
    shutil.rmtree(folder := _staging_folder(path), ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def check_free(targets: Iterable[Path]) -> None:
    if taken := next(filter(Path.exists, targets), None):
        raise ToolkitError(f"{taken} already exists. Add --overwrite to replace it, or choose another output with -o.")


class Sink:
    """A stream, which cannot be resumed."""

    resumed: Any = None  # the state that an earlier run left

    def __init__(self, file: BinaryIO, folder: Path) -> None:
        self._file, self.folder = file, folder  # The folder is for what a run keeps until it is finished.

    def lines(self) -> Iterator[bytes]:
        """Those that an earlier run wrote. Read no more than its state counts."""
        return iter(())

    def write(self, lines: bytes, state: object) -> None:
        self._file.write(lines)
        self._file.flush()

    def finish(self, state: object, answers: ReadSpool) -> None:
        pass


class _FileSink(Sink):
    def __init__(
        self, path: Path, output: Output, identity: dict[str, Any], overwrite: bool, formerly: Formerly
    ) -> None:
        self._formerly, self.folder = formerly, path.with_name(f".{path.name}.student")
        self._path, self._output, self._identity = path, output, msgspec.to_builtins(identity)
        self._partial, self._checkpoint = _beside(path, "partial"), _beside(path, "checkpoint")
        self._opened, self._saved_at, self._size = False, -_CHECKPOINT_SECONDS, 0
        self._compress = bytes if output.is_assembled else Name.of(output.path).compress
        # Each file of the output, and where it waits for its name.
        self._waiting = {path: self._partial}
        if output.is_assembled:
            folder = _staging_folder(path)
            self._waiting = {path / name if output.is_folder else path: folder / name for name in output.names}
        try:
            earlier = self._earlier_run()
        except ToolkitError:
            if not overwrite:
                raise
            earlier = None
        if earlier:
            self._size, self.resumed = earlier.size, earlier.state
        whole = all(target.exists() or waiting.exists() for target, waiting in self._waiting.items())
        self._finished = bool(earlier and earlier.finished and whole)
        if not overwrite:
            check_free(target for target, waiting in self._waiting.items() if waiting.exists() or not self._finished)

    def _earlier_run(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            if self._partial.exists() and self._partial.stat().st_size:
                raise ToolkitError(f"{self._partial} has no checkpoint, so it cannot be resumed. {_START_OVER}")
            return None
        earlier = read_record(self._checkpoint, Checkpoint, FORMAT, _START_OVER)
        if not earlier.size and not earlier.finished:
            return None
        accepted = {key: [value, *self._formerly.get(key, ())] for key, value in self._identity.items()}
        if changed := [key for key, values in accepted.items() if earlier.identity.get(key) not in values]:
            raise ToolkitError(
                f"{self._path} has an unfinished run, and the {' and the '.join(changed)} changed since. "
                f"Put that back to resume. {_START_OVER}"
            )
        published = earlier.finished and not self._partial.exists() and all(map(Path.exists, self._waiting))
        if not published and (not self._partial.exists() or self._partial.stat().st_size < earlier.size):
            raise ToolkitError(f"{self._partial} lacks rows that its checkpoint records. {_START_OVER}")
        return earlier

    def lines(self) -> Iterator[bytes]:
        codec = None if self._output.is_assembled else Name.of(self._output.path).codec
        with codec.open(self._partial) if codec else self._partial.open("rb") as file:
            yield from file

    def _open(self) -> None:
        """Nothing on disk changes until there is something to write."""
        if not self._opened:
            if not self._size:
                write_record(self._checkpoint, Checkpoint(FORMAT, self._identity, 0, None))
            self._file, self._opened = self._partial.open("ab"), True
            self._file.truncate(self._size)

    def write(self, lines: bytes, state: object) -> None:
        self._open()
        super().write(content := self._compress(lines), state)
        self._size += len(content)
        if time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS:
            self._save(state)

    def _save(self, state: object, finished: bool = False) -> None:
        os.fsync(self._file.fileno())
        write_record(self._checkpoint, Checkpoint(FORMAT, self._identity, self._size, state, finished))
        self._saved_at = time.monotonic()

    def finish(self, state: object, answers: ReadSpool) -> None:
        if not self._finished:
            self._open()
            if not self._size:
                self.write(b"", state)  # Even an empty file has a header if it is compressed.
            if self._output.is_assembled:
                self._save(state)
                log.info("Writing %s.", self._output.path)
                with staging(self._path) as folder:
                    self._output.assemble(answers(self._partial), folder)
                    for waiting in self._waiting.values():
                        sync(waiting)
            self._save(state, finished=True)
            self.close()
        self._publish()
        if self._output.is_assembled:
            shutil.rmtree(_staging_folder(self._path), ignore_errors=True)
            self._partial.unlink(missing_ok=True)
        self._checkpoint.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _publish(self) -> None:
        """A new folder appears in one step. One that is there already keeps the other files in it."""
        if self._output.is_folder and not self._path.exists():
            _staging_folder(self._path).replace(self._path)
        for target, waiting in self._waiting.items():
            if waiting.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                waiting.replace(target)

    def close(self) -> None:
        if self._opened:
            self._file.close()


def check_target(output: Output, overwrite: bool) -> None:
    """Refuse at once what `open_sink` would refuse after a long look at the input."""
    if not (output.is_stream or overwrite or _beside(output.path.resolve(), "checkpoint").exists()):
        check_free(output.targets)


def open_stream(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdout.buffer) if str(path) == "-" else path.open("ab")


@contextmanager
def open_sink(
    output: Output, identity: dict[str, Any], overwrite: bool, formerly: Formerly | None = None
) -> Iterator[Sink]:
    if output.is_stream:
        with open_stream(output.path) as file, tempfile.TemporaryDirectory() as folder:
            yield Sink(file, Path(folder, "student"))
        return
    path = output.path.resolve() if output.path.is_symlink() or output.is_folder else output.path
    with sole_writer(path):
        sink = _FileSink(path, output, identity, overwrite, formerly or {})
        try:
            yield sink
        except OSError as error:
            error.filename = error.filename or str(output.path)  # A failed write does not say where.
            raise
        finally:
            with suppress(OSError):  # Only rows that no checkpoint counts can still be waiting.
                sink.close()
