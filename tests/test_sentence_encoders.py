"""A sentence encoder is exported with the pooling, prompt and length limit that sentence-transformers gives it."""

import json
import shutil
from pathlib import Path

import pytest

from toolkit import ToolkitError
from toolkit.backends.engine import Engine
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
