"""Small real models from end to end, against the transformers pipelines."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from transformers import pipeline

from tests.conftest import read_output
from toolkit import Labeler, Task

pytestmark = pytest.mark.hub

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = read_output(EXAMPLES / "requests.jsonl")
TEXTS = [row["text"] for row in ROWS[:520]]  # A job of this size has its threshold fitted.


def test_cloze_on_the_example_corpus():
    model, words = "distilbert/distilbert-base-uncased", ["weather", "luggage", "cooking", "flights", "credit", "music"]
    task = Task(model=model, template="{text}. This is about {label}.", labels=words, calibration="none")
    exact = list(Labeler.from_task(task, exact=True).label(TEXTS))
    answers = pipeline("fill-mask", model)(
        [f"{text}. This is about [MASK]." for text in TEXTS[:8]], targets=words, top_k=6
    )
    for found, answer in zip(exact, answers, strict=False):
        total = sum(item["score"] for item in answer)
        assert found.scores == pytest.approx({item["token_str"]: item["score"] / total for item in answer}, abs=1e-3)
    labeler = Labeler.from_task(task)
    plan = labeler.fit(TEXTS)
    assert plan.precision != "fp32"
    assert np.mean([a.label == b.label for a, b in zip(labeler.label(TEXTS, plan=plan), exact, strict=True)]) >= 0.995


def test_a_tuned_classifier():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [*TEXTS[:8], "A slow, muddled film. " * 200]
    expected = pipeline(model=model, task="text-classification")(texts, truncation=True)
    assert [p.label for p in Labeler.from_model(model).label(texts)] == [answer["label"] for answer in expected]
    exact = Labeler.from_model(model, exact=True).label(texts)
    assert_allclose([p.score for p in exact], [answer["score"] for answer in expected], atol=1e-3)


@pytest.mark.parametrize("multi_label", [False, True])
def test_entailment(multi_label):
    model, labels = "cross-encoder/nli-MiniLM2-L6-H768", ["weather", "travel", "music"]
    expected = pipeline("zero-shot-classification", model)(TEXTS[:8], labels, multi_label=multi_label)
    labeler = Labeler.from_labels(labels, model=model, multi_label=multi_label, exact=True)
    for found, answer in zip(labeler.label(TEXTS[:8]), expected, strict=True):
        assert found.scores == pytest.approx(dict(zip(answer["labels"], answer["scores"], strict=True)), abs=1e-3)
