"""Make an export from a checkpoint, and check it against the original model."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from msgspec.structs import asdict, replace

from toolkit.backends.devices import Cpu
from toolkit.backends.engine import LoadedGraph
from toolkit.backends.export import (
    FORMAT,
    INT8_PROBE,
    MANIFEST,
    POOLING_FORMAT,
    PREFIX_GRAPH,
    TOKENIZER,
    VECTORS_GRAPH,
    Manifest,
    OutputHead,
    ParityCases,
    ParityRow,
    Precision,
    graph_name,
)
from toolkit.errors import ToolkitError
from toolkit.storage import checksums, write_record
from toolkit_export import activations, attention, cuda, heads, int8, last_layer
from toolkit_export.checkpoint import Checkpoint, load_checkpoint
from toolkit_export.graph import move_weights_out
from toolkit_export.probe import saturation_probe
from toolkit_export.samples import TEXTS, Samples
from toolkit_export.trace import trace

_SHAPES = [[5], [200, 200, 77], [512], [24, 24, 16, 11]]  # the rows' lengths; the last case is kept for replay
_TOKENIZER_TEXT = "Naïve [MASK] <mask> </s> [SEP] costs $1,024.50  今天!"


@torch.no_grad()
def build_export(checkpoint_folder: Path, folder: Path, encoder: bool = False) -> None:
    """Fill an empty folder with an export. `encoder` takes the checkpoint as a sentence encoder."""
    checkpoint = load_checkpoint(checkpoint_folder, encoder)
    samples = Samples(checkpoint)
    cases = [[samples.with_logits(samples.prompt(*row)) for row in enumerate(lengths)] for lengths in _SHAPES]
    expected = np.array([row.logits for rows in cases for row in rows])
    if not (np.isfinite(expected).all() and all(own.sum().isfinite() for own in checkpoint.model.parameters())):
        raise ToolkitError("its weights or its scores in fp32 are not finite, so it is damaged. Save the model again.")
    tolerance = 1e-3 + 1e-4 * float(np.abs(expected).max())

    layout = _write_graphs(checkpoint, samples, folder)
    (folder / TOKENIZER).write_text(checkpoint.tokenizer_definition(), encoding="utf-8")

    parity_cases = ParityCases(
        _TOKENIZER_TEXT, samples.encode(_TOKENIZER_TEXT), samples.words, cases[-1], 2 * tolerance, 0.0
    )
    manifest = Manifest(
        **asdict(checkpoint.model_config),
        format=POOLING_FORMAT if checkpoint.averages else FORMAT,
        cuda_layout=layout,
        attention_heads=getattr(checkpoint.model.config, "num_attention_heads", 0),
        parity_cases=parity_cases,
        checksums=checksums(folder, (path.name for path in folder.iterdir())),
    )

    def load(precision: Precision, output_head: OutputHead = "words") -> LoadedGraph:
        return LoadedGraph(folder, manifest, Cpu(1), precision, output_head)

    _check_parity(load("fp32"), cases, tolerance)
    if samples.words:
        _check_parity(load("fp32", "vocabulary"), cases[-1:], tolerance)

    def allowed(output_head: OutputHead) -> float:
        error = load("int8", output_head).error(cases[-1])
        return 20 * tolerance + (3 * error if math.isfinite(error) else 0)

    parity_cases = replace(parity_cases, fast_tolerance=allowed("words"))
    if samples.words:
        parity_cases = replace(parity_cases, head_tolerance=allowed("vocabulary"))
    write_record(folder / MANIFEST, replace(manifest, parity_cases=parity_cases))


def _write_graphs(checkpoint: Checkpoint, samples: Samples, folder: Path) -> cuda.Layout:
    example = samples.inputs([samples.prompt(0, 12), samples.prompt(1, 9)])
    traced = move_weights_out(trace(checkpoint, example, folder), folder / "weights-fp32.bin")
    exact = heads.only_output(traced, folder, "logits")
    ragged = cuda.for_cuda(exact, folder)
    graphs: dict[tuple[str, Precision], onnx.ModelProto] = {("cpu", "fp32"): exact, ("cuda", "fp32"): ragged}
    final, rough = [heads.final_states(exact)] if samples.words else [], None
    texts = (samples.inputs([samples.prompt(number)]) for number in range(len(TEXTS)))
    seen = activations.measure(exact, folder, texts, final)
    graphs["cpu", "fp32"] = attention.packed(attention.standard(exact, folder), folder)
    trimmed = exact if checkpoint.averages else last_layer.at_picks(exact, folder)
    fast = int8.quantise(trimmed, seen, folder / "weights-int8.bin")
    graphs["cpu", "int8"] = attention.standard(fast, folder)
    for name in final:
        rough = partial(int8.vocabulary_product, seen.values[name], folder / "weights-int8-head.bin")
    if seen.peak < cuda.FP16_MAX:
        graphs["cuda", "fp16"] = cuda.to_fp16(ragged, folder)
    tokens = min(len(checkpoint.tokenizer), checkpoint.model.config.vocab_size)
    if vectors := heads.token_vectors(exact, folder, tokens):
        onnx.save(vectors, folder / VECTORS_GRAPH)
    for (device, precision), graph in graphs.items():
        onnx.save(graph, folder / graph_name(device, precision))
        if final:
            ended = heads.over_vocabulary(graph, folder, device == "cpu", rough if precision == "int8" else None)
            onnx.save(ended, folder / graph_name(device, precision, "vocabulary"))
    if checkpoint.head == "causal-lm":
        onnx.save(heads.only_output(traced, folder, "present"), folder / PREFIX_GRAPH)
    onnx.save(saturation_probe(), folder / INT8_PROBE)
    return cuda.layout_of(exact)


def _check_parity(graph: LoadedGraph, cases: list[list[ParityRow]], tolerance: float) -> None:
    """Tracing freezes Python's branches, so a graph may be right only at the shape that it was traced with."""
    for rows in cases:
        errors = [graph.error(rows)]
        if "mask" in graph.input_names or "past" in graph.input_names:
            errors.append(graph.error(rows, "padded"))
        if "past" in graph.input_names and len(rows[0].ids) == 24:
            errors.append(graph.error(rows[:1], prefix_length=7))
        if not (error := np.max(errors)) <= tolerance:
            raise ToolkitError(
                f"its ONNX graph differs from the torch model by {error:.3g} on {len(rows)} rows of up to "
                f"{len(rows[0].ids)} tokens, where {tolerance:.3g} is allowed. Choose a model of a tested family."
            )
