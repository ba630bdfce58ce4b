"""Export a trained bundle again, from the tuned weights that it holds."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from toolkit.backends.export import Export, Manifest, TrainedParts, check_replaceable, write_bundle
from toolkit.errors import ToolkitError
from toolkit.examples.labelled import cached_pool
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.learned import FORMAT, Learned
from toolkit.scoring.pool import INDEX, Example, ExamplePool
from toolkit.storage import local_folder, local_stand_in, read_record, remote
from toolkit.task.spec import Demonstrations, Task, model_of, task_from

log = logging.getLogger(__name__)


class _StoredExamples(msgspec.Struct):
    examples: list[Example]


def _pool(parts: TrainedParts, settings: Demonstrations) -> ExamplePool:
    """The bundle's demonstrations. If their vectors or their encoder are damaged, they are embedded again."""
    from toolkit_export.cache import cached_export

    index = parts.pool_folder / INDEX
    if parts.checksums and not parts.is_intact(index):
        raise ToolkitError(f"{index} is damaged or missing, and it held the demonstrations. Copy the bundle again.")
    try:
        return ExamplePool(parts.pool_folder, settings)
    except ToolkitError:
        if not parts.is_intact(index):
            raise
    examples = msgspec.json.decode(index.read_bytes(), type=_StoredExamples).examples
    encoder = cached_export(model_of(settings.encoder, parts.task_file), encoder=True) if settings.retrieves else None
    return cached_pool(examples, settings, encoder, "cpu")


def _check_same_model(parts: TrainedParts, manifest: Path, export: Export) -> None:
    """Refuse weights that no longer give the logits that the old export recorded for its reference rows."""
    if not parts.is_intact(manifest):
        return
    old = msgspec.json.decode(manifest.read_bytes(), type=Manifest).parity_cases
    new_logits = {tuple(row.ids): row.logits for row in export.manifest.parity_cases.rows}
    for row in old.rows:
        logits = new_logits.get(tuple(row.ids), row.logits)
        if len(logits) != len(row.logits) or not np.allclose(logits, row.logits, atol=old.exact_tolerance):
            raise ToolkitError(
                f"{parts.checkpoint} no longer gives the scores that the bundle was made with, so its weights are "
                "damaged. Copy the bundle again, or train it again."
            )


def _head(parts: TrainedParts) -> AdaptiveHead:
    try:
        return msgspec.json.decode(parts.head.read_bytes(), type=AdaptiveHead)
    except (OSError, msgspec.DecodeError):
        raise ToolkitError(f"{parts.head} is damaged or missing. Copy the bundle again, or train it again.") from None


def _untuned_model(parts: TrainedParts, task: Task) -> Export:
    """The NLI model beside a tuned encoder. If the bundle's copy is damaged, the model is exported again."""
    from toolkit_export.cache import cached_export

    with suppress(ToolkitError):
        if parts.is_intact(parts.manifest):
            return replace(Export.open(parts.manifest.parent), revision=parts.revision)
    export = cached_export(model_of(task.model, parts.task_file))
    _check_same_model(parts, parts.manifest, export)
    return export


def rebuild_bundle(folder: Path, output: Path, overwrite: bool) -> None:
    """Write a trained bundle anew, with the same weights, task and demonstrations.

    Args:
        folder: The trained bundle, whose graphs may be damaged or an earlier release's.
        output: Where to write. It may be `folder` itself.
        overwrite: Allow replacing another trained bundle at `output`.

    Raises:
        ToolkitError: What cannot be rebuilt is damaged too. Nothing is changed then.
    """
    with local_folder(folder) as local:
        _rebuild(TrainedParts.open(local), folder, output, overwrite or output.resolve() == folder.resolve())


def _rebuild(parts: TrainedParts, folder: Path, output: Path, overwrite: bool) -> None:
    from toolkit_export import cache, source

    check_replaceable(output, overwrite)
    read_record(parts.learned, Learned, FORMAT, "Copy the bundle again.")
    try:
        task = task_from(msgspec.json.decode(parts.task, type=dict))
    except (ToolkitError, msgspec.DecodeError) as error:
        raise ToolkitError(f"{folder} holds a task that this release cannot read: {error}") from None
    cache.require_libraries(f"Exporting {folder}")
    pool_index = _pool(parts, task.demonstrations).folder / INDEX if task.demonstrations else None
    head = _head(parts) if task.encoder else None
    log.info("Exporting the tuned weights in %s.", parts.checkpoint)
    beside_output = local_stand_in(output).resolve().parent
    beside_output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside_output) as scratch:
        (graphs := Path(scratch, "model")).mkdir()  # A temporary folder's own permissions would be copied.
        cache.run_exporter(str(folder), parts.checkpoint, graphs, source.is_sentence_encoder(str(parts.checkpoint)))
        tuned = replace(Export.open(graphs), revision=parts.revision)
        _check_same_model(parts, parts.encoder_manifest if task.encoder else parts.manifest, tuned)
        write_bundle(
            output,
            _untuned_model(parts, task) if task.encoder else tuned,
            task,
            None if remote(folder) else parts.task_file,
            pool_index,
            parts.learned,
            overwrite=overwrite,
            encoder=tuned if task.encoder else None,
            head=head,
        )
