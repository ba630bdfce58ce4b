import itertools
import threading

import numpy as np
import pytest
from msgspec import structs

from tests import tiny
from tests.conftest import SENTIMENT, TOPICS, read_output, texts, write_corpus
from tests.oracle import scores
from tests.sessions import watch
from toolkit import Labeler, Plan, Task, UsageError
from toolkit.scoring import tier_fitting

ROWS = texts(2000)


@pytest.mark.parametrize(
    ("kind", "task", "min_score"),
    [
        ("mlm", SENTIMENT, None),
        ("mlm", SENTIMENT, 0.7),
        ("mlm", SENTIMENT | {"calibration": "batch"}, None),
        ("nli", {"labels": TOPICS}, None),
        ("nli", {"labels": TOPICS, "multi_label": True}, None),
        ("nli", {"labels": TOPICS, "none_label": "other"}, 0.6),
    ],
)
def test_default_settings_keep_fp32s_answers(request, kind, task, min_score):
    task = Task(model=request.getfixturevalue(kind), **task)
    default, exact = (Labeler.from_task(task, min_score=min_score, exact=exact) for exact in (False, True))
    assert default.fit(ROWS).precision == "int8"
    found, expected = list(default.label(ROWS)), list(exact.label(ROWS))
    assert np.mean([a.label == b.label for a, b in zip(found, expected, strict=True)]) >= 0.995
    assert 0 < np.abs(scores(found) - scores(expected)).mean() <= 0.03


def test_regression_stays_within_a_hundredth_of_the_range(mlm):
    task = Task(model=mlm, range=(0, 5), **SENTIMENT)
    default, exact = ([p.label for p in Labeler.from_task(task, exact=exact).label(ROWS)] for exact in (False, True))
    assert 0 < np.abs(np.subtract(default, exact)).mean() <= 0.05


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_rows_result_depends_on_neither_neighbours_nor_threads(checkpoint, family, precision):
    models = [{"model": checkpoint(family, tiny.NLI), "labels": TOPICS}]
    models += [{"model": checkpoint(family), **SENTIMENT}] * (family != "bart")
    rows = ["Fine, I suppose.", "slow " * 400, *texts(100, longest=8)]
    for task in models:
        plan = Plan([0.0] * len(task["labels"]), precision, 0.01)
        one, three = (Labeler.from_task(Task(**task), threads=threads) for threads in (1, 3))
        together = list(one.label(rows, plan=plan))
        assert list(three.label(rows[::-1], plan=plan)) == together[::-1]
        assert [next(one.label([row], plan=plan)) for row in rows[:12]] == together[:12]


def test_fitting_leaves_no_trace_in_the_answers(nli):
    labeler = Labeler.from_labels(TOPICS, model=nli)
    assert list(labeler.label(ROWS)) == list(labeler.label(ROWS, plan=labeler.fit(ROWS)))


def test_a_small_job_never_loads_the_fast_tier(bundle, monkeypatch):
    batches = watch(monkeypatch)
    assert len(list(Labeler.from_bundle(bundle).label(ROWS[:50]))) == 50
    assert {precision for precision, _ in batches} == {"fp32"}


def test_no_row_is_run_twice_in_a_tier(bundle, monkeypatch):
    batches = watch(monkeypatch)
    rows = ROWS[:400] * 5
    found = list(Labeler.from_bundle(bundle).label(rows))
    assert found == found[:400] * 5
    seen = [(precision, row.tobytes()) for precision, ids in batches for row in ids]
    assert len(seen) == len(set(seen))


def test_only_the_labels_in_contention_are_rerun(nli, monkeypatch):
    batches = watch(monkeypatch)
    labeler = Labeler.from_labels(tiny.COMMON[:20], model=nli)
    batches.clear()
    list(labeler.label(ROWS[:100], plan=Plan([0.0] * 20, "int8", 0.005)))
    assert 0 < sum(len(ids) for precision, ids in batches if precision == "fp32") < 400


