import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.conftest import cli, read_output, write_corpus
from tests.predictions import as_cells, row
from toolkit import ToolkitError, evaluate, sample
from toolkit.evaluation.sampling import draw


def truth(item):
    """The large class is right 9 times in 10, and the others 1 in 2."""
    right = int(item["id"]) % (10 if item["pred_label"] == "a" else 2)
    return item["pred_label"] if right else {"a": "b", "b": "c", "c": "a"}[item["pred_label"]]


@pytest.fixture
def labelled(tmp_path):
    names = ["a"] * 900 + ["b"] * 60 + ["c"] * 40
    rows = [row(None, dict.fromkeys("abc", 0.1) | {name: 0.8}, id=at) for at, name in enumerate(names)]
    rows = [{key: value for key, value in item.items() if key != "label"} for item in rows]
    return write_corpus(tmp_path / "out.jsonl", [*rows, {"pred_label": None, "pred_error": "line 1001: no text"}])


def checked(labelled, size):
    return [item | {"label": truth(item)} for item in read_output(sample(labelled, size).output)]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 300))
def test_every_row_can_be_drawn_and_the_size_is_exact(counts, size):
    draws = draw({str(at): count for at, count in enumerate(counts)}, size, 0)
    assert sum(len(item.ranks) for item in draws) == min(size, sum(counts))
    assert sum(item.stratum.rows for item in draws) == sum(counts)
    assert all(item.ranks and max(item.ranks) < item.stratum.rows for item in draws)


def test_the_file_to_fill_in(labelled, tmp_path):
    result = cli("sample", labelled, "-n", 60)
    assert "Left out 1 rows" in result.stderr
    rows = read_output(output := tmp_path / "out.sample.jsonl")
    assert Counter(item["pred_label"] for item in rows) == {"a": 37, "b": 12, "c": 11}
    assert {item["label"] for item in rows} == {""}
    assert len({item["pred_label"] for item in rows[:15]}) == 3
    assert read_output(sample(labelled, 60, tmp_path / "same.jsonl").output) == rows
    assert read_output(sample(labelled, 60, overwrite=True, seed=1).output) != rows
    for arguments, message in [
        ((labelled,), "already exists"),
        ((labelled, 5, labelled), "is the input"),
        ((output, 5), "from a sample already"),
        ((write_corpus(tmp_path / "bare.jsonl", ["x"]),), "no row with a prediction"),
        (("-", 5, "-"), "needs a file"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            sample(*arguments)


def test_existing_labels_are_kept(tmp_path):
    rows = [{"Label": "mine", "pred_label": 2.5}, {"label": None, "pred_label": 1.5}]
    drawn = sample(write_corpus(tmp_path / "out.jsonl", rows))
    assert (drawn.already_labelled, len(drawn.draws)) == (1, 1)
    assert drawn.output.read_text().lower().count('"label"') == 2


def test_the_interval_is_korn_and_graubards(labelled):
    rows = checked(labelled, 100)
    sizes = {"a": 900, "b": 60, "c": 40}
    hits = {name: [item["label"] == name for item in rows if item["pred_label"] == name] for name in sizes}
    share = sum(sizes[name] / 1000 * np.mean(item) for name, item in hits.items())
    factors = {name: (sizes[name] / 1000) ** 2 / len(item) for name, item in hits.items()}
    within = sum(factors[name] * np.var(item, ddof=1) for name, item in hits.items())
    between = sum(sizes[name] / 1000 * (np.mean(item) - share) ** 2 for name, item in hits.items()) / 1000
    variance = (within + between) * 99 / 100
    size = min(share * (1 - share) / variance, 1 / sum(factors.values()))
    size *= (stats.t.ppf(0.975, 99) / stats.t.ppf(0.975, 97)) ** 2
    right, wrong = size * share, size * (1 - share)
    expected = share, stats.beta.ppf(0.025, right, wrong + 1), stats.beta.ppf(0.975, right + 1, wrong)

    result = evaluate(rows)
    accuracy = result.figures["accuracy"]
    assert (accuracy.value, accuracy.low, accuracy.high) == pytest.approx(expected)
    assert (result.corpus_rows, result.classes["a"].figures["predicted_share"].value) == (1000, pytest.approx(0.9))
    random.Random(0).shuffle(rows)
    assert evaluate(as_cells(rows)).figures["accuracy"].low == pytest.approx(accuracy.low)


def test_checking_every_row_of_a_trial_gives_the_interval_of_a_random_sample(labelled):
    accuracy = evaluate(checked(labelled, 5000)).figures["accuracy"]
    assert accuracy.value == pytest.approx(0.86)
    assert (accuracy.low, accuracy.high) == pytest.approx(stats.binomtest(860, 1000).proportion_ci(), abs=1e-4)


def test_a_partly_filled_file(labelled):
    rows = checked(labelled, 100)
    half = evaluate(rows[:50] + [item | {"label": " "} for item in rows[50:]])
    assert (half.figures, half.left_out.no_gold) == (evaluate(rows[:50]).figures, 50)
    assert half.classes["a"].figures["predicted_share"].value == pytest.approx(0.9)
    small = evaluate([item for item in rows if item["pred_label"] != "a"])
    assert small.figures["accuracy"].high - small.figures["accuracy"].low > 0.9
    assert "90.0% of the corpus" in str(small)


def test_damaged_weights_are_refused(labelled):
    rows = checked(labelled, 20)
    for odd in (row("a", {"a": 1}), rows[0] | {"sample_corpus_rows": 2000}, rows[0] | {"sample_stratum_rows": 7}):
        with pytest.raises(ToolkitError, match="line 21: the file mixes"):
            evaluate([*rows, odd])
    with pytest.raises(ToolkitError, match="'sample_stratum' must hold the whole number"):
        evaluate([rows[0] | {"sample_stratum": ""}])


def test_memory_does_not_grow_with_the_file(tmp_path):
    corpus = write_corpus(
        tmp_path / "out.jsonl", [{"text": "x" * 2000, "pred_label": "ab"[at % 2]} for at in range(5000)]
    )
    tracemalloc.start()
    sample(corpus, 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.stat().st_size / 3


def test_a_small_sample_of_many_classes_says_what_it_cannot_show(tmp_path):
    names = [f"c{number}" for number in range(40)]
    predicted = [*names[1:] * 10, names[0]]
    corpus = [{"text": f"row {at}", "pred_label": name, "pred_score": 0.9} for at, name in enumerate(predicted)]
    drawn = sample(write_corpus(tmp_path / "out.jsonl", corpus), 45, tmp_path / "check.jsonl")
    assert len(str(drawn).splitlines()) == 12
    rows = [row | {"label": "c0"} for row in read_output(drawn.output) if row["pred_label"] != "c0"]
    result = evaluate(rows)
    assert "largely chance" in str(result)
    assert f"A checked row stands for about {391 / len(rows):.0f} of the corpus." in str(result)
    classes = result.tables()[1]
    assert next(line for line in classes.rows if line[0] == "c0")[classes.header.index("predicted share")] == "-"
