"""Each family's graphs and its module in training against transformers, at the lengths where their paths change."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose

from tests import tiny
from tests.lessons import network_of
from tests.reference_gpu import ReferenceGpu
from toolkit.backends import devices
from toolkit.backends.engine import Engine, OnnxBackend, prefix_cache
from toolkit.backends.export import FORMAT, ParityRow, parity_sequences
from toolkit.tokens import Ragged, Sequences
from toolkit_export.cache import cached_export
from toolkit_export.checkpoint import load_checkpoint
from toolkit_export.families.stock import Stock
from toolkit_export.samples import Samples

HARDWARE = pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.skipif(not devices.visible_gpus(), reason="no GPU")])
# A tiny ModernBERT sees 8 tokens to each side. A GPU takes blocks from 10 tokens on, and a CPU from 89.
WITHIN_WINDOW = [9, 9, 3, 1]
ANY_LENGTH = [256, 129, 128, 128, 89, 88, 65, 10, 9, 2]
ODD_MODERNBERT = {"classifier_pooling": "mean", "num_hidden_layers": 3, "local_attention": 10}
ODD_MODERNBERT |= {"max_position_embeddings": 1030}  # A CPU has another operator for over 1,024 tokens.
ODD_MODERNBERT |= dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], True)


@pytest.fixture(params=[False, HARDWARE], ids=["reference", "hardware"])
def gpu(request):
    return devices.gpus_named("cuda:0") if request.param else ReferenceGpu((0,))


@pytest.fixture(params=[(None, {}), (tiny.NLI, ODD_MODERNBERT)], ids=["masked-lm", "averaging classifier"])
def modernbert(request, checkpoint):
    classes, config = request.param
    return checkpoint("modernbert", classes, **config)


def random_rows(folder, lengths):
    """Sequences, some words, and what transformers gives for those one row at a time."""
    samples, chance = Samples(load_checkpoint(Path(folder))), np.random.default_rng(0)
    rows = [ParityRow(chance.integers(5, 50, n).tolist(), n, n // 2 * bool(samples.words), []) for n in lengths]
    with torch.no_grad():
        expected = [samples.with_logits(row).logits for row in rows]
    return parity_sequences(rows), np.array(samples.words) if samples.words else None, expected


@pytest.mark.parametrize("lengths", [WITHIN_WINDOW, ANY_LENGTH], ids=["short", "any"])
def test_modernbert_on_a_gpu(gpu, modernbert, lengths):
    sequences, words, expected = random_rows(modernbert, lengths)
    with OnnxBackend(Engine(cached_export(modernbert), gpu)) as backend:
        assert_allclose(backend.run(sequences, words, precision="fp32"), expected, atol=1e-4)
        assert 1e-6 < np.abs(backend.run(sequences, words, precision="fp16") - expected).max() < 0.02


def test_modernbert_on_a_cpu_gives_a_row_the_same_bits_in_any_batch(modernbert):
    longest = cached_export(modernbert).manifest.max_tokens
    sequences, words, expected = random_rows(modernbert, [longest, *ANY_LENGTH])
    with OnnxBackend(Engine.open(cached_export(modernbert), "cpu", threads=1)) as backend:
        for precision, tolerance in (("fp32", 1e-4), ("int8", 0.05 * np.ptp(expected))):
            together = backend.run(sequences, words, precision=precision)
            assert_allclose(together, expected, atol=tolerance)
            rows = (sequences.take(np.array([at])) for at in range(len(sequences)))
            assert together.tolist() == [backend.run(row, words, precision=precision)[0].tolist() for row in rows]


def test_every_product_of_modernberts_layers_is_quantised(checkpoint):
    graph = onnx.load(cached_export(checkpoint("modernbert")).folder / "cpu-int8.onnx", load_external_data=False).graph
    # The last layer's other four products run at the output positions, in fp32.
    assert [node.op_type for node in graph.node].count("MatMulIntegerToFloat") == 7 + 3


@pytest.mark.parametrize(
    ("family", "classes", "config"),
    [("modernbert", tiny.NLI, ODD_MODERNBERT), ("deberta-v3", tiny.NLI, {}), ("deberta-unshared", None, {})],
)
def test_packed_training_has_the_gradients_of_transformers(checkpoint, family, classes, config):
    folder = checkpoint(family, classes, **config)
    sequences, words, _ = random_rows(folder, [70, 33, 9, 2])
    gradients = []
    for is_stock in (False, True):
        network = network_of(folder)
        network.bf16 = False
        if is_stock:
            network.family = Stock(network.checkpoint)
        network.set_trainable(True, 0)
        network(sequences, words).square().mean().backward()
        gradients.append({name: weight.grad for name, weight in network.model.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("prefix_length", [0, 13])
def test_a_causal_model_packs_rows_with_branches_after_a_prefix(gpu, checkpoint, family, prefix_length):
    export, chance = cached_export(checkpoint(family)), np.random.default_rng(0)
    assert export.manifest.cuda_layout == "packed"
    assert export.manifest.format > FORMAT
    prefix, words = chance.integers(5, 50, prefix_length).tolist(), np.arange(5, 12)
    trunks = [prefix + chance.integers(5, 50, length).tolist() for length in (200, 120, 30, 30, 7, 1)]
    first, second = [20, 21, 22], [30, 31]
    input_ids = Ragged.from_lists([trunk + first + second for trunk in trunks])
    branches = Ragged.from_lists([[0] * len(trunk) + [1, 1, 1, 2, 2] for trunk in trunks]).values
    last_of_each_branch = input_ids.lengths[:, None] - [3, 1]
    sequences = Sequences(input_ids, input_ids.lengths, last_of_each_branch, branches=branches)

    model = load_checkpoint(Path(checkpoint(family))).model
    paths = [trunk + branch for trunk in trunks for branch in (first, second)]
    expected = np.array([model(torch.tensor([path])).logits[0, -1, words].tolist() for path in paths])
    pasts = prefix_cache(export.folder, export.manifest, [tuple(prefix)])
    with OnnxBackend(Engine(export, gpu).with_prefix_cache(pasts)) as backend:
        assert_allclose(backend.run(sequences, words, precision="fp32"), expected, atol=1e-4)
        assert 1e-6 < np.abs(backend.run(sequences, words, precision="fp16") - expected).max() < 0.05
