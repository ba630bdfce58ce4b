"""`discover`: its judgement on made-up vectors, and the command on tiny models."""

import io
import json
import sys
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment
from typer.testing import CliRunner

from tests.conftest import SENTIMENT, TOPICS, texts, write_corpus
from tests.default_models import GERMAN
from tests.worlds import World
from toolkit import Labeler, Prediction, Task, ToolkitError, UsageError, discover
from toolkit.backends.engine import OnnxBackend
from toolkit.cli import app
from toolkit.corpus import scan
from toolkit.corpus.source import Source
from toolkit.discovery import sampling
from toolkit.discovery.clustering import cluster, reduced
from toolkit.discovery.keywords import keywords_of_groups
from toolkit.discovery.label_fit import find_confusions, judge_groups, unmatched_shares
from toolkit.discovery.results import Discovery, Group, group_name
from toolkit.scoring import head_fitting, languages
from toolkit.task.label_files import read_labels

ROWS = texts(60, longest=6)

pytestmark = pytest.mark.usefixtures("default_stand_ins")


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu", "-q"], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def judged(world, group_count):
    groups = cluster(reduced(world.vectors), group_count)
    logits = world.fit().linear(world.vectors)
    fit = judge_groups(groups, world.sample(), logits, world.teacher, np.zeros((len(groups), world.labels)))
    return np.array([np.bincount(world.classes[members]).argmax() for members in groups]), fit


def test_clusters_and_their_number_follow_the_classes():
    world = World([90, 50, 40, 20, 20])
    assert sorted(set(world.classes[members]).pop() for members in cluster(reduced(world.vectors))) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("labels", [3, 4])
def test_just_the_class_without_a_label_fits_none_and_raises_the_alarm(labels):
    world = World([100, 100, 100, 60], labels, teacher_noise=2)
    classes, fit = judged(world, 10)
    assert (fit.fits == (classes < labels)).all()
    assert (fit.nearest == classes)[fit.fits].all()
    assert fit.misfit[~fit.fits].min(initial=np.inf) > fit.misfit[fit.fits].max()
    assert world.fit().unfit_share == pytest.approx(60 / 360 * (labels == 3), abs=0.04)


def test_among_many_labels_a_class_is_found_although_the_teacher_accepts_another_label_for_it():
    world = World([15] * 32, 30, teacher_noise=1)
    world.names = np.array([world.vectors[world.classes == label][0] for label in range(30)])
    world.log_odds[world.classes >= 30] = 1
    classes, fit = judged(world, 38)
    assert fit.misfit[classes >= 30].min() > fit.misfit[classes < 30].max()
    assert set(classes[~fit.fits]) in ({30}, {31}, {30, 31})


def test_scattered_rejected_rows_raise_no_alarm():
    world = World([100, 100, 100], teacher_noise=1)
    world.log_odds[::8] = -5
    assert world.fit().unfit_share < 0.02


def test_soft_matching_agrees_with_the_hungarian_method_where_that_is_clear():
    affinities = np.random.default_rng(0).uniform(0, 0.4, (9, 6)) + np.eye(9, 6)[::-1]
    matched, _ = linear_sum_assignment(-affinities)
    assert_allclose(unmatched_shares(affinities), ~np.isin(range(9), matched), atol=0.05)


def test_confusions_are_the_pairs_with_many_close_calls():
    scores = [(0.5, 0.4, 0.1)] * 3 + [(0.44, 0.46, 0.1)] + [(0.9, 0.1, 0)] * 4 + [(0.4, 0, 0.6)] + [(0, 0, 1)] * 5
    predictions = [Prediction("abc"[np.argmax(row)], max(row), dict(zip("abc", row, strict=True))) for row in scores]
    [confusion] = find_confusions(list(map(str, range(len(scores)))), predictions, list("abc"))
    assert (confusion.labels, confusion.share, confusion.examples[0]) == (("a", "b"), 0.5, "3")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["The credit card is lost", "my Credit Card's fee", "the rain is here", "my rain"], ["credit card", "rain"]),
        (["明天的天气怎么样", "北京天气好吗", "请设置闹钟", "取消我的闹钟"], ["天气", "闹钟"]),
        (["आज मौसम कैसा है", "कल का मौसम", "गाना बजाओ", "नया गाना है"], ["मौसम", "गाना"]),
    ],
)
def test_keywords_set_a_group_apart(rows, expected):
    found = keywords_of_groups(rows, np.ones(4, int), [np.array([0, 1]), np.array([2, 3])])
    assert found == [[keyword] for keyword in expected]


def test_a_label_file_is_read_back_as_it_was_meant(tmp_path):
    labels = {"arts, culture": "", "# one: two": 'a "b"', "name": "description"}
    names = [group_name(["rain", "wind"], set()), group_name(["rain", "wind"], {"rain wind"}), group_name([], set())]
    groups = [Group(name, [], 0.2, [], "name", False) for name in names] + [Group("x", ["x"], 0.4, [], "name", True)]
    (tmp_path / "labels.txt").write_text(Discovery(groups, [], labels, 5, 0, ()).label_file())
    expected = {name: words or name for name, words in labels.items()} | {name: name for name in names}
    assert read_labels(tmp_path / "labels.txt") == expected
    assert len(expected) == 6


