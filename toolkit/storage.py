"""Files that are either whole or absent, and their checksums.

A URL becomes a `remote.RemotePath`, which the rest of the package takes for a `Path`. Where a store differs from a
disk, a function here tells them apart.
"""

import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import msgspec
import platformdirs
from filelock import FileLock, Timeout

from toolkit.errors import ToolkitError, UsageError, without_credentials

if TYPE_CHECKING:
    from toolkit.remote import RemotePath

_LARGE_FILE, _SETTLED = 16_000_000, 3  # bytes, seconds
INCOMPLETE = "_INCOMPLETE"  # stands in a folder while its files are put there one by one
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


def as_path(place: str | os.PathLike[str]) -> Path:
    """Return the path that a user's file name or URL stands for.

    Raises:
        ToolkitError: The URL cannot be used, or its driver is not installed.
    """
    if not _URL.match(str(place)):
        if not isinstance(place, str | os.PathLike):
            raise UsageError(f"Give a path or a URL, not a {type(place).__name__}.")
        return Path(place)
    from toolkit.remote import RemotePath, path_of

    return cast(Path, place if isinstance(place, RemotePath) else path_of(str(place)))


def local_path(place: str | os.PathLike[str]) -> Path:
    """Return the path of a file that has to be on this machine, or raise UsageError for a URL."""
    if _URL.match(str(place)) and not str(place).startswith("file:"):
        raise UsageError(f"{without_credentials(str(place))} must be a local file. Only rows and bundles can be URLs.")
    return as_path(place)


def remote(path: Path) -> "RemotePath | None":
    """Return the path if it is a URL, and None if it is local."""
    return None if isinstance(path, Path) else path


def listed(folder: Path) -> Path:
    """Return a folder to ask many questions of. In a store, one listing made now answers them all."""
    return cast(Path, url.listed()) if (url := remote(folder)) else folder


def lies_in(path: Path, folder: Path) -> bool:
    """Return whether a path is the folder, or lies below it."""
    return bool(remote(path)) == bool(remote(folder)) and path.resolve().is_relative_to(folder.resolve())


def default_output(beside: Path, name: str) -> Path:
    """Return the place for an output that the user has not named. Nothing goes to the web or the Hub unasked."""
    return cast(Path, url.default_output(name)) if (url := remote(beside)) else beside.with_name(name)


def local_stand_in(path: Path) -> Path:
    """Return the path, or for a URL one in the cache, beside which its lock and scratch files can lie."""
    if not remote(path):
        return path
    folder = cache_folder("outputs", digest(str(path)))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / path.name


def will_read(file: Any, ranges: Iterable[range]) -> None:
    """Tell an open file which ascending byte ranges come next, so that a store is asked for just those, at once."""
    if announce := getattr(getattr(file, "raw", None), "announce", None):
        announce(ranges)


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
    within `scratch`, or else beside `path`. For a URL it lies in the cache, and is uploaded.
    """
    if url := remote(path):
        uploads = cache_folder("uploads", digest(str(path)))  # A killed run's file goes with this one.
        uploads.mkdir(parents=True, exist_ok=True)
        try:
            yield (staged := Path(tempfile.mkdtemp(dir=uploads), path.name))
            url.take(staged)
        finally:
            remove_folder(uploads)
        return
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
    if url := remote(path):
        url.write_bytes(content)
        return
    with atomic_file(path, scratch) as staged:
        staged.write_bytes(content)


@contextmanager
def open_new(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing that nothing reads before it is closed."""
    with atomic_file(path) if remote(path) else nullcontext(path) as local, local.open("wb") as file:
        yield file


def move_files(moves: Sequence[tuple[Path, Path]]) -> None:
    """Move each file to its target, which it replaces in one step."""
    if moves and (url := remote(moves[0][1])):
        url.move_all(cast(Any, moves))
        return
    for source, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def is_half_moved(source: Path, target: Path) -> bool:
    """Return whether a move to a store was stopped after its copy, and before it deleted the source."""
    if not (url := remote(target)) or not target.is_file():
        return False
    return url.state()[0] == file_state(source)[0]


