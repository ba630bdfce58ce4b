"""Files in object storage or on the web. This package is imported only when a URL is met.

The drivers' settings come from fsspec's configuration, as in `FSSPEC_S3='{"anon": true}'` for a public bucket. A run
needs the right to list its input and output, and to read, write and delete beside the output. `file://` is a local
path. A task file must be local.

No credential is written to a checkpoint, an output, a log or a message. A URL is shown without its user, password and
query, so a run also resumes under a URL that was signed anew. A password is not sent on after a redirect.

Without `-o`, the output goes beside an input in a bucket, and to the current folder for one on the Hub or the web. For
an output on the Hub, whose repository must exist, the checkpoint stays in the local cache, and each finished file is
one commit. A resumed run aborts the multipart uploads that a killed one left in S3.

Each output file is put together in the cache and then uploaded, so that disk needs room for the largest file, once for
each worker. The first pass's copy of the rows goes through it too. A bundle is downloaded there and verified once, and
its index is uploaded last, so an interrupted upload cannot be opened. A file on a web server that cannot send byte
ranges is downloaded to the temporary folder.
"""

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
