"""Heads for thousands of labels, whose nearest an HNSW index finds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import LinearMap, highest
from toolkit.scoring.label_search import LabelSearch
from toolkit.scoring.scorer import log_sum_exp

CHANCE = np.random.default_rng(0)
LINEAR = LinearMap.of(CHANCE.normal(size=(2000, 16)) * CHANCE.uniform(1, 2, size=(2000, 1)), np.zeros(2000))
VECTORS = normalise(CHANCE.normal(size=(40, 16)))


def test_the_best_labels_keep_their_logits_and_about_their_scores():
    found, expected = LabelSearch(*LINEAR.scaled_weights)(VECTORS), VECTORS @ LINEAR.matrix.T
    best = highest(expected, 10)
    assert (highest(found, 10) == best).all()
    assert_allclose(found[best], expected[best], atol=1e-4)
    assert_allclose(softmax(found, axis=1)[best], softmax(expected, axis=1)[best], rtol=0.15)


def test_a_rows_logits_depend_neither_on_the_worker_nor_on_the_batch():
    together = LabelSearch(*LINEAR.scaled_weights)(np.concatenate([VECTORS, np.full((1, 16), np.nan)]))
    other = LabelSearch(*LINEAR.scaled_weights)
    assert (np.concatenate([other(vector[None]) for vector in VECTORS]) == together[:-1]).all()
    assert np.isnan(together[-1]).all()


@pytest.mark.parametrize("count", [1, 3, 9])
def test_highest_gives_ties_to_the_earlier_label(count):
    logits = np.random.default_rng(count).integers(3, size=(50, 6))
    ranks = np.argsort(np.argsort(-logits, kind="stable"))
    assert (highest(logits, count) == (ranks < count)).all()


def test_log_sum_exp_of_many_terms():
    values = 300 * np.random.default_rng(0).normal(size=(5, 1000))
    values[0], values[1, 0], values[2, 0] = -np.inf, np.inf, np.nan
    assert_allclose(log_sum_exp(values.T, axis=0), logsumexp(values, axis=1))
