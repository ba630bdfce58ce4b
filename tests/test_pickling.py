import inspect
import pickle
import pydoc
import shutil

import datasets
import pytest
from datasets.fingerprint import Hasher

import toolkit
from tests.conftest import SENTIMENT, TEXTS, TOPICS, texts
from toolkit import Filler, Labeler, Task, ToolkitError, export
from toolkit.backends.engine import Engine


def test_a_labeler_keeps_its_options_and_is_loaded_once(bundle, monkeypatch):
    labeler = Labeler.from_bundle(bundle, threads=1, min_score=0.99)
    pickled = pickle.dumps(labeler)
    assert len(pickled) < 2000
    assert list(pickle.loads(pickled).label(TEXTS)) == list(labeler.label(TEXTS))
    monkeypatch.delattr(Engine, "open")
    assert pickle.loads(pickled).predictor.config == labeler.predictor.config


def test_a_filler(mlm):
    filler = Filler.from_task(Task(model=mlm, template="{text} It was {label}."), top_k=2, threads=1)
    assert list(pickle.loads(pickle.dumps(filler)).fill(TEXTS)) == list(filler.fill(TEXTS))


@pytest.mark.usefixtures("default_stand_ins")
def test_examples_and_a_frozen_head_travel(tmp_path):
    examples = [{"text": text, "label": label} for text, label in zip(texts(6, 1, 5), TOPICS * 2, strict=True)]
    frozen = export(Task(labels=TOPICS), tmp_path / "bundle", examples=examples)
    for labeler in (Labeler.from_labels(TOPICS, examples=examples), Labeler.from_bundle(frozen)):
        restored = pickle.loads(pickle.dumps(labeler))
        assert restored.predictor.identity == labeler.predictor.identity
        assert list(restored.label(TEXTS[:3])) == list(labeler.label(TEXTS[:3]))


def test_a_dataset_maps_with_a_stable_fingerprint(bundle):
    labeler = Labeler.from_bundle(bundle, threads=1)
    before = Hasher.hash(labeler)
    mapped = datasets.Dataset.from_dict({"text": TEXTS}).map(
        lambda batch: {"score": [p.score for p in labeler.label(batch["text"])]}, batched=True
    )
    assert mapped["score"] == [p.score for p in labeler.label(TEXTS)]
    assert before == Hasher.hash(labeler) == Hasher.hash(Labeler.from_bundle(bundle, threads=1))
    assert before != Hasher.hash(Labeler.from_bundle(bundle, threads=1, exact=True))


def test_another_model_or_none_is_refused(bundle, checkpoint, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    pickled = pickle.dumps(Labeler.from_bundle(folder, threads=1))
    export(Task(model=checkpoint("bert"), **SENTIMENT), folder)
    with pytest.raises(ToolkitError, match="has changed since the Labeler was pickled"):
        pickle.loads(pickled)
    shutil.rmtree(folder)
    with pytest.raises(ToolkitError, match="cannot load its models"):
        pickle.loads(pickled)


def test_help_names_and_describes_every_keyword():
    parameters = inspect.signature(Labeler.from_labels).parameters
    assert (parameters["device"].default, parameters["exact"].default) == ("auto", False)
    assert inspect.signature(toolkit.evaluate).parameters["gold"].default == "label"
    assert inspect.signature(toolkit.diagnose).parameters["limit"].default == 200
    assert inspect.signature(toolkit.train_bundle).parameters["seed"].default == 13
    assert inspect.signature(Filler.from_task).parameters["top_k"].default == 5
    for method in (Labeler.from_labels, Labeler.from_bundle, Labeler.label_file, Labeler.label_table, Labeler.bench):
        names = inspect.signature(method).parameters.keys() - {"self"}
        assert [name for name in names if f"{name}: " not in method.__doc__] == []
    assert "**options" not in pydoc.render_doc(Labeler) + pydoc.render_doc(Filler)


def test_a_labeler_follows_its_own_folder(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (Labeler.from_bundle(shutil.copytree(bundle, name)) for name in ("first", "second"))
    pickle.loads(pickle.dumps(first))
    shutil.rmtree("first")
    monkeypatch.chdir("second")
    rows = texts(600, longest=6)
    assert list(pickle.loads(pickle.dumps(second)).label(rows)) == list(second.label(rows))
