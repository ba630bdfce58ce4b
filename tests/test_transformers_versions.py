"""A checkpoint scores as in the release of transformers that saved it, with either exporter, or is refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests import oracle, tiny
from toolkit import Labeler, Task, ToolkitError
from toolkit.backends.export import Export
from toolkit_export import cache, versions
from toolkit_export.checkpoint import load_checkpoint

pytestmark = pytest.mark.skipif(versions.INSTALLED_MAJOR < 5, reason="The checkpoints are to be saved by version 5.")

OPTIMUM = Path(sys.prefix, "optimum")  # `make test` installs Optimum and transformers 4 there.
TEXTS = ["ok", "This example is about slow business", " ".join(["It was a good example"] * 12)]
WORDS = ["good", "bad"]
ROPE = {"rope_type": "default", "rope_theta": 1e6}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODERNBERT_ROPE = {"full_attention": ROPE | {"rope_theta": 50.0}, "sliding_attention": ROPE | {"rope_theta": 5.0}}
# For each case: the family, its classes if it is a classifier, and its settings.
CASES = {family: (family, None, {}) for family in [*tiny.FAMILIES, "gpt2"] if family != "bart"}
CASES |= {f"{family}-nli": (family, tiny.NLI, {}) for family in ("albert", "bart", "bert", "deberta-v3", "modernbert")}
CASES |= {family: (family, None, {"rope_parameters": ROPE}) for family in ("mistral", "qwen2", "qwen3")}
CASES["llama"] = ("llama", None, {"rope_parameters": ROPE | LLAMA_3 | {"rope_type": "llama3"}})
CASES["modernbert"] = ("modernbert", None, {"rope_parameters": MODERNBERT_ROPE})
REFUSED = {"layers": ("modernbert", None, {"layer_types": ["sliding_attention", "full_attention"]})}


def edit(path, remove=(), **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if key not in remove}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each case's folder. Its tokenizer is loaded and saved again, as after fine-tuning."""
    folders = {}
    for name, (family, classes, settings) in (CASES | REFUSED).items():
        folder = folders[name] = tiny.save(tmp_path_factory.mktemp(name), family, classes, **settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=["<s>"] * (name == "llama"))
        tokenizer.save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def exported_with_optimum(saved):
    if not OPTIMUM.is_dir():
        pytest.skip(f"{OPTIMUM} is missing.")
    path = os.pathsep.join(filter(None, [str(OPTIMUM), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "tests.with_optimum", *map(str, saved.values())]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=Path(__file__).parents[1], check=True)
    return saved


def expected_scores(name, folder):
    family, classes, _ = CASES[name]
    if classes:
        logits = [[oracle.class_logits(folder, text, f"It was {word}")[0] for word in WORDS] for text in TEXTS]
    elif family in tiny.CAUSAL:
        logits = [[oracle.continuation_score(folder, f"{text} It was", f" {word}") for word in WORDS] for text in TEXTS]
    else:
        logits = [oracle.cloze_logits(folder, f"{text} It was _", [[f" {word}"] for word in WORDS]) for text in TEXTS]
    return oracle.softmax(np.array(logits))


def found_scores(name, folder):
    template = "{text}{sep}It was {label}" if CASES[name][1] else "{text} It was {label}"
    task = Task(model=folder, template=template, labels=WORDS, calibration="none")
    return oracle.scores(Labeler.from_task(task, exact=True).label(TEXTS))


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_saved_by_version_5_scores_as_in_that_library(saved, name):
    folder = str(saved[name])
    assert_allclose(found_scores(name, folder), expected_scores(name, folder), atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_optimum_on_version_4_gives_the_same_scores(exported_with_optimum, monkeypatch, name):
    folder = exported_with_optimum[name]
    with_torch = found_scores(name, str(folder))
    monkeypatch.setattr(cache, "cached_export", lambda _: Export.open(folder / "export"))
    assert_allclose(found_scores(name, str(folder)), with_torch, atol=1e-5)


def test_version_4_refuses_what_it_would_misread(exported_with_optimum):
    refusal = (exported_with_optimum["layers"] / "refusal.txt").read_text()
    assert f"saved by transformers {transformers.__version__}" in refusal
    assert 'pip install "transformers>=5"' in refusal


def test_a_later_major_version_is_refused(mlm, tmp_path):
    folder = shutil.copytree(mlm, tmp_path / "model")
    edit(folder / "config.json", transformers_version="6.0.1")
    with pytest.raises(ToolkitError, match="saved by transformers 6.0.1"):
        load_checkpoint(folder)


def test_relative_positions_that_version_5_dropped_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bert"), tmp_path / "model")
    edit(folder / "config.json", transformers_version="4.57.6", position_embedding_type="relative_key")
    distances = {"bert.encoder.layer.0.attention.self.distance_embedding.weight": torch.ones(511, 16)}
    save_file(load_file(folder / "model.safetensors") | distances, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ToolkitError, match="saved by transformers 4.57.6 with relative positions"):
        load_checkpoint(folder)


def as_version_4(folder, tokenizer_class):
    edit(folder / "config.json", transformers_version="4.57.6")
    edit(folder / "tokenizer_config.json", ("backend", "model_input_names"), tokenizer_class=tokenizer_class)


@pytest.mark.parametrize("tokenizer_class", ["AlbertTokenizer", "PreTrainedTokenizerFast"])
def test_a_tokenizer_saved_by_version_4_keeps_its_token_types(tmp_path, tokenizer_class):
    as_version_4(tiny.save(tmp_path, "albert", tiny.NLI), tokenizer_class)
    loaded = load_checkpoint(tmp_path)
    assert loaded.special_tokens.typed
    loaded.tokenizer.save_pretrained(tmp_path)
    assert load_checkpoint(tmp_path).special_tokens.typed


def test_a_tokenizer_saved_by_version_4_keeps_its_pre_tokenizer(tmp_path):
    tokenizer = tiny.byte_level("$A")
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), backend.pre_tokenizer])
    tokenizer.save_pretrained(tiny.save(tmp_path, "llama"))
    as_version_4(tmp_path, "GPT2Tokenizer")
    assert load_checkpoint(tmp_path).tokenizer.tokenize(" great") == tokenizer.tokenize(" great")


def test_a_tokenizer_that_is_only_python_or_absent_is_refused(tmp_path):
    tiny.save(tmp_path, "roberta")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ToolkitError, match="no tokenizer files"):
        load_checkpoint(tmp_path)
    (tmp_path / "vocab.txt").write_text("a 1\n")
    (tmp_path / "bpe.codes").write_text("t h 1\n")
    transformers.BertweetTokenizer(str(tmp_path / "vocab.txt"), str(tmp_path / "bpe.codes")).save_pretrained(tmp_path)
    with pytest.raises(ToolkitError, match="BertweetTokenizer, exists only as Python code"):
        load_checkpoint(tmp_path)