def file_state(path: Path) -> tuple[Any, ...]:
    """Return a file's size, and then what changes when it is written or replaced."""
    if url := remote(path):
        return url.state()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def write_record(path: Path, record: object, scratch: Path | None = None) -> None:
    """Replace a JSON file in one step."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(record)), scratch)


def remove_folder(folder: Path) -> None:
    """Delete a folder with all that it holds, if it is there."""
    if url := remote(folder):
        url.remove_folder()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def check_parent(path: Path, remedy: str) -> None:
    """Raise ToolkitError if there is no folder or bucket to write a file in."""
    if url := remote(path):
        url.check_writable()
    elif not path.resolve().parent.is_dir():
        raise ToolkitError(f"The folder {path.parent} does not exist. Create it, or {remedy}.")


def check_free(targets: Iterable[Path], option: str = "-o") -> None:
    """Raise ToolkitError if one of the files that a command would write is there already."""
    for target in targets:
        if target.exists():
            raise ToolkitError(
                f"{target} already exists. Add --overwrite to replace it, or choose another output with {option}."
            )


class _Versioned(msgspec.Struct):
    format: int


def read_record[Record](path: Path, kind: type[Record], newest_format: int, remedy: str) -> Record:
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
def new_folder(target: Path, index: str = "") -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `target` once the block succeeds. Hold a lock around it.

    A store cannot do that in one step. There the file named `index`, without which nothing opens the folder, goes last.
    """
    if url := remote(target):
        with tempfile.TemporaryDirectory() as upload:
            yield Path(upload)
            url.upload_folder(Path(upload), index, INCOMPLETE)
        return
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
    """Refuse to go on while another process is writing `target`. For a URL, only this machine's are seen."""
    path = local_stand_in(target).with_name(f".{target.name}.lock")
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


def cached[Record](kind: str, key: str, make: Callable[[Path], object], read: Callable[[Path], Record]) -> Record:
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


@contextmanager
def local_folder(folder: Path, index: str | None = None) -> Iterator[Path]:
    """Yield the folder, or for a URL a temporary copy. That is uploaded if the block changes its file named `index`."""
    if not (url := remote(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        url.download_folder(copy)
        before = (copy / index).read_bytes() if index and (copy / index).is_file() else None
        try:
            yield copy
        except ToolkitError as error:
            raise type(error)(str(error).replace(temporary, str(folder))) from None
        if index and (copy / index).read_bytes() != before:
            url.upload_folder(copy, index, INCOMPLETE)


class _Index(msgspec.Struct):
    checksums: dict[str, str] = {}


def _indexed_files(folder: Path, index: str) -> Iterator[tuple[str, str]]:
    """Yield the name and checksum of each file that an index lists, and after each that is an index, of its files."""
    try:
        listed_files = msgspec.json.decode((folder / index).read_bytes(), type=_Index).checksums
    except (msgspec.DecodeError, ValueError):  # It is no index, or else its own checksum will differ.
        return
    for name, checksum in listed_files.items():
        path = Path(index).parent / name
        if ".." not in path.parts and not path.anchor:
            yield path.as_posix(), checksum
            if path.suffix == ".json" and path != Path(index):
                yield from _indexed_files(folder, path.as_posix())


def cached_copy(folder: Path, index: str, remedy: str) -> Path:
    """Return the folder, or for a URL a verified copy in the cache, which is downloaded once for each index.

    Args:
        folder: Holds the index and the files that it lists.
        index: The name of a JSON file with `checksums`. The files in those may be such indexes too.
        remedy: What to do if a file is damaged.

    Raises:
        ToolkitError: A file is missing or damaged, or the store cannot be reached.
    """
    if not (url := remote(folder)):
        return folder
    content = (url / index).read_bytes()
    key = hashlib.sha256(content).hexdigest()

    def download(copy: Path) -> None:
        (copy / index).write_bytes(content)
        for name, _ in _indexed_files(copy, index):
            (url / name).download(copy / name)

    def verified(copy: Path) -> Path:
        verify(copy, {index: key, **dict(_indexed_files(copy, index))}, remedy)
        return copy

    try:
        return cached("downloads", key, download, verified)
    except FileNotFoundError as error:
        raise ToolkitError(f"{error.filename} is missing. {remedy}") from None
    except ToolkitError as error:
        raise ToolkitError(str(error).replace(str(cache_folder("downloads", key)), str(folder))) from None
