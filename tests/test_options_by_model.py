"""Every option and task key is followed, refused or reported, with every kind of model."""

import logging
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import transformers

from tests import oracle, tiny
from tests.conftest import SENTIMENT, TOPICS, texts, write_corpus
from toolkit import Demonstrations, Labeler, Task, ToolkitError, export
from toolkit.backends.export import Manifest
from toolkit.scoring.method import SCORERS, Method, get_scorer
from toolkit_export.cache import cached_export

ROWS = texts(12, longest=8)


def label(rows=ROWS, min_score=None, **keys):
    return list(Labeler.from_task(Task(**keys), min_score=min_score, exact=True).label(rows))


@pytest.fixture(scope="module")
def one_output(checkpoint):
    """A classifier with one output and no `problem_type`, and the scores of transformers' pipeline for the rows."""
    model = checkpoint("bert", ("spam",))
    return model, np.array([found["score"] for found in transformers.pipeline("text-classification", model)(ROWS)])


def test_one_output_gives_the_pipelines_sigmoid_when_asked(one_output):
    model, expected = one_output
    cut = float(np.median(expected))
    by_score = label(model=model, min_score=cut)
    assert [found.scores["spam"] for found in by_score] == pytest.approx(expected, abs=1e-4)
    assert [found.label for found in by_score] == ["spam" if score >= cut else None for score in expected]
    assert [found.label for found in label(model=model, min_score=0)] == ["spam"] * len(ROWS)

    several = label(model=model, multi_label=True)
    assert [found.score for found in several] == pytest.approx(expected, abs=1e-4)
    assert [found.label for found in several] == [["spam"] if score > 0.5 else [] for score in expected]

    named = label(model=model, none_label="ham")
    assert oracle.scores(named) == pytest.approx(np.column_stack([expected, 1 - expected]), abs=1e-4)
    assert [found.label for found in named] == ["spam" if score > 0.5 else "ham" for score in expected]


def test_a_bundle_with_one_output_gives_the_sigmoid_in_both_tiers(one_output, tmp_path):
    model, _ = one_output
    rows = texts(400, longest=8)
    expected = np.array([1 / (1 + np.exp(-oracle.class_logits(model, row)[0])) for row in rows])
    cut = float(np.median(expected))
    found = list(Labeler.from_bundle(export(Task(model=model), tmp_path / "bundle"), min_score=cut).label(rows))
    assert [prediction.score for prediction in found] == pytest.approx(expected, abs=0.05)
    assert np.mean([bool(prediction.label) for prediction in found] == (expected >= cut)) >= 0.99


@pytest.mark.parametrize("none_label", [None, "other"])
def test_with_multi_label_a_minimum_score_of_zero_gives_every_label(nli, none_label):
    task = Task(model=nli, labels=TOPICS, multi_label=True, none_label=none_label, entailment=2, contradiction=0)
    rows = texts(200, longest=8)
    assert any(found.label != TOPICS for found in Labeler.from_task(task).label(rows))
    assert all(found.label == TOPICS for found in Labeler.from_task(task, min_score=0).label(rows))


@pytest.mark.parametrize("min_score", [0, 0.5])
def test_a_range_takes_no_minimum_score(one_output, min_score):
    with pytest.raises(ToolkitError, match="have no score"):
        label(model=one_output[0], range=(0, 5), min_score=min_score)


@pytest.mark.parametrize("asked", [{"min_score": 0}, {"multi_label": True}, {"none_label": "low"}], ids=str)
def test_a_model_that_states_regression_gives_no_probability(checkpoint, asked):
    with pytest.raises(ToolkitError, match="regression"):
        label(model=checkpoint("bert", ("value",), problem_type="regression"), **asked)


def test_one_output_in_a_manifest_of_release_0_3_may_give_the_sigmoid(checkpoint):
    """That release wrote "regression" for every single output, and not whether the model had said so."""
    model = checkpoint("bert", ("value",), problem_type="regression")
    exported = cached_export(model)
    stored = msgspec.to_builtins(exported.manifest)
    del stored["states_problem"]
    method = Method.of(Task(model=model), replace(exported, manifest=msgspec.convert(stored, Manifest)), min_score=0.5)
    found = method.decision.predictions(np.log([[3.0], [1 / 3]]))
    assert [(prediction.label, prediction.score) for prediction in found] == [("value", 0.75), (None, 0.25)]


def test_the_none_label_is_no_class_of_the_model(one_output):
    with pytest.raises(ToolkitError, match="both a class"):
        label(model=one_output[0], none_label="spam")


MODELS = {
    "nli": (("deberta-v3", tiny.NLI), {"labels": ["good", "bad"]}),
    "classifier": (("bert", ("bad", "good")), {}),
    "multi-label": (("bert", ("bad", "good")), {}),
    "one-output": (("bert", ("spam",)), {}),
    "masked": (("roberta",), {"labels": {"good": "so very unusual", "bad": "quite odd"}}),
    "causal": (("gpt2",), {"labels": {"good": "so very unusual", "bad": "quite odd"}}),
}
KEYS = {
    "min_score": 1.0,
    "multi_label": True,
    "none_label": "neither",
    "range": (0, 5),
    "prior": {"good": 0.9, "bad": 0.1},
    "calibration": "batch",
    "entailment": 1,
    "decoding": "one-pass",
    "masks": "longest",
    "instruction": "Say it.",
    "demonstrations": None,
    "max_tokens": 36,
}
# A multi-label classifier is that already, and one output's `range` only lets it run in the fast tier.
ALREADY_SO = {("multi-label", "multi_label"), ("one-output", "range")}


@pytest.mark.parametrize("kind", MODELS)
def test_each_key_changes_the_answers_or_is_reported(checkpoint, kind, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("toolkit"), "propagate", True)
    arguments, task = MODELS[kind]
    config = {"problem_type": "multi_label_classification"} if kind == "multi-label" else {}
    task = task | {"model": checkpoint(*arguments, **config)}
    examples = write_corpus(tmp_path / "few.jsonl", [{"text": name, "label": name} for name in ("good", "bad")])
    rows = [*ROWS[:2], " ".join(ROWS)]
    plain = label(rows, **task)
    ignored = []
    for key, value in (KEYS | {"demonstrations": Demonstrations(str(examples), select="fixed")}).items():
        caplog.clear()
        try:
            if label(rows, **task, **{key: value}) == plain and f"`{key}`" not in caplog.text:
                ignored.append(key)
        except ToolkitError:
            continue
    assert ignored == [key for key in KEYS if (kind, key) in ALREADY_SO]


def test_a_demonstrations_key_that_is_not_read_is_reported(mlm, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("toolkit"), "propagate", True)
    examples = write_corpus(tmp_path / "few.jsonl", [{"text": name, "label": name} for name in SENTIMENT["labels"]])
    label(model=mlm, demonstrations=Demonstrations(str(examples), select="fixed", candidates=3), **SENTIMENT)
    assert "`candidates` does not apply" in caplog.text


def test_scorers_are_found_by_name():
    assert get_scorer("cloze").head == "masked-lm"
    assert {key for spec in SCORERS.values() for key in spec.task_keys} <= set(Task.__struct_fields__)
    with pytest.raises(ToolkitError, match="Did you mean 'entailment'"):
        get_scorer("entail")
