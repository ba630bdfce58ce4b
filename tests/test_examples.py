"""`label --examples` and `sample --for learning` as a user meets them, on tiny models."""

from contextlib import closing
from itertools import cycle

import numpy as np
import openpyxl
import pytest
from typer.testing import CliRunner

from tests.conftest import TOPICS, read_output, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Labeler, Task, ToolkitError, UsageError, evaluate, export, sample
from toolkit.backends import replay
from toolkit.backends.engine import OnnxBackend
from toolkit.cli import app
from toolkit.pipeline import executors

pytestmark = pytest.mark.usefixtures("default_stand_ins")

ROWS = list(dict.fromkeys(texts(120, longest=8)))
EXAMPLES = [{"text": text, "label": label} for text, label in zip(ROWS[:24], cycle(TOPICS))]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_corpus(tmp_path / "corpus.jsonl", ROWS)


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def labels_of(labeler, rows=ROWS, **options):
    return [prediction.label for prediction in labeler.label(rows, **options)]


def test_two_rounds_on_the_command_line(corpus, tmp_path, caplog):
    caplog.set_level("INFO", "toolkit")
    write_corpus(corpus, [{"id": at, "body": text} for at, text in enumerate(ROWS)])
    label = "label corpus.jsonl --labels sports,business --overwrite"
    run(label)
    run("sample corpus.labeled.jsonl -n 15 --for learning --gold right -o first.xlsx")
    book = openpyxl.load_workbook("first.xlsx")
    answers = {}
    for (text, answer, *_), name in zip(book.active.iter_rows(min_row=2, max_row=13), cycle(["Sports", "politics"])):
        answer.value = name
        answers[text.value] = name.lower()
    book.save("first.xlsx")

    run(f"{label} --examples first.xlsx --gold right")
    assert "only the examples have: 'politics'" in caplog.text
    assert "there is none for business" in caplog.text
    assert "biased low for the corpus: 12 of" in caplog.text
    rows = read_output(tmp_path / "corpus.labeled.jsonl")
    assert {row["body"]: row["pred_label"] for row in rows if row.get("pred_trained_on")} == answers
    assert all(list(row["pred_scores"]) == TOPICS for row in rows)
    assert evaluate([row | {"label": "sports"} for row in rows]).left_out.trained_on == 12
    with pytest.raises(ToolkitError, match="first.xlsx, line 2: .* chose this row"):
        evaluate("first.xlsx", gold="right")
    with pytest.raises(ToolkitError, match="from a sample already"):
        sample("first.xlsx", 5)

    with pytest.raises(UsageError, match="would replace the examples"):
        run(f"{label} --examples corpus.labeled.jsonl --gold pred_label")

    second = sample("corpus.labeled.jsonl", 1000, purpose="learning")
    assert {row["body"] for row in read_output(second.output)} == {*ROWS} - {*answers}
    assert sample("corpus.labeled.jsonl", 1, purpose="learning").output.name == "corpus.labeled.round2.jsonl"
    corrected = next(iter(answers))
    write_corpus(tmp_path / "second.jsonl", [{"text": corrected.upper(), "right": "business"}])
    run(f"{label} --examples first.xlsx --examples second.jsonl --gold right --text-field body")
    assert read_output(tmp_path / "corpus.labeled.jsonl")[ROWS.index(corrected)]["pred_label"] == "business"


@pytest.mark.parametrize(
    ("keys", "gold", "expected"),
    [
        ({}, ["sports", "(none of these)", "new"], ["sports", None, "new"]),
        ({"none_label": "other"}, ["sports", "(none of these)", "Other"], ["sports", "other", "other"]),
        ({"multi_label": True}, ["new, sports", [], "business"], [["sports", "new"], [], ["business"]]),
        ({"class_names": ["business", "new"]}, [0, 1, 0], ["business", "new", "business"]),
        ({"min_score": 0.99, "agreement": 0.9, "student": "linear"}, TOPICS, TOPICS),
    ],
    ids=["plain", "none", "multi", "numbers", "agreement"],
)
def test_checked_rows_come_out_as_checked(keys, gold, expected):
    examples = [{"text": text, "label": label} for text, label in zip(ROWS[:12], cycle(gold))]
    labeler = Labeler.from_labels(TOPICS, examples=examples, **keys)
    predictions = list(labeler.label(ROWS))
    assert [prediction.label for prediction in predictions[:12]] == expected * 4
    assert all(list(found.scores) == labeler.labels and found.score < 1 for found in predictions[12:])


def test_examples_alone_name_the_labels_and_reach_other_rows():
    examples = [{"text": f"{word} {word} {text}"[:25], "label": word} for text in ROWS[:10] for word in ("good", "bad")]
    labeler = Labeler.from_labels([], examples=[row | {"label": row["label"][::-1]} for row in examples])
    assert labeler.labels == ["dab", "doog"]
    assert labels_of(labeler, ["good good good", "bad bad bad"]) == ["doog", "dab"]
    with pytest.raises(ToolkitError, match="trained on all 20"):
        evaluate([row | {"label": "dab"} for row in examples], labeler)


