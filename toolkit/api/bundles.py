"""From a task to what it needs, and to and from a bundle."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.rebuild import rebuild_bundle
from toolkit.backends.export import Precomputed, check_replaceable, write_bundle
from toolkit.config import ModelAssets, OpenModels, RunConfig
from toolkit.corpus.source import Source
from toolkit.corpus.source import StrPath as StrPath
from toolkit.errors import ToolkitError, UsageError
from toolkit.examples.labelled import as_demonstrations, cached_pool
from toolkit.pipeline.predictor import Predictor
from toolkit.reporting import ShowStep, format_summary, no_progress
from toolkit.scoring.adaptive import why_not_default
from toolkit.scoring.embedding import ENGLISH_ENCODER
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.method import Method
from toolkit.scoring.pool import INDEX, Example, ExamplePool
from toolkit.storage import as_path, digest, local_path
from toolkit.task.answers import Answers, ClassNames
from toolkit.task.spec import DEFAULT_MODEL, Demonstrations, Task, given_task, model_of, read_task
from toolkit.task.template import Values

if TYPE_CHECKING:
    from toolkit.api.checked import GivenExamples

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


def _default_models(task: Task, has_examples: bool) -> dict[str, str]:
    """Return the keys that a task leaves open, with their values for a corpus in English."""
    if task.model:
        return {}
    if task.encoder:
        return {"model": DEFAULT_MODEL}
    if reason := why_not_default(task, has_examples):
        if len(task.labels) > 1 and not has_examples:
            log.info("The task is labelled by entailment alone, since %s.", reason)
        return {"model": DEFAULT_MODEL}
    return {"model": DEFAULT_MODEL, "encoder": ENGLISH_ENCODER}


def load_task(source: Task | StrPath, device: str = "auto", checked: "GivenExamples | None" = None) -> ModelAssets:
    """A task, with its model's export and its demonstrations from the cache, and with any checked rows."""
    task, task_file = given_task(source)
    return load_models(task, task_file, device, checked, has_examples=checked is not None)


def load_models(
    task: Task, task_file: Path | None, device: str, checked: "GivenExamples | None" = None, *, has_examples: bool
) -> ModelAssets:
    """As `load_task`, for a task that has been read. Whether it will have examples decides its default models."""
    from toolkit_export.cache import cached_export

    defaults = _default_models(checked.extend(task) if checked else task, has_examples)
    task = structs.replace(task, **defaults)
    checked_rows = None
    if checked:
        task, checked_rows = checked.read(task)
    examples, exported = demonstration_examples(task, task_file), cached_export(model_of(task.model, task_file))
    if exported.manifest.head == "classifier":
        encoder = cached_export(model_of(task.encoder, task_file), encoder=True) if task.encoder else None
        open_models = OpenModels(tuple(defaults), cached_export) if defaults else None
        return ModelAssets(task, exported, encoder=encoder, open_models=open_models, examples=checked_rows)
    chat_format = exported.manifest.chat
    if task.chat is None and chat_format and chat_format.is_tuned and task.suits_chat:
        task = structs.replace(task, chat=True)
    return ModelAssets(task, exported, pool_of(task, task_file, examples, device))


def load_bundle(folder: Path, checks_task_file: bool = False, checked: "GivenExamples | None" = None) -> ModelAssets:
    """Open a bundle. With checked rows, a head that is frozen in it gives way to one that is fitted anew.

    Raises:
        ToolkitError: The bundle cannot be opened, its task file has changed, or it cannot learn from checked rows.
    """
    assets = ModelAssets.from_bundle(folder)
    if checks_task_file:
        check_task_file(folder, assets)
    if checked is None:
        return assets
    if assets.head and assets.head.checked:
        raise UsageError(
            f"{folder} has learned from examples already, and does not hold their texts, so new ones would replace "
            "them. Give all the examples with --task, or to `toolkit export`."
        )
    task, checked_rows = checked.read(assets.task)
    if assets.head:
        log.info("The head that is frozen in %s is not used: a new one is fitted with the examples.", folder)
    return assets._replace(task=task, head=None, examples=checked_rows)


def given_examples(
    examples: reading.ExampleFiles | None, gold: str | None, class_names: ClassNames | None, text_field: str | None
) -> "GivenExamples | None":
    """Read the rows of `--examples`, if there are any. The arguments are those of `GivenExamples`.

    Raises:
        UsageError: An option says how to read examples, and there are none.
    """
    if examples is not None:
        from toolkit.api.checked import GivenExamples

        return GivenExamples(examples, "label" if gold is None else gold, class_names, text_field)
    if gold is not None or class_names is not None:
        option = "--class-names" if gold is None else "--gold"
        raise UsageError(f"{option} says how to read --examples. Add those, or leave it out.")
    return None


def _was_loaded_from(task: Task, given: Task) -> bool:
    """Return whether a task is the given one, but for defaults in the places that the given one leaves open."""
    from toolkit.scoring.languages import MULTILINGUAL_NLI

    if not given.model and task.model in (DEFAULT_MODEL, MULTILINGUAL_NLI):
        given = structs.replace(given, model=task.model, encoder=given.encoder or task.encoder)
    if given.chat is None and given.suits_chat and task.chat:
        given = structs.replace(given, chat=True)
    # Digests are compared, because the order of the labels counts and equality ignores it.
    return digest(given) == digest(task)


