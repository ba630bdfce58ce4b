"""Keep one export per checkpoint, so that new labels or wording need no new export."""

import importlib.util
import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.extras import install_command
from toolkit.runtime.export import MANIFEST, Export
from toolkit.storage import cache_folder, cached, checksums, digest
from toolkit_export import source

log = logging.getLogger("toolkit.export")

# Raise this whenever a change gives different graphs for the same checkpoint.
EXPORTER_VERSION = 2
ENCODER_VERSION = 1  # the same for a sentence encoder, which gets no rewrites for the CPU


def require_libraries(job: str, otherwise: str = "") -> None:
    if missing := [name for name in ("torch", "transformers", "optimum", "onnx") if not importlib.util.find_spec(name)]:
        raise ToolkitError(
            f"{job} needs {', '.join(missing)}, of the `export` extra. Run `{install_command('export')}`{otherwise}."
        )


def cached_export(model: str, encoder: bool = False) -> Export:
    """The export of a hub model or a checkpoint folder, made now if the cache lacks a sound one."""
    require_libraries(f"Exporting {model}", ", or label with a bundle made elsewhere")
    checkpoint = source.locate(model)
    source.read_config(checkpoint)
    files, newest = source.fingerprint(checkpoint), ENCODER_VERSION if encoder else EXPORTER_VERSION
    *earlier, key = (digest([version, encoder, files]) for version in range(1, newest + 1))

    def make(scratch: Path) -> None:
        log.info("Exporting %s to ONNX. This happens once; the result is kept in %s.", model, scratch.parent)
        run_exporter(model, checkpoint, scratch, encoder)

    # An unfinished run knows its model by the export that it began with.
    folders = [folder for own in earlier if ((folder := cache_folder("exports", own)) / MANIFEST).is_file()]
    formerly = tuple(checksums(folder, [MANIFEST])[MANIFEST] for folder in folders)
    return replace(cached("exports", key, make, Export.open), formerly=formerly)


def run_exporter(model: str, checkpoint: Path, target: Path, encoder: bool) -> None:
    """Export in a child process, which takes torch and its gigabytes with it when it ends."""
    command = [sys.executable, "-P", "-m", "toolkit_export", str(checkpoint), str(target), *["--encoder"] * encoder]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
    # The child ends when its input closes, so that it cannot outlive a killed parent and write into a later export.
    watched, held = os.pipe()
    try:
        child = subprocess.run(command, env=environment, stdin=watched, capture_output=True, encoding="utf-8")
    finally:
        os.close(watched)
        os.close(held)
    if child.returncode:
        cause = child.stderr.strip().splitlines()[-1:] if child.returncode > 0 else []
        raise ToolkitError(
            f"Cannot export {model}: {cause[0] if cause else 'the exporter was killed. Free some memory.'}"
        )
