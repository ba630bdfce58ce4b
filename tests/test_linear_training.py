"""`toolkit train --method linear`."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.conftest import read_output, write_corpus
from toolkit import Labeler, Task, ToolkitError, evaluate, train_bundle
from toolkit.cli import app
from toolkit.distillation import cross_validation
from toolkit.examples import spooled
from toolkit.examples.targets import LabelCounter, read_gold, target_of
from toolkit.task.answers import NONE_OF_THESE, Answers

CUES = {
    "money": ["bank", "loan", "price", "shares"],
    "sport": ["goal", "match", "coach", "league"],
    "weather": ["rain", "storm", "frost", "cloud"],
}
FILLER = [f"word{number}" for number in range(30)]


def text_about(labels, chance):
    words = chance.choices(FILLER, k=4) + [word for label in labels for word in chance.choices(CUES[label], k=2)]
    return " ".join(chance.sample(words, len(words)))


def rows(count=150, seed=0):
    chance = random.Random(seed)
    return [{"text": text_about([label], chance), "label": label} for label in chance.choices(list(CUES), k=count)]


@pytest.fixture
def train(tmp_path):
    def run(examples, task=None, **options):
        training = train_bundle(task, examples, tmp_path / "bundle", method="linear", overwrite=True, **options)
        return training, Labeler.from_bundle(training.bundle)

    return run


def test_the_command_needs_no_export_library_and_finds_the_wrong_labels(tmp_path):
    examples = rows()
    for line in (7, 70):
        examples[line - 1]["label"] = next(name for name in CUES if name != examples[line - 1]["label"])
    examples[6]["text"] += " \x1b[2J"
    (tmp_path / "task.toml").write_text('model = "another/model"')
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'huggingface_hub', 'toolkit_export', 'onnx']));"
        "import atexit; atexit.register(lambda: print('torch' in sys.modules)); from toolkit.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "train", "--examples", "-", "--method", "linear"]
    lines = write_corpus(tmp_path / "in.jsonl", examples).read_text()
    result = subprocess.run(command, input=lines, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
    assert "accuracy 98.7% of 150 rows" in result.stderr and "\x1b" not in result.stderr
    assert {line.split()[0] for line in result.stderr.splitlines()[-2:]} == {"7", "70"}
    record = (tmp_path / "bundle/training/training.json").read_text()
    assert {row["line"] for row in json.loads(record)["settings"]["suspects"]} == {7, 70}
    assert examples[69]["text"] not in record
    assert {path.name for path in tmp_path.iterdir()} == {"bundle", "in.jsonl", "task.toml"}

    both = write_corpus(tmp_path / "both.jsonl", examples + rows(40, seed=1))
    Labeler.from_bundle(tmp_path / "bundle").label_file(both)
    marks = [row.get("pred_trained_on") for row in read_output(tmp_path / "both.labeled.jsonl")]
    assert marks == [True] * 150 + [None] * 40
    assert evaluate(tmp_path / "both.labeled.jsonl").accuracy == 1


def test_no_row_is_scored_by_a_model_that_saw_its_text(train):
    chance = random.Random(0)
    noise = [{"text": f"unique{at} other{at}", "label": chance.choice("ab")} for at in range(100)]
    training, labeler = train(noise * 3)
    assert training.held_out.accuracy.value < 0.7
    assert [answer.label for answer in labeler.label(noise)] == [row["label"] for row in noise]


def test_batches_on_disk_give_the_model_of_one_batch(train, monkeypatch):
    examples = sorted(rows(), key=lambda row: row["label"])
    examples[3]["label"] = NONE_OF_THESE
    examples[100]["label"] = "money"
    monkeypatch.setattr(cross_validation, "_STEPS", (60, 60))
    monkeypatch.setattr(cross_validation, "_MOST_FOLDS", 2)
    scores = []
    for batch_rows in (1000, 64):
        monkeypatch.setattr(spooled, "_BATCH_ROWS", batch_rows)
        training, labeler = train(examples)
        assert (training.examples, training.held_out.suspects[0].line) == (149, 101)
        scores.append([list(answer.scores.values()) for answer in labeler.label(rows(20, seed=1))])
    assert np.array(scores[0]) == pytest.approx(np.array(scores[1]), abs=0.03)


def test_probabilities_are_learned_as_they_are(train):
    def soft(label):
        return {name: 0.7 if name == label else 0.15 for name in CUES}

    _, labeler = train([row | {"scores": soft(row["label"])} for row in rows()], gold="scores")
    new = rows(30, seed=1)
    found = [answer.scores[row["label"]] for row, answer in zip(new, labeler.label(new), strict=True)]
    assert np.mean(found) == pytest.approx(0.7, abs=0.03)


def test_lists_give_a_multi_label_bundle(train):
    chance = random.Random(0)
    label_sets = [sorted(chance.sample(list(CUES), chance.randint(0, 2))) for _ in range(330)]
    examples = [{"text": text_about(labels, chance), "label": labels} for labels in label_sets]
    training, labeler = train(examples[:300], Task(none_label="other"))
    assert training.held_out.micro_f1 > 0.97
    assert [answer.label for answer in labeler.label(examples[300:])] == [x or ["other"] for x in label_sets[300:]]


def test_several_fields_class_names_and_a_none_label(train):
    codes = {"money": 1, "sport": 0, "weather": NONE_OF_THESE}
    examples = [{"title": row["text"], "body": "news", "label": codes[row["label"]]} for row in rows()]
    task = Task(template="{title}{sep}{body}", none_label="other")
    _, labeler = train(examples, task, class_names=["sport", "money"])
    new = [{"title": title, "body": "news"} for title in ("GOALS matches", "loans", "stormy")]
    assert [answer.label for answer in labeler.label(new)] == ["sport", "money", "other"]


def test_a_script_without_spaces(train):
    chance = random.Random(0)
    cues = {"sport": "足球比赛", "money": "银行贷款"}
    examples = [
        {"text": "".join(chance.choices("今天我们的是在有", k=6)) + cue, "label": label}
        for label, cue in list(cues.items()) * 20
    ]
    _, labeler = train(examples)
    assert [answer.label for answer in labeler.label(["他看足球", "她去银行"])] == ["sport", "money"]


@pytest.mark.parametrize(
    ("cells", "names", "multi_label", "first_target"),
    [
        (["lost_bag", "Lost Bag", "Lost Bag", "b", "nan"], ["b", "Lost Bag"], False, {"Lost Bag": 1}),
        ([1.0, "1", 0, "0.0"], ["0", "1"], False, {"1": 1}),
        ([True, False], ["false", "true"], False, {"true": 1}),
        (["Food, drink", "b"], ["b", "Food, drink"], False, {"Food, drink": 1}),
        (["a, b", "a", "b", "b; c"], ["a", "b", "c"], True, {"a": 1, "b": 1}),
        (["['a', 'b']", "[]"], ["a", "b"], True, {"a": 1, "b": 1}),
        ([[0, 1], [2]], ["0", "1", "2"], True, {"0": 1, "1": 1}),
        ([[0, 1, 0], [1, 0, 0]], ["0", "1", "2"], False, {"0": 0, "1": 1, "2": 0}),
        ([[1, 1, 0], [1, 0, 0]], ["0", "1", "2"], True, {"0": 1, "1": 1, "2": 0}),
        (["0.25", 0.9, 1], ["0", "1"], False, {"0": 0.75, "1": 0.25}),
        (["{'a': 0.6, 'b': 0.2}", {"c": 1}], ["a", "b", "c"], False, {"a": 0.75, "b": 0.25}),
        ([{"a": 0.6, "b": 0.7}], ["a", "b"], True, {"a": 0.6, "b": 0.7}),
    ],
)
def test_the_labels_and_the_kind_of_task_come_from_the_cells(cells, names, multi_label, first_target):
    counter = LabelCounter(False, 10)
    for gold in map(read_gold, cells):
        counter.add_form(gold)
        counter.add_names(gold)
    assert (counter.names, counter.multi_label) == (names, multi_label)
    answers = Answers("multi-label" if multi_label else "single-label", names)
    assert target_of(read_gold(cells[0]), answers) == pytest.approx(first_target)


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["a", "a"], None, "Every example is of 'a'"),
        (["", None], None, "has no labelled rows"),
        (["a", {"a": 3}], None, "line 2: 'a' has '3', which is no probability"),
        (["a", 3.5], None, "line 2: 3.5 is no probability"),
        (["a", "\ud800"], None, "line 2: .* is not Unicode"),
        ([[0, 1], [1, 0]], None, "two class numbers|the same labels"),
        (["a", "c"], Task(labels=["a", "b"]), "line 2: 'c' is no label"),
        (range(2000), None, "line 1001: there are over 1,000 labels"),
        (["a", "b"], Task(calibration="batch"), "`calibration` does not apply"),
    ],
)
def test_examples_that_cannot_be_learned_from(labels, task, message, train, tmp_path):
    with pytest.raises(ToolkitError, match=message):
        train([{"text": f"row {at}", "label": label} for at, label in enumerate(labels)], task)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "option",
    [
        "--model=m",
        "--encoder=m",
        "--template={text} is {label}",
        "--dev=in.jsonl",
        "--unlabeled=in.jsonl",
        "--shots=2",
        "--steps=2",
        "--rate=0.1",
        "--preset=paper",
        "--device=cuda",
        "--threads=1",
        "--demonstrations",
    ],
)
def test_options_that_do_not_apply_are_refused(option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "in.jsonl", rows(5))
    with pytest.raises(ToolkitError, match=option[2:].partition("=")[0]):
        CliRunner().invoke(app, ["train", "--examples=in.jsonl", "--method=linear", option], catch_exceptions=False)
