"""Labelling with a sentence encoder alone, against cosines from plain torch."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.conftest import TEXTS, TOPICS, texts
from tests.oracle import scores, sentence_vectors
from toolkit import Labeler, Plan, Task, ToolkitError, export
from toolkit.scoring import similarity

PROMPT = "okay "


@pytest.fixture(scope="module")
def encoder(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("bert"), tmp_path_factory.mktemp("encoder") / "model")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    prompts = {"prompts": {"query": PROMPT}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return str(folder)


def plain_logits(encoder, rows, label_texts):
    def embed(strings):
        return sentence_vectors(encoder, [PROMPT + string for string in strings]).astype(float)

    unrelated = embed(similarity._UNRELATED_TEXTS)
    count = len(unrelated)
    mean_cosine = ((unrelated @ unrelated.T).sum() - count) / (count * (count - 1))
    labels = np.array([embed(strings).mean(axis=0) for strings in label_texts])
    return 20 / (1 - mean_cosine) * embed(rows) @ labels.T / np.linalg.norm(labels, axis=1)


def found_scores(task, rows):
    return scores(Labeler.from_task(task, device="cpu", exact=True).label(rows))


def test_a_label_is_the_mean_of_its_name_and_a_sentence_about_it(encoder):
    expected = plain_logits(encoder, TEXTS, [[name, f"This is about {name}."] for name in TOPICS])
    assert_allclose(found_scores(Task(model=encoder, labels=TOPICS), TEXTS), softmax(expected, axis=1), atol=1e-3)


def test_words_templates_and_a_prior(encoder):
    task = Task(
        model=encoder,
        template=["{text}{sep}It was {label}", "{text}{sep}{label}", "Category {text}{sep}{label}"],
        labels={"up": ["good", "a great film"], "down": "bad"},
        prior={"up": 0.2, "down": 0.8},
    )
    as_it_is = [["It was good", "It was a great film", "good", "a great film"], ["It was bad", "bad"]]
    first = plain_logits(encoder, TEXTS, as_it_is)
    second = plain_logits(encoder, [f"Category {text}" for text in TEXTS], [["good", "a great film"], ["bad"]])
    expected = softmax((first + second) / 2 + np.log([0.2, 0.8]), axis=1)
    assert_allclose(found_scores(task, TEXTS), expected, atol=1e-3)


def test_each_row_gets_the_template_that_its_field_picks(encoder):
    templates = {"plain": "{text}{sep}{label}", "long": "{title} {text}{sep}It was {label}"}
    task = Task(model=encoder, template=templates, template_by="kind", labels=TOPICS)
    rows = [{"kind": "long", "title": "Yes", "text": "slow"}, {"kind": "plain", "text": "good"}]
    first = plain_logits(encoder, ["Yes slow"], [[f"It was {name}"] for name in TOPICS])
    second = plain_logits(encoder, ["good"], [[name] for name in TOPICS])
    assert_allclose(found_scores(task, rows), softmax(np.vstack([first, second]), axis=1), atol=1e-3)


def test_a_long_text_is_scored_in_windows(encoder):
    windows = ["good sports " * 5, "bad politics " * 5, "slow business " * 5]
    task = Task(model=encoder, template="{text}{sep}{label}", labels=TOPICS, max_tokens=17)
    expected = plain_logits(encoder, windows, [[name] for name in TOPICS]).mean(axis=0)
    assert_allclose(found_scores(task, ["".join(windows)])[0], softmax(expected), atol=1e-3)


def test_a_bundle_keeps_the_labels_of_fp32_whichever_tier_runs_first(encoder, tmp_path):
    bundle = export(Task(model=encoder, labels=TOPICS), tmp_path / "bundle")
    rows = texts(200, longest=8)
    fast = list(Labeler.from_bundle(bundle, device="cpu").label(rows, plan=Plan([0, 0, 0], "int8", 1.5)))
    exact = list(Labeler.from_bundle(bundle, device="cpu", exact=True).label(rows))
    assert [answer.label for answer in fast] == [answer.label for answer in exact]
    assert 0 < sum(first != second for first, second in zip(fast, exact, strict=True)) < len(rows)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": []}, "sentence encoder with no labels"),
        ({"multi_label": True}, "only ranks labels"),
        ({"none_label": "other"}, "only ranks labels"),
        ({"template": "{text} It was {label}."}, "fields before a {sep}"),
        ({"template": "{label}{sep}{text}"}, "fields before a {sep}"),
        ({"template": "{text}{sep}{title} is {label}"}, "each label once"),
        ({"labels": {"first": "{a}", "second": "{b}"}}, "each label once"),
        ({"instruction": "Sort these."}, "does not apply"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(encoder, keys, message):
    with pytest.raises(ToolkitError, match=message):
        Labeler.from_task(Task(**{"model": encoder, "labels": TOPICS} | keys), device="cpu")
