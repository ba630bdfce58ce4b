import json
import math
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bench import recall as bench
from tests.conftest import TOPICS, cli, read_output, texts, write_corpus
from tests.predictions import as_cells, row
from toolkit import Labeler, Source, ToolkitError, evaluate, sample
from toolkit.corpus.inputs import numbered
from toolkit.evaluation.score_strata import Allocation
from toolkit.examples.gold import GoldColumn
from toolkit.examples.labelled import read_examples
from toolkit.task.answers import Answers

NONE = "(none of these)"


def scored(score, is_fraud, **fields):
    return row("fraud" if is_fraud else "other", {"fraud": score, "other": round(1 - score, 8)}, **fields)


@pytest.fixture(scope="module")
def corpus():
    """A tenth of 3,000 rows is about the subject."""
    random = np.random.default_rng(0)
    gold = random.random(3000) < 0.1
    return bench.Corpus.of(stats.logistic.cdf(3 * random.normal(3.0 * gold) - 6.7), gold)


@pytest.fixture(scope="module")
def labelled(corpus, tmp_path_factory):
    rows = [scored(score, False, id=at) | {"label": None} for at, score in enumerate(corpus.scores.tolist())]
    return write_corpus(tmp_path_factory.mktemp("recall") / "out.jsonl", rows)


@pytest.fixture
def check(corpus, labelled, tmp_path):
    """Draws a sheet, and fills in its first rows."""

    def draw(size, name="check.jsonl", filled=None, **options):
        rows = read_output(sample(labelled, size, tmp_path / name, **{"for_label": "Fraud"} | options).output)
        for item in rows[:filled]:
            item["label"] = "fraud" if corpus.gold[item["id"]] else NONE
        write_corpus(tmp_path / name, rows)
        return rows

    return draw


@pytest.mark.parametrize(("found", "misses"), [(58, None), (59, 0), (92, 0), (93, 1), (200, 4)])
def test_a_uniform_sample_gets_the_exact_binomial_bound(found, misses):
    rows = [scored((at + 1) / 256, True) for at in range(found)] + [scored(0.001, False)] * 50
    result = evaluate(rows, for_label="fraud")
    if misses is None:
        assert (result.min_score, result.command) == (None, None)
        assert 0 < result.more_rows < 30
        return
    assert stats.binom.cdf(misses, found, 0.05) <= 0.05 < stats.binom.cdf(misses + 1, found, 0.05)
    assert max(misses / 256, 0.001) < result.min_score < (misses + 1) / 256
    assert result.assured.recall_low == pytest.approx(stats.beta.ppf(0.05, found - misses, misses + 1))
    assert (result.assured.recall, result.assured.precision.value) == (pytest.approx(1 - misses / found), 1)


def test_the_commands_agree_with_weights_by_hand_and_with_the_benchmark(corpus, check, tmp_path):
    rows = check(1200)
    outcome = cli(
        "evaluate", tmp_path / "check.jsonl", "--for-label", "fraud", "--json", "--report", tmp_path / "r.html"
    )
    found = json.loads(outcome.stdout)
    strata = np.array([item["sample_stratum"] for item in rows])
    assert np.bincount(strata)[1:].tolist() == bench.by_score(corpus, 0, 1200).design.counts.tolist()
    weights = np.array([item["sample_stratum_rows"] for item in rows]) / np.bincount(strata)[strata]
    places = np.array([item["id"] for item in rows])
    gold, kept = corpus.gold[places], corpus.scores[places] >= found["min_score"]
    assert found["recall"] == pytest.approx(weights @ (gold & kept) / (weights @ gold))
    assert found["precision"] == pytest.approx(weights @ (gold & kept) / (weights @ kept))
    assert found["min_score"] == corpus.analysis(places).assured().min_score
    recall, share = corpus.recall_and_kept(found["min_score"])
    assert min(recall, found["recall_low"]) >= 0.95
    assert share < 0.5
    assert float(shlex.split(found["command"])[-1]) == found["min_score"]
    page = (tmp_path / "r.html").read_text()
    assert all(part in page for part in (found["command"], "The sample", "Recall and rows kept"))
    assert evaluate(as_cells(rows)[::-1], for_label="fraud").min_score == found["min_score"]


