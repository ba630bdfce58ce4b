"""Fitting the adaptive method's head, on made-up vectors with a made-up teacher."""

import numpy as np
import pytest

from tests.worlds import World
from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import shortlist_weights
from toolkit.scoring.head_fitting import fit_multi_label


def test_clusters_that_follow_the_labels_beat_both_the_names_and_the_teacher():
    world = World([40] * 30)
    head = world.fit()
    alone = max(world.accuracy(world.log_odds), world.accuracy(world.vectors @ world.names.T))
    assert world.accuracy(world.logits(head)) > max(alone + 0.05, 0.95)
    assert head.description == "the clusters of 1,200 rows follow the labels"
    assert head.passes <= 1.2
    assert world.asked <= 6000


@pytest.mark.parametrize(
    "world",
    [
        World([200] * 4, follows_labels=False),
        World([950, 50]),
        World([600, 0, 0]),
        World([500, 200, 60, 20, 0, 0]),
    ],
    ids=["other clusters", "skewed", "one class", "absent labels"],
)
def test_no_corpus_makes_it_worse_than_the_teacher(world):
    assert world.accuracy(world.logits(world.fit())) >= world.accuracy(world.log_odds) - 0.01


def test_it_says_when_entailment_decides():
    assert "do not follow the labels" in World([200] * 4, follows_labels=False).fit().description


@pytest.mark.parametrize("rows", [0, 1, 2, 20])
def test_a_tiny_sample_teaches_nothing(rows):
    world = World([100] * 4)
    assert world.fit(rows) == world.fit(0)
    assert world.asked == 0
    assert world.accuracy(world.logits(world.fit(rows))) >= world.accuracy(world.log_odds)


def test_equal_vectors_give_a_finite_head():
    world = World([100] * 4)
    world.vectors[:] = world.vectors[0]
    assert np.isfinite(world.logits(world.fit(has_none=True))).all()


@pytest.mark.parametrize("labels", [2, 30])
def test_the_start_of_a_sorted_stream_teaches_nothing(labels):
    world = World([800 // labels] * labels)
    assert "follow the labels" in world.fit(400, is_random=False).description
    order = np.argsort(world.classes >= labels // 2, kind="stable")
    world.vectors, world.classes, world.log_odds = world.vectors[order], world.classes[order], world.log_odds[order]
    assert world.fit(400, is_random=False).linear == world.fit(0).linear


def test_a_given_prior_replaces_the_learned_shares():
    world = World([570, 30], follows_labels=False)
    common, rare = world.fit().offsets
    assert common > rare + 0.3
    assert world.fit(learns_shares=False).offsets == [0, 0]


def test_rows_of_no_label_are_found_among_many_labels():
    world = World([30] * 40 + [2] * 100, labels=40)
    logits = world.logits(world.fit(has_none=True))
    has_none = world.classes >= 40
    assert (world.log_odds.max(axis=1) < 0)[has_none].mean() < 0.3  # Entailment alone finds few.
    assert (logits.max(axis=1) < 0)[has_none].mean() > 0.8
    assert ((logits.max(axis=1) > 0) & (logits.argmax(axis=1) == world.classes))[~has_none].mean() > 0.85


@pytest.mark.parametrize("has_none", [False, True])
def test_logits_do_not_jump_where_a_label_joins_a_shortlist(has_none):
    world = World([40] * 12)
    head = world.fit(30, has_none=has_none)
    moved = normalise(world.vectors + 1e-3 * np.random.default_rng(0).normal(size=world.vectors.shape))
    before, after = (shortlist_weights(head.linear(vectors), head.band) > 0 for vectors in (world.vectors, moved))
    assert (before != after).any()
    head_error = np.abs(head.linear(moved) - head.linear(world.vectors)).max()
    assert np.abs(world.logits(head, moved) - world.logits(head)).max() < 20 * head_error


def test_shortlists_of_independent_labels_hold_what_is_entailed():
    world = World([40] * 30, teacher_noise=1.0)
    head = fit_multi_label(world.sample(), world.teacher)
    listed = head.shortlists(head.linear(world.vectors))
    assert listed[world.log_odds > 0].mean() > 0.97
    assert listed.sum(axis=1).mean() < 5
    assert world.asked <= 6000


def test_a_large_class_is_not_cut_up_where_the_teacher_is_right_but_never_sure():
    world = World([700, 100, 50, 30])
    world.log_odds = np.minimum(world.log_odds, 1.5)
    assert "rows follow the labels" not in world.fit().description
