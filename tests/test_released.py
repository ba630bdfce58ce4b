"""What release 0.3.0 stored still opens: bundles, task files, check files and unfinished runs."""

import csv
import gzip
import json
import tarfile
from pathlib import Path

import pytest

from tests.conftest import read_output
from toolkit import Filler, Labeler, evaluate

BUNDLES = ["cloze", "entailment", "classifier", "causal", "fill", "demonstrations", "trained", "distilled"]
RUNS = ["jsonl", "gzip", "csv", "folder", "limit", "agreement", "task"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Work in a new copy of the release's files, with its cache."""
    with tarfile.open(Path(__file__).parent / "released" / "0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))


def assert_same_answers(found, expected):
    assert [row["pred_label"] for row in found] == [row["pred_label"] for row in expected]
    for row, expected_row in zip(found, expected, strict=True):
        assert row["pred_scores"] == pytest.approx(expected_row["pred_scores"], abs=1e-4)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_the_same_answers(name):
    if name == "fill":
        Filler.from_bundle("bundles/fill", check_task_file=True).fill_file("rows.jsonl", "out.jsonl")
    else:
        Labeler.from_bundle(f"bundles/{name}", check_task_file=True).label_file("rows.jsonl", "out.jsonl")
    assert_same_answers(read_output(Path("out.jsonl")), read_output(Path(f"answers/{name}.jsonl")))


def test_a_task_file_gives_the_same_answers():
    Labeler.from_task("cloze.toml").label_file("rows.jsonl", "out.jsonl")
    assert_same_answers(read_output(Path("out.jsonl")), read_output(Path("answers/cloze.jsonl")))


@pytest.mark.parametrize("name", ["check.jsonl", "check.xlsx"])
def test_a_check_file_gives_the_same_accuracy(name):
    expected = json.loads(Path("answers/check.json").read_text())
    assert evaluate(name).accuracy == pytest.approx(expected["accuracy"])


def rows_of(path):
    if path.is_dir():
        return [row | {"file": file.name} for file in sorted(path.iterdir()) for row in rows_of(file)]
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize("name", RUNS)
def test_an_unfinished_run_resumes(name):
    folder = Path("runs", name)
    run = json.loads((folder / "run.json").read_text())
    labeler = Labeler.from_task(run["task"]) if "task" in run else Labeler.from_bundle(run["bundle"], **run["options"])
    summary = labeler.label_file(folder / run["input"], folder / run["output"], **run["file_options"])
    assert (summary.resumed_at, summary.tally.rows) == (run["done"], run["rows"])
    assert {path.name for path in folder.iterdir()} == {run["input"], run["output"], "expected", "run.json"}

    found = rows_of(folder / run["output"])
    expected = rows_of(folder / "expected" / run["output"])
    assert found[: run["done"]] == expected[: run["done"]]
    # The scores of later rows depend on the processor's rounding, above all in int8.
    for row, expected_row in zip(found, expected, strict=True):
        assert list(row) == list(expected_row)
        for field in ("id", "text", "file", "pred_label", "pred_error"):
            assert row.get(field) == expected_row.get(field)
        if expected_row["pred_score"]:
            assert float(row["pred_score"]) == pytest.approx(float(expected_row["pred_score"]), abs=0.02)