def test_following_the_advice_assures_a_threshold(check, labelled, tmp_path):
    first = check(300, filled=200)
    result = evaluate(tmp_path / "check.jsonl", for_label="fraud")
    assert (result.min_score, result.skipped, result.rows) == (None, 0, 200)
    assert f"-n {result.more_rows} --after {tmp_path / 'check.jsonl'}" in str(result)
    second = check(result.more_rows, "more.jsonl", after=tmp_path / "check.jsonl")
    assert len(second) == result.more_rows
    assert not {item["id"] for item in first[:200]} & {item["id"] for item in second}
    both = evaluate(Source([tmp_path / "check.jsonl", tmp_path / "more.jsonl"]), for_label="fraud")
    assert (both.skipped, both.rows) == (0, 200 + len(second))
    assert both.assured.kept < 0.6
    with pytest.raises(ToolkitError, match="is the input"):
        sample(labelled, 5, tmp_path / "check.jsonl", for_label="fraud", after=tmp_path / "check.jsonl", overwrite=True)


@pytest.mark.parametrize("for_label", ["fraud", None])
def test_a_row_in_two_sheets_counts_once(check, tmp_path, for_label):
    rows = check(400, for_label=for_label)
    write_corpus(tmp_path / "copy.jsonl", rows)
    both = evaluate(Source([tmp_path / "check.jsonl", tmp_path / "copy.jsonl"]), for_label="fraud", recall=0.8)
    assert (both.rows, both.left_out.repeated) == (400, 400)
    assert both.assured == evaluate(rows, for_label="fraud", recall=0.8).assured is not None


def test_skipped_deleted_and_unchecked_rows_count_against_the_bound(check):
    rows = check(1200)
    assured = evaluate(rows, for_label="fraud").assured
    lowest = [item for item in rows[:-1] if item["sample_stratum"] == 1]
    for changed in (
        [item | {"label": ""} if item in lowest[:9] else item for item in rows],
        [item for item in rows if item not in lowest[-9:]],
        [{key: item[key] for key in item if key != "sample_order"} for item in rows if item["sample_stratum"] > 1],
    ):
        result = evaluate(changed, for_label="fraud")
        assert assured.kept < 0.6
        assert result.assured is None or result.assured.kept > 0.85
        assert result.notes


def test_an_ordinary_sample_is_bounded_by_its_heaviest_stratum(check):
    rows = check(600, for_label=None)
    result = evaluate(rows, for_label="fraud", recall=0.8)
    heaviest = max(
        item["sample_stratum_rows"] / sum(r["pred_label"] == item["pred_label"] for r in rows) for item in rows
    )
    assert result.curve[0].recall_low < 1 - 2.5 * heaviest / (3000 * result.share.value + 3 * heaviest)
    assert not result.strata


def test_a_model_and_its_labelled_file_give_one_threshold(nli, tmp_path):
    model = Labeler.from_labels(TOPICS, model=nli)
    gold = write_corpus(tmp_path / "in.jsonl", [{"text": text, "label": TOPICS[0]} for text in texts(24)])
    model.label_file(gold)
    direct = evaluate(gold, model, for_label=TOPICS[0], recall=0.5)
    assert (
        direct.assured == evaluate(tmp_path / "in.labeled.jsonl", for_label=TOPICS[0], recall=0.5).assured is not None
    )


def test_lacking_one_label_does_not_teach_that_none_fits():
    rows = [{"text": gold, "label": gold, "sample_for_label": "fraud"} for gold in ("fraud", "spam", NONE)]
    gold = GoldColumn("label", Answers("single-label", ["fraud", "spam"], "other"))
    found = read_examples(numbered(rows, "text"), "the sheet", lambda fields: (fields["text"],), gold)
    assert ([item.answer for item in found.labelled], found.out_of_scope) == (["fraud", "spam"], [])


def test_several_labels_a_row():
    scores = [{"fraud": (at + 1) / 100, "spam": 0.9} for at in range(80)]
    rows = [
        {"label": "fraud; spam" if at >= 20 else "spam", "pred_label": ["spam"], "pred_scores": table}
        for at, table in enumerate(scores)
    ]
    assert 0.2 < evaluate(rows, for_label="fraud").min_score < 0.21


