"""A quick, seeded run of bench/coverage.py."""

import pytest

from bench.coverage import CASES, measure


@pytest.mark.parametrize("case", ["4 even classes", "No label fits a fifth, and those are skipped"])
def test_the_interval_holds_the_whole_corpus_accuracy(case):
    figures = measure(*CASES[case], replays=150)
    assert figures["covers accuracy"] >= 0.94
    assert figures["mean width"] < 0.45


def test_the_interval_holds_macro_f1_where_classes_have_a_row_or_two():
    assert measure(*CASES["77 even classes"], replays=40)["covers macro_f1"] >= 0.94