def test_the_command_groups_a_corpus_and_writes_labels_that_label_takes(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.jsonl", [{"data": {"body": row}} for row in ROWS])
    options = [corpus, "--text-field", "data.body"]
    found = json.loads(run("discover", *options, "--groups", 3, "--json", "-o", tmp_path / "labels.txt"))
    shares = [group["share"] for group in found["groups"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1) and len(shares) == 3
    assert all(group["keywords"] and set(group["examples"]) <= set(ROWS) for group in found["groups"])
    assert found["groups"] == discover(ROWS[::-1], groups=3).to_dict()["groups"]
    labelled = run("label", *options, "--labels", f"@{tmp_path}/labels.txt", "--limit", 1, "-o", "-")
    assert list(json.loads(labelled)["pred_scores"]) == [group["name"] for group in found["groups"]]
    with pytest.raises(ToolkitError, match="--overwrite"):
        discover(ROWS, output=tmp_path / "labels.txt")


def test_label_points_to_discover_which_shows_the_groups_and_runs_no_row_again(tmp_path, monkeypatch):
    monkeypatch.setattr(head_fitting, "_CLEARLY_REJECTED", np.inf)
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS)
    assert "toolkit discover" in str(Labeler.from_labels(TOPICS, device="cpu").label_file(corpus))
    shown = run("discover", corpus, "--labels", ",".join(TOPICS))
    assert shown.startswith("Groups that no label fits: ") and "[no label; the nearest is " in shown
    monkeypatch.setattr(OnnxBackend, "run", None)
    assert f"{discover(corpus, TOPICS)}\n" == shown


def test_without_unfit_rows_label_does_not_point_to_discover(tmp_path, monkeypatch):
    monkeypatch.setattr(head_fitting, "_CLEARLY_REJECTED", -np.inf)
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS)
    assert "toolkit discover" not in str(Labeler.from_labels(TOPICS, device="cpu").label_file(corpus))


@pytest.mark.parametrize("labels", [None, TOPICS])
@pytest.mark.parametrize(
    ("rows", "shares"),
    [(["good"], [1]), (["good"] * 3 + ["bad", "", None], [0.25, 0.75]), (["good", "GOOD", "Good "], None)],
)
def test_tiny_corpora_repeats_and_empty_texts(rows, shares, labels):
    found = discover(rows, labels)
    assert sum(group.share for group in found.groups) == pytest.approx(1)
    assert shares is None or sorted(group.share for group in found.groups) == shares
    assert found.unusable_rows == sum(not row for row in rows)


def test_texts_stay_text():
    found = discover(["good \x1b[2J\nfilm <b>", "bad\x07 \u202e", "!?"])
    assert not set(str(found)) & set("\x1b\x07\u202e") and "\\x1b[2J film" in str(found)
    assert "&lt;b&gt;" in found._repr_html_()


def test_other_languages_get_the_multilingual_encoder():
    assert discover(GERMAN).models == (languages.MULTILINGUAL_ENCODER,)


def test_tasks_of_other_methods(nli, mlm):
    entailment = discover(ROWS[:9], task=Task(model=nli, labels={"a": "good", "bad": "bad"}))
    assert (entailment.models, entailment.labels) == ((nli, languages.ENGLISH_ENCODER), {"a": "good", "bad": ""})
    assert list(discover(ROWS[:9], task=Task(model=mlm, **SENTIMENT)).labels) == ["negative", "positive"]


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([], {}, ToolkitError, "no text to group"),
        ([{"body": "good"}], {}, ToolkitError, "--text-field"),
        (ROWS, {"limit": 10**6}, UsageError, "from 1 to 10,000"),
        (ROWS, {"output": "-"}, UsageError, "needs a file"),
        (ROWS, {"labels": TOPICS, "task": "task.toml"}, UsageError, "its own labels"),
    ],
)
def test_refusals(rows, options, error, message):
    with pytest.raises(error, match=message):
        discover(rows, **options)


def test_samples_of_sorted_input_are_spread_out_and_bounded(tmp_path, monkeypatch):
    def numbers(corpus):
        return [int(text) for text in sampling.draw_sample(corpus, Task(), None, 100).texts]

    monkeypatch.setattr(sampling, "STREAM_ROWS", 1000)
    monkeypatch.setattr(sampling, "MOST_SPLITS", 4)
    monkeypatch.setattr(scan, "SPLIT_BYTES", 300)
    path = write_corpus(tmp_path / "corpus.jsonl", list(map(str, range(1200))))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(path.read_bytes()))))
    for stream in (map(str, count()), Source("-")):
        drawn = numbers(stream)
        assert len(drawn) == 100 and 900 < max(drawn) < 1000
    drawn = numbers(Source(path))
    assert len(drawn) < 50 and set(np.digitize(drawn, [300, 600, 900])) == {0, 1, 2, 3}
