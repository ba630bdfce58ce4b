"""Paths into a row's objects and lists, and lists of texts or chat messages."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import oracle
from tests.conftest import read_output, write_corpus
from toolkit import Labeler, Task, ToolkitError
from toolkit.task.template import FieldReader, MissingField, Unusable

CHAT = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]


def read(row, path="text"):
    return FieldReader(("text",), path)(row)


@pytest.mark.parametrize(
    ("path", "row", "text"),
    [
        ("data.text", {"data": {"text": "é"}}, "é"),
        ("data.text", {"Data": {"Text ": "a"}}, "a"),
        ("data.text", {"data.text": "flat", "data": {"text": "nested"}}, "flat"),
        ("Data.Text", {"data.text": "flat"}, "flat"),
        ("Notes[1]", {"notes[1]": "flat"}, "flat"),
        ("a.b.c", {"a.b": {"c": "a"}, "a": {"x": 1}}, "a"),
        ("a.b.c", {"a": {"b.c": "a"}, "a.b": {}}, "a"),
        ("a.0", {"a": {"0": 7}}, "7"),
        ("chat.0.content", {"chat": CHAT}, "one"),
        ("chat[1].content", {"chat": CHAT}, "two"),
        ("chat.-1", {"chat": CHAT}, "two"),
        ("chat.role", {"chat": CHAT}, "user\nassistant"),
        ("chat.0.content", {"chat": np.array(CHAT)}, "one"),
    ],
)
def test_a_path_leads_into_objects_and_lists(path, row, text):
    assert read(row, path) == (text,)


@pytest.mark.parametrize(
    "value",
    [
        ["one", None, "", "two"],
        np.array(["one", "two"]),
        [["one", "two"]],
        CHAT,
        [*CHAT, {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}],
        [
            {"role": "user", "content": [{"type": "text", "text": "one"}, {"image_url": {"url": "x"}, "text": None}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "two"}, {"type": "secret", "data": "x"}]},
        ],
        [{"role": "user", "parts": [{"text": "one"}, {"inline_data": {"data": "x"}}, {"text": "two"}]}],
        [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}],
        [{"role": "USER", "message": "one"}, {"index": 0, "message": {"role": "assistant", "content": "two"}}],
        [{"type": "human", "data": {"content": "one"}}, {"type": "ai", "data": {"content": "two"}}],
        {"role": "user", "content": "one\ntwo"},
    ],
)
def test_texts_and_messages_are_joined(value):
    assert read({"text": value}) == ("one\ntwo",)


@pytest.mark.parametrize(
    ("path", "row", "kind", "message"),
    [
        ("data.txt", {"data": {"text": "a"}}, MissingField, "the row has 'data.text'"),
        ("chat.2", {"chat": CHAT}, MissingField, "no field 'chat.2'"),
        ("data.text", {"data": "a"}, MissingField, "the row has 'data'"),
        ("data.text", {"data": None}, Unusable, "holds no text"),
        ("data", {"data": {"body": "a"}}, Unusable, "such as 'data.body'"),
        ("data", {"data": [{"body": "a"}]}, Unusable, "such as 'data.body'"),
        ("data", {"data": [1, 2]}, Unusable, "holds a list, not text"),
        ("data", {"data": []}, Unusable, "holds no text"),
    ],
)
def test_a_row_with_no_text_there_says_why(path, row, kind, message):
    cause = read(row, path)
    assert type(cause) is kind
    assert message in cause


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_files_with_nested_texts_get_the_plain_texts_scores(checkpoint, tmp_path, name):
    model = checkpoint("bert", ("bad", "good"))
    rows = [{"data": {"text": "It was great."}, "chat": [{"role": "user", "content": "It was great."}]}]
    corpus = tmp_path / name
    if name.endswith("jsonl"):
        write_corpus(corpus, rows)
    else:
        pq.write_table(pa.Table.from_pylist(rows), corpus)
    expected = oracle.softmax(oracle.class_logits(model, "It was great."))
    for number, (template, field) in enumerate([(None, "data.text"), (None, "chat"), ("{data.text}", None)]):
        output = tmp_path / f"{number}.jsonl"
        Labeler.from_task(Task(model=model, template=template)).label_file(corpus, output, text_field=field)
        (row,) = read_output(output)
        assert list(row["pred_scores"].values()) == pytest.approx(expected, abs=1e-4)
        assert row["data"] == rows[0]["data"]
    with pytest.raises(ToolkitError, match=r"--text-field, such as 'data\.text', 'chat'"):
        Labeler.from_model(model).label_file(corpus, tmp_path / "none.jsonl")
