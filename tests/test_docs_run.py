"""Run the manual's commands and Python as they are written, on tiny models. What cannot run here is parsed."""

import importlib
import json
import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import toolkit
from bench.__main__ import benchmarks
from tests import manual
from tests.manual import PAGES, ROOT, blocks, commands
from toolkit import Labeler
from toolkit.cli import app
from toolkit.train.options import Options
from toolkit_export import source

CLI = get_command(app)
PROJECT = tomllib.loads(manual.text_of("pyproject.toml"))
NEEDS_MORE = re.compile(r"^toolkit -|--device cuda|--ray (?!local)")  # the user's shell, a GPU, or a cluster
# Other pages list alternatives, which may write to one output.
WALKTHROUGHS = ["README.md", "docs/tutorial.md", "examples/README.md"]


def runnable(page):
    return [words[1:] for words in commands(page) if words[0] == "toolkit" and not NEEDS_MORE.search(" ".join(words))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The reader's folder. Hub models are tiny, training takes two steps, and a sample is checked once it is drawn."""
    models = manual.stand_ins(tmp_path_factory.mktemp("hub"))
    locate, recipes, sample = source.locate, Options.recipes, toolkit.sample

    def stand_in(name, offline=False, encoder=False):
        if Path(name).is_dir():
            return locate(name)
        found = [folder for pattern, folder in models.items() if re.search(pattern, name)]
        assert found, f"{name} needs a stand-in in tests/manual.py"
        return found[0]

    def checked_sample(*arguments, **options):
        drawn = sample(*arguments, **options)
        manual.fill_in(drawn.output, options.get("gold", "label"))
        return drawn

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "locate", stand_in)
        patch.setattr(Options, "recipes", lambda *a, **k: [replace(r, steps=2) for r in recipes(*a, **k)])
        patch.setattr(toolkit, "sample", checked_sample)
        manual.write_files(folder := tmp_path_factory.mktemp("reader"))
        yield folder


@pytest.fixture
def _in_readers_folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))


@pytest.mark.usefixtures("_in_readers_folder")
@pytest.mark.parametrize("page", filter(runnable, PAGES))
def test_commands_run(page):
    for words in runnable(page):
        replaces = page not in WALKTHROUGHS and any("--overwrite" in p.opts for p in CLI.commands[words[0]].params)
        result = CliRunner().invoke(app, [*words, *["--overwrite"] * replaces], catch_exceptions=False)
        assert result.exit_code == 0, f"toolkit {shlex.join(words)}\n{result.stderr}"
        if words[-2:] == ["-o", "-"]:
            answers = [json.loads(line)["pred_label"] for line in result.stdout.splitlines()]
            assert answers and None not in answers, shlex.join(words)


@pytest.mark.usefixtures("_in_readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_runs(page):
    names = {}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)


@pytest.mark.usefixtures("_in_readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_tasks_label_a_row(page):
    for block in blocks(page, "toml"):
        Path("task.toml").write_text(block, encoding="utf-8")
        labeler = Labeler.from_task("task.toml")
        assert next(labeler.label(["The storm caused a flood."])).label in labeler.labels


def test_every_example_task_is_run():
    used = {word for words in runnable("examples/README.md") for word in words}
    assert {f"examples/{path.name}" for path in ROOT.glob("examples/*.toml")} <= used


def parse(command, arguments):
    """Raises for an unknown option, a missing argument or a value of the wrong type. Runs nothing."""
    command.make_context(command.name, list(arguments))


@pytest.mark.parametrize("page", filter(commands, PAGES))
def test_commands_exist(page):
    for words in commands(page):
        match words:
            case ["toolkit", option] if option.startswith("-"):
                assert any(option in parameter.opts for parameter in CLI.params)
            case ["toolkit", name, *arguments]:
                parse(CLI.commands[name], arguments)
            case ["python", "-m", "bench", name]:
                assert name in benchmarks()
            case ["pip", "install", requirement]:
                extras = {extra for listed in re.findall(r"\[(.*?)]", requirement) for extra in listed.split(",")}
                assert extras <= PROJECT["project"]["optional-dependencies"].keys()
            case ["ray", name, *arguments]:
                parse(importlib.import_module("ray.scripts.scripts").cli.commands[name], arguments)
            case ["pytest", "-m", marker]:
                assert any(
                    line.startswith(f"{marker}:") for line in PROJECT["tool"]["pytest"]["ini_options"]["markers"]
                )
            case _:
                pytest.fail(f"Nothing checks `{shlex.join(words)}`. Add a case for it here.")


@pytest.mark.parametrize(
    ("typed", "offered"), [("toolkit ev", "evaluate"), ("toolkit label --bun", "--bundle")], ids=["command", "option"]
)
def test_the_shell_completes(typed, offered):
    asked = {"_TOOLKIT_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert CliRunner().invoke(app, env=asked, prog_name="toolkit").stdout.split() == [offered]
