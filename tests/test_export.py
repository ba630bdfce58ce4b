import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import tiny
from tests.conftest import SENTIMENT, TEXTS, cli, texts
from tests.sessions import watch
from toolkit import Labeler, Plan, Task, ToolkitError, export, storage
from toolkit.backends import devices
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import INT8_PROBE, Export, ParityRow, parity_sequences
from toolkit_export import build, cache
from toolkit_export.cache import cached_export
from toolkit_export.families import layers


@pytest.fixture
def copy(mlm, tmp_path):
    return Path(shutil.copytree(mlm, tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_new_labels_or_wording_need_no_new_export(mlm, copy, monkeypatch):
    first = cached_export(mlm)
    monkeypatch.setattr(cache, "run_exporter", None)
    assert cached_export(str(copy)).folder == first.folder
    assert Labeler.from_labels(["good", "bad"], model=mlm, template="{label}: {text}").labels == ["good", "bad"]


def test_changed_weights_and_a_damaged_cache_are_exported_anew(mlm, tmp_path):
    folder = str(tiny.save(tmp_path, "roberta", change=lambda model: model.lm_head.bias.add_(1)))
    exported = cached_export(folder)
    assert exported.folder != cached_export(mlm).folder
    (exported.folder / "weights-int8.bin").write_bytes(b"")
    assert cached_export(folder).digest == exported.digest


def test_a_large_files_checksum_is_computed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LARGE_FILE", 0)
    monkeypatch.setattr(storage, "_SETTLED", -1)
    (path := tmp_path / "weights").write_bytes(b"abc")
    expected, times = storage.checksums(tmp_path, ["weights"]), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(storage.hashlib, "file_digest", None)
        storage.verify(tmp_path, expected, "")
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"abd")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ToolkitError, match="damaged"):
        storage.verify(tmp_path, expected, "")


@pytest.mark.parametrize("family", ["bert", "albert", "deberta-v3", "modernbert", "gpt2", "qwen2"])
def test_int8_follows_fp32_on_short_and_long_rows(checkpoint, family):
    labeler, rows = Labeler.from_task(Task(model=checkpoint(family), **SENTIMENT)), [*texts(20), *texts(8, 1, 200)]
    rows.append("slow " * 180)
    plans = (Plan([0.0, 0.0], precision) for precision in ("int8", "fp32"))
    fast, exact = (np.array([p.scores["positive"] for p in labeler.label(rows, plan=plan)]) for plan in plans)
    assert 0 < np.abs(fast - exact).max() < 0.25 * np.ptp(exact)


@pytest.mark.parametrize(("family", "classes"), [("bert", None), ("albert", None), ("deberta-unshared", tiny.NLI)])
def test_the_last_layer_at_the_picks_alone_is_exact(checkpoint, family, classes, tmp_path, monkeypatch):
    monkeypatch.setattr(build.int8, "quantise", lambda model, *_: model)
    build.build_export(Path(checkpoint(family, classes)), tmp_path)
    export = Export.open(tmp_path)
    assert any(node.name.startswith("last/") for node in onnx.load(tmp_path / "cpu-int8.onnx", None, False).graph.node)
    assert Engine.open(export, "cpu").graph("int8").error(export.manifest.parity_cases.rows) < 1e-4


def test_debertas_int8_gives_a_row_the_same_bits_in_any_batch(nli):
    engine, chance = Engine.open(cached_export(nli), "cpu", threads=1), np.random.default_rng(0)
    lengths = [1, 1, *[17] * 13, 256]
    rows = parity_sequences([ParityRow(chance.integers(5, 50, own).tolist(), own, 0, []) for own in lengths])
    with OnnxBackend(engine) as workers:
        run = partial(workers.run, precision="int8")
        assert run(rows).tolist() == [run(rows.take(np.array([at])))[0].tolist() for at in range(len(lengths))]
        assert np.abs(run(rows) - workers.run(rows, precision="fp32")).max() < 0.1


@pytest.mark.parametrize("family", ["bert", "deberta-v3"])
def test_fp32_rows_of_all_lengths_share_batches_and_no_rounding(checkpoint, family):
    engine, chance = Engine.open(cached_export(checkpoint(family)), "cpu", threads=2), np.random.default_rng(0)
    lengths = [3, 4, 4, 9, 17, 17, 17, 30, 33, 60]
    rows = parity_sequences([ParityRow(chance.integers(5, 50, own).tolist(), own, 1, []) for own in lengths])
    with OnnxBackend(engine) as workers:
        run, shares = partial(workers.run, words=np.array([7, 8]), precision="fp32"), []
        together = run(rows, on_batch=shares.append)
        assert len(shares) <= 3
        assert together.tolist() == [run(rows.take(np.array([at])))[0].tolist() for at in range(len(lengths))]


def test_one_weight_that_is_not_finite_is_refused(tmp_path):
    def spoil(model):
        model.base_model.embeddings.word_embeddings.weight[-1, 0] = np.nan

    with pytest.raises(ToolkitError, match="not finite"):
        cached_export(str(tiny.save(tmp_path, "deberta-v3", tiny.NLI, change=spoil)))


def test_a_checkpoint_without_a_masked_lm_head_is_refused(copy):
    transformers.AutoModel.from_pretrained(copy).save_pretrained(copy)
    result = cli("label", "-", "--labels", "good,bad", "--model", copy, input="")
    assert result.returncode == 1
    assert "no complete masked-LM head" in result.stderr
    assert "Use a masked language model" in result.stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"_attn_implementation_internal": "someone/kernel"},
        {"attn_implementation": "someone/kernel"},
        {"text_config": [{"_attn_implementation": "someone/kernel"}]},
        {"attn_implementation": {"": "someone/kernel"}},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"trust_remote_code": True},
        {"model_type": "lightglue"},
        {"model_type": "custom"},
    ],
)
def test_a_config_that_could_run_code_is_refused(copy, changes):
    edit(copy / "config.json", **changes)
    with pytest.raises(ToolkitError, match="could make transformers load code|cannot be exported"):
        cached_export(str(copy))


