"""Tables in memory get what their files get, wherever a file is taken."""

import json

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toolkit
from tests.conftest import TOPICS, read_output, texts, write_corpus
from toolkit import Filler, Labeler, Task, ToolkitError
from toolkit.corpus import scan
from toolkit.corpus.source import Source

KINDS = {
    "pandas": pa.Table.to_pandas,
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "dataset": datasets.Dataset,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def rows_of(table):
    if isinstance(table, datasets.Dataset):
        return table.to_list()
    return pa.table(table).to_pylist()


def as_file(label_file, table, folder, **options):
    pq.write_table(table, folder / "table.parquet")
    label_file(folder / "table.parquet", folder / "labelled.parquet", **options)
    return pq.read_table(folder / "labelled.parquet").to_pylist()


@pytest.fixture(scope="module")
def labeler(bundle):
    return Labeler.from_bundle(bundle, threads=1)


@pytest.mark.parametrize("rows", [0, 5, 700])
def test_the_sample_is_that_of_a_file(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_NUMBERS_AT_ONCE", 128)
    drawn = scan.sample_rows(Source(write_corpus(tmp_path / "corpus.jsonl", ["a"] * rows)), 50)
    assert scan.random_positions(rows, 50) == [row.fields["id"] for row in drawn]


def test_a_sorted_table_gets_the_answers_of_its_file(mlm, tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.scoring.tier_fitting._MOST_ROWS", 64)
    monkeypatch.setattr("toolkit.scoring.tier_fitting.USUAL_ROWS", 64)
    task = Task(model=mlm, template="{text} It was {label}.", labels=["terrible", "great"], calibration="batch")
    calibrated = Labeler.from_task(task, threads=1, exact=True)
    table = pa.table({"id": range(153), "text": [*sorted(texts(150, longest=6)), None, "", " "]})
    expected = as_file(calibrated.label_file, table, tmp_path)
    assert [row["pred_error"] is None for row in expected] == [True] * 150 + [False] * 3
    for kind in KINDS.values():
        labelled = calibrated.label_table(given := kind(table))
        assert type(labelled) is type(given)
        assert rows_of(labelled) == expected
        assert rows_of(given) == table.to_pylist()
    assert [p.score for p in calibrated.label(table["text"].to_pylist())] == [row["pred_score"] for row in expected]


@every_kind
def test_nested_and_found_fields(labeler, kind, tmp_path):
    nested = pa.table({"Data": [{"turns": ["ok", "a film"]}, None, {"turns": ["why"]}]})
    expected = as_file(labeler.label_file, nested, tmp_path, text_field="data.turns", prefix="mood")
    assert rows_of(labeler.label_table(kind(nested), text_field="data.turns", prefix="mood")) == expected
    found = rows_of(labeler.label_table(kind(pa.table({"id": [1], "review": ["A slow, muddled film!"]}))))
    assert found[0]["pred_score"] == next(labeler.label(["A slow, muddled film!"])).score


@every_kind
def test_an_empty_table_gets_the_columns(labeler, kind):
    labelled = labeler.label_table(kind(pa.table({"text": pa.array([], pa.string())})))
    names = labelled.column_names if hasattr(labelled, "column_names") else list(labelled.columns)
    assert (len(labelled), names) == (0, ["text", "pred_label", "pred_score", "pred_scores", "pred_error"])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (pd.DataFrame({"text": ["ok"], "pred_score": [1]}), {}, "'pred_score' exists and would be overwritten"),
        (pd.DataFrame({"a": ["It is fine."], "b": ["It is not."]}), {}, "has no field 'text'; it has 'a', 'b'"),
        (pd.DataFrame({"text": ["ok"]}), {"text_field": "body"}, "the table, line 1: .*'body'"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), {}, "two columns of one name"),
        (pl.LazyFrame({"text": ["ok"]}), {}, "not a LazyFrame"),
        (["ok"], {}, "not a list"),
    ],
)
def test_refusals(labeler, table, options, message):
    with pytest.raises(ToolkitError, match=message):
        labeler.label_table(table, **options)


def test_a_frame_keeps_its_index_and_types(labeler):
    frame = pd.DataFrame(
        {
            "text": pd.array(["ok", pd.NA, 12, "lone \ud800"], dtype=object),
            7: pd.Categorical(["b", "a", "b", None], ["b", "a"], ordered=True),
            "count": pd.array([1, None, 3, 4], "Int8"),
            "when": pd.date_range("2020", periods=4, tz="Asia/Tokyo", unit="ns"),
            "anything": [object(), {1, 2}, len, None],
        },
        index=pd.MultiIndex.from_tuples([("z", 2), ("z", 2), ("a", 0), ("b", 1)], names=["one", "two"]),
    )
    frame.attrs["source"] = "survey"
    frame.columns.name = "question"
    labelled = labeler.label_table(frame)
    pd.testing.assert_frame_equal(labelled[frame.columns], frame)
    assert labelled.attrs == frame.attrs
    assert labelled["pred_label"].isna().tolist() == [False, True, False, False]


def test_a_dataset_keeps_its_order_features_and_format(labeler):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    whole = datasets.Dataset.from_dict({"text": texts(6), "label": [0, 1] * 3}, features)
    labelled = labeler.label_table(whole.select([5, 0, 3]).with_format("numpy"))
    assert (labelled.features["label"], labelled.format["type"]) == (features["label"], "numpy")
    expected = [p.score for p in labeler.label([texts(6)[at] for at in (5, 0, 3)])]
    assert labelled.to_dict()["pred_score"] == expected


