"""Files on a web server, which are read with the standard library.

fsspec's web driver takes a server's error for a missing file, and a whole file for the byte range that it asked for.
"""

import base64
import hashlib
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.client import IncompleteRead
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from toolkit.errors import UsageError, without_credentials
from toolkit.remote.path import Entry, Parts, RemotePath
from toolkit.remote.reader import WINDOW_BYTES
from toolkit.remote.retries import changed, with_retries

_downloads: dict[tuple["WebPath", str], Any] = {}  # temporary files, by URL and version


class _Access(NamedTuple):
    """The parts of a URL that are sent, and never shown."""

    login: str
    query: str
    exact_path: str = ""  # as it was given, since a signature covers its spelling


class WebPath(RemotePath):
    """An `https://` or `http://` URL. It cannot be listed or written, and it is looked up only once."""

    def __init__(self, scheme: str, parts: Parts, access: _Access, entry: Entry | None = None) -> None:
        super().__init__(scheme, parts, entry)
        self._access = access

    @classmethod
    def of(cls, url: str) -> Self:
        """Parse a URL, or raise UsageError."""
        try:
            split = urlsplit(url)
            if not split.hostname or split.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(
                f"{without_credentials(url)} is not a valid URL. In a password, write / as %2F and # as %23."
            ) from None
        login, _, host = split.netloc.rpartition("@")
        names = posixpath.normpath("/" + unquote(split.path)).split("/")
        return cls(split.scheme, (host, *filter(None, names)), _Access(login, split.query, split.path))

    def __reduce__(self) -> tuple[Any, ...]:
        return WebPath, (self.scheme, self.parts, self._access, self._entry)

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.scheme, self.parts, self._access.query

    def _at(self, parts: Parts) -> "WebPath":
        return WebPath(self.scheme, parts, self._access._replace(exact_path=""))

    def is_dir(self) -> bool:
        return False

    def open(self, mode: str = "rb", buffering: int = 4096) -> Any:
        entry = self._look_up()
        if entry.download is None:
            return super().open(mode, buffering)
        with suppress(FileNotFoundError):
            return Path(entry.download).open("rb")
        if (self, entry.version) not in _downloads and self._request(self._fetch_entry).version != entry.version:
            raise changed(str(self))
        return Path(_downloads[self, entry.version].name).open("rb")  # This node is not the one that had the copy.

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, WINDOW_BYTES)

    def pinned(self) -> Self:
        return self

    listed = pinned

    def matches(self, walk: Callable[[Any], Iterable[Any]]) -> list[RemotePath]:
        return [self]

    def check_writable(self) -> None:
        raise UsageError(f"{self} cannot be written. Name a local output, or one in s3://, gs:// or hf://.")

    def _unpinned(self, listing: object) -> "WebPath":
        return WebPath(self.scheme, self.parts, self._access)

    def _look_up(self) -> Entry:
        self._entry = super()._look_up()
        return self._entry

    def _request[Result](self, send: Callable[[], Result]) -> Result:
        query_values = re.findall(r"(?:^|=)([^&=]+)(?=&|$)", self._access.query)
        return with_retries(send, str(self), [*self._access.login.split(":"), *query_values])

    def _fetch_range(self, start: int, stop: int) -> bytes:
        with self._get(start, stop) as response:
            if response.status != 206 or _version(response) != self._look_up().version:
                raise changed(str(self))
            return response.read()

    def _get(self, start: int, stop: int) -> Any:
        login, query, exact_path = self._access
        path = exact_path or quote("/" + "/".join(self.parts[1:]))
        target = quote(f"{path}?{query}" if query else path, safe="%/:=&?~+!$,;'@()*[]")
        headers = {"Range": f"bytes={start}-{stop - 1}", "User-Agent": "cloze-toolkit"}
        request = Request(f"{self.scheme}://{self.parts[0]}{target}", headers=headers)
        if login:  # A redirect may lead to another host, which must not get it.
            credentials = unquote(login if ":" in login else f"{login}:").encode()
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
        return urlopen(request, timeout=60)

    def _fetch_entry(self) -> Entry:
        """Ask a web server for the first byte. If it sends the whole file instead, keep that until the process ends."""
        try:
            response = self._get(0, 1)
        except HTTPError as error:
            if error.code == 416:  # An empty file has no first byte.
                return Entry("file")
            raise
        with response:
            version = _version(response)
            if response.status == 206:
                return Entry("file", int(response.headers["Content-Range"].rpartition("/")[2]), version)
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
        return Entry("file", Path(name).stat().st_size, version, name)


def _version(response: Any) -> str:
    return response.headers["ETag"] or response.headers["Last-Modified"] or ""
