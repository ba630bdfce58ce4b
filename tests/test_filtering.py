"""`--only` and `--scores`, against the unfiltered run."""

import json
from statistics import median

import pytest

from tests.conftest import TOPICS, read_output, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Labeler, MultiTaskLabeler, Source, Task, UsageError
from toolkit.corpus.writing import write_rows
from toolkit.pipeline.filtering import RowFilter

ROWS = [{"id": at, "text": text} for at, text in enumerate(texts(60, longest=8))]


@pytest.fixture(scope="module")
def task(mlm):
    return Task(model=mlm, template="{text} It is {label}.", labels=TOPICS, calibration="batch")


@pytest.fixture(scope="module")
def labeler(task):
    return Labeler.from_task(task, exact=True)


@pytest.fixture(scope="module")
def whole(labeler, tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("whole") / "in.jsonl", ROWS)
    labeler.label_file(corpus)
    rows = read_output(corpus.with_name("in.labeled.jsonl"))
    assert {row["pred_label"] for row in rows} == set(TOPICS)
    return rows


def ids_in(path):
    return [int(row.fields["id"]) for row in Source(path).rows()]


@pytest.mark.parametrize(
    ("given", "written"),
    [(kind, kind) for kind in ("jsonl", "jsonl.gz", "json", "csv", "xlsx", "parquet")]
    + [("jsonl", "parquet"), ("xlsx", "parquet")],
)
def test_only_the_matching_rows_are_written(task, labeler, whole, tmp_path, given, written):
    write_rows(tmp_path / f"in.{given}", ROWS)
    summary = labeler.label_file(tmp_path / f"in.{given}", tmp_path / f"out.{written}", only="sports")
    expected = [row["id"] for row in whole if row["pred_label"] == "sports"]
    assert ids_in(tmp_path / f"out.{written}") == expected
    assert f"{len(expected)} matching rows; the other {len(ROWS) - len(expected)} were left out" in str(summary)

    strict = Labeler.from_task(task, exact=True, min_score=1)
    assert strict.label_file(tmp_path / f"in.{given}", tmp_path / f"none.{written}", only="sports").matched == 0
    assert ids_in(tmp_path / f"none.{written}") == []


def test_with_a_minimum_score_a_row_matches_even_if_another_label_is_higher(task, whole, tmp_path, capfd):
    threshold = median(row["pred_scores"]["sports"] for row in whole[1:])
    expected = [row for row in whole if row["pred_scores"]["sports"] >= threshold]
    assert any(row["pred_label"] != "sports" for row in expected)
    labeler = Labeler.from_task(task, exact=True, min_score=threshold)
    labeler.label_file(write_corpus(tmp_path / "in.jsonl", ROWS), "-", only=["sports"], scores=0)
    written = list(map(json.loads, capfd.readouterr().out.splitlines()))
    assert [row["id"] for row in written] == [row["id"] for row in expected]
    assert list(written[0]) == ["id", "text", "pred_label", "pred_score"]


def test_a_filtered_folder_resumes(labeler, tmp_path, monkeypatch):
    set_shard_tokens(monkeypatch, 100)
    monkeypatch.setattr("toolkit.pipeline.run._LEAST_BLOCK_BYTES", 1)
    (tmp_path / "in").mkdir()
    write_corpus(tmp_path / "in/a.jsonl", ROWS[:33])
    write_corpus(tmp_path / "in/b.jsonl", ROWS[33:])
    labeler.label_file(tmp_path / "in", tmp_path / "all")
    with stopping_after(20):
        labeler.label_file(tmp_path / "in", tmp_path / "some", only=TOPICS[:2])
    summary = labeler.label_file(tmp_path / "in", tmp_path / "some", only=TOPICS[:2])
    for name in ("a.jsonl", "b.jsonl"):
        expected = [row for row in read_output(tmp_path / "all" / name) if row["pred_label"] in TOPICS[:2]]
        assert read_output(tmp_path / "some" / name) == expected
    assert (summary.resumed_at > 0, summary.matched) == (True, len(ids_in(tmp_path / "some")))


def test_a_label_is_found_in_whichever_task_has_it(task, nli, whole, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", ROWS)
    labeler = MultiTaskLabeler.from_tasks({"topic": task}, ask={"a": "Good.", "b": "Bad."}, model=nli, exact=True)
    labeler.label_file(corpus, tmp_path / "all.jsonl")
    every_row = read_output(tmp_path / "all.jsonl")
    for only, field, value in [("sports", "topic", "sports"), ("a", "a", True), ("b=false", "b", False)]:
        labeler.label_file(corpus, only=only, overwrite=True)
        assert read_output(tmp_path / "in.labeled.jsonl") == [
            row for row in every_row if row[f"{field}_label"] == value
        ]
    for only, message in [("true", "Write a=true or b=true"), ("sport", "'sports'"), ("sports,a", "Repeat --only")]:
        with pytest.raises(UsageError, match=message):
            labeler.label_file(corpus, only=only, overwrite=True)


def test_scores_keeps_the_highest_in_falling_order(labeler, whole, tmp_path):
    labeler.label_file(write_corpus(tmp_path / "in.jsonl", ROWS), scores=2)
    for row, full in zip(read_output(tmp_path / "in.labeled.jsonl"), whole, strict=True):
        assert list(row["pred_scores"].items()) == sorted(full["pred_scores"].items(), key=lambda item: -item[1])[:2]
    write_rows(tmp_path / "in.csv", ROWS)
    labeler.label_file(tmp_path / "in.csv", scores=0)
    assert "pred_scores" not in (tmp_path / "in.labeled.csv").read_text()


@pytest.mark.parametrize(("min_score", "warns"), [(0.2, True), (0.6, False)])
def test_an_agreement_is_said_not_to_cover_a_runner_up(task, caplog, min_score, warns):
    RowFilter(["sports"], {"pred": Labeler.from_task(task, agreement=0.9, min_score=min_score).predictor})
    assert ("leave out --agreement" in caplog.text) == warns
