"""What `toolkit train` reads, refuses and protects."""

import json
from collections import Counter

import pytest

from tests.conftest import SENTIMENT, cli, read_output, write_corpus
from tests.lessons import CUES, QUICK, examples, train
from toolkit import Labeler, Task, ToolkitError, export
from toolkit.api.training import train_bundle
from toolkit.examples.labelled import Labelled
from toolkit.task.answers import Answers
from toolkit.train import finetune
from toolkit.train.data import TrainingData, split, with_swapped_choices
from toolkit.train.options import Options
from toolkit_export import cache

FEW = examples(12)


def test_train_then_label_and_the_bundle_is_protected(mlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = tmp_path / "task.toml"
    task.write_text(f"model = {json.dumps(mlm)}\nlabels = {{ negative = 'bad', positive = 'good' }}\n")
    write_corpus(tmp_path / "few.jsonl", examples(40))
    result = cli("train", "--examples", "few.jsonl", "--shots", 4, "--steps", 3)
    assert result.returncode == 0
    assert "3 steps on 8 examples" in result.stderr
    assert "on 8 examples" in result.stderr.splitlines()[-1]
    assert cli("label", "few.jsonl").returncode == 0
    assert len(read_output(tmp_path / "few.labeled.jsonl")) == 40
    assert json.loads((tmp_path / "bundle" / "bundle.json").read_text())["format"] == 2

    for again in (export, lambda: train_bundle(examples="few.jsonl")):
        with pytest.raises(ToolkitError, match="trained bundle, and --overwrite would delete"):
            again()
    task.write_text(task.read_text().replace("good", "great"))
    with pytest.raises(ToolkitError, match="task.toml has changed.*toolkit train"):
        Labeler.from_bundle("bundle", check_task_file=True)
    export(overwrite=True)
    assert not (tmp_path / "bundle" / "training").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x", "label": "postive"}, "line 13: 'postive' is no label.*Did you mean 'positive'"),
        ({"txt": "x", "label": "positive"}, "line 13: there is no field 'text'"),
        ({"text": "x", "class": "positive"}, "line 13: there is no field 'label'.*--gold"),
        ({"text": "x", "label": ["positive", "negative"]}, "line 13: it has 2 labels"),
    ],
)
def test_a_bad_example_is_named_before_any_training(mlm, tmp_path, monkeypatch, row, message):
    monkeypatch.delattr(finetune, "finetune")
    with pytest.raises(ToolkitError, match=f"few.jsonl, {message}"):
        train(Task(model=mlm, **SENTIMENT), write_corpus(tmp_path / "few.jsonl", [*FEW, row]), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["few.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "finetun"}, "Did you mean 'finetune'"),
        ({"method": "pet"}, "--unlabeled"),
        ({"student": "x"}, "--student goes with --method pet or ipet"),
        ({"shots": 2, "total": 4}, "Give one of them"),
        ({"rate": -1}, "--rate"),
        ({"method": "knowprompt"}, "spans"),
        ({"device": "cuda:7"}, "GPU"),
    ],
)
def test_options_that_do_not_fit(mlm, tmp_path, options, message):
    with pytest.raises(ToolkitError, match=message):
        train(Task(model=mlm, **SENTIMENT), FEW, tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


def test_vectors_that_were_not_learned_are_refused(mlm):
    with pytest.raises(ToolkitError, match="needs learned vectors"):
        Labeler.from_task(Task(model=mlm, template="{text} {soft} {label}", labels=["good", "bad"]))


def test_a_causal_model_and_a_single_class_are_refused(mlm, checkpoint, tmp_path):
    with pytest.raises(ToolkitError, match="causal model"):
        train(Task(model=checkpoint("gpt2"), **SENTIMENT), FEW, tmp_path)
    with pytest.raises(ToolkitError, match="Every example is of 'negative'"):
        train(Task(model=mlm, **SENTIMENT), FEW[::2], tmp_path)


def test_an_interrupted_export_does_not_train_again(mlm, tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    task, rows = (
        Task(model=mlm, labels=dict(zip(CUES, ["bad", "good", "okay"], strict=True))),
        [*FEW, {"text": "x", "label": " "}],
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "run_exporter", interrupt)
        train(task, rows, tmp_path, steps=2)
    assert "no example of 'neutral'" in caplog.text
    assert "passing over 1 rows" in caplog.text
    assert not (tmp_path / "bundle").exists()
    monkeypatch.setattr(finetune, "finetune", None)
    assert train_bundle(task, rows, tmp_path / "bundle", **QUICK | {"steps": 2}).steps == 2
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_splits():
    task, known = Task(labels=list("abc")), [Labelled(n, (f"t{n}",), "aaaaabbbbc"[n % 10]) for n in range(100)]

    def drawn(dev=None, **options):
        return split(known, dev, task, Answers.of(task), Options(**options))

    data = drawn(shots=8)
    assert Counter(e.answer for e in data.train) == {"a": 8, "b": 8, "c": 8}
    assert Counter(e.answer for e in data.dev) == {"a": 8, "b": 8, "c": 2}
    assert not set(data.train) & set(data.dev)
    assert data == drawn(shots=8) != drawn(shots=8, seed=1)
    assert sorted(Counter(e.answer for e in drawn(total=10).train).values()) == [3, 3, 4]
    assert drawn() == TrainingData(known, [])
    assert set(drawn(known, shots=8).dev) == set(known) - set(data.train)


def test_two_choices_are_also_shown_exchanged():
    task = Task(template="{text} {x} or {y}? {label}", labels={"first": "{x}", "second": "{y}"})
    data = with_swapped_choices(TrainingData([Labelled(1, ("t", "u", "v"), "first")], [], [("a", "b", "c")]), task)
    assert data.train[1:] == [Labelled(1, ("t", "v", "u"), "second")]
    assert data.unlabelled[1:] == [("a", "c", "b")]


@pytest.mark.parametrize(
    ("keys", "given", "expected"),
    [
        ({}, " Card Lost ", "card_lost"),
        ({}, 7.0, "7"),
        ({}, ["7"], "7"),
        ({}, float("nan"), None),
        ({"multi_label": True}, "7; card lost", ["card_lost", "7"]),
        ({"multi_label": True}, '["7"]', ["7"]),
        ({"multi_label": True}, [], []),
        ({"multi_label": True, "none_label": "none"}, [], ["none"]),
        ({"range": (0, 5)}, "2.5", 2.5),
    ],
)
def test_answers_as_people_write_them(keys, given, expected):
    assert Answers.of(Task(labels=["card_lost", "7"], **keys)).parse(given) == expected
