"""From the files, folders and patterns that a user names, to a list of files."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from toolkit.corpus.formats import Name
from toolkit.errors import ToolkitError, UsageError
from toolkit.storage import INCOMPLETE, listed, remote

log = logging.getLogger(__name__)

_LEFTOVERS = (
    ".parts",
    ".partial",
    ".checkpoint",
    ".tmp",
)  # of an unfinished run, which a pattern would match on resuming
_HIDDEN = (".", "_", "~$", "README.", "LICENSE.")


class Listing(NamedTuple):
    """The files of a corpus."""

    files: list[Path]
    folders: list[Path]  # that were searched
    root: Path | None  # what a mirrored output mirrors; None where just one file was named


def _walk(folder: Path, skipped: set[Path], seen: set[Path]) -> Iterator[Path]:
    """Yield a folder and the folders below it, each once however many links lead to it."""
    if (folder / INCOMPLETE).exists():
        raise ToolkitError(f"{folder} is incomplete. Run the command that was writing it again, to finish it.")
    seen.add(folder.resolve())
    yield folder
    for child in sorted(filter(Path.is_dir, folder.iterdir()), key=lambda path: (path.is_symlink(), path)):
        is_repeat = child.resolve() in seen or child.resolve() in folder.resolve().parents
        if child.name.startswith(_HIDDEN) or child.suffix == ".parts" or (child.is_symlink() and is_repeat):
            skipped.add(child)
        else:
            yield from _walk(child, skipped, seen)


def _in_folder(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    for parent in _walk(listed(folder), skipped, set()):
        for path in sorted(path for path in parent.iterdir() if not path.is_dir()):
            is_hidden = path.name.upper().startswith(_HIDDEN)
            if Name.of(path).format and not is_hidden:
                yield path
            elif Name.of(path).format or not is_hidden:  # Markers such as _SUCCESS hold no data.
                skipped.add(path)


def _matches(pattern: Path, skipped: set[Path]) -> list[Path]:
    if url := remote(pattern):
        pattern = cast(Path, url.pinned())
    if pattern.exists() or glob.escape(str(pattern)) == str(pattern):
        return [pattern]
    matched: Any = url.matches(lambda folder: _walk(folder, skipped, set())) if url else _glob(pattern, skipped)
    found = sorted(set(matched) - skipped if url else set(matched))
    if not found:
        raise ToolkitError(f"No file matches {pattern}. Check the pattern.")
    skipped.update(path for path in found if path.suffix in _LEFTOVERS)
    return [path for path in found if path.suffix not in _LEFTOVERS]


def _glob(pattern: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield a pattern's matches. The glob module's own `**` would follow links round a loop."""
    split = pattern.parts.index("**") if "**" in pattern.parts else len(pattern.parts)
    for path in map(Path, glob.glob(str(Path(*pattern.parts[:split])))):  # noqa: PTH207  It may be absolute.
        if split == len(pattern.parts):
            yield path
        elif path.is_dir():
            for folder in list(_walk(path, skipped, set())):
                below = _glob(Path(glob.escape(str(folder)), *pattern.parts[split + 1 :]), skipped)
                yield from (match for match in below if match not in skipped)


def list_files(named: Sequence[Path]) -> Listing:
    """List the files of a corpus, each once, and warn of those that are passed over.

    Args:
        named: Files, folders and patterns, or `-` alone for standard input.

    Raises:
        ToolkitError: A pattern matches nothing, there is no file, or a pipe is named among files.
    """
    if len({str(path).split("/")[0] + path.parts[0] if remote(path) else "" for path in named}) > 1:
        raise UsageError("The inputs lie in different places. Name files of one bucket or host, or only local ones.")
    skipped: set[Path] = set()
    matches = [path for pattern in named for path in _matches(pattern, skipped)]
    if len(named) == 1 and matches == [*named] and not named[0].is_dir():
        return Listing(matches, [], None)
    found = [file for path in matches for file in (_in_folder(path, skipped) if path.is_dir() else [path])]
    if pipe := next((path for path in found if str(path) == "-" or (path.exists() and not path.is_file())), None):
        raise UsageError(f"{pipe} is a pipe, which cannot be read together with other inputs. Name only files.")
    files: dict[Path, Path] = {}
    for path in found:  # A file's real name is preferred to a link's.
        if path.resolve() not in files or path.resolve() == path.absolute():
            files[path.resolve()] = path
    if names := sorted(map(str, {*skipped, *found} - {*files.values()})):
        shown = ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
        log.warning("Passing over %s. To read one, name it, with --format if its extension does not tell.", shown)
    if not files:
        raise ToolkitError(
            f"There is no corpus file in {', '.join(map(str, named)) or 'an empty list'}. Check the path."
        )
    root = _common_folder([path if path.is_dir() else path.parent for path in matches])
    return Listing([*files.values()], [path for path in matches if path.is_dir()], root)


def _common_folder(folders: Sequence[Path]) -> Path:
    if url := remote(folders[0]):
        return cast(Path, url.common_folder(folders))
    return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))  # noqa: PTH100  Links stay.
