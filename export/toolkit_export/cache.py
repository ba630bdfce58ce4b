"""Keep one export per checkpoint, so that new labels or wording need no new export."""

import logging
from dataclasses import replace
from pathlib import Path

from toolkit.backends.export import Export
from toolkit.extras import require_modules
from toolkit.storage import cached, digest
from toolkit_export import process, source
from toolkit_export.sentence import read_sentence_settings

log = logging.getLogger("toolkit.export")

# Raise this whenever a change gives different graphs for the same checkpoint.
EXPORTER_VERSION = 4


def require_libraries(job: str, otherwise: str = "") -> None:
    """Refuse `job` unless the `export` extra is installed. `otherwise` ends the message with another remedy."""
    require_modules(job, "export", ["torch", "transformers", "onnx"], otherwise)


def cached_export(model: str, encoder: bool = False) -> Export:
    """Return a model's export, made now if the cache lacks a sound one.

    Args:
        model: A folder, `owner/name`, or `owner/name@revision`.
        encoder: Export the model as a sentence encoder, even if it was not saved as one.

    Raises:
        ToolkitError: The model cannot be had, or cannot be exported.
    """
    require_libraries(f"Exporting {model}", ", or label with a bundle made elsewhere")
    encoder = encoder or source.is_sentence_encoder(model)
    checkpoint = source.locate(model, encoder=encoder)
    source.read_config(checkpoint)
    files = source.fingerprint(checkpoint)
    sentence_settings = [read_sentence_settings(checkpoint)] if encoder else []
    key = digest([EXPORTER_VERSION, encoder, files, *sentence_settings])

    def make(scratch: Path) -> None:
        log.info("Exporting %s to ONNX. This happens once; the result is kept in %s.", model, scratch.parent)
        run_exporter(model, checkpoint, scratch, encoder)

    return replace(cached("exports", key, make, Export.open), revision=source.revision_of(model))


def run_exporter(model: str, checkpoint: Path, target: Path, encoder: bool) -> None:
    """Fill the empty folder `target` with a checkpoint's export. `model` names the checkpoint in an error."""
    process.run_task(f"Cannot export {model}", "export-encoder" if encoder else "export", checkpoint, target)
