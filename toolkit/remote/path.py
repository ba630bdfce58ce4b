"""A file or folder in a store that fsspec has a driver for: S3, Google Cloud Storage, or the Hugging Face Hub.

A `RemotePath` has the methods of `pathlib.Path` that the package uses, and `storage.py` calls its other ones where a
store differs from a disk.
"""

import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, total_ordering
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from toolkit.errors import ToolkitError, UsageError
from toolkit.remote.reader import RangeReader
from toolkit.remote.retries import changed, missing, with_retries

Parts = tuple[str, ...]  # the bucket or host, and then the names between the slashes

UPLOAD_PART_BYTES = 16 << 20  # s3fs holds several parts in memory, and its own are three times as large.
_PARTS_AT_ONCE = 4
_MOST_UPLOAD_PARTS = 9000  # S3 allows 10,000.
_COPY_PART_BYTES = 1 << 30  # With the parts of s3fs, no file over 500 GB could be copied.
_PEEK_BYTES = 4096
_THREADS = 8
_BUCKETS = ("s3", "gs")
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "created")  # as the drivers name what a write changes
# With any concurrency, s3fs asks for a file's size before it reads the file.
# The Hub's driver needs its listings. They are dropped before each look-up instead.
_DRIVER_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {"use_listings_cache": False, "max_concurrency": 1},
    "gs": {"use_listings_cache": False},
    "hf": {},
}


@cache
def filesystem(scheme: str) -> Any:
    """Return a store's fsspec driver, which finds its own credentials and settings."""
    import fsspec

    return fsspec.filesystem(scheme, skip_instance_cache=True, **_DRIVER_OPTIONS[scheme])


def _for_each(function: Callable[[Any], object], items: Iterable[Any], threads: int = _THREADS) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, items))


class Entry(NamedTuple):
    """What a store says of a name."""

    kind: str  # file, directory or absent
    size: int = 0
    version: str = ""
    download: str | None = None  # a local copy, where the server cannot send a part of the file

    @classmethod
    def of(cls, details: dict[str, Any]) -> "Entry":
        if details["type"] != "file":
            return _FOLDER
        return cls("file", details["size"], next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), ""))


_FOLDER = Entry("directory")
_ABSENT = Entry("absent")


class _Listing:
    """What one listing of a folder found. It answers for every path that is made from the listed one."""

    def __init__(self, folder: "RemotePath", recursive: bool, entries: dict[Parts, Entry]) -> None:
        self.folder = folder
        self.recursive = recursive
        self.entries = entries
        self.children: dict[Parts, set[str]] = defaultdict(set)
        for parts in list(entries):
            for depth in range(len(folder.parts), len(parts)):
                self.children[parts[:depth]].add(parts[depth])
                entries.setdefault(parts[:depth], _FOLDER)

    def covers(self, parts: Parts) -> bool:
        depth = len(self.folder.parts)
        return parts[:depth] == self.folder.parts and (self.recursive or len(parts) == depth + 1)


