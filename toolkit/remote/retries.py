"""What becomes of a failed request: another attempt, or a message that holds no credentials.

The drivers retry some requests for some seconds. This loop outlasts a longer outage, and covers all requests alike.
"""

import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

from toolkit.errors import ToolkitError, without_credentials

log = logging.getLogger(__name__)


RETRY_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 8.0
_SILENT_SECONDS = 5.0
_SECRET_VARIABLE = re.compile(r"(AWS|HF|FSSPEC)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)

_gave_up_at: dict[str, float] = {}  # by bucket or host, until it answers again


def with_retries[Result](send: Callable[[], Result], url: str, secrets: Iterable[str] = ()) -> Result:
    """Send a request, and again with growing pauses while its failure may pass.

    Args:
        send: Makes the request.
        url: What messages call the file.
        secrets: Texts that no message may hold, beside the credentials in the environment.

    Raises:
        FileNotFoundError: There is no such file.
        ToolkitError: The request is refused, or has failed for RETRY_SECONDS.
    """
    started = time.monotonic()
    server = "/".join(url.split("/")[:3])
    # The requests that tidy up after a lasting failure do not each wait as long again.
    is_down = started - _gave_up_at.get(server, -RETRY_SECONDS) < RETRY_SECONDS
    pause = FIRST_PAUSE_SECONDS
    has_warned = False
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
        cause = _describe(failure, secrets)
        if refusal := _refusal(failure, url, cause):
            raise refusal
        waited = time.monotonic() - started
        if is_down or waited >= RETRY_SECONDS:
            _gave_up_at[server] = time.monotonic()
            raise ToolkitError(
                f"{url} cannot be reached, and retrying did not help ({cause}). "
                "When the server answers again, run the same command to go on."
            )
        if waited >= _SILENT_SECONDS and not has_warned:
            log.warning("%s does not answer (%s). Retrying.", server, cause)
            has_warned = True
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def missing(url: str) -> FileNotFoundError:
    """Return the error for a file that is not there."""
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def changed(url: str) -> ToolkitError:
    """Return the error for a file that is not the one that was looked up."""
    return ToolkitError(f"{url} changed while it was being read. Put it back, or add --restart.")


def _refusal(error: Exception, url: str, cause: str) -> Exception | None:
    """Return the error to raise, or None if another attempt may succeed."""
    status = _status_of(error)
    if status in (408, 429) or status >= 500 or "RequestTimeout" in str(error.__cause__):
        return None
    if status == 404 or isinstance(error, FileNotFoundError):
        return missing(url)
    if status == 416:
        return changed(url)
    if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return ToolkitError(
            f"Access to {url} is denied ({cause}). "
            "Check the credentials and their rights, and run the same command again."
        )
    if isinstance(error, OSError) and error.errno in _FULL_DISK:
        return ToolkitError(f"There is no room on this machine for a copy of {url}. Free some, or set TMPDIR.")
    is_misuse = isinstance(getattr(error, "reason", error), ValueError | TypeError | NotImplementedError | ImportError)
    if status >= 300 or is_misuse or type(error).__name__ in ("ParamValidationError", "ProfileNotFound"):
        return ToolkitError(f"{url} cannot be used ({cause}). Check the URL and the settings.")
    return None


def _describe(error: Exception, secrets: Iterable[str]) -> str:
    text = str(error)
    hidden = {*secrets, *(value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))}
    for secret in sorted({*hidden, *map(unquote, hidden)}, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return without_credentials(text).strip().partition("\n")[0].removesuffix(".") or type(error).__name__


def _status_of(error: Any) -> int:
    """Return the HTTP status behind an error of urllib, botocore, gcsfs or the Hub's client, or else 0."""
    if str(error).startswith("Forbidden: "):  # gcsfs raises a plain OSError for this status.
        return 403
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if isinstance(status := getattr(response, "status_code", None) or getattr(error, "code", None), int):
            return status
        error = error.__cause__
    return 0
