"""From a task to what it needs, and to and from a bundle."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.rebuild import rebuild_bundle
from toolkit.backends.export import check_replaceable, write_bundle
from toolkit.config import ModelAssets, OpenModels, RunConfig
from toolkit.corpus.source import Source
from toolkit.corpus.source import StrPath as StrPath
from toolkit.errors import ToolkitError, UsageError
from toolkit.examples.labelled import as_demonstrations, cached_pool
from toolkit.pipeline.predictor import Predictor
from toolkit.scoring.adaptive import why_not_default
from toolkit.scoring.embedding import ENGLISH_ENCODER
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.method import Method
from toolkit.scoring.pool import INDEX, Example, ExamplePool
from toolkit.storage import as_path, digest, local_path
from toolkit.task.answers import Answers
from toolkit.task.spec import DEFAULT_MODEL, Demonstrations, Task, given_task, model_of, read_task

log = logging.getLogger(__name__)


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


def _default_models(task: Task) -> dict[str, str]:
    """Return the keys that a task leaves open, with their values for a corpus in English."""
    if task.model:
        return {}
    if task.encoder:
        return {"model": DEFAULT_MODEL}
    if reason := why_not_default(task):
        if task.labels:
            log.info("The task is labelled by entailment alone, since %s.", reason)
        return {"model": DEFAULT_MODEL}
    return {"model": DEFAULT_MODEL, "encoder": ENGLISH_ENCODER}


def load_task(source: Task | StrPath, device: str = "auto") -> ModelAssets:
    """A task, with its model's export and its demonstrations from the cache."""
    from toolkit_export.cache import cached_export

    task, task_file = given_task(source)
    defaults = _default_models(task)
    task = structs.replace(task, **defaults)
    examples, exported = demonstration_examples(task, task_file), cached_export(model_of(task.model, task_file))
    if exported.manifest.head == "classifier":
        encoder = cached_export(model_of(task.encoder, task_file), encoder=True) if task.encoder else None
        open_models = OpenModels(tuple(defaults), cached_export) if defaults else None
        return ModelAssets(task, exported, encoder=encoder, open_models=open_models)
    return ModelAssets(task, exported, pool_of(task, task_file, examples, device))


def _was_loaded_from(task: Task, given: Task) -> bool:
    """Return whether a task is the given one, but for default models in the places that the given one leaves open."""
    from toolkit.scoring.languages import MULTILINGUAL_NLI

    if not given.model and task.model in (DEFAULT_MODEL, MULTILINGUAL_NLI):
        given = structs.replace(given, model=task.model, encoder=given.encoder or task.encoder)
    # Digests are compared, because the order of the labels counts and equality ignores it.
    return digest(given) == digest(task)


def check_task_file(folder: Path, assets: ModelAssets) -> None:
    """Raise ToolkitError if the task file that a bundle was made from has changed since, or its demonstrations have."""
    task_file = assets.task_file
    if task_file is None or not task_file.is_file():
        return
    task, learned = assets.task, assets.learned
    given = read_task(task_file)
    is_same = digest(given) == learned.source_task if learned else _was_loaded_from(task, given)
    if not is_same:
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


def _fitted_to(corpus: Source | Iterable[Any], text_field: str | None, assets: ModelAssets) -> ModelAssets:
    """Return the assets with the models that suit a corpus, and with a head that is fitted to it."""
    if assets.encoder is None:
        raise UsageError("Only the adaptive method learns from --corpus, and this task has another. Leave it out.")
    predictor = Predictor(RunConfig.of(assets), assets)
    wanted_rows = predictor.method.scorer.sample_rows
    sample = reading.unlabelled(corpus, assets.task, text_field, wanted_rows)
    can_be_sampled = corpus.is_file if isinstance(corpus, Source) else hasattr(corpus, "__len__")
    with predictor.for_sample(sample).running() as running:
        head = running.fit_head(sample, running.backend, is_random=can_be_sampled)
    assert head is not None
    log.info("The bundle keeps what was learned: %s.", head.description)
    return running.assets._replace(head=head)


def export(
    task: Task | StrPath = "task.toml",
    output: StrPath | None = None,
    *,
    corpus: reading.Rows | None = None,
    text_field: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a task and its model as a self-contained bundle, which labels without torch or a network.

    Args:
        task: A task or its file. Or else a trained bundle, whose graphs are then rebuilt from its tuned weights.
        output: The bundle's folder: by default `bundle`, or the trained bundle itself. An earlier bundle is replaced.
        corpus: A path, a `Source` or rows, to which the adaptive method is fitted once and for all. Without it, the
            bundle adapts to each corpus that it labels.
        text_field: The field of that corpus which `{text}` reads.
        overwrite: Allow replacing another trained bundle, or one that this release cannot read.

    Returns:
        The bundle's folder.

    Raises:
        ToolkitError: The task does not suit the model, the model cannot be exported, or `output` must not be replaced.

    Example:
        >>> export(Task(labels=["sports", "business"]), "bundle")
    """
    rows = reading.opened(corpus)
    if text_field is not None and rows is None:
        raise UsageError("--text-field goes with --corpus. Add that, or leave it out.")
    task_path = None if isinstance(task, Task) else as_path(task)
    if task_path and task_path.is_dir():
        if rows is not None:
            raise UsageError("A trained bundle learns nothing from --corpus. Leave it out.")
        folder = as_path(task_path if output is None else output)
        rebuild_bundle(task_path, folder, overwrite)
        return folder
    folder = as_path("bundle" if output is None else output)
    check_replaceable(folder, overwrite)
    assets = load_task(task)
    if rows is not None:
        assets = _fitted_to(rows, text_field, assets)
    elif assets.fills:
        Method.filling(assets.task, assets.export, FillOptions())
    else:
        Method.of(assets.task, assets.export, pool=assets.pool, encoder=assets.encoder)
    pool_index = assets.pool.folder / INDEX if assets.pool else None
    write_bundle(
        folder,
        assets.export,
        assets.task,
        task_path,
        pool_index,
        overwrite=overwrite,
        encoder=assets.encoder,
        head=assets.head,
    )
    return folder
