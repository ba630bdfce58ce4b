"""Read task files and lists of words."""

import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.storage import local_path
from toolkit.task.spec import Demonstrations, Task

log = logging.getLogger(__name__)

_KEYS = Task.__struct_fields__
# These keys of a task are also plausible names for a label.
_ALSO_WORDS = ("range", "prior", "entailment", "contradiction", "instruction", "labels", "demonstrations")
_CHOICES = {
    "calibration": "content-free, batch, none",
    "decoding": "max-first, left-to-right, one-pass",
    "long_text": "windows, truncate",
    "masks": "own, longest",
    "select": "sample, nearest, random, fixed",
}
_BACKSLASH = "In double quotes a backslash is an escape: write paths with / or in single quotes."
# A pattern for a faulty line of TOML followed by the parser's message, and the remedy for it.
_HINTS = [
    ("[“”‘’]\\s*\n", "Replace the curly quotes with straight ones."),  # noqa: RUF001
    ("[\xa0\u200b]", "Replace the line's no-break or invisible spaces with plain ones."),
    ("^```", "Remove the ``` lines."),
    (r"\\", _BACKSLASH),
    (r"=\s*(True|False|TRUE|FALSE)", "Write true or false in small letters."),
    ("Cannot overwrite|Cannot declare", "Give each key once."),
    (
        r"^[^\"'=\n]*[^\w\"'=\s-][^=\n]*=|^\w+ +\w[^=\n]*=|^[^=\n]*[^\0-\x7f][^=\n]*=",
        "Put the name before = in quotes.",
    ),
]


def read_text(path: Path) -> str:
    """Read a UTF-8 file that the user wrote, or raise a `ToolkitError` that says why it cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ToolkitError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def task_from(settings: Mapping[str, Any]) -> Task:
    """Build a task from the keys of a task file.

    Args:
        settings: The keys with their values, as TOML or JSON gives them.

    Returns:
        The task.

    Raises:
        ToolkitError: If a key is unknown or a value is wrong.
    """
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
        if "Expected `str`" in cause:
            cause += ". Put names and words in quotes"
        choices = [f" Choose from: {values}." for key, values in _CHOICES.items() if f"{key}`" in cause]
        raise ToolkitError(f"{cause}.{''.join(choices)}") from None


def _is_setting(key: str, value: object) -> bool:
    """Whether an entry of [labels] or [template] was meant as a key of the task. Some keys are fair names too."""
    if "_" in (folded := key.lower().replace("-", "_")):
        return folded in _KEYS
    words = value if isinstance(value, list) else [value]
    are_words = all(isinstance(word, str) and not word.startswith("LABEL_") for word in words)
    return key in _KEYS and not (key in _ALSO_WORDS and are_words)


def _check_placement(settings: Mapping[str, Any]) -> None:
    """In TOML, a setting written below [labels] becomes a label."""
    for name in ("labels", "template"):
        table = settings.get(name)
        for key, value in table.items() if isinstance(table, dict) else ():
            if key not in settings and _is_setting(key, value):
                raise ToolkitError(
                    f"`{key}` stands below [{name}], so TOML reads it as part of that table. Move it above that "
                    f"line. If it does belong there, also set `{key}` above."
                )
            if isinstance(value, dict):
                raise ToolkitError(f"In [{name}], a name that begins {key!r} has a full stop. Put the name in quotes.")
            if key == "instruction" and key not in settings:
                log.warning("`instruction` stands below [%s], and so is a label. If it is not one, move it up.", name)


def _toml_fault(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
    hint = next((hint for sign, hint in _HINTS if re.search(sign, f"{line}\n{error}")), "Text needs straight quotes.")
    quoted_line = f": {line[:100]}" if line else ""
    return f"{error}{quoted_line}. {hint}"


def read_task(path: Path) -> Task:
    """Read a task file.

    Args:
        path: The TOML file.

    Returns:
        The task.

    Raises:
        ToolkitError: If the file is missing or wrong. The message names the file, the cause and the remedy.
    """
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
        _check_placement(settings)
        task = task_from(settings)
        examples = task.demonstrations.examples if task.demonstrations else ""
        if not task.model.isprintable() or not examples.isprintable():
            raise ToolkitError(f"a path holds a control character. {_BACKSLASH}")
        return task
    except tomllib.TOMLDecodeError as error:
        raise ToolkitError(f"{path} is not valid TOML: {_toml_fault(text, error)}") from None
    except ToolkitError as error:
        raise ToolkitError(f"{path}: {error}") from None


def _to_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's and pandas' arrays, strings and numbers
        return value.tolist()
    raise ToolkitError(f"A task holds texts, numbers, lists and dicts, and {value!r} is none of those.")


def given_task(source: Task | str | os.PathLike[str]) -> tuple[Task, Path | None]:
    """Check a task that a user gave.

    Args:
        source: A task, or the path of a task file.

    Returns:
        The task, and its file if it has one.

    Raises:
        ToolkitError: If the task is wrong.
    """
    if isinstance(source, Task):  # Its constructor checks values, but not their types.
        return task_from(msgspec.to_builtins(source, enc_hook=_to_builtin)), None
    return read_task(local_path(source)), local_path(source)


def model_of(model: str, task_file: Path | None) -> str:
    """Resolve a task's name for a model.

    Args:
        model: A hub model's name, or a folder.
        task_file: The file that folders are relative to, if the task has one.

    Returns:
        The folder's path if it exists, and otherwise the name.

    Raises:
        ToolkitError: If the name is plainly a folder's, and that folder does not exist.
    """
    folder = (task_file.parent if task_file else Path()) / Path(model).expanduser()
    if folder.is_dir():
        return str(folder)
    if Path(model).is_dir() or model.startswith((".", "/", "~")):
        relative = f" Paths are relative to {task_file}." if task_file else ""
        raise ToolkitError(f"The model folder {folder} does not exist.{relative}")
    return model


def read_words(path: Path) -> list[str]:
    """Read a file with one word a line, or raise a `ToolkitError` if it holds none."""
    if words := [line.strip() for line in read_text(path).split("\n") if line.strip()]:
        return words
    raise ToolkitError(f"{path} holds no words. Write one a line.")
