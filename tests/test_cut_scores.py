"""Sampling and evaluating files whose scores `--scores` cut short, or that hold several tasks."""

import csv

import numpy as np
import pytest

from tests.conftest import read_output, write_corpus
from tests.predictions import as_cells, noisy, row
from toolkit import ToolkitError, evaluate, sample

NAMES = [f"topic{letter}" for letter in "abcdefgh"]


def cut(rows, most):
    def best(table):
        return dict(sorted(table.items(), key=lambda item: -item[1])[:most])

    return [item | {"pred_scores": best(item["pred_scores"]) or None} for item in rows]


@pytest.mark.parametrize("most", [0, 1, 3, 8])
def test_the_figures_are_those_of_the_whole_tables(most):
    rows = noisy(120, NAMES)
    whole, short = evaluate(rows), evaluate(cut(rows, most))
    assert short.kind == "single-label"
    assert short.confidence.curve == whole.confidence.curve
    for name, figure in whole.figures.items():
        assert vars(short.figures[name]) == pytest.approx(vars(figure))
    if most:
        among = np.mean([item["label"] in item["pred_scores"] for item in cut(rows, most)])
        assert short.figures[f"p_at_{most}"].value == pytest.approx(among)


def test_one_label_in_every_table_is_not_the_only_one():
    rows = cut([row("b", {"a": 0.6, "b": 0.4}), row("a", {"a": 0.7, "b": 0.3})], 1)
    assert evaluate(rows).accuracy == 0.5


@pytest.mark.parametrize("most", [2, 4])
def test_the_none_label_is_found_in_any_place(most):
    tables = [dict(zip("abc", scores, strict=True)) for scores in np.random.default_rng(0).random((60, 3)).tolist()]
    rows = [row("(none of these)", table | {"other": 1 - max(table.values())}) for table in tables]
    assert evaluate(cut(rows, most)).accuracy == evaluate(rows).accuracy > 0


def test_several_labels_need_not_all_be_in_the_table():
    rows = [{"label": ["a", "b"], "pred_label": ["a", "b"], "pred_score": 0.9, "pred_scores": {"a": 0.9}}]
    assert evaluate(rows).accuracy == 1


def test_no_minimum_score_is_suggested_where_it_hid_the_best_label():
    rows = cut([row("a", {"a": 0.9, "b": 0.1}), row("b", {"a": 0.6, "b": 0.4}, pred_label=None)], 0)
    assert evaluate(rows).confidence is None


def test_a_missing_score_counts_as_zero():
    result = evaluate(cut(noisy(400, NAMES), 2), for_label="topich", recall=0.3)
    assert result.min_score <= evaluate(noisy(400, NAMES), for_label="topich", recall=0.3).min_score
    assert "count as scoring 0" in str(result)


def test_learning_takes_the_least_sure_rows_or_says_what_it_needs(tmp_path):
    rows = [row(None, {NAMES[at % 8]: 0.2 if at % 50 < 2 else 0.95}, text=f"text{at}") for at in range(200)]
    chosen = sample(write_corpus(tmp_path / "one.jsonl", rows), 4, purpose="learning")
    assert {item["pred_score"] for item in read_output(chosen.output)} == {0.2}
    with pytest.raises(ToolkitError, match="without --scores 0"):
        sample(write_corpus(tmp_path / "none.jsonl", cut(rows, 0)), 4, purpose="learning")


@pytest.mark.parametrize("table", [{"true": 0.2, "false": 0.8}, {"false": 0.8}, None])
@pytest.mark.parametrize("form", [list, as_cells])
def test_a_yes_or_no_column(table, form):
    asked = {"refund_label": False, "refund_score": 0.8, "refund_scores": table}
    result = evaluate(form([asked | {"label": gold} for gold in (True, "FALSE", 0, "false")]), prefix="refund")
    assert (result.accuracy, list(result.classes)) == (0.75, ["true", "false"])


def test_another_task_is_not_taken_for_the_text(tmp_path):
    mood = {"mood_label": "very glad indeed today", "mood_score": 0.5, "mood_scores": dict.fromkeys("abcd", 0.25)}
    refund = {"refund_label": True, "refund_score": 0.8, "refund_scores": {"true": 0.8, "false": 0.2}}
    labelled = write_corpus(tmp_path / "out.jsonl", [mood | refund | {"refund_request": "my money back"}] * 5)
    with pytest.raises(ToolkitError, match=r"--prefix.*mood.*refund"):
        sample(labelled)
    sample(labelled, 3, tmp_path / "check.csv", prefix="refund", gold="refund_gold", for_label="true")
    header = next(csv.reader((tmp_path / "check.csv").read_text("utf-8-sig").splitlines()))
    assert header[:3] == ["refund_request", "refund_gold", "refund_likely"]
