"""From a task to what it needs, and to and from a bundle."""

import os
from pathlib import Path

import msgspec

from toolkit.api import examples as reading
from toolkit.api.rebuild import rebuild_bundle
from toolkit.config import ModelAssets
from toolkit.corpus.source import Source
from toolkit.corpus.source import StrPath as StrPath
from toolkit.errors import ToolkitError
from toolkit.jobs.examples import as_demonstrations, cached_pool
from toolkit.runtime.bundle import Bundle, check_replaceable, local_bundle, write_bundle
from toolkit.runtime.export import REMEDY
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.learned import FORMAT as LEARNED_FORMAT
from toolkit.scoring.learned import Learned
from toolkit.scoring.method import Method
from toolkit.scoring.pool import INDEX, Example, Pool
from toolkit.storage import as_path, digest, local_path, read_record, remote
from toolkit.task.answers import Answers
from toolkit.task.files import given_task, model_of, read_task, task_from
from toolkit.task.spec import Demonstrations, Task


def examples_path(settings: Demonstrations, task_file: Path | None) -> Path:
    return (task_file.parent if task_file else Path()) / local_path(settings.examples).expanduser()


def demonstration_examples(task: Task, task_file: Path | None) -> list[Example]:
    if (settings := task.demonstrations) is None:
        return []
    source = Source(examples_path(settings, task_file))
    labelled = reading.labelled(source, task, Answers.of(task), None, settings.gold, settings.class_names)
    return as_demonstrations(labelled, task, source.name)


def pool_of(task: Task, task_file: Path | None, examples: list[Example], device: str) -> Pool | None:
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


def load_bundle(folder: Path, check_task_file: bool) -> ModelAssets:
    bundle = Bundle.open(local_bundle(folder))
    try:
        task = task_from(msgspec.json.decode(bundle.task))
    except ToolkitError as error:
        raise ToolkitError(f"{folder} holds a task that this release cannot read: {error}") from None
    pool = Pool(bundle.pool_folder, task.demonstrations) if task.demonstrations else None
    learned = read_record(bundle.learned, Learned, LEARNED_FORMAT, REMEDY) if bundle.learned else None
    if check_task_file and not remote(folder) and (task_file := bundle.task_file) and task_file.is_file():
        # Digests, because the order of the labels counts and equality ignores it.
        same = digest(read_task(task_file)) == (learned.source_task if learned else digest(task))
        if not same or (pool and not learned and demonstration_examples(task, task_file) != pool.examples):
            changed = task.demonstrations.examples if same and task.demonstrations else os.path.relpath(task_file)
            raise ToolkitError(
                f"{changed} has changed since {folder} was made from it. Run `toolkit "
                f"{'train' if learned else 'export'}` again, or choose with `--bundle {folder}` or "
                f"`--task {os.path.relpath(task_file)}`."
            )
    return ModelAssets(task, bundle.export, pool, learned, bundled=True, bundle_url=folder if remote(folder) else None)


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
    parts = load_task(task)
    if parts.fills:
        Method.filling(parts.task, parts.export, FillOptions())
    else:
        Method.of(parts.task, parts.export, pool=parts.pool)
    pool_index = parts.pool.folder / INDEX if parts.pool else None
    write_bundle(folder, parts.export, parts.task, task_path, pool_index, overwrite=overwrite)
    return folder
