"""Every method against plain torch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import oracle, tiny
from tests.conftest import SENTIMENT, TEXTS, TOPICS, texts
from tests.oracle import scores, softmax
from tests.sessions import label
from toolkit import Labeler, Prediction, ToolkitError
from toolkit.task.spec import OwnWords

POLES = [[" terrible"], [" great"]]


def sentiment(folder, text):
    return oracle.cloze_logits(folder, f"{text} It was _.", POLES)


def judge(folder, text, words=TOPICS, hypothesis="This example is {}."):
    return np.array([oracle.class_logits(folder, text, hypothesis.format(word)) for word in words])


def entailed(logits, yes=0, no=2):
    return softmax(logits[:, [no, yes]])[:, 1]


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bart"])
def test_cloze(checkpoint, family):
    folder = checkpoint(family)
    found = label(TEXTS, model=folder, calibration="none", **SENTIMENT)
    expected = softmax(np.array([sentiment(folder, text) for text in TEXTS]))
    assert_allclose(scores(found), expected, atol=1e-4)
    assert [p.label for p in found] == [["negative", "positive"][at] for at in expected.argmax(axis=1)]
    assert_allclose([p.score for p in found], expected.max(axis=1), atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_entailment(checkpoint, family):
    folder = checkpoint(family, tiny.NLI)
    expected = [softmax(judge(folder, text)[:, 0]) for text in TEXTS]
    assert_allclose(scores(label(TEXTS, model=folder, labels=TOPICS)), expected, atol=1e-4)


def test_cloze_averages_words_and_templates_over_several_fields(mlm):
    row = {"a": "It rained.", "b": "The road is wet"}
    templates = ["{a|trim_end}? {label}, {b|lower_first}", OwnWords("{label}: {a} {b}", {"yes": "Yes"})]
    found = label(
        [row], model=mlm, template=templates, labels={"no": "bad", "yes": ["good", "great"]}, calibration="none"
    )
    first = oracle.cloze_logits(mlm, "It rained? _, the road is wet", [[" bad"], [" good", " great"]])
    second = oracle.cloze_logits(mlm, "_: It rained. The road is wet", [["bad"], ["Yes"]])
    assert_allclose(scores(found)[0], softmax((first + second) / 2), atol=1e-4)


def test_content_free_calibration_is_the_default_for_a_masked_lm(mlm):
    columns = [oracle.token(mlm, word) for (word,) in POLES]
    bias = np.mean(
        [softmax(oracle.vocabulary_logits(mlm, f"{text} It was _."))[columns] for text in ("N/A", "")], axis=0
    )
    expected = [softmax(sentiment(mlm, text) - np.log(bias)) for text in TEXTS]
    assert_allclose(scores(label(TEXTS, model=mlm, **SENTIMENT)), expected, atol=1e-4)


def test_content_free_calibration_of_an_nli_model(nli):
    bias = np.mean([softmax(judge(nli, "N/A")[:, 0]), softmax(_empty_premise(nli)[:, 0])], axis=0)
    expected = [softmax(judge(nli, text)[:, 0] - np.log(bias)) for text in TEXTS]
    assert_allclose(scores(label(TEXTS, model=nli, labels=TOPICS, calibration="content-free")), expected, atol=1e-4)


def _empty_premise(folder):
    return np.array([oracle.class_logits(folder, [("", f"This example is {word}.")]) for word in TOPICS])


def test_batch_calibration_with_a_prior(mlm):
    rows = texts(40)
    logs = np.log(softmax(np.array([sentiment(mlm, text) for text in rows])))
    task = {"model": mlm, "calibration": "batch", "prior": {"positive": 0.8, "negative": 0.2}, **SENTIMENT}
    assert_allclose(scores(label(rows, **task)), softmax(logs - logs.mean(axis=0) + np.log([0.2, 0.8])), atol=1e-4)
    with pytest.raises(ToolkitError, match="at least 32 different rows"):
        label(rows[:3], **task)


def test_regression_by_two_poles(mlm):
    found = label(TEXTS, model=mlm, range=(1, 5), calibration="none", **SENTIMENT)
    assert_allclose([p.label for p in found], [1 + 4 * softmax(sentiment(mlm, t))[1] for t in TEXTS], atol=1e-3)


def test_entailment_takes_a_labels_best_word_and_averages_templates(nli):
    templates = ["{text}{sep}This example is {label}.", "{text}{sep}It was {label}"]
    found = label(TEXTS[:1], model=nli, template=templates, labels={"a": ["sports", "good"], "b": "bad"})
    logits = [judge(nli, TEXTS[0], ["sports", "good", "bad"], h)[:, 0] for h in ("This example is {}.", "It was {}")]
    assert_allclose(scores(found)[0], softmax(np.mean([[max(x[:2]), x[2]] for x in logits], axis=0)), atol=1e-4)


def test_entailment_with_candidates_from_the_row(nli):
    rows = [
        {"text": "It rained.", "x": "The road is wet.", "y": "It is dry."},
        {"text": "a", "x": "slow " * 300, "y": "b"},
    ]
    fits, too_long = label(rows, model=nli, template="{text}{sep}{label}", labels={"first": "{x}", "second": "{y}"})
    assert_allclose(
        scores([fits])[0], softmax(judge(nli, "It rained.", ["The road is wet.", "It is dry."], "{}")[:, 0]), atol=1e-4
    )
    assert too_long.label is None
    assert "too long" in too_long.error


@pytest.mark.parametrize("min_score", [None, 0.6])
def test_multi_label(nli, min_score):
    rows = texts(30)
    expected = np.array([entailed(judge(nli, text)) for text in rows])
    found = label(rows, min_score, model=nli, labels=TOPICS, multi_label=True)
    assert_allclose(scores(found), expected, atol=1e-4)
    chosen = [[name for name, p in zip(TOPICS, row, strict=True) if p > (min_score or 0.5)] for row in expected]
    assert [p.label for p in found] == [names or (None if min_score else []) for names in chosen]


def test_none_label(nli):
    rows = texts(30)
    expected = np.array([entailed(judge(nli, text)) for text in rows])
    found = label(rows, model=nli, labels=TOPICS, none_label="other")
    assert_allclose(scores(found), np.column_stack([expected, 1 - expected.max(axis=1)]), atol=1e-4)
    assert [p.label for p in found] == [TOPICS[row.argmax()] if row.max() > 0.5 else "other" for row in expected]


@pytest.mark.parametrize(
    ("classes", "stated", "yes", "no"),
    [
        (("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), {}, 2, 0),
        (("entailment", "contradiction", "neutral"), {}, 0, 1),
        (("not_entailment", "entailment"), {}, 1, 0),
        (("LABEL_0", "LABEL_1", "LABEL_2"), {"entailment": "LABEL_1", "contradiction": 2}, 1, 2),
    ],
)
def test_nli_columns_are_found_by_name(checkpoint, classes, stated, yes, no):
    folder = checkpoint("bert", classes)
    found = label(TEXTS[:1], model=folder, labels=TOPICS, multi_label=True, **stated)
    assert_allclose(scores(found)[0], entailed(judge(folder, TEXTS[0]), yes, no), atol=1e-4)


def test_unnamed_nli_columns_must_be_stated(checkpoint):
    folder = checkpoint("bert", ("LABEL_0", "LABEL_1", "LABEL_2"))
    with pytest.raises(ToolkitError, match="none is named entailment.*`entailment = "):
        label(TEXTS, model=folder, labels=TOPICS)
    with pytest.raises(ToolkitError, match="needs the contradiction column"):
        label(TEXTS, model=folder, labels=TOPICS, entailment=2, multi_label=True)


def test_a_classifier_brings_its_own_labels(checkpoint):
    folder = checkpoint("distilbert", ("low", "high"))
    labeler = Labeler.from_model(folder)
    assert labeler.labels == ["low", "high"]
    assert_allclose(scores(labeler.label(TEXTS)), [softmax(oracle.class_logits(folder, t)) for t in TEXTS], atol=1e-4)


def test_a_classifier_of_pairs(nli):
    found = label([{"p": "It rained.", "h": "It is wet."}], model=nli, template="{p}{sep}{h}")
    assert_allclose(scores(found)[0], softmax(oracle.class_logits(nli, "It rained.", "It is wet.")), atol=1e-4)


def test_multi_label_and_regression_classifiers(checkpoint):
    several = checkpoint("bert", ("a", "b"), problem_type="multi_label_classification")
    expected = 1 / (1 + np.exp(-oracle.class_logits(several, TEXTS[0])))
    assert_allclose(scores(label(TEXTS[:1], model=several))[0], expected, atol=1e-4)
    number = checkpoint("bert", ("value",))
    assert label(TEXTS[:1], model=number)[0].label == pytest.approx(oracle.class_logits(number, TEXTS[0])[0], abs=1e-4)


def test_below_the_minimum_score_the_label_is_none_and_the_scores_stay(mlm):
    plain = label(texts(40), model=mlm, **SENTIMENT)
    cut = float(np.median([p.score for p in plain]))
    assert label(texts(40), cut, model=mlm, **SENTIMENT) == [
        p if p.score >= cut else Prediction(None, p.score, p.scores) for p in plain
    ]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"labels": {"a": "good", "b": " good"}}, "'a' and 'b' have the same tokens"),
        ({"labels": ["good", "bad"], "multi_label": True}, "use an NLI model"),
        ({"labels": ["good", "bad"], "max_tokens": 9999}, "from 1 to 253"),
        ({"labels": ["good", "bad"], "prior": {"good": 1}}, "no share for 'bad'"),
        ({"labels": ["good", "bad", "okay"], "range": (0, 1)}, "needs two labels"),
        ({"labels": ["good"]}, "only label"),
        ({}, "no labels of its own"),
    ],
)
def test_tasks_that_do_not_suit_a_masked_lm(mlm, task, message):
    with pytest.raises(ToolkitError, match=message):
        label(TEXTS, model=mlm, **task)


def test_tasks_that_do_not_suit_an_nli_model(nli):
    with pytest.raises(ToolkitError, match="has no {sep}"):
        label(TEXTS, model=nli, **SENTIMENT)
    with pytest.raises(ToolkitError, match="is an NLI model. Give it labels"):
        label(TEXTS, model=nli)
