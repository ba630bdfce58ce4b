"""Files in object storage or on the web. This package is imported only when a URL is met."""

import re
from pathlib import Path
from urllib.request import url2pathname

from toolkit.errors import UsageError, without_credentials
from toolkit.extras import require_modules
from toolkit.remote.path import RemotePath as RemotePath
from toolkit.remote.web import WebPath

_DRIVERS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "hf": ("hf", "huggingface_hub")}  # the extra, and its module


def path_of(url: str) -> RemotePath | Path:
    """Return the path that a URL names.

    Raises:
        UsageError: The URL is malformed, is of an unknown kind, or holds credentials where none can be used.
        ToolkitError: Its driver is not installed.
    """
    scheme, _, rest = url.partition("://")
    scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme.lower(), scheme.lower())
    shown = without_credentials(url)
    if scheme == "file":
        if not rest.removeprefix("localhost").startswith("/"):
            raise UsageError(f"{shown} names another host. Write a file of this machine as file:///FOLDER/NAME.")
        return Path(url2pathname(rest.removeprefix("localhost")))
    if scheme in ("http", "https"):
        return WebPath.of(url)
    if scheme not in _DRIVERS:
        raise UsageError(f"{shown} is a kind of URL that cannot be used. Use s3://, gs://, hf://, https:// or file://.")
    if re.match(r"[^/]*:.*@", rest) or re.search(r"\?[\w-]+=", rest):
        raise UsageError(f"{shown} cannot hold credentials or options. Set them in the environment.")
    if not rest.partition("/")[0]:
        raise UsageError(f"{shown} names no bucket. Write it as {scheme}://BUCKET/PATH.")
    extra, module = _DRIVERS[scheme]
    require_modules(f"{scheme}://", extra, [module])
    return RemotePath(scheme, tuple(rest.rstrip("/").split("/")))
