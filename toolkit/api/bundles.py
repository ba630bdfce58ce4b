"""From a task to its export, and to and from a bundle."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from toolkit.errors import ToolkitError
from toolkit.runtime.bundle import Bundle, check_replaceable, write_bundle
from toolkit.runtime.export import Export
from toolkit.scoring.method import Method
from toolkit.task.files import model_of, read_task, task_from
from toolkit.task.spec import Task

StrPath = str | os.PathLike[str]


def load_task(task: Task | StrPath) -> tuple[Task, Export]:
    """A task, and its model's export from the cache."""
    from toolkit_export.cache import cached_export

    if isinstance(task, Task):
        task = task_from(msgspec.to_builtins(task))  # Its constructor checks values, but not their types.
        return task, cached_export(model_of(task, None))
    settings = read_task(Path(task))
    return settings, cached_export(model_of(settings, Path(task)))


def load_bundle(folder: Path, check_task_file: bool) -> tuple[Task, Export]:
    bundle = Bundle.open(folder)
    try:
        task = task_from(msgspec.json.decode(bundle.task))
    except ToolkitError as error:
        raise ToolkitError(f"{folder} holds a task that this release cannot read: {error}") from None
    task_file = bundle.task_file and Path(os.path.normpath(bundle.task_file))
    if check_task_file and task_file and task_file.is_file() and read_task(task_file) != task:
        raise ToolkitError(
            f"{task_file} has changed since {folder} was made from it. Run `toolkit export` again, or choose with "
            f"`--bundle {folder}` or `--task {task_file}`."
        )
    return task, bundle.export


def export(task: Task | StrPath = "task.toml", output: StrPath = "bundle", *, overwrite: bool = False) -> Path:
    """Write a task and its model as a self-contained bundle, which labels without torch or a network.

    An earlier bundle at `output` is replaced. One that this release cannot read needs `overwrite`.
    """
    folder = Path(output).resolve()
    check_replaceable(Path(output), overwrite)
    settings, exported = load_task(task)
    Method.of(settings, exported)
    task_file = None
    if not isinstance(task, Task):
        with suppress(ValueError):  # on another Windows drive
            task_file = Path(os.path.relpath(Path(task).resolve(), folder)).as_posix()
    write_bundle(folder, exported, settings, task_file)
    return Path(output)
