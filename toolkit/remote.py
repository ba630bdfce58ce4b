"""Files in object storage or on the web. This module is imported only when a URL is met.

A `RemotePath` has the methods of `pathlib.Path` that the package uses, and `storage.py` calls its other ones where a
store differs from a disk. Every request goes through `RemotePath._request`, which retries it and words its errors.
"""

import base64
import errno
import hashlib
import io
import os
import posixpath
import random
import re
import shutil
import tempfile
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, total_ordering
from http.client import IncompleteRead
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, url2pathname, urlopen

from toolkit.errors import ToolkitError, UsageError, without_credentials
from toolkit.extras import require_modules

Result = TypeVar("Result")
Parts = tuple[str, ...]  # the bucket or host, and then the names between the slashes

RETRY_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 0.1
UPLOAD_PART_BYTES = 16 << 20
_LONGEST_PAUSE_SECONDS = 8.0
_WINDOW_BYTES = 16 << 20  # the most that is fetched ahead of a reader
_PEEK_BYTES = 4096
_THREADS = 8
_WEB = ("http", "https")
_BUCKETS = ("s3", "gs")
_DRIVERS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "hf": ("hf", "huggingface_hub")}  # the extra, and its module
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "created")  # as the drivers name what a write changes
_SECRET_VARIABLE = re.compile(r"(AWS|HF|FSSPEC)_.*(KEY|KEY_ID|SECRET|TOKEN)")

_gave_up_at: dict[Parts, float] = {}  # by bucket or host, until it answers again
_downloads: dict[tuple["RemotePath", str], Any] = {}  # temporary files, by URL and version


def path_of(url: str) -> "RemotePath | Path":
    """Return the path that a URL names.

    Raises:
        UsageError: The URL is malformed, is of an unknown kind, or holds credentials where none can be used.
        ToolkitError: Its driver is not installed.
    """
    scheme, _, rest = url.partition("://")
    scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme.lower(), scheme.lower())
    shown = without_credentials(url)
    if scheme == "file":
        return Path(url2pathname(rest.removeprefix("localhost")))
    if scheme in _WEB:
        try:
            split = urlsplit(url)
            if not split.hostname or split.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(f"{shown} is not a valid URL. In a password, write / as %2F and # as %23.") from None
        login, _, host = split.netloc.rpartition("@")
        names = posixpath.normpath("/" + unquote(split.path)).split("/")
        return RemotePath(scheme, (host, *filter(None, names)), _WebAccess(login, split.query, split.path))
    if scheme not in _DRIVERS:
        raise UsageError(f"{shown} is a kind of URL that cannot be used. Use s3://, gs://, hf://, https:// or file://.")
    if re.match(r"[^/]*:.*@", rest) or re.search(r"\?[\w-]+=", rest):
        raise UsageError(f"{shown} cannot hold credentials or options. Set them in the environment.")
    if not rest.partition("/")[0]:
        raise UsageError(f"{shown} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    extra, module = _DRIVERS[scheme]
    require_modules(f"{scheme}://", extra, [module])
    return RemotePath(scheme, tuple(rest.rstrip("/").split("/")))


@cache
def filesystem(scheme: str, multipart: bool = False) -> Any:
    """Return a store's fsspec driver, which finds its own credentials.

    Args:
        scheme: The kind of store.
        multipart: Whether it is for a transfer of many requests, each of which the driver must then retry itself.
    """
    import fsspec

    # The Hub's driver needs its listings. They are dropped before each look-up instead.
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": scheme == "hf"}
    if scheme != "s3":
        return fsspec.filesystem(scheme, **options)
    retries = {"retries": {"mode": "standard", "total_max_attempts": 8 if multipart else 1}}
    config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {}) | retries
    driver = fsspec.filesystem(scheme, config_kwargs=config, max_concurrency=4 if multipart else 1, **options)
    driver.retries = 1
    return driver


def in_parallel(function: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Work like `map`, with several requests under way."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


class _Entry(NamedTuple):
    """What a store says of a name."""

    kind: str  # file, directory or absent
    size: int = 0
    version: str = ""
    download: str | None = None  # a local copy, where the server cannot send a part of the file

    @classmethod
    def of(cls, details: dict[str, Any]) -> "_Entry":
        if details["type"] != "file":
            return _FOLDER
        return cls("file", details["size"], next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), ""))


_FOLDER = _Entry("directory")
_ABSENT = _Entry("absent")


class _WebAccess(NamedTuple):
    """The parts of a web URL that are sent, and never shown."""

    login: str
    query: str
    exact_path: str = ""  # as it was given, since a signature covers its spelling


