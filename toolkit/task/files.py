"""Read task files and lists of labels."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.task.spec import Task, Words, as_word
from toolkit.task.template import escape

_KEYS = Task.__struct_fields__


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ToolkitError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def task_from(settings: Mapping[str, Any]) -> Task:
    for key in settings:
        if key not in _KEYS:
            raise ToolkitError(f"Unknown key {key!r}. {suggest(key.lower(), _KEYS)}")
    labels = settings.get("labels")
    for key, value in labels.items() if isinstance(labels, dict) else ():
        if _is_misplaced(key, value):
            raise ToolkitError(f"`{key}` stands below [labels], so TOML reads it as a label. Move it above that line.")
    try:
        return msgspec.convert(settings, Task)
    except msgspec.ValidationError as error:
        cause = str(error).replace("$.", "").replace(" | null", "").replace("object", "table")
        choices = ' Choose "content-free", "batch" or "none".' if "`calibration`" in cause else ""
        raise ToolkitError(f"{cause}.{choices}") from None


def _is_misplaced(key: str, value: object) -> bool:
    """Whether an entry of [labels] is a setting, and not a label that shares a setting's name."""
    signs = {"model": "/", "template": "{label}", "calibration": "none|batch|content-free"}
    if key in signs:
        return bool(re.search(signs[key].replace("{", r"\{"), str(value)))
    return key in _KEYS and "_" in key


def read_task(path: Path) -> Task:
    text = _read_text(path)
    try:
        return task_from(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ToolkitError(f"{path} is not valid TOML: {error}. Text values need straight quotes.") from None
    except ToolkitError as error:
        raise ToolkitError(f"{path}: {error}") from None


def model_of(task: Task, task_file: Path | None) -> str:
    """The task's model, with a folder taken relative to the task file."""
    folder = (task_file.parent if task_file else Path()) / Path(task.model).expanduser()
    if folder.is_dir():
        return str(folder)
    if Path(task.model).is_dir() or task.model.startswith((".", "/", "~")):
        relative = f" Paths are relative to {task_file}." if task_file else ""
        raise ToolkitError(f"The model folder {folder} does not exist.{relative}")
    return task.model


def read_labels(path: Path) -> Words:
    """One name a line. A description after a tab or `: ` stands for the name in the prompt."""
    labels: Words = {}
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if line.strip():
            name, *description = (piece.strip() for piece in re.split(r"\t|: ", line.strip(), maxsplit=1))
            if name in labels:
                raise ToolkitError(f"{path}, line {number}: the label {name!r} is given twice. Give each label once.")
            labels[name] = escape(description[0]) if description else as_word(name)
    if not labels:
        raise ToolkitError(f"{path} holds no labels. Write one name a line.")
    return labels