def check_task_file(folder: Path, assets: ModelAssets) -> None:
    """Raise ToolkitError if the task file that a bundle was made from has changed since, or its demonstrations have."""
    task_file = assets.task_file
    if task_file is None or not task_file.is_file():
        return
    task, learned = assets.task, assets.learned
    given = read_task(task_file)
    if assets.head and assets.head.checked:
        given = given.with_labels([name for name in assets.head.checked.added if name not in given.labels])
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


def sample_to_fit(
    corpus: Source | Iterable[Any] | None, text_field: str | None, assets: ModelAssets, size: int | None = None
) -> list[Values]:
    """Return a sample of a corpus, if there is one. By default it has as many rows as the adaptive method wants."""
    if corpus is None:
        return []
    size = size or Method.of(assets.task, assets.export, encoder=assets.encoder).scorer.sample_rows
    return reading.unlabelled(corpus, assets.task, text_field, size)


def can_be_sampled(corpus: Source | Iterable[Any] | None) -> bool:
    """Return whether a corpus's sample is drawn from all of it, and is not just its start."""
    return corpus.is_file if isinstance(corpus, Source) else hasattr(corpus, "__len__")


def with_fitted_head(
    predictor: Predictor, sample: list[Values], is_random: bool, show_step: ShowStep = no_progress
) -> ModelAssets:
    """Return the assets whose models suit a sample, with a head that is fitted to it and to any examples."""
    with predictor.for_sample(sample).running() as running, running.keeping_outputs(len(sample)) as backend:
        head = running.fit_head(sample, backend, is_random, show_step)
    assert head is not None
    # A bundle must need no extra, and it labels other corpora, of which this sample's unfit rows say nothing.
    return running.assets._replace(head=structs.replace(head, uses_hnsw=False, unfit_share=0.0))


def _fitted_to(corpus: Source | Iterable[Any] | None, text_field: str | None, assets: ModelAssets) -> ModelAssets:
    """Return the assets with the models that suit a corpus, and with a head that is fitted to it and any examples."""
    if assets.encoder is None:
        raise UsageError("Only the adaptive method learns from --corpus, and this task has another. Leave it out.")
    predictor = Predictor(RunConfig.of(assets), assets)
    assets = with_fitted_head(predictor, sample_to_fit(corpus, text_field, assets), can_be_sampled(corpus))
    head = assets.head
    assert head is not None
    log.info("The bundle keeps what was learned: %s.", head.description)
    if head.checked:
        from toolkit.scoring.example_summary import summary_lines

        log.info("%s", format_summary(summary_lines(head.checked, len(assets.task.labels))))
    return assets


def _precomputed(assets: ModelAssets) -> Precomputed | None:
    """Return what a scorer works out before its first row, if that needs a model."""
    method = Method.of(assets.task, assets.export, pool=assets.pool, encoder=assets.encoder)
    if method.calibration != "content-free" and not method.scorer.sample_rows:
        return None
    with Predictor(RunConfig.of(assets, device="cpu", exact=True), assets).running() as predictor:
        predictor.fit([], has_more=False)
    return predictor.method.scorer.precomputed(assets.prompts_digest)


def export(
    task: Task | StrPath = "task.toml",
    output: StrPath | None = None,
    *,
    corpus: reading.Rows | None = None,
    examples: reading.ExampleFiles | None = None,
    gold: str | None = None,
    class_names: ClassNames | None = None,
    text_field: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a task and its model as a self-contained bundle, which labels without torch or a network.

    A folder that holds anything but a bundle is never replaced. A bundle into which examples were frozen holds their
    answers and fingerprints and not their texts, so it takes no further examples. Any other bundle of the adaptive
    method takes examples as a task does, and its head is then fitted anew.

    Args:
        task: A task or its file. Or else a trained bundle, whose graphs are then rebuilt from its tuned weights.
        output: The bundle's folder: by default `bundle`, or the trained bundle itself. An earlier bundle is replaced.
        corpus: A path, a `Source` or rows, to which the adaptive method is fitted once and for all. Without it, the
            bundle adapts to each corpus that it labels.
        examples: Checked rows that the adaptive method learns from too, once and for all. See `Labeler`.
        gold: The field with the examples' answers. By default, `label`.
        class_names: The labels of the gold values 0, 1 and so on, or a mapping from gold values to labels.
        text_field: The field of the corpus and the examples which `{text}` reads.
        overwrite: Allow replacing another trained bundle, or one that this release cannot read.

    Returns:
        The bundle's folder.

    Raises:
        ToolkitError: The task does not suit the model, the model cannot be exported, or `output` must not be replaced.

    Example:
        >>> export(Task(labels=["sports", "business"]), "bundle")
    """
    rows = reading.opened(corpus)
    checked = given_examples(examples, gold, class_names, text_field)
    is_fitted = rows is not None or checked is not None
    if text_field is not None and not is_fitted:
        raise UsageError("--text-field goes with --corpus or --examples. Add one, or leave it out.")
    task_path = None if isinstance(task, Task) else as_path(task)
    if task_path and task_path.is_dir():
        if is_fitted:
            option = "--examples" if checked else "--corpus"
            raise UsageError(f"A trained bundle learns nothing from {option}. Leave it out.")
        folder = as_path(task_path if output is None else output)
        rebuild_bundle(task_path, folder, overwrite)
        return folder
    folder = as_path("bundle" if output is None else output)
    check_replaceable(folder, overwrite)
    assets = load_task(task, checked=checked)
    if is_fitted:
        assets = _fitted_to(rows, text_field, assets)
    elif assets.fills:
        Method.filling(assets.task, assets.export, FillOptions())
    else:
        assets = assets._replace(precomputed=_precomputed(assets))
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
        precomputed=assets.precomputed,
    )
    return folder