@total_ordering
class RemotePath:
    """A URL that stands in for a `Path`. As a string, it has no user, password or query.

    A path asks the store each time, unless it comes from `iterdir`, `listed` or `pinned`.
    """

    def __init__(self, scheme: str, parts: Parts, entry: Entry | None = None, listing: _Listing | None = None) -> None:
        self.scheme = scheme
        self.parts = parts
        self._listing = listing if listing and listing.covers(parts) else None
        self._entry = self._listing.entries.get(parts, _ABSENT) if self._listing else entry

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.scheme, self.parts, self._entry)  # A worker needs no whole listing.

    def __str__(self) -> str:
        return f"{self.scheme}://{self._key}"

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __hash__(self) -> int:
        return hash(self.parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._identity == other._identity

    def __lt__(self, other: "RemotePath") -> bool:
        return self._identity < other._identity

    def __truediv__(self, below: str | Path) -> "RemotePath":
        return self._at((*self.parts, *Path(below).parts))

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.scheme, self.parts

    @property
    def _key(self) -> str:
        return "/".join(self.parts)

    def _at(self, parts: Parts) -> "RemotePath":
        return RemotePath(self.scheme, parts, listing=self._listing)

    def _unpinned(self, listing: _Listing | None) -> "RemotePath":
        return RemotePath(self.scheme, self.parts, listing=listing)

    def _request[Result](self, send: Callable[[], Result]) -> Result:
        return with_retries(send, str(self))

    # The methods of `pathlib.Path`.

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return self._at(self.parts[:-1] or self.parts)

    @property
    def parents(self) -> list["RemotePath"]:
        return [self._at(self.parts[:depth]) for depth in range(len(self.parts) - 1, 0, -1)]

    def with_name(self, name: str) -> "RemotePath":
        if len(self.parts) == 1:
            raise UsageError(f"{self} is a whole bucket. Name a place in it, such as {self / 'labeled'}.")
        return self._at((*self.parts[:-1], name))

    def is_relative_to(self, other: object) -> bool:
        is_same_store = isinstance(other, RemotePath) and other.scheme == self.scheme
        return is_same_store and self.parts[: len(other.parts)] == other.parts  # type: ignore[attr-defined]

    def relative_to(self, folder: "RemotePath") -> PurePosixPath:
        return PurePosixPath(*self.parts[len(folder.parts) :])

    def resolve(self) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a store has a folder for as long as a file's name begins with it."""

    absolute = resolve
    is_fifo = is_char_device = is_symlink
    rmdir = mkdir

    def exists(self) -> bool:
        return self._look_up().kind != "absent"

    def is_file(self) -> bool:
        return self._look_up().kind == "file"

    def is_dir(self) -> bool:
        return self._look_up().kind == "directory"

    def iterdir(self) -> Iterator["RemotePath"]:
        listing = self._listing if self._listing and self._listing.recursive else self._list(recursive=False)
        names = sorted(listing.children.get(self.parts, ()))
        return (RemotePath(self.scheme, (*self.parts, name), listing=listing) for name in names)

    def open(self, mode: str = "rb", buffering: int = _PEEK_BYTES) -> Any:
        assert mode == "rb", "Remote files are written through storage.py."
        return io.BufferedReader(RangeReader(self._read_range, self._file_entry().size), buffering)

    def read_bytes(self) -> bytes:
        return self._request(lambda: filesystem(self.scheme).cat_file(self._key))

    def write_bytes(self, content: bytes) -> None:
        self._request(lambda: filesystem(self.scheme).pipe_file(self._key, content))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):  # An attempt whose answer was lost may have deleted it.
            self._request(lambda: filesystem(self.scheme).rm_file(self._key))

    # Looking files up.

    def pinned(self) -> "RemotePath":
        """Return the path with what the store says of it now, so that it need not ask again."""
        return self if self._entry else RemotePath(self.scheme, self.parts, self._look_up())

    def listed(self) -> "RemotePath":
        """Return the folder with one listing of all below it, which answers for the paths that are made from it."""
        if self._listing and self._listing.recursive:
            return self
        return RemotePath(self.scheme, self.parts, listing=self._list(recursive=True))

    def state(self) -> tuple[int, str]:
        """Return the file's size, and its ETag or the like."""
        entry = self._look_up()
        return entry.size, entry.version

    @staticmethod
    def looked_up_again(paths: Sequence["RemotePath"]) -> list["RemotePath"]:
        """Return the same paths with what the store says now. Each listing that they came from is repeated once."""
        old_listings = {path._listing for path in paths}
        new_listings = {old: old.folder._list(old.recursive) for old in old_listings if old}
        return [path._unpinned(path._listing and new_listings[path._listing]) for path in paths]

    def matches(self, walk: Callable[[Any], Iterable[Any]]) -> list["RemotePath"]:
        """Return what this pattern matches. `walk` gives a folder and those below it, for `**`."""
        first = next((at for at, name in enumerate(self.parts) if at and re.search(r"[*?[]", name)), len(self.parts))
        found = [self._at(self.parts[:first])]
        for pattern in self.parts[first:]:
            folders = filter(RemotePath.is_dir, found)
            if pattern == "**":
                found = [below for folder in folders for below in walk(folder.listed())]
            else:
                children = (child for folder in folders for child in folder.iterdir())
                shown = (child for child in children if pattern.startswith(".") or not child.name.startswith("."))
                found = [child for child in shown if fnmatchcase(child.name, pattern)]
        return found

    @staticmethod
    def common_folder(folders: Sequence[Any]) -> "RemotePath":
        """Return the deepest folder that holds all of these, which lie in one bucket."""
        parts = tuple(os.path.commonprefix([folder.parts for folder in folders]))  # noqa: RUF071
        return folders[0]._at(parts)._unpinned(None)

    def _look_up(self) -> Entry:
        if self._entry:
            return self._entry
        try:
            return self._request(self._fetch_entry)
        except FileNotFoundError:
            return _ABSENT

    def _fetch_entry(self) -> Entry:
        return Entry.of(self._fresh_filesystem().info(self._key))

    def _file_entry(self) -> Entry:
        entry = self._look_up()
        if entry.kind != "file":
            raise missing(str(self))
        return entry

    def _fresh_filesystem(self) -> Any:
        driver = filesystem(self.scheme)
        driver.invalidate_cache()
        return driver

    def _list(self, recursive: bool) -> _Listing:
        def fetch() -> list[dict[str, Any]]:
            driver = self._fresh_filesystem()
            return [*driver.find(self._key, detail=True).values()] if recursive else driver.ls(self._key, detail=True)

        entries = {}
        with suppress(FileNotFoundError):
            for details in self._request(fetch):
                is_folder_marker = details["name"].endswith("/")  # as a store's console makes for a new folder
                parts = tuple(details["name"].strip("/").split("/"))
                entries[parts] = _FOLDER if is_folder_marker else Entry.of(details)
        return _Listing(RemotePath(self.scheme, self.parts), recursive, entries)

    def _files_below(self) -> list["RemotePath"]:
        listing = self._list(recursive=True)
        files = (parts for parts, entry in listing.entries.items() if entry.kind == "file" and parts != self.parts)
        return [RemotePath(self.scheme, parts, listing=listing) for parts in files]

    # Writing.

    @property
    def is_in_bucket(self) -> bool:
        """Whether the store suits a run's many parts. On the Hub, each would be a commit."""
        return self.scheme in _BUCKETS

    def default_output(self, name: str) -> "RemotePath | Path":
        """Return where an output of this name goes unasked: beside the input in a bucket, or in the current folder."""
        if not self.is_in_bucket:
            return Path(name)
        return RemotePath(self.scheme, (*(self.parts[:-1] or self.parts), name))

    def check_writable(self) -> None:
        """Raise ToolkitError unless this names a place in a bucket, or in a repository of the Hub, that exists."""
        self.with_name(self.name)
        if self.scheme == "hf":
            self._check_repository()
            return
        bucket = RemotePath(self.scheme, self.parts[:1])
        is_missing = False
        with suppress(ToolkitError):  # The credentials may be good for one folder alone.
            is_missing = not bucket.exists()
        if is_missing:
            raise ToolkitError(f"The bucket {bucket} does not exist. Create it, or choose another output.")

    def _check_repository(self) -> None:
        if self.parts[0] == "buckets":
            raise UsageError(f"{self} cannot be written. On the Hub, name a place in a dataset or model repository.")
        try:
            self._request(lambda: filesystem("hf").resolve_path(self._key))
        except FileNotFoundError:
            raise ToolkitError(
                f"The repository of {self} does not exist, or is private. Create it, or set HF_TOKEN."
            ) from None

    def take(self, source: "Path | RemotePath") -> None:
        """Replace this file in one step, by an upload or by a copy within the store."""
        driver = self._request(lambda: filesystem(self.scheme))
        size = source.stat().st_size if isinstance(source, Path) else source._file_entry().size
        is_multipart = self.scheme == "s3" and size >= 2 * UPLOAD_PART_BYTES
        if isinstance(source, RemotePath):
            options = {"block": _COPY_PART_BYTES} if is_multipart and size > _COPY_PART_BYTES else {}
            self._request(lambda: driver.cp_file(source._key, self._key, **options))
        elif self.scheme == "hf":
            self._request(lambda: self._commit(source))
        else:
            part_bytes = max(UPLOAD_PART_BYTES, size // _MOST_UPLOAD_PARTS)
            options = {"chunksize": part_bytes, "max_concurrency": _PARTS_AT_ONCE} if is_multipart else {}
            self._request(lambda: driver.put_file(str(source), self._key, **options))
        if is_multipart:
            self._abort_uploads(below=False)

    def _commit(self, source: Path) -> None:
        """Upload a file to the Hub. The driver's own `put_file` commits a part of the file if it is interrupted."""
        from huggingface_hub import HfApi

        driver = self._fresh_filesystem()
        place = driver.resolve_path(self._key)
        HfApi(driver.endpoint, driver.token).upload_file(
            path_or_fileobj=source,
            path_in_repo=place.path_in_repo,
            repo_id=place.repo_id,
            repo_type=place.repo_type,
            revision=place.revision,
        )

    def move_all(self, moves: Sequence[tuple[Any, "RemotePath"]]) -> None:
        """Give each target, which is in this path's store, its source's content. Then delete the sources."""
        self._write_each(lambda move: move[1].take(move[0]), moves)
        self._write_each(lambda move: move[0].unlink(), moves)

    def _write_each(self, write: Callable[[Any], object], items: Iterable[Any]) -> None:
        _for_each(write, items, _THREADS if self.is_in_bucket else 1)  # The Hub refuses simultaneous commits.

    def remove_folder(self) -> None:
        """Delete every file and unfinished upload below this folder.

        The drivers' `rm` would take a name with brackets for a pattern, and say nothing of a file that it left.
        """
        self._write_each(RemotePath.unlink, self._files_below())
        self._abort_uploads(below=True)

    def _abort_uploads(self, below: bool) -> None:
        """S3 keeps, and charges for, the parts of an upload that was killed."""
        if self.scheme != "s3":
            return
        bucket, _, key = self._key.partition("/")
        driver = filesystem(self.scheme)

        def abort() -> None:
            found = driver.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/" if below else key)
            for upload in found.get("Uploads", ()):
                if upload["Key"].startswith(f"{key}/") if below else upload["Key"] == key:
                    driver.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

        with suppress(ToolkitError, FileNotFoundError):  # The credentials or the server need not allow this.
            self._request(abort)

    def upload_folder(self, folder: Path, index: str, marker: str) -> None:
        """Make this folder equal to a local one. Meanwhile it has a file named `marker`, and none named `index`."""
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        kept = {*names, marker}
        (self / marker).write_bytes(b"")
        (self / index).unlink()
        self._write_each(lambda name: (self / name).take(folder / name), set(names) - {index})
        stale = [old for old in self._files_below() if str(old.relative_to(self)) not in kept]
        self._write_each(RemotePath.unlink, stale)
        (self / index).take(folder / index)
        (self / marker).unlink()

    # Reading.

    def download(self, target: Path) -> None:
        """Copy this file to a local one."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self._request(lambda: filesystem(self.scheme).get_file(self._key, str(target)))

    def download_folder(self, target: Path) -> None:
        """Copy every file below this folder into a local one."""
        files = [file for file in self._files_below() if ".." not in file.relative_to(self).parts]
        _for_each(lambda file: file.download(target / file.relative_to(self)), files)

    def _read_range(self, start: int, stop: int) -> bytes:
        content = self._request(lambda: self._fetch_range(start, stop))
        if len(content) != stop - start:
            raise changed(str(self))
        return content

    def _fetch_range(self, start: int, stop: int) -> bytes:
        options = {"cache_type": "none"} if self.scheme == "hf" else {}
        return filesystem(self.scheme).cat_file(self._key, start=start, end=stop, **options)
