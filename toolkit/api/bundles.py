"""From a task to what it needs, and to and from a bundle."""

import os
from pathlib import Path

from toolkit.api import examples as reading
from toolkit.api.rebuild import rebuild_bundle
from toolkit.backends.export import check_replaceable, write_bundle
from toolkit.config import ModelAssets
from toolkit.corpus.source import Source
from toolkit.corpus.source import StrPath as StrPath
from toolkit.errors import ToolkitError
from toolkit.examples.labelled import as_demonstrations, cached_pool
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.method import Method
from toolkit.scoring.pool import INDEX, Example, ExamplePool
from toolkit.storage import as_path, digest, local_path
from toolkit.task.answers import Answers
from toolkit.task.spec import Demonstrations, Task, given_task, model_of, read_task


def examples_path(settings: Demonstrations, task_file: Path | None) -> Path:
    return (task_file.parent if task_file else Path()) / local_path(settings.examples).expanduser()


def demonstration_examples(task: Task, task_file: Path | None) -> list[Example]:
    if (settings := task.demonstrations) is None:
        return []
    source = Source(examples_path(settings, task_file))
    labelled = reading.labelled(source, task, Answers.of(task), None, settings.gold, settings.class_names)
    return as_demonstrations(labelled, task, source.name)


def pool_of(task: Task, task_file: Path | None, examples: list[Example], device: str) -> ExamplePool | None:
    from toolkit_export.cache import cached_export

    if (settings := task.demonstrations) is None:
        return None
    encoder = cached_export(model_of(settings.encoder, task_file), encoder=True) if settings.retrieves else None
    return cached_pool(examples, settings, encoder, device)


def load_task(source: Task | StrPath, device: str = "auto") -> ModelAssets:
    """A task, with its model's export and its demonstrations from the cache."""
    from toolkit_export.cache import cached_export

    task, task_file = given_task(source)
    examples, exported = demonstration_examples(task, task_file), cached_export(model_of(task.model, task_file))
    if exported.manifest.head == "classifier":
        return ModelAssets(task, exported)
    return ModelAssets(task, exported, pool_of(task, task_file, examples, device))


def check_task_file(folder: Path, assets: ModelAssets) -> None:
    """Raise ToolkitError if the task file that a bundle was made from has changed since, or its demonstrations have."""
    task_file = assets.task_file
    if task_file is None or not task_file.is_file():
        return
    task, learned = assets.task, assets.learned
    # Digests are compared, because the order of the labels counts and equality ignores it.
    if digest(read_task(task_file)) != (learned.source_task if learned else digest(task)):
        changed = os.path.relpath(task_file)
    elif task.demonstrations and assets.pool and not learned:
        if demonstration_examples(task, task_file) == assets.pool.examples:
            return
        changed = task.demonstrations.examples
    else:
        return
    raise ToolkitError(
        f"{changed} has changed since {folder} was made from it. Run `toolkit "
        f"{'train' if learned else 'export'}` again, or choose with `--bundle {folder}` or "
        f"`--task {os.path.relpath(task_file)}`."
    )


def export(task: Task | StrPath = "task.toml", output: StrPath | None = None, *, overwrite: bool = False) -> Path:
    """Write a task and its model as a self-contained bundle, which labels without torch or a network.

    Args:
        task: A task or its file. Or else a trained bundle, whose graphs are then rebuilt from its tuned weights.
        output: The bundle's folder: by default `bundle`, or the trained bundle itself. An earlier bundle is replaced.
        overwrite: Allow replacing another trained bundle, or one that this release cannot read.

    Returns:
        The bundle's folder.

    Raises:
        ToolkitError: The task does not suit the model, the model cannot be exported, or `output` must not be replaced.

    Example:
        >>> export(Task(labels=["sports", "business"]), "bundle")
    """
    task_path = None if isinstance(task, Task) else as_path(task)
    if task_path and task_path.is_dir():
        folder = as_path(task_path if output is None else output)
        rebuild_bundle(task_path, folder, overwrite)
        return folder
    folder = as_path("bundle" if output is None else output)
    check_replaceable(folder, overwrite)
    assets = load_task(task)
    if assets.fills:
        Method.filling(assets.task, assets.export, FillOptions())
    else:
        Method.of(assets.task, assets.export, pool=assets.pool)
    pool_index = assets.pool.folder / INDEX if assets.pool else None
    write_bundle(folder, assets.export, assets.task, task_path, pool_index, overwrite=overwrite)
    return folder