def test_a_run_resumes_only_with_its_examples_and_on_any_workers(corpus, tmp_path, monkeypatch):
    set_shard_tokens(monkeypatch, 500)
    monkeypatch.setattr("toolkit.pipeline.run._LEAST_BLOCK_BYTES", 1)
    labeler = Labeler.from_labels(TOPICS, examples=EXAMPLES)
    labeler.label_file(corpus, "whole.jsonl")
    with stopping_after(20):
        labeler.label_file(corpus, "resumed.jsonl")
    for examples in (None, EXAMPLES[1:], [EXAMPLES[0] | {"label": "business"}, *EXAMPLES[1:]]):
        with pytest.raises(ToolkitError, match="the examples changed"):
            Labeler.from_labels(TOPICS, examples=examples).label_file(corpus, "resumed.jsonl")
    monkeypatch.setattr(executors, "PROCESSES_FROM_BYTES", 0)
    summary = Labeler.from_labels(TOPICS, examples=EXAMPLES[::-1], threads=2).label_file(corpus, "resumed.jsonl")
    assert 0 < summary.resumed_at < len(ROWS)
    assert (tmp_path / "resumed.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_bundles_take_examples_and_keep_them(corpus, tmp_path):
    (tmp_path / "task.toml").write_text('labels = ["sports", "business"]')
    write_corpus(tmp_path / "few.jsonl", EXAMPLES)
    expected = list(Labeler.from_task("task.toml", examples="few.jsonl").label(ROWS))
    assert list(Labeler.from_bundle(export(output="plain"), examples=EXAMPLES).label(ROWS)) == expected

    run("export --corpus corpus.jsonl --examples few.jsonl")
    run("label corpus.jsonl --limit 500 -o out.parquet")
    frozen = Labeler.from_bundle("bundle")
    assert list(frozen.label(ROWS[20:30])) == expected[20:30]
    config = frozen.predictor.config
    assert config.identity(config.open_assets()) == frozen.predictor.identity  # A worker checks this.
    assert sample("out.parquet", 5).trained_on == len(EXAMPLES)
    assert not any(ROWS[0] in file.read_text() for file in (tmp_path / "bundle").glob("*.json"))
    with pytest.raises(UsageError, match="learned from examples already"):
        Labeler.from_bundle("bundle", examples=EXAMPLES)
    assert Labeler.from_bundle(export(output="alone", examples=EXAMPLES)).fit(ROWS).head.checked.validation.rows == 24


def test_what_cannot_learn_is_refused(bundle, nli):
    for task in [
        Task(labels=TOPICS, model=nli),
        Task(labels=TOPICS, template="{text}{sep}It is {label}."),
        Task(labels=TOPICS, calibration="batch"),
    ]:
        with pytest.raises(UsageError, match="Only the adaptive method learns"):
            Labeler.from_task(task, examples=EXAMPLES)
    with pytest.raises(UsageError, match="Only the adaptive method learns"):
        Labeler.from_bundle(bundle, examples=EXAMPLES)
    with pytest.raises(UsageError, match="--gold says how to read --examples"):
        Labeler.from_labels(TOPICS, gold="right")
    with pytest.raises(UsageError, match="over 10,000 rows"):
        Labeler.from_labels(TOPICS, examples=cycle(EXAMPLES))
    with pytest.raises(ToolkitError, match="line 1: .* name the answers' field with --gold"):
        Labeler.from_labels([], examples=EXAMPLES, gold="right")
    with pytest.raises(UsageError, match="another model"):
        labels_of(Labeler.from_labels(TOPICS, examples=EXAMPLES), plan=Labeler.from_labels(TOPICS).fit(ROWS[:3]))


def test_a_round_does_not_embed_the_sample_again(tmp_path, monkeypatch):
    labeler = Labeler.from_labels(TOPICS, examples=EXAMPLES)
    monkeypatch.setattr("toolkit.backends.replay.cache_folder", lambda *names: tmp_path.joinpath(*names))
    monkeypatch.setattr("toolkit.pipeline.predictor.USUAL_ROWS", 100)
    embedded = []
    run = OnnxBackend.run

    def counting(self, sequences, *arguments, model="main", **options):
        embedded.append(len(sequences) * (model == "encoder"))
        return run(self, sequences, *arguments, model=model, **options)

    Labeler.from_labels(TOPICS).fit(ROWS)
    monkeypatch.setattr(OnnxBackend, "run", counting)
    plan = labeler.fit(ROWS)
    assert sum(embedded) == 0
    (tmp_path / "samples" / "outputs.sqlite").write_bytes(b"damaged" * 1000)
    assert labeler.fit(ROWS) == plan
    assert sum(embedded) >= len(ROWS)
    embedded.clear()
    assert labeler.fit(ROWS) == plan
    assert sum(embedded) == 0


def test_the_oldest_outputs_give_way(tmp_path):
    with closing(replay.OutputStore(tmp_path / "store")) as store:
        for batch in range(8):
            store.put((bytes([batch, at]), replay.StoredOutputs(np.ones((1, 768)))) for at in range(10))
            store.trim(100_000)
        assert store.get(bytes([0, 0])) is None
        assert store.get(bytes([7, 0])).outputs.sum() == 768
    assert (tmp_path / "store").stat().st_size < 160_000
