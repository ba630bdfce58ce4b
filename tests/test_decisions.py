import numpy as np
import pytest

from toolkit.scoring.decisions import MultiLabel, SingleLabel, SingleLabelOrNone
from toolkit.scoring.tier_fitting import fit_threshold
from toolkit.scoring.tiers import Audit

NAMES = ["a", "b", "c"]
DECISIONS = [
    kind(names, cut)
    for kind, names in (
        (SingleLabel, NAMES),
        (SingleLabelOrNone, [*NAMES, "none"]),
        (MultiLabel, NAMES),
        (MultiLabel, [*NAMES, "none"]),
    )
    for cut in (None, 0.3, 0.9, 1.0)
]


@pytest.mark.parametrize("decision", DECISIONS, ids=lambda d: f"{type(d).__name__}-{len(d.names)}-{d.cut:.1f}")
def test_an_answer_changes_only_across_a_boundary(decision):
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (5000, 3))
    moved = logits + chance.normal(0, 0.3, logits.shape)
    assert (decision.margins(logits, logits) >= 0).all()
    crossed = (decision.margins(moved, logits) < 0).any(axis=1)
    assert crossed[decision.difference(logits, moved) > 0].all()
    assert crossed.mean() < 0.35


def test_answers():
    logits = np.array([[3.0, 0.5, -1], [-1, -3, -2], [-4, -5, -4]])

    def labels(decision):
        return [prediction.label for prediction in decision.predictions(logits)]

    assert labels(SingleLabel(NAMES, 0.9)) == ["a", None, None]
    assert labels(SingleLabelOrNone([*NAMES, "none"])) == ["a", "none", "none"]
    assert labels(SingleLabelOrNone([*NAMES, "none"], 0.9)) == ["a", None, "none"]
    assert labels(MultiLabel(NAMES)) == [["a", "b"], [], []]
    assert labels(MultiLabel(NAMES, 0.2)) == [["a", "b", "c"], ["a"], None]
    assert labels(MultiLabel([*NAMES, "none"])) == [["a", "b"], ["none"], ["none"]]
    assert labels(MultiLabel([*NAMES, "none"], 0.9)) == [["a"], None, ["none"]]


@pytest.mark.parametrize("noise", ["normal", "laplace"])
@pytest.mark.parametrize("scale", [0.02, 0.2])
def test_thresholds_fitted_on_small_samples_keep_the_promise(noise, scale):
    chance = np.random.default_rng(0)
    margins, errors = np.abs(chance.normal(0, 1.5, 200_000)), getattr(chance, noise)(0, scale, 200_000)
    flips = []
    for start in range(0, 100 * 512, 512):
        threshold, _ = fit_threshold(margins[start : start + 512, None], np.abs(errors[start:]).take, 0.001)
        flips.append(((margins >= threshold) & (errors > margins)).mean())
    assert max(flips) < 0.005
    assert 0.0001 < np.mean(flips) < 0.0015


def test_an_audit_falls_short_only_when_that_is_clear():
    assert not Audit(20, 1).falls_short(0.005)
    assert not Audit(10_000, 55).falls_short(0.005)
    assert Audit(100, 6).falls_short(0.005)
    assert Audit(10_000, 90).falls_short(0.005)
