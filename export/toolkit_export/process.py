"""Run a task that needs torch in a child process, which takes torch's gigabytes with it when it ends."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from filelock import FileLock

from toolkit.errors import ToolkitError

_CHILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "PYTHONIOENCODING": "utf-8"}


def run_task(failure: str, task: str, *paths: Path) -> None:
    """Run one of the tasks in `__main__.py`, and wait for it.

    Args:
        failure: What an error message begins with.
        task: The task's name.
        paths: Its arguments.

    Raises:
        ToolkitError: The task failed, or its process was killed.
    """
    with tempfile.TemporaryDirectory() as folder, FileLock(Path(folder, "parent.lock")) as lock:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "toolkit_export", lock.lock_file, task, *map(str, paths)],
            env=os.environ | _CHILD_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        cause = lines[-1] if lines and child.returncode > 0 else "the exporter was killed. Free some memory."
        raise ToolkitError(f"{failure}: {cause}")


def end_with_parent(lock_file: Path) -> None:
    """Make this process end when its parent does, so that it cannot write into a later export.

    The system releases the parent's lock however the parent ends. Waiting on a pipe would be simpler, but on Windows a
    thread that blocks on standard input makes `import numpy` hang.
    """

    def wait() -> None:
        try:
            with FileLock(lock_file):
                pass
            lock_file.unlink(missing_ok=True)
            lock_file.parent.rmdir()
        finally:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
