import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tests.conftest import TOPICS, texts
from toolkit import Labeler, TextClassifier
from toolkit.backends.engine import Engine

pytestmark = pytest.mark.usefixtures("default_stand_ins")

X = texts(8, longest=5)
NEW = texts(3, seed=1, longest=5)


def scores_of(labeler, names):
    plan = labeler.fit(X)
    return np.array([[p.scores[name] for name in names] for p in labeler.label(NEW, plan=plan)])


def test_without_y_it_gives_the_labelers_scores():
    fitted = TextClassifier(TOPICS, threads=1).fit(X)
    assert fitted.classes_.tolist() == sorted(TOPICS)
    expected = scores_of(Labeler.from_labels(TOPICS, threads=1), sorted(TOPICS))
    np.testing.assert_allclose(fitted.predict_proba(NEW), expected, atol=1e-4)
    assert fitted.predict(NEW).tolist() == [sorted(TOPICS)[at] for at in expected.argmax(axis=1)]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(NEW), fitted.predict_proba(NEW))


def test_class_numbers_are_examples_of_the_named_labels():
    names = sorted(TOPICS)
    fitted = TextClassifier(names, threads=1).fit(np.array(X), [0, 1, 2, 0, -1, -1, -1, -1])
    examples = [{"text": text, "label": label} for text, label in zip(X, [*names, names[0]], strict=False)]
    expected = scores_of(Labeler.from_labels(names, examples=examples, threads=1), names)
    assert fitted.classes_.tolist() == [0, 1, 2]
    np.testing.assert_allclose(fitted.predict_proba(NEW), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "classes", "unlabelled"),
    [
        (None, [-1, 1], None),
        (None, [2.0, 1.0], np.nan),
        (None, ["NA", "none of these"], -1),
        (["bad", "good"], [True, False], pd.NA),
        (["bad", "good"], ["Good", "BAD"], None),
        ({2: "bad", 1: ["good", "great"]}, [2, 1], -1),
    ],
)
def test_classes_of_any_type(labels, classes, unlabelled):
    fitted = TextClassifier(labels, threads=1).fit(X[:5], pd.Series([*classes, *classes, unlabelled], dtype=object))
    assert fitted.classes_.tolist() == sorted(classes)
    assert fitted.predict(X[:2]).tolist() == classes


def test_cross_validation_in_a_pipeline_loads_the_models_once(monkeypatch):
    frame = pd.DataFrame({"review": X}, index=range(8, 0, -1))
    pipeline = make_pipeline(FunctionTransformer(lambda table: table[["review"]]), TextClassifier(threads=1))
    y = ["rain", "goal"] * 4
    assert clone(pipeline).fit(frame, y).score(frame, y) == 1
    monkeypatch.delattr(Engine, "__init__")
    losses = cross_val_score(pipeline, frame, y, cv=2, scoring="neg_log_loss", error_score="raise")
    assert losses.shape == (2,) and (losses < 0).all()


def test_classes_that_scikit_learn_has_numbered_keep_their_names(nli):
    y = ["sports", "business"] * 4
    with pytest.raises(ValueError, match="not in sorted order"):
        cross_val_predict(TextClassifier(["sports", "business"], model=nli), X, y, cv=2, method="predict_proba")
    classifier = TextClassifier(["business", "sports"], model=nli, exact=True)
    found = cross_val_predict(classifier, X, y, cv=2, method="predict_proba")
    np.testing.assert_allclose(found, classifier.fit(pa.array(X)).predict_proba(X), atol=1e-4)


def test_a_model_that_cannot_learn_says_so_and_an_empty_text_gets_the_prior(nli, caplog):
    fitted = TextClassifier(model=nli, threads=1).fit(["", *X[:3]], ["rain", "rain", "rain", "goal"])
    assert "Only the adaptive method learns from y" in caplog.text
    np.testing.assert_allclose(fitted.predict_proba([None, "ok"])[0], [1 / 3, 2 / 3])
    assert "1 rows get the classes' prior" in caplog.text
    with pytest.raises(ValueError, match="No row of X can be scored"):
        fitted.predict([{"body": "ok"}])


@pytest.mark.parametrize(
    ("labels", "rows", "y", "message"),
    [
        (None, X, None, "fewer than two classes"),
        (["bad", "good"], X[:2], [-1, 1], "as a mapping"),
        (["bad", "good"], X[:2], [1, 2], "y holds 2"),
        (["bad", "good"], X[:2], ["0", "1"], "none of `labels`"),
        (None, X, ["a", "b"], "inconsistent numbers of samples"),
        (None, X[:2], [[0, 1], [1, 0]], "1d array"),
        (TOPICS, "one text", None, "X is a str"),
        (TOPICS, [1, 2], None, "no text to fit to"),
    ],
)
def test_refusals(labels, rows, y, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(labels).fit(rows, y)
    with pytest.raises(NotFittedError):
        TextClassifier(labels).predict(X)