def test_what_cannot_be_right_is_refused(check, labelled, tmp_path):
    rows = check(100)
    check(50, "plain.jsonl", for_label=None)
    unweighted = [{key: item[key] for key in item if "stratum" not in key and "corpus" not in key} for item in rows]
    no_scores = [{key: item[key] for key in ("label", "pred_label", "pred_score")} for item in rows]
    for given_rows, options, message in [
        (rows, {}, "evaluate --for-label fraud"),
        (unweighted, {}, "evaluate --for-label fraud"),
        (unweighted, {"for_label": "fraud"}, "cannot be weighted"),
        (rows, {"for_label": "other"}, "drawn for 'fraud'"),
        (rows, {"for_label": "frau"}, "is no label"),
        (rows, {"for_label": "fraud", "recall": 95}, "below 1"),
        (rows, {"for_label": "fraud", "precision": 0.9}, "does not go with"),
        (rows, {"recall": 0.9}, "Name it with --for-label"),
        (no_scores, {"for_label": "fraud"}, "without --scores 0"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            evaluate(given_rows, **options)
    other = write_corpus(tmp_path / "other.jsonl", [scored(0.5, True)] * 9)
    for file, options, message in [
        (other, {"for_label": "frau"}, "is no label"),
        (other, {"for_label": "fraud", "purpose": "learning"}, "does not go with"),
        (other, {"for_label": "fraud", "after": tmp_path / "check.jsonl"}, "drawn from other scores"),
        (labelled, {"for_label": "fraud", "after": tmp_path / "plain.jsonl"}, "is not one"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            sample(file, 5, tmp_path / "new.jsonl", **options)


@given(
    st.lists(st.tuples(st.integers(1, 900), st.floats(0, 1)), min_size=1, max_size=16),
    st.integers(1, 3000),
    st.integers(0, 900),
)
def test_an_allocation_has_the_size_asked_for(strata, size, label_rows):
    sizes = np.array([rows for rows, _ in strata], float)
    checked = np.array([math.floor(rows * share) for rows, share in strata])
    counts = Allocation(sizes, checked, label_rows, 0.95, len(sizes)).counts(size)
    assert ((checked <= counts) & (counts <= sizes)).all()
    assert counts.sum() == min(checked.sum() + size, sizes.sum())


@pytest.mark.parametrize(("case", "least_given"), [("strong", 0.8), ("5.5% hidden in the lowest 10%", 0)])
def test_the_recall_holds_with_half_the_rows_of_a_uniform_sample(case, least_given, monkeypatch):
    monkeypatch.setattr(bench, "CORPUS_ROWS", 50_000)
    figures = bench.measure(bench.CASES[case](), lambda corpus, seed: bench.in_two_sheets(corpus, seed, 2950), 60)
    assert figures["missed"] <= 0.05
    assert figures["given"] >= least_given


@pytest.mark.parametrize(("for_label", "only"), [("refund", "refund=true"), ("late=0", "late=false")])
def test_a_label_of_one_of_several_tasks_is_spelled_as_for_only(tmp_path, for_label, only):
    def answer(name, score):
        table = {"true": score, "false": round(1 - score, 8)}
        return {f"{name}_label": score > 0.5, f"{name}_score": max(table.values()), f"{name}_scores": table}

    rows = [{"id": at} | answer("refund", at / 100) | answer("late", 1 - at / 100) for at in range(1, 100)]
    drawn = sample(write_corpus(tmp_path / "out.jsonl", rows), 99, for_label=for_label)
    assert f"{drawn.prefix}={drawn.for_label}" == only
    checked = [item | {"label": drawn.for_label if item["id"] > 20 else NONE} for item in read_output(drawn.output)]
    found = evaluate(checked, for_label=for_label)
    assert 0.2 < found.min_score < 0.25
    assert shlex.split(found.command)[3:5] == ["--only", only]
    other_task = {"refund": "late", "late": "refund"}[drawn.prefix]
    with pytest.raises(ToolkitError, match=f"drawn for '{only}'"):
        evaluate(checked, for_label=drawn.for_label, prefix=other_task)
    with pytest.raises(ToolkitError, match=f"evaluate --for-label {only}`"):
        evaluate(checked)
