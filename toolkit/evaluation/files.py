"""Outputs that are small enough to write in one go."""

import sys
from pathlib import Path

from toolkit.corpus.formats import is_stream
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.storage import sole_writer


def check_output(path: Path, source: Source | None, overwrite: bool, option: str) -> None:
    """Refuse before the work what could not be written after it."""
    if is_stream(path):
        return
    if path.is_dir():
        raise ToolkitError(f"{path} is a folder. Name a file with {option}.")
    if not path.resolve().parent.is_dir():
        raise ToolkitError(f"The folder {path.parent} does not exist. Create it, or name another file with {option}.")
    places = [*(file.path for file in source.files), *source.folders] if source else []
    if any(path.resolve().is_relative_to(place.resolve()) for place in places):
        raise UsageError(f"{path} is the input, or lies in it. Name another file with {option}.")
    if path.exists() and not overwrite:
        raise ToolkitError(f"{path} already exists. Add --overwrite to replace it, or name another file with {option}.")


def write_whole(path: Path, content: bytes) -> None:
    if str(path) == "-":
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    elif is_stream(path):
        path.write_bytes(content)
    else:
        path = path.resolve()
        scratch = path.with_name(f".{path.name}.unfinished")
        with sole_writer(path):
            scratch.write_bytes(content)
            scratch.replace(path)