def test_filling_and_several_labels(mlm, nli, tmp_path):
    table = pa.table({"text": [*texts(3, longest=5), None]})
    filler = Filler.from_task(Task(model=mlm, template="{text} It was {label}."), top_k=2, threads=1)
    expected = as_file(filler.fill_file, table, tmp_path, scores=1)
    assert rows_of(filler.fill_table(pl.from_arrow(table), scores=1)) == expected
    several = Labeler.from_labels(TOPICS, model=nli, multi_label=True, threads=1)
    expected = as_file(several.label_file, table, tmp_path, overwrite=True)
    assert [rows_of(several.label_table(kind(table))) for kind in KINDS.values()] == [expected] * 4


def test_an_agreement_names_each_rows_tier(bundle, tmp_path):
    agreeing = Labeler.from_bundle(bundle, threads=1, agreement=0.9)
    table = pa.table({"text": texts(40, longest=5)})
    labelled = agreeing.label_table(table)
    assert "pred_by" in labelled.column_names
    assert labelled.to_pylist() == as_file(agreeing.label_file, table, tmp_path)


@every_kind
def test_sampling_and_evaluating_take_tables(labeler, kind, tmp_path):
    table = pa.table({"text": texts(12, longest=5), "label": ["negative", "positive", None] * 4})
    labelled = labeler.label_table(kind(table))
    file = write_corpus(tmp_path / "labelled.jsonl", rows_of(labelled))
    drawn = [toolkit.sample(rows, 5, tmp_path / f"{at}.jsonl").output for at, rows in enumerate([file, labelled])]
    assert read_output(drawn[0]) == read_output(drawn[1])
    expected = toolkit.evaluate(file).figures
    assert toolkit.evaluate(labelled).figures == toolkit.evaluate(kind(table), labeler).figures == expected


def test_training_reads_a_dataset_with_its_class_names(tmp_path):
    features = datasets.Features(body=datasets.Value("string"), label=datasets.ClassLabel(names=["rain", "goal"]))
    rows = {
        "body": [f"{word} number {at} today" for at in range(10) for word in ("rain", "goal")],
        "label": [0, 1] * 10,
    }
    training = toolkit.train_bundle(None, datasets.Dataset.from_dict(rows, features), tmp_path / "b", method="linear")
    labelled = Labeler.from_bundle(training.bundle).label_table(pd.DataFrame(rows))
    assert labelled["pred_label"].tolist() == ["rain", "goal"] * 10
    assert labelled["pred_trained_on"].all()
    assert json.loads(labelled["pred_scores"][0]).keys() == {"rain", "goal"}


@pytest.mark.usefixtures("default_stand_ins")
def test_discovering_and_examples_take_tables(tmp_path):
    table = pa.table({"review": texts(60, longest=5), "label": TOPICS * 20})
    file = write_corpus(tmp_path / "corpus.jsonl", table.to_pylist())
    assert toolkit.discover(pl.from_arrow(table), groups=2, threads=1) == toolkit.discover(file, groups=2, threads=1)
    taught = (Labeler.from_labels(TOPICS, examples=rows, threads=1) for rows in (file, table.to_pandas()))
    assert next(taught).predictor.assets.examples == next(taught).predictor.assets.examples


def test_arrow_views_and_columns_are_read(labeler):
    rows = texts(30, longest=6)
    expected = [prediction.label for prediction in labeler.label(rows)]
    table = pa.table({"text": pa.array(rows, pa.string_view())})
    assert labeler.label_table(table)["pred_label"].to_pylist() == expected
    assert [prediction.label for prediction in labeler.label(table["text"])] == expected


def test_numbered_and_nested_headings(labeler):
    rows = texts(3, longest=6)
    expected = [prediction.label for prediction in labeler.label(rows)]
    assert labeler.label_table(pd.DataFrame(rows), text_field=0)["pred_label"].tolist() == expected
    labelled = labeler.label_table(pd.DataFrame({("text", ""): rows, ("n", "sum"): [1, 2, 3]}))
    assert labelled["n"]["sum"].tolist() == [1, 2, 3]
    assert labelled["pred_label"].tolist() == expected


def test_a_sample_keeps_a_named_index(labeler, tmp_path):
    frame = pd.DataFrame({"ticket": range(100, 130), "text": texts(30, longest=6)}).set_index("ticket")
    toolkit.sample(labeler.label_table(frame), 5, tmp_path / "check.jsonl")
    drawn = read_output(tmp_path / "check.jsonl")
    assert [row["text"] for row in drawn] == [frame["text"][row["ticket"]] for row in drawn] != []


def test_class_names_may_be_an_array(labeler):
    frame = pd.DataFrame({"text": texts(6, longest=6), "label": [0, 1] * 3})
    by_array = toolkit.evaluate(frame, labeler, class_names=np.array(labeler.labels))
    assert by_array.accuracy == toolkit.evaluate(frame, labeler, class_names=labeler.labels).accuracy


def test_rows_of_the_wrong_kind_are_refused(labeler):
    with pytest.raises(ToolkitError, match="No row has a text"):
        labeler.fit([{"review": "fine"}])
    with pytest.raises(ToolkitError, match="label_table"):
        labeler.label_file(pd.DataFrame({"text": ["fine"]}))
    with pytest.raises(ToolkitError, match="not a dict"):
        labeler.label_file([{"text": "fine"}])


def test_an_error_while_rows_are_shown_is_raised_again(labeler):
    predictions = labeler.label(["fine"], plan=toolkit.Plan([]))
    for use in (predictions._repr_html_, lambda: list(predictions)):
        with pytest.raises(ToolkitError, match="another model"):
            use()
