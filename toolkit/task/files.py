"""Read task files and lists of labels."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.task.spec import Demonstrations, Task, Words, as_word
from toolkit.task.template import escape

_KEYS = Task.__struct_fields__
_ALSO_WORDS = ("range", "prior", "entailment", "contradiction", "instruction", "labels", "demonstrations")
_CHOICES = {
    "calibration": "content-free, batch, none",
    "decoding": "max-first, left-to-right, one-pass",
    "long_text": "windows, truncate",
    "masks": "own, longest",
    "select": "sample, nearest, random, fixed",
}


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
    table = settings.get("demonstrations")
    for key in table if isinstance(table, dict) else ():
        if key not in (known := Demonstrations.__struct_fields__):
            remedy = "Move it above the first table." if key in _KEYS else suggest(key, known)
            raise ToolkitError(f"Unknown key {key!r} in [demonstrations]. {remedy}")
    try:
        return msgspec.convert(settings, Task)
    except msgspec.ValidationError as error:
        cause = str(error).replace("$.", "").replace(" | null", "").replace("object", "table")
        choices = [f" Choose from: {values}." for key, values in _CHOICES.items() if f"{key}`" in cause]
        raise ToolkitError(f"{cause}.{''.join(choices)}") from None


def _check_placement(settings: Mapping[str, Any]) -> None:
    """In TOML, a setting written below [labels] becomes a label."""
    for name in ("labels", "template"):
        table = settings.get(name)
        for key in table if isinstance(table, dict) else ():
            if key in _KEYS and key not in settings and key not in _ALSO_WORDS:
                raise ToolkitError(
                    f"`{key}` stands below [{name}], so TOML reads it as part of that table. Move it above that "
                    f"line. If it does belong there, also set `{key}` above."
                )


def read_task(path: Path) -> Task:
    text = _read_text(path)
    try:
        _check_placement(settings := tomllib.loads(text))
        return task_from(settings)
    except tomllib.TOMLDecodeError as error:
        raise ToolkitError(f"{path} is not valid TOML: {error}. Text values need straight quotes.") from None
    except ToolkitError as error:
        raise ToolkitError(f"{path}: {error}") from None


def model_of(model: str, task_file: Path | None) -> str:
    """A hub model's name, or a folder taken relative to the task file."""
    folder = (task_file.parent if task_file else Path()) / Path(model).expanduser()
    if folder.is_dir():
        return str(folder)
    if Path(model).is_dir() or model.startswith((".", "/", "~")):
        relative = f" Paths are relative to {task_file}." if task_file else ""
        raise ToolkitError(f"The model folder {folder} does not exist.{relative}")
    return model


def read_words(path: Path) -> list[str]:
    if words := [line.strip() for line in _read_text(path).split("\n") if line.strip()]:
        return words
    raise ToolkitError(f"{path} holds no words. Write one a line.")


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
