"""Small jobs, which take their threshold from the export's error bounds, and what a loaded labeler works out once."""

import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from tests import tiny
from tests.conftest import SENTIMENT, TOPICS, texts, write_corpus
from tests.oracle import scores
from tests.sessions import watch
from toolkit import Labeler, Plan, Task, ToolkitError, export
from toolkit.backends import devices, engine
from toolkit.config import ModelAssets
from toolkit_export import probe
from toolkit_export.cache import cached_export
from toolkit_export.checkpoint import load_checkpoint
from toolkit_export.samples import Samples

ROWS = texts(600, longest=12)
PHRASES = {"template": "{text} It was {label}.", "labels": ["good", "a slow film", "bad order"]}


@cache
def with_bounds(model, encoder=False):
    """A tiny model's export, with the bounds that only a larger one is given."""
    model_export = cached_export(model, encoder)
    load = partial(engine.LoadedGraph, model_export.folder, model_export.manifest, devices.Cpu(1))
    errors = probe.int8_errors(Samples(load_checkpoint(Path(model), encoder)), 10**9, load)
    return replace(model_export, manifest=structs.replace(model_export.manifest, int8_errors=errors))


@pytest.fixture
def assets(mlm, nli, checkpoint):
    def make(kind, **keys):
        model = {"mlm": mlm, "nli": nli, "adaptive": nli, "encoder": checkpoint("bert")}[kind]
        if kind == "adaptive":
            task = Task(model=model, encoder=checkpoint("bert"), **keys)
            return ModelAssets(task, with_bounds(model), encoder=with_bounds(task.encoder, True))
        return ModelAssets(Task(model=model, **keys), with_bounds(model, kind == "encoder"))

    return make


def test_an_export_holds_a_few_deviations_of_int8s_error(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_FEWEST_WEIGHTS", 0)
    task = Task(model=str(tiny.save(tmp_path, "bert", ("negative", "positive"))))
    fast, exact = (scores(list(Labeler.from_task(task, exact=exact).label(ROWS[:200]))) for exact in (False, True))
    errors = np.diff(np.log(fast / exact))
    assert 1.5 < cached_export(task.model).manifest.int8_errors["words"] / np.sqrt(np.mean(errors**2)) < 6


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("mlm", SENTIMENT),
        ("mlm", PHRASES),
        ("nli", {"labels": TOPICS}),
        ("nli", {"labels": TOPICS, "multi_label": True}),
        ("encoder", {"labels": TOPICS}),
        ("adaptive", {"labels": TOPICS}),
        ("adaptive", {"labels": TOPICS, "multi_label": True}),
    ],
)
def test_a_small_call_uses_int8_and_keeps_fp32s_answers(assets, kind, keys):
    default, exact = (Labeler(assets(kind, **keys), exact=exact) for exact in (False, True))
    assert default.fit(ROWS[:1]).precision == "int8"
    found, expected = list(default.label(ROWS[:120])), list(exact.label(ROWS[:120]))
    assert [prediction.label for prediction in found] == [prediction.label for prediction in expected]
    assert 0 < np.abs(scores(found) - scores(expected)).mean() <= 0.03


def test_a_bound_that_is_too_wide_leaves_a_small_job_in_fp32(mlm):
    def precision(bound, **keys):
        own = with_bounds(mlm)
        own = replace(own, manifest=structs.replace(own.manifest, int8_errors={"words": bound}))
        return Labeler(ModelAssets(Task(model=mlm, **SENTIMENT, **keys), own)).fit(ROWS[:5]).precision

    assert [precision(0.1), precision(2.0)] == ["int8", "fp32"]
    assert [precision(0.01, range=(0, 5)), precision(0.1, range=(0, 5))] == ["int8", "fp32"]


