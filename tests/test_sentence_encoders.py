"""Sentence encoders: their settings, and their vectors against a plain computation in torch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.conftest import texts
from tests.oracle import sentence_vectors
from toolkit import ToolkitError
from toolkit.backends.base import MAIN
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.scoring.embedding import Embedder, cosines, normalise
from toolkit.scoring.pool import embed
from toolkit_export.cache import cached_export
from toolkit_export.sentence import SentenceSettings, read_sentence_settings

POOLING = "1_Pooling/config.json"
PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "about: "}, "default_prompt_name": "query"}}


def write(folder, files):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, SentenceSettings("mean")),
        ({POOLING: {"pooling_mode": "mean"}}, SentenceSettings("mean")),
        ({POOLING: {"pooling_mode": ["cls"]}}, SentenceSettings("first")),
        ({POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, SentenceSettings("first")),
        (PROMPTS, SentenceSettings(prompt="about: ")),
        ({"config_sentence_transformers.json": {"prompts": {"query": "about: "}}}, SentenceSettings()),
    ],
)
def test_settings_of_old_and_new_releases(tmp_path, files, expected):
    assert read_sentence_settings(write(tmp_path, files)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {POOLING: {"pooling_mode": "max"}},
        {POOLING: {"pooling_mode": ["mean", "cls"]}},
        {POOLING: {"pooling_mode_lasttoken": True}},
        {"modules.json": [{"type": "sentence_transformers.models.Dense"}]},
        {POOLING: {"include_prompt": False}, **PROMPTS},
    ],
)
def test_other_ways_to_a_vector_are_refused(tmp_path, files):
    with pytest.raises(ToolkitError, match="Choose"):
        read_sentence_settings(write(tmp_path, files))


def test_the_export_holds_the_settings(checkpoint, tmp_path):
    folder = write(Path(shutil.copytree(checkpoint("bert"), tmp_path / "model")), {POOLING: {"pooling_mode": "cls"}})
    plain = cached_export(str(folder), encoder=True)
    write(folder, {"sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True}, **PROMPTS})
    export = cached_export(str(folder), encoder=True)
    assert (export.manifest.pooling, export.manifest.prompt, export.manifest.max_tokens) == ("first", "about: ", 40)
    assert export.tokenizer.encode("GREAT").ids == plain.tokenizer.encode("great").ids


def test_the_default_prompt_stands_before_each_text(checkpoint, tmp_path):
    folder = write(Path(shutil.copytree(checkpoint("bert"), tmp_path / "model")), PROMPTS)
    prompted, plain = (Engine.open(cached_export(str(model), True), "cpu") for model in (folder, checkpoint("bert")))
    assert embed(prompted, [("sports",)]).tolist() == embed(plain, [("about: sports",)]).tolist()


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("models--intfloat--e5-base-v2/snapshots/f52b", "query: "),
        ("multilingual-e5-large", "query: "),
        ("multilingual-e5-large-instruct", ""),
        ("stage5-base", ""),
    ],
)
def test_e5_gets_the_prompt_that_its_files_do_not_state(tmp_path, name, prompt):
    assert read_sentence_settings(tmp_path / name).prompt == prompt


def vectors_of(folder, rows, precision="fp32", **options):
    export = cached_export(str(folder), encoder=True)
    with OnnxBackend(Engine.open(export, "cpu", threads=1)) as backend:
        if not backend.supports(precision):
            pytest.skip(f"this processor cannot run {precision}")
        return Embedder(export, MAIN, **options).embed(rows, backend, precision)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("family", "pooling"),
    [("bert", "mean"), ("bert", "cls"), ("xlm-roberta", "mean"), ("deberta-v3", "mean"), ("modernbert", "mean")],
)
def test_vectors_match_torch_and_do_not_depend_on_the_batch(checkpoint, tmp_path, family, pooling, precision):
    folder = write(Path(shutil.copytree(checkpoint(family), tmp_path / "model")), {POOLING: {"pooling_mode": pooling}})
    rows = ["ok", *texts(20, longest=12), "slow " * 70]
    found = vectors_of(folder, rows, precision)
    assert_allclose(found, sentence_vectors(folder, rows, pooling), atol=1e-5 if precision == "fp32" else 0.05)
    for subset in ([0], [1], [7, 21], [3, 4, 5]):
        assert vectors_of(folder, [rows[index] for index in subset], precision).tolist() == found[subset].tolist()


def test_a_long_text_is_the_mean_of_its_windows_or_is_truncated(checkpoint):
    folder = checkpoint("bert")
    windows = ["good sports " * 5, "bad politics " * 5, "slow business " * 5]
    rows = ["ok", "".join(windows), "great"]
    mean = normalise(sentence_vectors(folder, windows).mean(axis=0))
    expected = [*sentence_vectors(folder, rows[:1]), mean, *sentence_vectors(folder, rows[2:])]
    assert_allclose(vectors_of(folder, rows, max_tokens=16), expected, atol=1e-5)
    truncated = vectors_of(folder, rows[1:2], max_tokens=12, windows=False)
    assert_allclose(truncated, sentence_vectors(folder, windows[:1]), atol=1e-5)


def test_unreadable_and_shortened_texts_are_marked(checkpoint):
    embedder = Embedder(cached_export(checkpoint("bert"), encoder=True), windows=False, max_tokens=16)
    inputs = embedder.render(["good", "今天", "good 今天", "slow " * 20, ""])
    assert inputs.unreadable.tolist() == [False, True, False, False, False]
    assert inputs.take(np.array([3, 0])).shortened.tolist() == [True, False]


def test_cosines_do_not_depend_on_the_batch():
    vectors = normalise(np.random.default_rng(0).normal(size=(50, 768)))
    together = cosines(vectors, vectors[:7])
    assert_allclose(together, vectors @ vectors[:7].T, atol=1e-6)
    assert [cosines(vector[None], vectors[:7])[0].tolist() for vector in vectors] == together.tolist()
