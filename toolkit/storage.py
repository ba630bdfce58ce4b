"""Files that are either whole or absent, and their checksums."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs
from filelock import FileLock, Timeout

from toolkit.errors import ToolkitError

Record = TypeVar("Record")
_LARGE_FILE, _SETTLED = 16_000_000, 3  # bytes, seconds


def digest(value: object) -> str:
    """The SHA-256 of a value's JSON form."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def cache_folder(kind: str, key: str) -> Path:
    return Path(os.environ.get("TOOLKIT_CACHE") or platformdirs.user_cache_path("cloze-toolkit")) / kind / key[:32]


def _checksum(path: Path) -> str:
    """A large file's is noted in the cache, and holds for as long as the system knows of no change to the file."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        state = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        note = cache_folder("checksums", digest([os.fsencode(path.resolve()), state]))
        # A change within the clock's last tick could leave the file's times as they are.
        lasting = status.st_size > _LARGE_FILE and time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED
        with suppress(OSError, ValueError):
            if lasting and len(noted := note.read_text()) == 64:
                return noted
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if lasting:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(found)
    return found


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each named file in a folder."""
    with ThreadPoolExecutor() as pool:
        return dict(pool.map(lambda name: (name, _checksum(folder / name)), sorted(names)))


def verify(folder: Path, expected: dict[str, str], remedy: str) -> None:
    """Refuse a folder whose files are not the ones that were written."""
    for name in expected:
        if not (folder / name).is_file() or ".." in Path(name).parts or Path(name).is_absolute():
            raise ToolkitError(f"{folder / name} is missing. {remedy}")
    for name, found in checksums(folder, expected).items():
        if found != expected[name]:
            raise ToolkitError(f"{folder / name} is damaged: its checksum differs. {remedy}")


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` in one step once the block succeeds.

    The file has the same name as `path`, so that a writer can tell the format from it. It lies in a hidden folder
    within `scratch`, or else beside `path`.
    """
    folder = (scratch or path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    folder.mkdir()
    try:
        yield (staged := folder / path.name)
        with staged.open("ab") as file:
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        error.filename = str(path)  # A failed write does not say where, and the hidden name would confuse.
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_bytes(path: Path, content: bytes, scratch: Path | None = None) -> None:
    """Replace a file in one step, so that a crash leaves the old content or the new."""
    with atomic_file(path, scratch) as staged:
        staged.write_bytes(content)


def write_record(path: Path, record: object, scratch: Path | None = None) -> None:
    """Replace a JSON file in one step."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(record)), scratch)


def remove_folder(folder: Path) -> None:
    """Delete a folder with all that it holds, if it is there."""
    shutil.rmtree(folder, ignore_errors=True)


def check_free(targets: Iterable[Path], option: str = "-o") -> None:
    """Raise ToolkitError if one of the files that a command would write is there already."""
    for target in targets:
        if target.exists():
            raise ToolkitError(
                f"{target} already exists. Add --overwrite to replace it, or choose another output with {option}."
            )


class _Versioned(msgspec.Struct):
    format: int


def read_record(path: Path, kind: type[Record], newest_format: int, remedy: str) -> Record:
    """Read a JSON file that has a `format` number."""
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).format
        if version > newest_format:
            raise ToolkitError(
                f"{path} has format {version}, and this release reads formats up to {newest_format}. "
                "Upgrade cloze-toolkit."
            )
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        raise ToolkitError(f"{path} is missing. {remedy}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ToolkitError(f"{path} is damaged ({error}). {remedy}") from None


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `target` once the block succeeds. Hold a lock around it."""
    scratch, old = (target.with_name(f".{target.name}.{state}") for state in ("unfinished", "replaced"))
    if old.exists() and not target.exists():  # An earlier run was killed between its two renames.
        old.rename(target)
    for leftover in (scratch, old):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if target.exists():
            target.rename(old)
        scratch.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def sole_writer(target: Path) -> Iterator[None]:
    """Refuse to go on while another process is writing `target`."""
    path = target.with_name(f".{target.name}.lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ToolkitError(f"Another run is writing {target}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        if os.name == "posix":  # Windows removes it on release.
            path.unlink(missing_ok=True)
        lock.release()


def cached(kind: str, key: str, make: Callable[[Path], object], read: Callable[[Path], Record]) -> Record:
    """Read a folder of the cache, first making it if it is absent or damaged."""
    folder = cache_folder(kind, key)
    with suppress(ToolkitError, OSError):
        return read(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(ToolkitError, OSError):  # Another process may have made it while we waited.
            return read(folder)
        with new_folder(folder) as scratch:
            make(scratch)
        return read(folder)
