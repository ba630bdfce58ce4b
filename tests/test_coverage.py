"""A quick, seeded run of bench/coverage.py."""

import pytest

from bench.coverage import CASES, measure


@pytest.mark.parametrize("case", ["4 even classes", "No label fits a fifth, and those are skipped"])
def test_the_interval_holds_the_whole_corpus_accuracy(case):
    figures = measure(*CASES[case], replays=150)
    assert figures["covers accuracy"] >= 0.94
    assert figures["mean width"] < 0.45