def test_code_that_comes_with_a_model_is_never_run(copy, tmp_path):
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(copy / "config.json", auto_map={"AutoConfig": "own.C", "AutoModelForMaskedLM": "own.M"})
    edit(copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", "own.T"]})
    assert cached_export(str(copy)).manifest.head == "masked-lm"
    assert not (tmp_path / "ran").exists()


def test_torch_weights_are_read_as_tensors_only(mlm, copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights = load_file(copy / "model.safetensors")
    torch.save(weights, tmp_path / "sound.bin")
    torch.save(weights | {"trap": Trap()}, copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(ToolkitError, match="do not load as plain tensors"):
        cached_export(str(copy))
    assert not (tmp_path / "ran").exists()
    shutil.copy(tmp_path / "sound.bin", copy / "pytorch_model.bin")
    assert cached_export(str(copy)).manifest.parity_cases.rows == cached_export(mlm).manifest.parity_cases.rows


def test_a_graph_that_is_right_only_at_the_traced_shape_is_refused(copy, monkeypatch):
    gather = layers.gather_positions
    monkeypatch.setattr(layers, "gather_positions", lambda hidden, at: gather(hidden * (hidden.shape[1] / 12), at))
    edit(copy / "config.json", note="not in the cache")
    with pytest.raises(ToolkitError, match="differs from the torch model"):
        cached_export(str(copy))


def test_a_bundle_stands_alone(copy, tmp_path):
    labeler = Labeler.from_task(Task(model=str(copy), **SENTIMENT))
    moved = export(labeler.task, tmp_path / "a").rename(tmp_path / "b")
    shutil.rmtree(copy)
    assert list(Labeler.from_bundle(moved).label(TEXTS)) == list(labeler.label(TEXTS))


def test_every_file_of_a_bundle_is_checked(bundle, tmp_path):
    own = Path(shutil.copytree(bundle, tmp_path / "bundle"))
    for path in [path for path in own.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ToolkitError, match=f"{path.name} is damaged"):
            Labeler.from_bundle(own)
        path.unlink()
        with pytest.raises(ToolkitError, match=f"{path.name}"):
            Labeler.from_bundle(own)
        path.write_bytes(content)
    edit(own / "bundle.json", format=99)
    with pytest.raises(ToolkitError, match="format 99.*Upgrade"):
        Labeler.from_bundle(own)


def test_export_replaces_only_a_bundle(mlm, bundle, tmp_path):
    task, own = Task(model=mlm, labels=["good", "bad"]), Path(shutil.copytree(bundle, tmp_path / "bundle"))
    assert Labeler.from_bundle(export(task, own)).labels == ["good", "bad"]
    edit(own / "bundle.json", format=99)
    with pytest.raises(ToolkitError, match="format 99"):
        export(task, own)
    export(task, own, overwrite=True)
    (own / "notes.txt").write_text("mine")
    for target in (own, tmp_path):
        with pytest.raises(ToolkitError, match="not part of the bundle|is not a bundle"):
            export(task, target, overwrite=True)
    assert (own / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("fault", [0.05, np.nan])
def test_a_processor_that_computes_fp32_wrongly_is_caught_on_loading(bundle, monkeypatch, fault):
    watch(monkeypatch, lambda precision, ids, logits: logits + fault)
    with pytest.raises(ToolkitError, match="fp32 does not reproduce the model's reference rows"):
        Labeler.from_bundle(bundle)


def test_a_processor_that_computes_int8_wrongly_uses_fp32(bundle, monkeypatch, caplog):
    watch(monkeypatch, lambda precision, ids, logits: logits + 3 * (precision == "int8"))
    assert Labeler.from_bundle(bundle).fit(texts(600)).precision == "fp32"
    assert "int8 does not reproduce" in caplog.text


def test_no_pair_of_int8_weights_can_overflow_16_bits(mlm):
    folder = cached_export(mlm).folder
    tensors = onnx.load(folder / "cpu-int8-vocabulary.onnx").graph.initializer
    matrices = [onnx.numpy_helper.to_array(t).astype(int) for t in tensors if t.data_type == t.INT8 and t.dims]
    assert len(matrices) == 7  # the first layer's, and the vocabulary's
    assert all(2**14 < 255 * np.abs(matrix[::2] + matrix[1::2]).max() < 2**15 for matrix in matrices)
    assert not devices._int8_saturates(folder / INT8_PROBE)


def test_the_kernels_for_x86_without_vnni_give_the_same_answers(bundle, monkeypatch):
    """With VNNI, ONNX Runtime ignores the setting, so this also checks that a probe which overflows turns it on."""
    rows = texts(600)
    usual = list(Labeler.from_bundle(bundle).label(rows))
    settings = {}

    class WithoutVnni(devices.OrtSession):
        def __init__(self, graph, config=None, **options):
            super().__init__(graph, config=config, **options)
            settings[graph.name] = (config or {}).get("session.x64quantprecision")
            if graph.name == INT8_PROBE:
                run = self.run
                self.run = lambda inputs: np.minimum(run(inputs), 2**15 - 1)

    monkeypatch.setattr(devices, "OrtSession", WithoutVnni)
    assert list(Labeler.from_bundle(bundle).label(rows)) == usual
    assert settings["cpu-int8.onnx"] == "1"
