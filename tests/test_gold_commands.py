"""Every command that reads a gold column takes class numbers, and rows that no label fits."""

import csv

import pytest
from typer.testing import CliRunner

from tests.conftest import SENTIMENT, texts, write_corpus
from toolkit import Task, ToolkitError, diagnose, evaluate
from toolkit.api.bundles import demonstration_examples
from toolkit.cli import app
from toolkit.task.answers import NONE_OF_THESE
from toolkit.task.spec import task_from

NUMBERED = [{"text": text, "label": at % 2} for at, text in enumerate(texts(8, longest=8))]
NAMED = [row | {"label": ["positive", "negative"][row["label"]]} for row in NUMBERED]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def task_file(mlm, tmp_path):
    path = tmp_path / "task.toml"
    path.write_text(f'model = {mlm!r}\ntemplate = "{{text}} It was {{label}}."\nlabels = ["negative", "positive"]\n')
    return path


def test_a_check_file_that_trained_a_bundle_cannot_evaluate_it(task_file, tmp_path):
    rows = [*NUMBERED, {"text": "something else", "label": NONE_OF_THESE}]
    with (check := tmp_path / "check.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["TEXT", "LABEL"], *(row.values() for row in rows)])
    command = ["train", task_file, "--examples", check, "--steps", 1, "-o", tmp_path / "tuned"]
    with pytest.raises(ToolkitError, match="line 2: '0' is no label.*--class-names"):
        run(*command)
    run(*command, "--class-names", "positive,negative")
    with pytest.raises(ToolkitError, match="trained on all 9 rows"):
        evaluate(check, tmp_path / "tuned", class_names=["positive", "negative"])


def test_search(task_file, tmp_path):
    def search(rows, *options):
        examples = write_corpus(tmp_path / "few.jsonl", rows)
        output = ["-o", tmp_path / "better.toml", "--overwrite"]
        return run("search", "verbalizer", task_file, "--examples", examples, "--no-rerank", *output, *options)

    found = search(NUMBERED, "--class-names", "positive,negative")
    assert "(given)" in found
    assert found == search(NAMED)


def test_diagnose(mlm):
    task = Task(model=mlm, **SENTIMENT)
    result = diagnose(NUMBERED, task, vary=["words"], class_names=["positive", "negative"])
    assert result.evaluation == evaluate(NAMED, task)


def test_demonstrations(tmp_path):
    examples = write_corpus(tmp_path / "few.jsonl", [*NUMBERED, {"text": "something else", "label": NONE_OF_THESE}])
    settings = {"examples": str(examples), "class_names": ["positive", "negative"]}
    task = task_from({**SENTIMENT, "demonstrations": settings})
    assert [example.label for example in demonstration_examples(task, None)] == [1, 0] * 4
