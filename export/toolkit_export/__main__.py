"""The child process of `process.run_task`. The last line that it writes to standard error gives any failure."""

import sys
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit_export.process import end_with_parent


def _run(task: str, paths: list[Path]) -> None:
    if task == "merge":
        from toolkit_export.adapters import merge_adapter

        merge_adapter(*paths)
    else:
        from toolkit_export.build import build_export

        checkpoint, target = paths
        build_export(checkpoint, target, encoder=task == "export-encoder")


if __name__ == "__main__":
    lock_file, task_name, *arguments = sys.argv[1:]
    end_with_parent(Path(lock_file))
    try:
        _run(task_name, list(map(Path, arguments)))
    except Exception as error:
        cause = str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {error}"
        sys.exit(" ".join(cause.split())[:1000])