def test_scores_that_are_not_finite_go_to_fp32_and_never_give_a_label(bundle, monkeypatch):
    def spoil(precision, ids, logits):
        return logits * np.nan if ids.shape[1] == 40 or (ids.shape[1] == 30 and precision == "int8") else logits

    exact = list(Labeler.from_bundle(bundle, exact=True).label(["good " * 33 + "good", "good " * 23 + "good"]))
    watch(monkeypatch, spoil)
    labeler = Labeler.from_bundle(bundle)
    plan = structs.replace(labeler.fit(["a"]), precision="int8")
    broken, rerun = labeler.label(["good " * 33 + "good", "good " * 23 + "good"], plan=plan)
    assert (broken.label, broken.scores) == (None, None)
    assert "not finite" in broken.error
    assert rerun == exact[1]


def noisy_when_long(precision, ids, logits):
    """Right on the short reference rows, and badly wrong on longer ones."""
    wrong = precision == "int8" and ids.shape[1] > 24
    return logits + np.outer(ids.sum(axis=1) % 7 - 3, [2, -2]) if wrong else logits


def test_a_tier_that_does_not_suit_is_left_out(bundle, monkeypatch):
    watch(monkeypatch, noisy_when_long)
    assert Labeler.from_bundle(bundle).fit(ROWS).reason == "int8 does not suit this model and task"


def test_a_run_that_falls_short_goes_on_stricter_from_the_same_row_however_it_is_split(bundle, tmp_path, monkeypatch):
    watch(monkeypatch, noisy_when_long)
    monkeypatch.setattr(tier_fitting, "_fast_plan", lambda _, __, offsets, cpu: Plan(offsets.tolist(), cpu.fast, 0.01))
    corpus = write_corpus(tmp_path / "in.jsonl", texts(12_000))
    for threads in (1, 3):
        summary = Labeler.from_bundle(bundle, threads=threads).label_file(corpus, tmp_path / f"{threads}.jsonl")
        assert (summary.plan.precision, summary.plan.tightened, summary.tally.rows) == ("fp32", 3, 12_000)
    assert (tmp_path / "1.jsonl").read_bytes() == (tmp_path / "3.jsonl").read_bytes()
    assert [row["id"] for row in read_output(tmp_path / "1.jsonl")] == list(range(12_000))


def test_labelling_is_lazy_and_holds_a_bounded_number_of_rows(bundle):
    taken, before = itertools.count(), threading.active_count()
    endless = (f"row {next(taken)} " + "slow " * (at % 100) for at in itertools.count())
    predictions = Labeler.from_bundle(bundle, threads=2).label(endless)
    assert next(taken) == 0
    for done, _ in enumerate(itertools.islice(predictions, 8000)):
        if done % 1000 == 0:
            assert next(taken) - done < 4000
    predictions.close()
    assert threading.active_count() == before


def test_rows_that_cannot_be_scored_keep_their_place(bundle):
    labeler = Labeler.from_bundle(bundle)
    found = list(labeler.label(["ok", None, {"body": "ok"}, "  ", {"Text": "ok"}, {"text": 5}, "nice \ud83d day"]))
    assert [p.error is None for p in found] == [True, False, False, False, True, True, True]
    assert found[0] == found[4] == next(labeler.label([{"body": "ok"}], text_field="body"))
    assert list(labeler.label([])) == []
    with pytest.raises(UsageError, match="wrap one row in a list"):
        labeler.label("ok")


def test_an_array_is_sampled_like_a_list(bundle):
    labeler = Labeler.from_bundle(bundle)
    assert labeler.fit(np.array(ROWS)) == labeler.fit(ROWS) != labeler.fit(iter(ROWS))


def test_a_plan_belongs_to_its_task_and_gives_way_to_exact(bundle):
    plan, exact = Labeler.from_bundle(bundle).fit(ROWS), Labeler.from_bundle(bundle, exact=True)
    assert list(exact.label(ROWS[:20], plan=plan)) == list(exact.label(ROWS[:20]))
    with pytest.raises(UsageError, match="fitted for another"):
        next(Labeler.from_bundle(bundle, min_score=0.9).label(ROWS, plan=plan))
