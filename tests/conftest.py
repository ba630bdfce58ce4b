import importlib.util
import json
import os
import random
import secrets
import subprocess
import sys

import pytest

from tests import tiny
from tests.default_models import default_models, default_stand_ins  # noqa: F401
from toolkit import Task, export
from toolkit_export import cache
from toolkit_export.build import build_export

# The tests' own calls to transformers must fetch no kernels either.
os.environ["USE_HUB_KERNELS"] = "NO"

if importlib.util.find_spec("hypothesis"):  # `pytest -m gpu` runs without it.
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
    settings.load_profile("quick")

SENTIMENT = {"template": "{text} It was {label}.", "labels": {"negative": "terrible", "positive": "great"}}
TOPICS = ["sports", "business", "politics"]
TEXTS = ["Fine, I suppose.", "A slow, muddled film!", "ok", "Why was I charged twice for the same order? " * 4]


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports only the files with GPU tests, since a GPU host may lack what the others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Exports go to a cache of their own, and are made in this process, where torch is already imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # Ray keeps the first token that a process sees.
        patch.setattr(cache, "run_exporter", lambda _, *arguments: build_export(*arguments))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("roberta")` is a masked LM's folder, and `checkpoint("roberta", classes)` a classifier's."""
    made = {}

    def get(family, classes=None, **config):
        key = (family, classes, *config.items())
        if key not in made:
            made[key] = str(tiny.save(tmp_path_factory.mktemp(family), family, classes, **config))
        return made[key]

    return get


@pytest.fixture(scope="session")
def mlm(checkpoint):
    return checkpoint("roberta")


@pytest.fixture(scope="session")
def nli(checkpoint):
    return checkpoint("deberta-v3", tiny.NLI)


@pytest.fixture(scope="session")
def bundle(mlm, tmp_path_factory):
    return export(Task(model=mlm, **SENTIMENT), tmp_path_factory.mktemp("bundles") / "sentiment")


def texts(count, seed=0, longest=30):
    chance = random.Random(seed)
    return [" ".join(chance.choices(tiny.COMMON, k=chance.randint(2, longest))) for _ in range(count)]


def equal_rows(inputs):
    """The ids of a CPU's batch, as a matrix for each length."""
    ids = inputs["ids"]
    return [ids[0, a:b].reshape(-1, length) for a, b, length in inputs["groups"]] if "groups" in inputs else [ids]


def write_corpus(path, rows):
    lines = [json.dumps({"id": at, "text": row} if isinstance(row, str) else row) for at, row in enumerate(rows)]
    path.write_text("".join(line + "\n" for line in lines))
    return path


def read_output(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def command(*arguments):
    return [sys.executable, "-m", "toolkit", *map(str, arguments)]


def cli(*arguments, **options):
    result = subprocess.run(command(*arguments), capture_output=True, encoding="utf-8", timeout=300, **options)
    assert "Traceback" not in result.stderr
    return result
