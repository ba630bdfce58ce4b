"""The bundle format: an export and a task in one self-contained folder."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from toolkit.errors import ToolkitError
from toolkit.runtime.export import MANIFEST, REMEDY, Export
from toolkit.storage import checksums, new_folder, read_record, sole_writer, verify, write_record

FORMAT = 2  # Only a trained bundle needs it, so the others stay readable by releases that know format 1.
LEARNED = "training.json"
_INDEX, _TASK, _MODEL, _POOL = "bundle.json", "task.json", "model", "demonstrations"
_TRAINING = "training"


class _Index(msgspec.Struct, frozen=True):
    format: int
    task_file: str | None  # relative to the bundle
    checksums: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    export: Export
    task: bytes
    task_file: Path | None
    pool_folder: Path
    learned: Path | None

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a bundle and verify every file in it."""
        if not (folder / _INDEX).is_file():
            raise ToolkitError(f"{folder} is not a bundle: it has no {_INDEX}. Make one with `toolkit export`.")
        index = read_record(folder / _INDEX, _Index, FORMAT, REMEDY)
        verify(folder, index.checksums, REMEDY)
        task_file = None if index.task_file is None else (folder / index.task_file).resolve()
        learned = folder / _TRAINING / LEARNED if f"{_TRAINING}/{LEARNED}" in index.checksums else None
        return cls(Export.open(folder / _MODEL), (folder / _TASK).read_bytes(), task_file, folder / _POOL, learned)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    """Refuse a target that holds anything which an export cannot make again."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / _INDEX).is_file():
        raise ToolkitError(f"{folder} exists and is not a bundle, so it is left alone. Choose another folder with -o.")
    own = {_INDEX, _TASK, _MODEL, _POOL, _TRAINING, ".DS_Store"}
    if foreign := sorted({path.name for path in folder.iterdir()} - own):
        raise ToolkitError(f"{folder / foreign[0]} is not part of the bundle. Move it, or choose another folder.")
    if not overwrite:
        read_record(folder / _INDEX, _Index, FORMAT, "Replace the bundle with --overwrite.")
        if (folder / _TRAINING).exists():
            raise ToolkitError(
                f"{folder} is a trained bundle. Add --overwrite to replace it, or choose another with -o."
            )


def write_bundle(
    folder: Path,
    export: Export,
    task: object,
    task_file: Path | None,
    pool_index: Path | None,
    learned: Path | None = None,
    *,
    overwrite: bool,
) -> None:
    """Each part's index lists the checksums of its files, and the bundle's lists those of the indexes."""
    parts = {_MODEL: export.folder / MANIFEST, _POOL: pool_index, _TRAINING: learned}
    indexes, folder, relative = {name: index for name, index in parts.items() if index}, folder.resolve(), None
    if task_file:
        with suppress(ValueError):  # on another Windows drive
            relative = Path(os.path.relpath(task_file.resolve(), folder)).as_posix()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with sole_writer(folder), new_folder(folder) as scratch:
        check_replaceable(folder, overwrite)  # again, since making the parts takes a while
        for name, index in indexes.items():
            shutil.copytree(index.parent, scratch / name)
        write_record(scratch / _TASK, task)
        listed = [_TASK, *(f"{name}/{index.name}" for name, index in indexes.items())]
        write_record(scratch / _INDEX, _Index(FORMAT if learned else 1, relative, checksums(scratch, listed)))
