"""Write the manual's references, from `--help` and from the docstrings. Run `make references` after a change."""

import ast
import inspect
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command
from typer.testing import CliRunner

import toolkit
from toolkit.cli import app

_WIDTH = 110
# The classes' other methods serve the package's own modules.
_METHODS_FOR_USERS = re.compile(r"\w+\.((from|label|fill)(_\w+)?|fit|bench|distill|to_dict)|TextClassifier\.predict\w*")
_ROOT = Path(__file__).parents[1]
# The modules whose docstrings describe each method and stored format.
_TOPICS = {
    "The adaptive method": "scoring/adaptive scoring/head_fitting",
    "Learning from examples": "api/checked scoring/example_fitting scoring/example_summary backends/replay",
    "Naming a model": "../export/toolkit_export/source",
    "NLI models": "scoring/entailment",
    "Sentence encoders": "scoring/similarity",
    "Language models": "scoring/cloze scoring/phrases scoring/chat",
    "Classifiers": "scoring/classifier",
    "Discovery": "discovery/sampling discovery/clustering discovery/label_fit",
    "Sampling and intervals": "evaluation/design evaluation/recall evaluation/choosing",
    "Training": "api/encoder_training api/linear_training train/finetune train/pet train/knowprompt train/options",
    "Tiers": "scoring/tiers scoring/tier_fitting",
    "Students": "distillation/agreement distillation/deferral",
    "Devices and clusters": "backends/devices pipeline/cluster",
    "Label files": "task/label_files",
    "Passes over a corpus": "corpus/scan",
    "Object storage": "remote/__init__",
    "Bundles and exports": "backends/export",
    "Checkpoints": "pipeline/checkpoint pipeline/migration",
}


def commands_page() -> Iterator[str]:
    """Yield the paragraphs of the commands' reference."""
    yield "# Command reference"
    yield "This page is generated from `toolkit COMMAND --help` by `make references`."
    group: Any = get_command(app)
    for name in group.commands:
        shown = CliRunner().invoke(
            app, [name, "--help"], prog_name="toolkit", terminal_width=_WIDTH, catch_exceptions=False
        )
        yield f"## {name}"
        yield f"```text\n{shown.stdout}```"


def python_page() -> Iterator[str]:
    """Yield the paragraphs of the Python reference."""
    yield "# Python reference"
    yield "This page is generated from the docstrings by `make references`. Every name is imported from `toolkit`."
    for name in sorted(toolkit.__all__, key=str.casefold):
        value = getattr(toolkit, name)
        yield f"## {name}"
        yield _entry(name, value)
        for member_name, member in _own_members(value) if inspect.isclass(value) else ():
            yield f"### {name}.{member_name}"
            yield _entry(member_name, member)


def methods_page() -> Iterator[str]:
    """Yield the paragraphs of the reference of methods. The modules are parsed, since some would import torch."""
    yield "# Reference of methods and stored formats"
    yield "This page is generated from the modules' docstrings by `make references`."
    for topic, modules in _TOPICS.items():
        yield f"## {topic}"
        for module in modules.split():
            path = posixpath.normpath(f"toolkit/{module}.py")
            yield f"From [{path}](../{path}):"
            yield f"```text\n{ast.get_docstring(ast.parse((_ROOT / path).read_text(encoding='utf-8')))}\n```"


def _own_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the documented methods and properties that the package defines for its users."""
    for name, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        is_own = (inspect.isfunction(function) or inspect.ismethod(function)) and _is_in_package(function)
        is_for_users = _METHODS_FOR_USERS.fullmatch(f"{kind.__name__}.{name}") or (
            isinstance(member, property) and kind.__name__ not in ("Task", "Plan", "Source")
        )
        if is_own and is_for_users and function.__doc__:
            yield name, member


def _is_in_package(function: Any) -> bool:
    return function.__module__.startswith("toolkit.")


def _entry(name: str, value: Any) -> str:
    """Return a call's signature and its docstring. Annotations are left out, since each Python prints its own way."""
    lines = [inspect.cleandoc(value.__doc__ or "")]
    if inspect.isroutine(value):
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(value).parameters.values()
            if parameter.name != "self"
        ]
        lines.insert(0, f"{name}{inspect.Signature(parameters)}")
    return "```text\n{}\n```".format("\n\n".join(lines))


PAGES = {
    "reference-commands.md": commands_page,
    "reference-python.md": python_page,
    "reference-methods.md": methods_page,
}


def text_of(page: str) -> str:
    """Return what a reference page should hold."""
    return "\n\n".join(PAGES[page]()) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        Path(__file__).with_name(page).write_text(text_of(page), encoding="utf-8")
