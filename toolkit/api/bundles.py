"""From a task to what it needs, and to and from a bundle."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from toolkit.errors import ToolkitError
from toolkit.jobs.examples import cached_pool, check_count, read_examples
from toolkit.runtime.bundle import Bundle, check_replaceable, write_bundle
from toolkit.runtime.export import Export
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.learned import Learned
from toolkit.scoring.method import Method
from toolkit.scoring.pool import INDEX, Example, Pool
from toolkit.storage import digest
from toolkit.task.files import model_of, read_task, task_from
from toolkit.task.spec import Task

StrPath = str | os.PathLike[str]


class Parts(NamedTuple):
    """All that a run needs."""

    task: Task
    export: Export
    pool: Pool | None = None
    learned: Learned | None = None


def _examples(task: Task, task_file: Path | None) -> list[Example]:
    if task.demonstrations is None:
        return []
    path = (task_file.parent if task_file else Path()) / Path(task.demonstrations.examples).expanduser()
    examples = read_examples(path, task, task.demonstrations.gold)
    check_count(examples, task.demonstrations)
    return examples


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's and pandas' arrays, strings and numbers
        return value.tolist()
    raise ToolkitError(f"A task holds texts, numbers, lists and dicts, and {value!r} is none of those.")


def load_task(source: Task | StrPath, device: str = "auto") -> Parts:
    """A task, with its model's export and its demonstrations from the cache."""
    from toolkit_export.cache import cached_export

    task_file = None if isinstance(source, Task) else Path(source)
    # A Task's constructor checks values, but not their types.
    task = read_task(task_file) if task_file else task_from(msgspec.to_builtins(source, enc_hook=_plain))
    examples, exported = _examples(task, task_file), cached_export(model_of(task.model, task_file))
    if (settings := task.demonstrations) is None or exported.manifest.head == "classifier":
        return Parts(task, exported)
    encoder = cached_export(model_of(settings.encoder, task_file), encoder=True) if settings.retrieves else None
    return Parts(task, exported, cached_pool(examples, settings, encoder, device))


def load_bundle(folder: Path, check_task_file: bool) -> Parts:
    bundle = Bundle.open(folder)
    try:
        task = task_from(msgspec.json.decode(bundle.task))
    except ToolkitError as error:
        raise ToolkitError(f"{folder} holds a task that this release cannot read: {error}") from None
    pool = Pool(bundle.pool_folder, task.demonstrations) if task.demonstrations else None
    if check_task_file and (task_file := bundle.task_file) and task_file.is_file():
        # Digests, because the order of the labels counts and equality ignores it.
        same = digest(read_task(task_file)) == digest(task)
        if not same or (pool and _examples(task, task_file) != pool.examples):
            changed = task.demonstrations.examples if same and task.demonstrations else os.path.relpath(task_file)
            raise ToolkitError(
                f"{changed} has changed since {folder} was made from it. Run `toolkit export` again, or choose with "
                f"`--bundle {folder}` or `--task {os.path.relpath(task_file)}`."
            )
    return Parts(task, bundle.export, pool)


def export(task: Task | StrPath = "task.toml", output: StrPath = "bundle", *, overwrite: bool = False) -> Path:
    """Write a task and its model as a self-contained bundle, which labels without torch or a network.

    An earlier bundle at `output` is replaced. One that this release cannot read needs `overwrite`.
    """
    folder = Path(output).resolve()
    check_replaceable(Path(output), overwrite)
    settings, exported, pool, _ = load_task(task)
    if exported.manifest.head == "masked-lm" and settings.template and not settings.labels:
        Method.filling(settings, exported, FillOptions())
    else:
        Method.of(settings, exported, pool=pool)
    task_file = None
    if not isinstance(task, Task):
        with suppress(ValueError):  # on another Windows drive
            task_file = Path(os.path.relpath(Path(task).resolve(), folder)).as_posix()
    write_bundle(folder, exported, settings, task_file, pool.folder / INDEX if pool else None)
    return Path(output)
