"""The bounds on a GPU's batches, and the checks that its graphs pass at load."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from tests import tiny
from tests.reference_gpu import ReferenceGpu, ReferenceSession
from toolkit.backends.devices import DeviceError
from toolkit.backends.engine import Engine, LoadedGraph, TokenBudget, long_reference
from toolkit.scoring.tier_fitting import largest_rerun_share
from toolkit.tokens import GpuLimits, Ragged, Sequences, batches
from toolkit_export.cache import cached_export

BUDGET = ReferenceGpu.batch_tokens
QWEN_VOCABULARY = 151_936


def graph_of(folder, output_head="words", **model_config):
    """A tiny model's fp16 graph, batched as if the model had other sizes."""
    export = cached_export(folder)
    return LoadedGraph(
        export.folder, msgspec.structs.replace(export.manifest, **model_config), ReferenceGpu((0,)), "fp16", output_head
    )


def rows_of(count, length, output_positions=1):
    ids = Ragged.repeat([7] * length, count)
    return Sequences(ids, ids.lengths, np.tile(np.arange(output_positions), (count, 1)))


@pytest.mark.parametrize(("output_head", "words"), [("vocabulary", None), ("words", np.arange(QWEN_VOCABULARY))])
def test_a_batchs_logits_can_be_indexed_in_32_bits(checkpoint, output_head, words):
    graph = graph_of(checkpoint("qwen2"), output_head, vocabulary_size=QWEN_VOCABULARY)
    picks = 41  # twenty labels of three tokens
    sizes = [len(rows) for rows in graph.batches(rows_of(1000, 56, picks), words, None, BUDGET)]
    assert sum(sizes) == 1000
    assert 2**27 < max(sizes) * picks * QWEN_VOCABULARY <= 2**28


@pytest.mark.parametrize(("length", "prefix"), [(4096, 1), (64, 8000)])
def test_a_batchs_attention_scores_can_be_indexed_in_32_bits(checkpoint, length, prefix):
    assert cached_export(checkpoint("llama")).manifest.attention_heads == 4
    graph = graph_of(checkpoint("llama"), attention_heads=32)
    past = np.zeros((1, 2, 1, prefix, 1))
    sizes = [len(rows) for rows in graph.batches(rows_of(600, length), None, past, BUDGET)]
    assert sum(sizes) == 600
    assert max(sizes) * 32 * length * (length + prefix) <= 2**30


@pytest.mark.parametrize(("heads", "longest"), [(32, 8184), (0, 5792)], ids=["heads known", "heads not recorded"])
def test_a_row_whose_scores_cannot_be_indexed_is_refused_with_a_length_that_can(checkpoint, heads, longest):
    graph = graph_of(checkpoint("llama"), attention_heads=heads, past_shape=[16, 2, 8, 1, 64])
    past = np.zeros((1, 2, 1, 1, 1))
    with pytest.raises(DeviceError, match=f"row of 8192 tokens.*`max_tokens` in the task to {longest}"):
        graph.batches(rows_of(1, 8192), None, past, BUDGET)
    assert len(list(graph.batches(rows_of(2, longest), None, past, BUDGET))) == 2


@pytest.mark.parametrize("family", ["bert", "deberta-v3"])
def test_usual_batches_stay_full(checkpoint, family):
    graph = graph_of(checkpoint(family, tiny.NLI))
    for length in (16, 512):
        assert len(next(graph.batches(rows_of(5000, length), None, None, BUDGET))) * length == BUDGET


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_limited_batches_hold_each_row_once_and_bound_the_workspace(layout):
    lengths = np.random.default_rng(0).zipf(1.5, 20_000).clip(max=512)
    found = list(batches(lengths, layout, BUDGET, GpuLimits(16, 0, np.ones(len(lengths), int))))
    assert sorted(np.concatenate(found)) == list(range(len(lengths)))
    assert max(len(rows) * lengths[rows].max() for rows in found) <= 2 * BUDGET


def test_a_lasting_shortage_wastes_few_batches_and_the_budget_returns_when_it_ends():
    budget = TokenBudget(32_768)
    failures = 0
    for _ in range(3000):
        if budget.tokens > 5000:
            budget.record_failure(budget.tokens)
            failures += 1
        else:
            assert budget.tokens == 4096
            budget.record_success()
    assert failures < 20
    for _ in range(600):
        budget.record_success()
    assert budget.tokens == 32_768


def test_two_workers_that_fail_together_halve_the_budget_once():
    budget = TokenBudget(1024)
    budget.record_failure(1024)
    budget.record_failure(1024)
    assert budget.tokens == 512


def test_dearer_fp32_allows_more_reruns():
    assert [largest_rerun_share(cost) for cost in (3, 15)] == [0.55, 0.81]


@pytest.mark.parametrize(("family", "classes"), [("bert", tiny.NLI), ("roberta", None), ("gpt2", None)])
def test_the_long_reference_row_has_the_torch_models_logits(checkpoint, family, classes):
    folder = checkpoint(family, classes)
    export = cached_export(folder)
    row = long_reference(export, "words")
    short = export.manifest.parity_cases.rows[0]
    assert len(row.ids) == export.manifest.max_tokens
    assert (row.ids[row.output_position], row.ids[row.segment_start :]) == (
        short.ids[short.output_position],
        short.ids[short.segment_start :],
    )

    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    inputs = {"input_ids": torch.tensor([row.ids])}
    if classes:
        inputs["token_type_ids"] = (torch.arange(len(row.ids))[None] >= row.segment_start).long()
    logits = getattr(transformers, architecture).from_pretrained(folder)(**inputs).logits[0].detach()
    assert_allclose(
        row.logits, logits if classes else logits[row.output_position, export.manifest.parity_cases.words], atol=1e-3
    )


def faulty_gpu(precision, error, from_tokens=0):
    """A GPU whose logits in one precision are off by `error`, in batches with a row of `from_tokens` or more."""

    class Session(ReferenceSession):
        def run(self, inputs):
            return super().run(inputs) + (error if inputs["places"].max() + 1 >= from_tokens else 0)

    class Gpu(ReferenceGpu):
        def open(self, graph, unit):
            return Session(graph) if precision in graph.name else ReferenceSession(graph)

    return Gpu((0,))


@pytest.mark.parametrize("output_head", ["words", "vocabulary"])
def test_a_kernel_that_is_wrong_only_on_long_rows_is_found_at_load(mlm, output_head, caplog):
    export = cached_export(mlm)
    assert Engine(export, ReferenceGpu((0,)), output_head).fastest == "fp16"
    assert Engine(export, faulty_gpu("fp16", 1, from_tokens=200), output_head).fastest == "fp32"
    assert f"on rows of up to {export.manifest.max_tokens} tokens" in caplog.text
    with pytest.raises(DeviceError, match="fp32 does not reproduce"):
        Engine(export, faulty_gpu("fp32", 0.01, from_tokens=200), output_head)


def test_fp16_is_not_allowed_the_error_of_int8(mlm):
    export = cached_export(mlm)
    rough_in_int8 = msgspec.structs.replace(export.manifest.parity_cases, fast_tolerance=1.0)
    export = replace(export, manifest=msgspec.structs.replace(export.manifest, parity_cases=rough_in_int8))
    assert Engine(export, faulty_gpu("fp16", 0.02)).fastest == "fp16"
    assert Engine(export, faulty_gpu("fp16", 0.1)).fastest == "fp32"
