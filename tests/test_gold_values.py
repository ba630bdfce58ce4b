"""Gold columns as pandas, datasets, numpy and spreadsheets write them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from toolkit import Source, Task, ToolkitError, UsageError
from toolkit.api.examples import examples_in
from toolkit.task.answers import NONE_OF_THESE, Answers

TOPICS = ["sports", "lost luggage", "Food, drink"]
SEVERAL = Answers.of(Task(labels=TOPICS, multi_label=True))
MOODS = Task(labels=["positive", "negative"])


@pytest.mark.parametrize(
    "written",
    [
        '["sports", "lost luggage"]',
        "['sports', 'lost luggage']",
        str(np.array(["sports", "lost luggage"])),
        "['sports'\n 'lost luggage']",
        repr(np.array(["sports", "lost luggage"])),
        repr(list(np.array(["sports", "lost luggage"]))),
        "('lost luggage', 'sports')",
        "{'sports', 'lost luggage'}",
        "[sports, lost luggage]",
        '{sports,"lost luggage"}',
        'c("sports", "lost luggage")',
        "Sports|Lost_Luggage",
        "sports; lost luggage",
        np.array(["sports", "lost luggage"]),
    ],
    ids=str,
)
def test_lists_of_names(written):
    assert SEVERAL.parse(written) == TOPICS[:2]


@pytest.mark.parametrize(
    "written",
    [[0, 2], "[0 2]", "0,2", "[np.int64(0), np.int64(2)]", [1, 0, 1], "[1. 0. 1.]", "[ True False  True]"],
    ids=str,
)
def test_lists_of_class_numbers_and_of_indicators(written):
    assert SEVERAL.with_class_names(TOPICS).parse(written) == ["sports", "Food, drink"]
    with pytest.raises(ValueError, match="--class-names"):
        SEVERAL.parse(written)


def test_a_name_with_a_comma_and_lists_that_say_nothing():
    assert SEVERAL.parse("Food, drink; sports") == ["sports", "Food, drink"]
    assert [SEVERAL.parse(empty) for empty in ("[]", "set()", NONE_OF_THESE, "nan")] == [[], [], [], None]
    two = Answers.of(Task(labels=["a", "b"], multi_label=True)).with_class_names(["a", "b"])
    with pytest.raises(ValueError, match="may be two class numbers"):
        two.parse([0, 1])
    assert two.with_class_names(["0=a", "1=b"]).parse([0, 1]) == ["a", "b"]


@pytest.mark.parametrize(
    "one", [1, 1.0, "1", "1.0", "1,0", np.int8(1), True, "TRUE", "WAHR", "Vrai", "ИСТИНА"], ids=repr
)
def test_class_numbers_need_an_order(one):
    assert Answers.of(MOODS).with_class_names(["negative", "Positive"]).parse(one) == "positive"
    assert Answers.of(Task(), ["bad", "good"]).parse(one) == "good"
    assert Answers.of(Task(labels=["true", "false"])).parse(one) == "true"
    assert Answers.of(Task(labels=["1", "0"])).parse(one) == "1"
    with pytest.raises(ValueError, match="--class-names"):
        Answers.of(MOODS).parse(one)


def test_other_codes():
    assert Answers.of(MOODS).with_class_names(["-1=negative", "1=positive"]).parse("-1.0") == "negative"
    assert Answers.of(MOODS).with_class_names({"neg": "negative"}).parse("NEG") == "negative"
    assert Answers.of(Task(labels=["yes", "no"])).parse("FALSCH") == "no"
    assert Answers.of(Task(labels=["spam"], none_label="ham")).parse(False) == "ham"
    assert Answers.of(Task(labels=["007", "NA"])).parse(7) == "007"
    assert Answers.of(Task(labels=["007", "NA"])).parse("NA") == "NA"
    assert Answers.of(Task(labels=["low", "high"], range=(0, 5))).parse("2,5") == 2.5
    for answers, beyond in [(Answers.of(Task(), ["bad", "good"]), 2), (Answers.of(Task(), ["1", "2"]), 0)]:
        with pytest.raises(ValueError, match="--class-names"):
            answers.parse(beyond)
    with pytest.raises(UsageError, match="Did you mean 'negative'"):
        Answers.of(MOODS).with_class_names(["negativ", "positive"])


def write_classes(path, names, numbers):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"text": [f"{path.stem} {at}" for at in range(len(numbers))], "label": numbers})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


def answers_in(path, task=MOODS, classes=(), class_names=None):
    examples = examples_in(Source(path), task, Answers.of(task, classes), None, "label", class_names)
    return [example.answer for example in examples.labelled]


def test_each_parquet_file_names_its_classes(tmp_path):
    first = write_classes(tmp_path / "a.parquet", ["negative", "positive"], [0, -1, 1])
    write_classes(tmp_path / "b.parquet", ["positive", "negative"], [0])
    assert answers_in(first) == ["negative", "positive"]
    assert answers_in(tmp_path) == ["negative", "positive", "positive"]
    assert answers_in(first, Task(), ["Positive", "Negative"]) == ["Negative", "Positive"]


def test_stored_names_that_are_not_the_tasks(tmp_path):
    short = write_classes(tmp_path / "a.parquet", ["neg", "pos"], [0, 1])
    with pytest.raises(ToolkitError, match="line 1: 'neg' is no label.*--class-names"):
        answers_in(short)
    assert answers_in(short, class_names=["negative", "positive"]) == ["negative", "positive"]
    assert answers_in(short, Task(), ["LABEL_0", "LABEL_1"]) == ["LABEL_0", "LABEL_1"]
    stars = write_classes(tmp_path / "b.parquet", ["1", "2", "3"], [1])
    assert answers_in(stars, Task(labels=["1", "2", "3"])) == ["2"]


@pytest.mark.parametrize(
    ("keys", "learned"), [({}, []), ({"none_label": "other"}, ["other"]), ({"multi_label": True}, [[]])]
)
def test_examples_that_no_label_fits(keys, learned):
    task = Task(labels=["a", "b"], **keys)
    rows = [{"text": "one", "label": "a"}, {"text": "two", "label": "None of these"}]
    examples = examples_in(rows, task, Answers.of(task), None, "label")
    assert [example.answer for example in examples.labelled[1:]] == learned
    assert examples.out_of_scope == ([] if learned else [("two",)])


def test_yes_and_no_are_read_for_labels_that_are_truth_values():
    assert list(map(Answers("single-label", ["true", "false"]).parse, ["Yes", "no "])) == ["true", "false"]
    with pytest.raises(ValueError, match="is no label"):
        Answers("single-label", ["good", "bad"]).parse("yes")