class _Listing:
    """What one listing of a folder found. It answers for every path that is made from the listed one."""

    def __init__(self, folder: "RemotePath", recursive: bool, entries: dict[Parts, _Entry]) -> None:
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

    A path asks the store each time, unless it comes from `iterdir`, `listed` or `pinned`, or is on the web.
    """

    def __init__(
        self,
        scheme: str,
        parts: Parts,
        access: _WebAccess | None = None,
        entry: _Entry | None = None,
        listing: _Listing | None = None,
    ) -> None:
        self.scheme = scheme
        self.parts = parts
        self._access = access
        self._listing = listing if listing and listing.covers(parts) else None
        self._entry = self._listing.entries.get(parts, _ABSENT) if self._listing else entry

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.scheme, self.parts, self._access, self._entry)  # A worker needs no whole listing.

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
    def _identity(self) -> tuple[str, Parts, str]:
        return self.scheme, self.parts, self._access.query if self._access else ""

    @property
    def _key(self) -> str:
        return "/".join(self.parts)

    def _at(self, parts: Parts) -> "RemotePath":
        access = self._access._replace(exact_path="") if self._access else None
        return RemotePath(self.scheme, parts, access, listing=self._listing)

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
        return self.scheme not in _WEB and self._look_up().kind == "directory"

    def iterdir(self) -> Iterator["RemotePath"]:
        listing = self._listing if self._listing and self._listing.recursive else self._list(recursive=False)
        names = sorted(listing.children.get(self.parts, ()))
        return (RemotePath(self.scheme, (*self.parts, name), listing=listing) for name in names)

    def open(self, mode: str = "rb") -> Any:
        assert mode == "rb", "Remote files are written through storage.py."
        entry = self._file_entry()
        if entry.download is None:
            return io.BufferedReader(_RangeReader(self, entry.size), _PEEK_BYTES)
        with suppress(FileNotFoundError):
            return Path(entry.download).open("rb")
        if (self, entry.version) not in _downloads and self._request(self._probe).version != entry.version:
            raise self._changed()
        return Path(_downloads[self, entry.version].name).open("rb")  # This node is not the one that had the copy.

    def read_bytes(self) -> bytes:
        if self.scheme in _WEB:
            with self.open() as file:
                return file.read()
        return self._request(lambda: filesystem(self.scheme).cat_file(self._key))

    def write_bytes(self, content: bytes) -> None:
        self._request(lambda: filesystem(self.scheme).pipe_file(self._key, content))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):  # An attempt whose answer was lost may have deleted it.
            self._request(lambda: filesystem(self.scheme).rm_file(self._key))

    # Looking files up.

    def pinned(self) -> "RemotePath":
        """Return the path with what the store says of it now, so that it need not ask again."""
        return self if self._entry else RemotePath(self.scheme, self.parts, self._access, self._look_up())

    def listed(self) -> "RemotePath":
        """Return the folder with one listing of all below it, which answers for the paths that are made from it."""
        if self.scheme in _WEB or (self._listing and self._listing.recursive):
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
        return [
            RemotePath(path.scheme, path.parts, path._access, listing=path._listing and new_listings[path._listing])
            for path in paths
        ]

    def matches(self, walk: Callable[[Any], Iterable[Any]]) -> list["RemotePath"]:
        """Return what this pattern matches. `walk` gives a folder and those below it, for `**`."""
        if self.scheme in _WEB:
            return [self]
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
        return RemotePath(folders[0].scheme, parts, folders[0]._access)

    def _look_up(self) -> _Entry:
        if self._entry:
            return self._entry
        try:
            if self.scheme in _WEB:
                self._entry = self._request(self._probe)
                return self._entry
            return _Entry.of(self._request(lambda: self._fresh_filesystem().info(self._key)))
        except FileNotFoundError:
            return _ABSENT

    def _file_entry(self) -> _Entry:
        entry = self._look_up()
        if entry.kind != "file":
            raise self._missing()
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
                entries[parts] = _FOLDER if is_folder_marker else _Entry.of(details)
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
        """Raise ToolkitError unless this names a place in a bucket that exists, or on the Hub."""
        if self.scheme in _WEB:
            raise UsageError(f"{self} cannot be written. Name a local output, or one in s3://, gs:// or hf://.")
        self.with_name(self.name)
        bucket = RemotePath(self.scheme, self.parts[:1])
        is_missing = False
        with suppress(ToolkitError):  # The credentials may be good for one folder alone.
            is_missing = self.is_in_bucket and not bucket.exists()
        if is_missing:
            raise ToolkitError(f"The bucket {bucket} does not exist. Create it, or choose another output.")

    def take(self, source: "Path | RemotePath") -> None:
        """Replace this file in one step, by an upload or by a copy within the store."""
        size = source.stat().st_size if isinstance(source, Path) else source._file_entry().size
        is_multipart = self.scheme == "s3" and size >= 2 * UPLOAD_PART_BYTES
        # S3 allows 10,000 parts.
        upload_options = {"chunksize": max(UPLOAD_PART_BYTES, size // 9000)} if is_multipart else {}
        copy_options = {"block": 1 << 30} if is_multipart and size > 1 << 30 else {}

        def transfer() -> None:
            driver = filesystem(self.scheme, True) if is_multipart else filesystem(self.scheme)
            if isinstance(source, Path):
                driver.put_file(str(source), self._key, **upload_options)
            else:
                driver.cp_file(source._key, self._key, **copy_options)

        self._request(transfer)
        if is_multipart:
            self._abort_uploads(below=False)

    @staticmethod
    def move_all(moves: Sequence[tuple[Any, "RemotePath"]]) -> None:
        """Give each target its source's content, and then delete the sources."""
        in_parallel(lambda move: move[1].take(move[0]), moves)
        in_parallel(lambda move: move[0].unlink(), moves)

    def remove_folder(self) -> None:
        """Delete every file and unfinished upload below this folder."""
        in_parallel(RemotePath.unlink, self._files_below())
        self._abort_uploads(below=True)

    def _abort_uploads(self, below: bool) -> None:
        """S3 keeps, and charges for, the parts of an upload that was killed."""
        if self.scheme != "s3":
            return
        bucket, _, key = self._key.partition("/")
        call = filesystem(self.scheme).call_s3

        def abort() -> None:
            with suppress(PermissionError):  # The credentials need not have this right.
                found = call("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/" if below else key)
                for upload in found.get("Uploads", ()):
                    if upload["Key"].startswith(f"{key}/") if below else upload["Key"] == key:
                        with suppress(FileNotFoundError):
                            call(
                                "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                            )

        with suppress(FileNotFoundError):
            self._request(abort)

    def upload_folder(self, folder: Path, index: str, marker: str) -> None:
        """Make this folder equal to a local one. Meanwhile it has a file named `marker`, and none named `index`."""
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        kept = {*names, marker}
        (self / marker).write_bytes(b"")
        (self / index).unlink()
        in_parallel(lambda name: (self / name).take(folder / name), set(names) - {index})
        in_parallel(RemotePath.unlink, [old for old in self._files_below() if str(old.relative_to(self)) not in kept])
        (self / index).take(folder / index)
        (self / marker).unlink()

    # Reading.

    def download(self, target: Path) -> None:
        """Copy this file to a local one."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _WINDOW_BYTES)

    def download_folder(self, target: Path) -> None:
        """Copy every file below this folder into a local one."""
        files = [file for file in self._files_below() if ".." not in file.relative_to(self).parts]
        in_parallel(lambda file: file.download(target / file.relative_to(self)), files)

    def _read_range(self, start: int, stop: int) -> bytes:
        def fetch() -> bytes:
            if self.scheme in _WEB:
                with self._get(start, stop) as response:
                    if response.status != 206 or _web_version(response) != self._look_up().version:
                        raise self._changed()
                    return response.read()
            options = {"cache_type": "none"} if self.scheme == "hf" else {}
            return filesystem(self.scheme).cat_file(self._key, start=start, end=stop, **options)

        content = self._request(fetch)
        if len(content) != stop - start:
            raise self._changed()
        return content

    def _get(self, start: int, stop: int) -> Any:
        """fsspec's web driver is not used, since it takes a server's error for a missing file."""
        assert self._access is not None
        login, query, exact_path = self._access
        path = exact_path or quote("/" + "/".join(self.parts[1:]))
        target = quote(f"{path}?{query}" if query else path, safe="%/:=&?~+!$,;'@()*[]")
        headers = {"Range": f"bytes={start}-{stop - 1}", "User-Agent": "cloze-toolkit"}
        request = Request(f"{self.scheme}://{self.parts[0]}{target}", headers=headers)
        if login:  # A redirect may lead to another host, which must not get it.
            credentials = unquote(login if ":" in login else f"{login}:").encode()
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
        return urlopen(request, timeout=60)

    def _probe(self) -> _Entry:
        """Ask a web server for the first byte. If it sends the whole file instead, keep that until the process ends."""
        try:
            response = self._get(0, 1)
        except HTTPError as error:
            if error.code == 416:  # An empty file has no first byte.
                return _Entry("file")
            raise
        with response:
            version = _web_version(response)
            if response.status == 206:
                return _Entry("file", int(response.headers["Content-Range"].rpartition("/")[2]), version)
            if not response.headers["ETag"] or (self, version) not in _downloads:
                copy = tempfile.NamedTemporaryFile(prefix="toolkit-")  # noqa: SIM115
                shutil.copyfileobj(response, copy)
                if response.length:
                    raise IncompleteRead(b"", response.length)
                copy.seek(0)
                if not response.headers["ETag"]:
                    version = hashlib.file_digest(copy, "sha256").hexdigest()
                _downloads.setdefault((self, version), copy)
        name = _downloads[self, version].name
        return _Entry("file", Path(name).stat().st_size, version, name)

    # Failures.

    def _request(self, send: Callable[[], Result]) -> Result:
        """Send a request, and again with growing pauses while its failure may pass.

        Raises:
            FileNotFoundError: There is no such file.
            ToolkitError: The request is refused, or has failed for RETRY_SECONDS.
        """
        started = time.monotonic()
        server = self.scheme, self.parts[0]
        # The requests that tidy up after a lasting failure do not each wait as long again.
        is_down = started - _gave_up_at.get(server, -RETRY_SECONDS) < RETRY_SECONDS
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                result = send()
            except (ToolkitError, MemoryError):
                raise
            except Exception as error:
                failure = error  # It is not raised, nor chained to what is, since its text may hold credentials.
            else:
                _gave_up_at.pop(server, None)
                return result
            if refusal := self._refusal(failure):
                raise refusal
            if is_down or time.monotonic() - started >= RETRY_SECONDS:
                _gave_up_at[server] = time.monotonic()
                raise ToolkitError(
                    f"{self} cannot be reached, and retrying did not help ({self._describe(failure)}). "
                    "When the server answers again, run the same command to go on."
                )
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _refusal(self, error: Exception) -> Exception | None:
        """Return the error to raise, or None if another attempt may succeed."""
        status = _status_of(error)
        if status in (408, 429) or status >= 500 or "RequestTimeout" in str(error.__cause__):
            return None
        if status == 404 or isinstance(error, FileNotFoundError):
            return self._missing()
        if status == 416:
            return self._changed()
        if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return ToolkitError(
                f"Access to {self} is denied ({self._describe(error)}). "
                "Check the credentials and their rights, and run the same command again."
            )
        is_misuse = isinstance(getattr(error, "reason", error), ValueError | TypeError | NotImplementedError)
        if status >= 300 or is_misuse or type(error).__name__ in ("ParamValidationError", "ProfileNotFound"):
            return ToolkitError(f"{self} cannot be used ({self._describe(error)}). Check the URL and the settings.")
        return None

    def _describe(self, error: Exception) -> str:
        text = str(error)
        secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)]
        if self._access:
            secrets += [*self._access.login.split(":"), *re.findall(r"(?:^|=)([^&=]+)(?=&|$)", self._access.query)]
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return without_credentials(text).strip().partition("\n")[0].removesuffix(".") or type(error).__name__

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def _changed(self) -> ToolkitError:
        return ToolkitError(f"{self} changed while it was being read. Put it back, or add --restart.")


def _web_version(response: Any) -> str:
    return response.headers["ETag"] or response.headers["Last-Modified"] or ""


def _status_of(error: Any) -> int:
    """Return the HTTP status behind an error of urllib, botocore, gcsfs or the Hub's client, or else 0."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if isinstance(status := getattr(response, "status_code", None) or getattr(error, "code", None), int):
            return status
        error = error.__cause__
    return 0


class _RangeReader(io.RawIOBase):
    """Reads a file by byte ranges. It fetches ahead within announced ranges, or as far as it has read in a row."""

    def __init__(self, path: RemotePath, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0
        self._window = memoryview(b"")
        self._window_start = 0
        self._read_in_a_row = 0
        self._announced: list[range] = []

    def announce(self, ranges: Iterable[range]) -> None:
        """Take note of ascending ranges that will be read in full."""
        self._announced = []
        for byte_range in ranges:
            if self._announced and self._announced[-1].stop == byte_range.start:
                self._announced[-1] = range(self._announced[-1].start, byte_range.stop)
            else:
                self._announced.append(byte_range)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            start, stop = self._next_window(len(buffer))
            self._window = memoryview(self._path._read_range(start, min(stop, self._size)))
            self._window_start = start
        piece = self._window[self._position - self._window_start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _next_window(self, wanted: int) -> tuple[int, int]:
        position = self._position
        at = bisect_right(self._announced, position, key=lambda byte_range: byte_range.start) - 1
        if at >= 0 and position in (announced := self._announced[at]):
            self._read_in_a_row = 0
            start = announced.start if len(announced) <= _WINDOW_BYTES else position
            return start, min(announced.stop, start + _WINDOW_BYTES)
        if position != self._window_start + len(self._window):
            self._read_in_a_row = 0
        size = min(max(wanted, self._read_in_a_row), _WINDOW_BYTES)
        self._read_in_a_row += size
        return position, position + size
