"""The CUDA graphs that ship, checked without a GPU; and on one, where there is one."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import _pybind_state as native

from tests import tiny
from tests.conftest import SENTIMENT, TOPICS, texts, write_corpus
from tests.oracle import scores, sentence_vectors
from tests.reference_gpu import ReferenceGpu, ReferenceSession
from toolkit import Demonstrations, Filler, Labeler, Plan, Task
from toolkit.backends import devices
from toolkit.backends.base import MAIN
from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.scoring.embedding import Embedder
from toolkit_export.cache import cached_export

MODELS = [(family, tiny.NLI) for family in tiny.FAMILIES] + [
    (family, None) for family in tiny.FAMILIES if family != "bart"
]
RAGGED = ["ok", "slow " * 400, *texts(10, longest=60)]
HARDWARE = pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.skipif(not devices.visible_gpus(), reason="no GPU")])
each_model = pytest.mark.parametrize(("family", "classes"), MODELS)


@pytest.fixture(params=[False, HARDWARE], ids=["reference", "hardware"])
def gpu(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(devices, "gpus_named", lambda name: ReferenceGpu((0,)))


def task_for(folder, classes):
    return Task(model=folder, labels=TOPICS) if classes else Task(model=folder, calibration="none", **SENTIMENT)


@each_model
def test_both_cuda_graphs_match_the_cpu_on_ragged_batches(gpu, checkpoint, family, classes):
    task = task_for(checkpoint(family, classes), classes)
    expected = scores(Labeler.from_task(task, device="cpu", exact=True).label(RAGGED))
    labeler, offsets = Labeler.from_task(task, device="cuda"), [0.0] * len(task.labels)
    assert_allclose(scores(labeler.label(RAGGED, plan=Plan(offsets))), expected, atol=1e-4)
    halved = scores(labeler.label(RAGGED, plan=Plan(offsets, "fp16")))
    assert 1e-6 < np.abs(halved - expected).max() < 0.02


@pytest.mark.parametrize(
    ("family", "layout"),
    [("bert", "packed"), ("xlm-roberta", "packed"), ("deberta-v3", "padded"), ("modernbert", "packed")],
)
def test_a_sentence_encoder_pools_ragged_batches(gpu, checkpoint, family, layout):
    export, rows = cached_export(checkpoint(family), encoder=True), ["ok", "slow " * 80, *texts(10, longest=30)]
    assert export.manifest.cuda_layout == layout
    with OnnxBackend(Engine.open(export, "cuda")) as backend:
        exact, halved = (Embedder(export, MAIN).embed(rows, backend, precision) for precision in ("fp32", "fp16"))
    expected = sentence_vectors(checkpoint(family), rows)
    assert_allclose(exact, expected, atol=1e-5)
    assert 1e-6 < np.abs(halved - expected).max() < 0.005


def test_fp16_is_a_tier_under_the_same_promise(gpu, mlm):
    rows, task = texts(1500, longest=8), Task(model=mlm, **SENTIMENT)
    labeler, exact = Labeler.from_task(task, device="cuda"), Labeler.from_task(task, device="cpu", exact=True)
    plan = labeler.fit(rows)
    assert plan.precision == "fp16"
    assert (
        np.mean([a.label == b.label for a, b in zip(labeler.label(rows, plan=plan), exact.label(rows), strict=True)])
        >= 0.995
    )


def test_a_model_that_overflows_fp16_is_found_at_export_and_runs_in_fp32(gpu, tmp_path, caplog):
    def inflate(model):
        model.bert.encoder.layer[0].intermediate.dense.weight.mul_(1e5)

    task = Task(model=str(tiny.save(tmp_path, "bert", change=inflate)), **SENTIMENT)
    assert not cached_export(task.model).has("cuda", "fp16")
    assert Labeler.from_task(task, device="cuda").fit(texts(300)).precision == "fp32"
    assert "do not fit in fp16" in caplog.text


def test_a_row_that_overflows_fp16_is_rerun_in_fp32(gpu, tmp_path):
    """The word `politics`, which the built-in text lacks, alone excites one huge weight."""

    def booby_trap(model):
        embeddings = model.bert.embeddings
        for table in (embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings):
            table.weight[:, 0] = 0
        embeddings.word_embeddings.weight[tiny.wordpiece().vocab["politics"], 0] = 100
        model.bert.encoder.layer[0].attention.self.value.weight[0, 0] = 20_000

    task = Task(model=str(tiny.save(tmp_path, "bert", change=booby_trap)), calibration="none", **SENTIMENT)
    labeler = Labeler.from_task(task, device="cuda")
    rows = ["politics", "good politics"]
    assert list(labeler.label(rows, plan=Plan([0, 0], "fp16"))) == list(labeler.label(rows, plan=Plan([0, 0])))


@each_model
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nodes_fit_onnx_runtimes_schemas(checkpoint, family, classes, precision):
    exported = cached_export(checkpoint(family, classes))
    path = exported.folder / f"cuda-{precision}.onnx"
    schemas = {schema.name: schema for schema in native.get_all_operator_schema() if schema.domain == "com.microsoft"}
    for node in onnx.load(path).graph.node:
        if node.domain:
            schema, given = schemas[node.op_type], {attribute.name for attribute in node.attribute}
            assert schema.min_input <= len(node.input) <= schema.max_input
            assert (
                {name for name, spec in schema.attributes.items() if spec.required} <= given <= set(schema.attributes)
            )
    # Loading checks every node's types and shapes against its schema, and only then looks for kernels.
    if exported.manifest.cuda_layout == "packed":
        with pytest.raises(native.NotImplemented, match="PackedMultiHeadAttention"):
            ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    else:
        ort.InferenceSession(path, providers=["CPUExecutionProvider"])


@each_model
def test_the_heavy_steps_run_in_fp16_and_only_ids_go_in(checkpoint, family, classes):
    exported = cached_export(checkpoint(family, classes))
    model = ReferenceSession(exported.folder / "cuda-fp16.onnx").model
    assert {item.type.tensor_type.elem_type for item in model.graph.input} == {onnx.TensorProto.INT32}
    assert [item.name for item in model.graph.output] == ["logits"]
    rebuilt = family not in ("bart", "deberta-v2")
    assert exported.manifest.cuda_layout == ("packed" if rebuilt and "deberta" not in family else "padded")
    halved = [node.op_type for node in model.graph.node if node.output[0].endswith("/fp16")]
    assert halved.count("MatMul") >= 8
    if rebuilt and family != "modernbert":  # Its residual stream stays in fp32.
        assert halved.count("SkipLayerNormalization") == 2
        attended = [n.output[0] for n in model.graph.node if n.op_type == "Identity" and "/Attention" in n.output[0]]
        assert [name.endswith("/fp16") for name in attended] == [True, True]
        constants = {tensor.name for tensor in model.graph.initializer}
        casts = [n for n in model.graph.node if n.op_type == "Cast" and n.input[0] not in constants | {"mask"}]
        assert len([n for n in casts if n.attribute[0].i in (1, 10)]) <= 8


@pytest.mark.parametrize("gpu", [HARDWARE], indirect=True)
def test_a_real_session_is_on_cuda_without_tf32(gpu, mlm):
    session = Engine.open(cached_export(mlm), "cuda:0").graph("fp32").sessions[0]._session
    assert session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "0"


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v3", "gpt2", "llama", "qwen3"])
def test_phrases_with_retrieved_demonstrations(gpu, checkpoint, tmp_path, family):
    labels = ["good sports", "bad okay"]
    pool = write_corpus(
        tmp_path / "pool.jsonl", [{"text": t, "label": labels[n % 2]} for n, t in enumerate(texts(6, 1, 5))]
    )
    shown = Demonstrations(str(pool), "nearest", encoder=checkpoint("bert"))
    instruction = "Say what it is about." if family in tiny.CAUSAL else None
    task = Task(model=checkpoint(family), labels=labels, instruction=instruction, demonstrations=shown)
    cpu, cuda = (Labeler.from_task(task, device=device) for device in ("cpu", "cuda"))
    expected, plan = scores(cpu.label(RAGGED)), cuda.fit(RAGGED)
    assert_allclose(scores(cuda.label(RAGGED, plan=plan)), expected, atol=1e-3)
    assert 1e-6 < np.abs(scores(cuda.label(RAGGED, plan=Plan(plan.offsets, "fp16", 0.02))) - expected).max() < 0.03


def test_fill(gpu, checkpoint):
    task = Task(model=checkpoint("bert"), template="{text} It was {label}.")
    cpu, cuda = (Filler.from_task(task, device=device, max_length=2).fill(RAGGED) for device in ("cpu", "cuda"))
    for found, expected in zip(cuda, cpu, strict=True):
        assert found.scores == pytest.approx(expected.scores, abs=1e-5)
