import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from bench.__main__ import benchmarks
from docs import make_references
from tests.manual import PAGES, ROOT, text_of
from toolkit import Demonstrations, Task
from toolkit.cli import app
from toolkit.task.spec import read_task

GUIDES = "\n".join(text_of(page) for page in PAGES if not page.startswith(("docs/reference-", "examples/")))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")) + sorted(ROOT.glob("bench/tasks/*")), ids=str)
def test_example_tasks_are_valid(path):
    assert read_task(path).fields


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in text_of("README.md")] == ["README.md"]


@pytest.mark.parametrize("page", make_references.PAGES)
def test_the_references_are_up_to_date(page):
    assert text_of(f"docs/{page}") == make_references.text_of(page), "Run `make references`."


def test_help_names_values_plainly_and_ends_with_an_example_that_parses():
    for name, command in get_command(app).commands.items():
        shown = CliRunner().invoke(app, [name, "--help"]).stdout
        assert "\nOutput:\n" in shown
        assert not re.search(r"<(str|list|int|float)", shown)
        program, subcommand, *arguments = shlex.split(shown.splitlines()[-1])
        assert (program, subcommand) == ("toolkit", name)
        command.make_context(name, arguments)


@pytest.mark.parametrize("kind", [Task, Demonstrations])
def test_every_key_of_a_task_file_is_documented(kind):
    assert [key for key in kind.__struct_fields__ if f" {key}: " not in kind.__doc__] == []


def test_the_guides_name_only_options_that_exist():
    group = get_command(app)
    parameters = [parameter for command in (group, *group.commands.values()) for parameter in command.params]
    options = {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}
    assert set(re.findall(r"`(--[\w-]+)", GUIDES)) - options <= {"--help"}


def test_the_benchmarks_that_are_named_exist():
    assert set(re.findall(r"python -m bench\s(\w[\w-]*)", GUIDES)) <= benchmarks().keys()


def test_the_manual_stays_short():
    assert len(GUIDES.split()) <= 12_000
