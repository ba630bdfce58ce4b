"""What ONNX Runtime's real CUDA provider does with our graphs and options, on stand-in cards that compute nothing."""

import math

import pytest

from tests import dry_cuda, dry_runs, tiny
from toolkit_export.cache import cached_export

pytestmark = pytest.mark.skipif(not dry_cuda.AVAILABLE, reason="needs onnxruntime-gpu, gcc and CUDA's headers")

SUPPORTED = ["T4", "A100", "L4", "H100", "RTX 5090"]
REAL_HEADS = {"hidden_size": 128, "max_position_embeddings": 512}  # Kernels are chosen by head size, here 64.
VIEWS = {"Reshape", "Shape", "Squeeze", "Unsqueeze", "Flatten"}  # These launch no kernel.


@pytest.fixture(scope="module")
def dry(tmp_path_factory):
    return dry_cuda.DryCuda(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="module")
def bert(checkpoint):
    return cached_export(checkpoint("bert", **REAL_HEADS)).folder


@pytest.fixture(scope="module")
def deberta(checkpoint):
    return cached_export(checkpoint("deberta-v3", tiny.NLI, pooler_hidden_size=128, **REAL_HEADS)).folder


def test_the_provider_takes_every_node_but_shape_arithmetic(dry, checkpoint):
    families = [family for family in tiny.FAMILIES if family != "deberta-v2"]  # Its convolution needs a working cuDNN.
    models = [checkpoint(family, tiny.NLI) for family in families]
    models += [checkpoint(family) for family in [*families, *tiny.CAUSAL] if family != "bart"]
    exports = [*map(cached_export, models)]
    exports += [cached_export(checkpoint(family), encoder=True) for family in ("bert", "modernbert")]
    paths = [path for export in exports for path in export.folder.glob("cuda-*.onnx")]
    profiles = dry.call(dry_runs.profiles, paths)
    assert len(profiles) == len(paths) > len(exports)
    for path, profile in profiles.items():
        assert profile["shape"][0] == 4
        for node in profile["nodes"]:
            assert not node["operator"].startswith("Memcpy"), path
            assert node["on_gpu"] or (node["type"] in ("int64", "bool") and math.prod(node["shape"]) <= 5), (path, node)


def test_attention_with_a_bias_never_goes_to_cudnn(dry, deberta):
    by_default = dry.call(dry_runs.attention_kernels, deberta, ["H100", "RTX 5090"], 64, True)
    assert list(by_default.values()) == [["CUDNN_FLASH_ATTENTION"]] * 2
    kernels = dry.call(dry_runs.attention_kernels, deberta, SUPPORTED, 64)
    assert kernels == {card: ["EFFICIENT_ATTENTION"] for card in SUPPORTED}


@pytest.mark.parametrize(("length", "on_a_t4"), [(64, "TRT_FUSED_ATTENTION"), (512, "TRT_FLASH_ATTENTION")])
def test_packed_attention_is_fused_on_every_card(dry, bert, length, on_a_t4):
    kernels = dry.call(dry_runs.attention_kernels, bert, SUPPORTED, length)
    assert kernels == {card: ["FLASH_ATTENTION"] for card in SUPPORTED} | {"T4": [on_a_t4]}


def test_local_attention_takes_the_flash_kernel_until_a_row_outreaches_its_window(dry, checkpoint):
    folder = cached_export(checkpoint("modernbert", local_attention=128, **REAL_HEADS)).folder
    assert dry.call(dry_runs.attention_kernels, folder, ["H100"], 65) == {"H100": ["FLASH_ATTENTION"]}
    kernels = dry.call(dry_runs.attention_kernels, folder, SUPPORTED, 500)
    global_kernels = dict.fromkeys(SUPPORTED, "FLASH_ATTENTION") | {"T4": "TRT_FLASH_ATTENTION"}
    assert kernels == {card: ["EFFICIENT_ATTENTION", kernel] for card, kernel in global_kernels.items()}


def test_causal_attention_is_fused_on_every_card(dry, checkpoint):
    folder = cached_export(checkpoint("qwen3")).folder
    kernels = dry.call(dry_runs.attention_kernels, folder, SUPPORTED, 37)
    assert kernels == {card: ["EFFICIENT_ATTENTION"] for card in SUPPORTED}


def test_one_long_row_among_short_ones_takes_little_more_memory_on_a_t4(dry, bert):
    mixed = dry.call(dry_runs.peak_bytes, bert, "T4", [512] + [20] * 1600)
    short = dry.call(dry_runs.peak_bytes, bert, "T4", [20] * 1626)
    assert mixed < 1.5 * short


def test_pooling_does_not_pad_a_whole_batch_to_its_one_long_row(dry, checkpoint):
    encoder = cached_export(checkpoint("bert", **REAL_HEADS), encoder=True).folder
    lengths = [512] + [20] * 1600
    padded_bytes = len(lengths) * max(lengths) * REAL_HEADS["hidden_size"] * 4
    assert dry.call(dry_runs.peak_bytes, encoder, "H100", lengths) < padded_bytes / 2


def test_the_tiers_share_memory_that_holds_only_one_tiers_batch(dry, deberta):
    without_shrinking = dry.call(dry_runs.alternating_tiers, deberta, 512, 1, False)
    assert min(without_shrinking["tokens"]) <= 8192
    assert dry.call(dry_runs.alternating_tiers, deberta, 512, 1)["tokens"] == [32_768] * 6


def test_ample_memory_is_not_freed_between_batches(dry, deberta):
    assert dry.call(dry_runs.alternating_tiers, deberta, 512, 4) == {"tokens": [32_768] * 6, "frees": 0}


def test_relative_scores_take_aligned_products_and_seven_launches_a_layer(dry, deberta):
    [profile] = dry.call(dry_runs.profiles, [deberta / "cuda-fp16.onnx"]).values()
    launched = [node for node in profile["nodes"] if node["on_gpu"] and node["operator"] not in VIEWS]
    first, second = (at for at, node in enumerate(launched) if node["operator"] == "MultiHeadAttention")
    # Between two attention nodes, all but the relative scores are [rows, tokens, width] or [rows, width].
    relative = [node for node in launched[first + 1 : second] if node["shape"][:-1] not in ([4, 24], [4])]
    operators = sorted(node["operator"] for node in relative)
    assert operators == ["Add", "FusedMatMul", "FusedMatMul", "Gather", "Gather", "Transpose", "Where"]
    assert all(node["type"] == "float16" and node["shape"][-1] % 8 == 0 for node in relative)


def test_the_cost_of_fp32_follows_the_card(dry):
    costs = dry.call(dry_runs.exact_costs)
    assert [costs[card] for card in SUPPORTED] == [5, 15, 4, 15, 4]


def test_a_card_that_the_wheel_has_no_code_for_is_named(dry, bert):
    messages = dry.call(dry_runs.refusals, bert, ["V100", "B200", "T4"])
    assert "(V100) has compute capability 7.0" in messages["V100"]
    assert "(B200) has compute capability 10.0" in messages["B200"]
    assert "does not reproduce the model's reference rows" in messages["T4"]  # The stand-in computes nothing.


def test_too_old_a_driver_is_named(dry, bert):
    message = dry.call(dry_runs.refusals, bert, ["H100"], driver=12080)["H100"]
    assert "runs CUDA 12.8 at most" in message
    assert "driver 580" in message
