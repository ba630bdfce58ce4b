import re
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from toolkit import Demonstrations, Task
from toolkit.cli import app
from toolkit.task.files import read_task, task_from

ROOT = Path(__file__).parents[1]
DOCS = "\n".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")) + sorted(ROOT.glob("bench/tasks/*")), ids=str)
def test_example_tasks_are_valid(path):
    assert read_task(path).fields


def test_tasks_in_the_docs_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)
    assert blocks
    assert all(task_from(tomllib.loads(block)).labels for block in blocks)


def test_every_key_and_option_is_documented():
    options = {
        p.opts[-1] for command in get_command(app).commands.values() for p in command.params if p.opts[0][0] == "-"
    }
    keys = {*Task.__struct_fields__, *Demonstrations.__struct_fields__}
    assert [name for name in options if name not in DOCS] == []
    assert [key for key in keys if not re.search(rf"`\[?{key}\b", DOCS)] == []
