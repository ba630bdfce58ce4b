"""Improving a head by examples, on made-up vectors with a made-up teacher."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression, Ridge

from tests.worlds import World
from toolkit.evaluation import choosing
from toolkit.scoring import example_fitting
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.embedding import normalise
from toolkit.scoring.example_fitting import ExampleVectors, improve_multi_label, improve_single_label
from toolkit.scoring.example_summary import summary_lines
from toolkit.scoring.head import Checked, Validation
from toolkit.scoring.head_fitting import fit_multi_label


def taught(world, rows):
    """Return these rows as examples, and their teacher."""
    examples = ExampleVectors(world.vectors[rows], world.classes[rows, None] == np.arange(world.labels))
    return examples, lambda wanted: np.where(wanted, world.log_odds[rows][: len(wanted)], 0)


def improved(world, rows, **options):
    others = world.sample()._replace(vectors=np.delete(world.vectors, rows, axis=0))
    return improve_single_label(world.fit(**options), others, *taught(world, rows))


def mislead(world, labels):
    """Give some labels words that mean nothing to either model."""
    chance = np.random.default_rng(1)
    world.names[labels] = normalise(1 + chance.normal(size=world.names[labels].shape))
    world.log_odds[:, labels] = -5 + chance.normal(size=world.log_odds[:, labels].shape)


def test_examples_teach_labels_whose_words_mean_nothing():
    world = World([50] * 8)
    mislead(world, slice(None))
    assert world.accuracy(world.logits(world.fit())) < 0.5
    head, validation = improved(world, np.arange(40))
    assert world.accuracy(world.logits(head)) > 0.9
    assert validation.accuracy > 0.8


def test_labels_without_examples_keep_their_rows():
    world = World([50] * 8)
    mislead(world, slice(0, 1))
    head, validation = improved(world, np.flatnonzero(world.classes == 0)[:5])
    right = world.logits(head).argmax(axis=1) == world.classes
    assert min(right[world.classes == label].mean() for label in range(8)) > 0.85
    assert validation is None


@pytest.mark.parametrize("follows_labels", [True, False])
def test_many_examples_of_one_label_do_not_take_the_others_rows(follows_labels):
    world = World([150] * 2, follows_labels=follows_labels)
    head, _ = improved(world, np.flatnonzero(world.classes == 0)[:60])
    assert world.accuracy(world.logits(head)) > world.accuracy(world.logits(world.fit())) - 0.02


@pytest.mark.parametrize("count", [1, 12, 150])
def test_entailment_still_decides_where_vectors_say_nothing(count):
    world = World([150] * 3, follows_labels=False)
    head, _ = improved(world, np.arange(count))
    right = world.logits(head).argmax(axis=1) == world.classes
    assert right[count:].mean() > 0.9


def test_cross_validation_finds_nothing_in_random_answers():
    world = World([100] * 4, follows_labels=False, teacher_noise=1e3)
    world.log_odds /= 200
    _, validation = improved(world, np.arange(200))
    assert validation.accuracy == pytest.approx(0.25, abs=0.08)


def test_examples_teach_where_no_label_applies():
    world = World([80] * 6, labels=4)
    world.log_odds[world.classes == 5, 0] = 6  # The teacher takes this class for a label's.
    found = [
        world.logits(head) for head in (world.fit(has_none=True), improved(world, np.arange(90), has_none=True)[0])
    ]
    before, after = ((logsumexp(logits, axis=1) > 0) == (world.classes < 4) for logits in found)
    assert before[90:].mean() < 0.87 < 0.95 < after[90:].mean()


def test_examples_give_an_independent_label_that_the_teacher_misses():
    world = World([60] * 5)
    mislead(world, slice(0, 1))
    head, validation = improve_multi_label(
        fit_multi_label(world.sample(), world.teacher), *taught(world, np.arange(80))
    )
    right = (head.corrected(world.vectors, world.log_odds) > 0) == (world.classes[:, None] == np.arange(5))
    assert right[80:][world.classes[80:] == 0, 0].mean() > 0.8
    assert validation.accuracy == pytest.approx(right[80:].all(axis=1).mean(), abs=0.12)


@pytest.mark.parametrize("count", [20, 90])
def test_the_regressions_equal_scikit_learns(count):
    world = World([30] * 3, teacher_noise=8)
    (vectors, targets), _ = taught(world, np.arange(count))
    expected = Ridge(alpha=0.5, fit_intercept=False).fit(vectors, targets).coef_
    assert_allclose(example_fitting._ridge(vectors, targets.astype(np.float32)), expected, atol=1e-4)

    centred = vectors - vectors.mean(axis=0)
    # Scaling a feature gives its weight the prior's deviation.
    features = np.column_stack([np.full(count, 2), 4 * centred / np.linalg.norm(centred, axis=1).mean()])
    expected = LogisticRegression(fit_intercept=False).fit(features, targets[:, 0]).decision_function(features)
    _, correction = example_fitting._fit_correction(vectors, np.zeros((count, 1)), targets[:, :1])
    assert_allclose(correction(vectors)[:, 0], expected, atol=0.05)


def test_the_choice_of_rows_equals_plain_greedy_search():
    chance = np.random.default_rng(0)
    tables = [dict(zip("abcd", row, strict=True)) for row in chance.dirichlet([0.5] * 4, 60).tolist()]
    rows = [(at, f"w{at} x{at % 7} y{at % 3}", Prediction("a", 1, table)) for at, table in enumerate(tables)]
    pool = sorted(choosing.draw_pool(rows, 0), key=lambda candidate: -candidate.uncertainty)
    similarities = choosing._similarities(pool)
    weights = np.random.default_rng(0).uniform(0.8, 1.2, 60) * [candidate.uncertainty for candidate in pool]
    expected = []
    for _ in range(12):
        expected.append(max(range(60), key=lambda at: weights @ similarities[[*expected, at]].max(axis=0)))
    assert choosing.choose(pool, 12, 0) == [pool[at].position for at in expected]


def test_the_pool_is_bounded_and_ignores_order_and_repeats(monkeypatch):
    monkeypatch.setattr(choosing, "_POOL_ROWS", 10)
    rows = [(at, f"text {at}", Prediction("a", 0.6, {"a": 0.6, "b": 0.4})) for at in range(100)]
    assert len(choosing.draw_pool(rows, 0)) == 10
    assert choosing.draw_pool(rows, 0) == choosing.draw_pool(rows[::-1] * 2, 0) != choosing.draw_pool(rows, 1)


@pytest.mark.parametrize(
    ("count", "gain", "advice"), [(200, 0.03, "to pay: the second"), (200, 0, "pay little"), (50, 0, "are few")]
)
def test_the_advice_follows_the_gain(count, gain, advice):
    checked = Checked(dict.fromkeys(map(str, range(count)), "a"), Validation(50, 0.8, gain), [], [], 0)
    lines = summary_lines(checked, 3)
    assert advice in lines["next"]
    assert lines["accuracy"].startswith("80% (67% to 89%)")