@pytest.mark.parametrize(("kind", "keys"), [("mlm", SENTIMENT), ("adaptive", {"labels": TOPICS})])
def test_no_call_changes_a_later_ones_answers(assets, kind, keys, tmp_path):
    used, fresh = Labeler(assets(kind, **keys)), Labeler(assets(kind, **keys))
    list(used.label(ROWS[:1]))
    list(used.label([f"sports {text}" for text in ROWS[:40]]))
    corpus = write_corpus(tmp_path / "in.jsonl", ROWS[:100])
    for name, labeler in (("used", used), ("fresh", fresh)):
        labeler.label_file(corpus, tmp_path / f"{name}.jsonl")
    assert (tmp_path / "used.jsonl").read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    assert list(used.label(ROWS[:3])) == list(Labeler(assets(kind, **keys)).label(ROWS[:3]))


def test_a_later_call_runs_only_its_own_rows(assets, monkeypatch):
    batches = watch(monkeypatch)
    labeler = Labeler(assets("mlm", **SENTIMENT))
    list(labeler.label(ROWS[:3]))
    batches.clear()
    list(labeler.label(ROWS[3:8]))
    fast, exact = ({row.tobytes() for own, ids in batches if own == name for row in ids} for name in ("int8", "fp32"))
    assert len(fast) == 5
    assert exact < fast
    assert labeler.fit(ROWS).threshold != labeler.fit(ROWS[:3]).threshold


def test_a_graph_is_checked_once_on_each_kind_of_processor(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(engine, "_NOTED_FROM_WEIGHTS", 0)
    Labeler.from_bundle(bundle)
    watch(monkeypatch, lambda precision, ids, logits: logits + 1)
    Labeler.from_bundle(bundle)
    monkeypatch.setattr(devices, "cpu_identity", lambda: ["another processor"])
    for _ in range(2):
        with pytest.raises(ToolkitError, match="does not reproduce"):
            Labeler.from_bundle(bundle)


def test_fp32_is_loaded_and_checked_only_if_a_row_needs_it(assets, monkeypatch):
    watch(monkeypatch, lambda precision, ids, logits: logits + (precision == "fp32"))
    labeler = Labeler(assets("mlm", **SENTIMENT, calibration="none"))
    plan = labeler.fit(ROWS[:3])
    assert len(list(labeler.label(ROWS[:3], plan=structs.replace(plan, threshold=0.0, audit_share=0.0)))) == 3
    with pytest.raises(ToolkitError, match="fp32 does not reproduce"):
        list(labeler.label(ROWS[:3], plan=structs.replace(plan, threshold=100.0)))


@pytest.mark.parametrize("kind", ["mlm", "adaptive"])
def test_a_bundle_holds_the_calibration_or_vectors_of_its_own_labels(kind, assets, tmp_path, monkeypatch):
    task, other = (assets(kind, labels=labels).task for labels in (["good", "bad"], ["bad", "good"]))
    stored = ModelAssets.from_bundle(export(task, tmp_path / "bundle"))
    assert Labeler(stored._replace(task=other)).fit([]) == Labeler.from_task(other).fit([])
    expected = Labeler.from_task(task).fit([])
    batches = watch(monkeypatch)
    labeler = Labeler(stored)
    batches.clear()
    assert labeler.fit([]) == expected
    assert not batches


def test_a_commands_few_short_rows_do_not_load_int8(assets):
    labeler = Labeler(assets("mlm", **SENTIMENT)._replace(is_for_one_job=True))
    assert labeler.fit(ROWS[:10]).reason == "too few rows to repay loading int8"
    assert labeler.fit(ROWS[:30]).precision == labeler.fit([row * 40 for row in ROWS[:10]]).precision == "int8"


def test_a_loaded_labeler_never_reads_the_model_that_replaced_its_own(assets, checkpoint, tmp_path):
    own = assets("mlm", **SENTIMENT, calibration="none")
    folder = shutil.copytree(own.export.folder, tmp_path / "model")
    labeler = Labeler(own._replace(export=replace(own.export, folder=folder)))
    plan = Plan([0.0, 0.0], "int8", audit_share=0.0)
    first = list(labeler.label(ROWS[:1], plan=plan))
    shutil.rmtree(folder)
    shutil.copytree(cached_export(checkpoint("bert")).folder, folder)
    assert list(labeler.label(ROWS[:1], plan=plan)) == first
    with pytest.raises(ToolkitError, match="replaced while it was in use"):
        list(labeler.label(ROWS[:1], plan=plan.exact("")))
