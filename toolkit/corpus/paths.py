"""From the files, folders and patterns that a user names, to a list of files."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from toolkit.corpus.formats import Name
from toolkit.errors import ToolkitError, UsageError

log = logging.getLogger(__name__)

_LEFTOVERS = (".partial", ".checkpoint", ".tmp")  # of an unfinished run, which a pattern would match on resuming


class Listing(NamedTuple):
    files: list[Path]
    folders: list[Path]  # that were searched
    root: Path | None  # what a mirrored output mirrors; None where just one file was named


def _in_folder(folder: Path) -> list[Path]:
    def shown(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.upper().startswith((".", "_", "~$", "README.", "LICENSE.")))

    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = shown(folders)
        found += [Path(parent, name) for name in shown(names) if not name.endswith(_LEFTOVERS)]
    if others := [path for path in found if not Name.of(path).format]:
        log.warning(
            "Passing over %s files in %s that have no known format, such as %s.", len(others), folder, others[0]
        )
    return [path for path in found if Name.of(path).format]


def _matches(pattern: Path) -> list[Path]:
    if pattern.exists() or glob.escape(str(pattern)) == str(pattern):
        return [pattern]
    if found := sorted(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207  It may be absolute.
        return found
    raise ToolkitError(f"No file matches {pattern}. Check the pattern.")


def list_files(named: Sequence[Path]) -> Listing:
    if len(named) == 1 and (str(named[0]) == "-" or (_matches(named[0]) == [*named] and not named[0].is_dir())):
        return Listing([*named], [], None)
    matches = [path for pattern in named for path in _matches(pattern) if path.suffix not in _LEFTOVERS]
    found = [file for path in matches for file in (_in_folder(path) if path.is_dir() else [path])]
    if not found:
        raise ToolkitError(
            f"There is no corpus file in {', '.join(map(str, named)) or 'an empty list'}. Check the path."
        )
    if pipe := next((path for path in found if str(path) == "-" or (path.exists() and not path.is_file())), None):
        raise UsageError(f"{pipe} is a pipe, which cannot be read together with other inputs. Name only files.")
    parents = [os.path.abspath(path if path.is_dir() else path.parent) for path in matches]  # noqa: PTH100  Links stay.
    files = {os.path.abspath(path): path for path in found}  # noqa: PTH100
    return Listing([*files.values()], [path for path in matches if path.is_dir()], Path(os.path.commonpath(parents)))
