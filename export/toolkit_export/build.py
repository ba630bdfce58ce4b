"""Make an export from a checkpoint, and check it against the original model."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from msgspec.structs import asdict, replace

from toolkit.backends.devices import Cpu
from toolkit.backends.engine import LoadedGraph, prefix_cache
from toolkit.backends.export import (
    FORMAT,
    INT8_PROBE,
    MANIFEST,
    POOLING_FORMAT,
    PREFIX_GRAPH,
    TOKENIZER,
    VECTORS_GRAPH,
    Export,
    Manifest,
    OutputHead,
    ParityCases,
    ParityRow,
    Precision,
    graph_name,
)
from toolkit.errors import ToolkitError
from toolkit.storage import checksums, write_record
from toolkit.tokens import Array, Layout
from toolkit_export import activations, attention, cuda, cuda_attention, heads, int8, last_layer
from toolkit_export.checkpoint import Checkpoint, load_checkpoint
from toolkit_export.graph import untagged
from toolkit_export.probe import int8_errors, saturation_probe
from toolkit_export.samples import TEXTS, Samples
from toolkit_export.trace import trace

_SHAPES = [[5], [200, 200, 77], [512], [24, 24, 16, 11]]  # each case's row lengths; the export stores the last
_TOKENIZER_TEXT = "Naïve [MASK] <mask> </s> [SEP] costs $1,024.50  今天!"


@torch.no_grad()
def build_export(checkpoint_folder: Path, folder: Path, encoder: bool = False) -> None:
    """Export a checkpoint.

    Args:
        checkpoint_folder: The checkpoint.
        folder: An empty folder, which is filled with the export.
        encoder: Take the checkpoint as a sentence encoder.

    Raises:
        ToolkitError: The checkpoint is damaged or unsupported, or its graph does not compute what it does.
    """
    checkpoint = load_checkpoint(checkpoint_folder, encoder)
    samples = Samples(checkpoint)
    cases = [[samples.with_logits(samples.prompt(*row)) for row in enumerate(lengths)] for lengths in _SHAPES]
    stored_rows = cases[-1]
    expected = np.array([row.logits for rows in cases for row in rows])
    has_finite_weights = all(weights.sum().isfinite() for weights in checkpoint.model.parameters())
    if not (np.isfinite(expected).all() and has_finite_weights):
        raise ToolkitError("its weights or its scores in fp32 are not finite, so it is damaged. Save the model again.")
    tolerance = 1e-3 + 1e-4 * float(np.abs(expected).max())

    cuda_layout = _write_graphs(checkpoint, samples, folder)
    (folder / TOKENIZER).write_text(checkpoint.tokenizer_definition(), encoding="utf-8")

    parity_cases = ParityCases(
        text=_TOKENIZER_TEXT,
        text_ids=samples.encode(_TOKENIZER_TEXT),
        words=samples.words,
        rows=stored_rows,
        exact_tolerance=2 * tolerance,
        fast_tolerance=0.0,  # It is measured below.
    )
    # Release 0.3 can neither pool nor pack branches.
    needs_new_inputs = checkpoint.averages or checkpoint.head == "causal-lm"
    manifest = Manifest(
        **asdict(checkpoint.model_config),
        format=POOLING_FORMAT if needs_new_inputs else FORMAT,
        cuda_layout=cuda_layout,
        attention_heads=getattr(checkpoint.model.config, "num_attention_heads", 0),
        parity_cases=parity_cases,
        checksums=checksums(folder, (path.name for path in folder.iterdir())),
    )

    def load(precision: Precision, output_head: OutputHead = "words") -> LoadedGraph:
        return LoadedGraph(folder, manifest, Cpu(1), precision, output_head)

    prefix = tuple(stored_rows[0].ids[:7])
    past = prefix_cache(folder, manifest, [prefix]).get(prefix)
    _check_parity(load("fp32"), cases, tolerance, past)
    if samples.words:
        _check_parity(load("fp32", "vocabulary"), [stored_rows], tolerance, past)

    def int8_tolerance(output_head: OutputHead) -> float:
        """Allow another processor three times the error that int8 has on this one."""
        error = load("int8", output_head).error(stored_rows)
        return 20 * tolerance + (3 * error if math.isfinite(error) else 0)

    parity_cases = replace(parity_cases, fast_tolerance=int8_tolerance("words"))
    if samples.words:
        parity_cases = replace(parity_cases, head_tolerance=int8_tolerance("vocabulary"))
    errors = int8_errors(samples, Export(folder, manifest, "").weights, load)
    write_record(folder / MANIFEST, replace(manifest, parity_cases=parity_cases, int8_errors=errors))


def _write_graphs(checkpoint: Checkpoint, samples: Samples, folder: Path) -> Layout:
    """Write every graph with its weights, and return the layout in which the CUDA graphs take a batch."""
    example = samples.inputs([samples.prompt(0, 12), samples.prompt(1, 9)])
    traced = trace(checkpoint, example, folder / "weights-fp32.bin")
    checkpoint.model.to("meta")  # This frees torch's weights, before ONNX Runtime loads its own copies.
    exact = heads.only_output(traced, folder, "logits")
    final_states = [heads.final_states(exact)] if samples.words else []  # Only a language model has them.
    calibration = (samples.inputs([samples.prompt(number)]) for number in range(len(TEXTS)))
    runnable = untagged(attention.for_equal_rows(exact, folder), folder)
    measured = activations.measure(runnable, folder, calibration, final_states)

    def save(graph: onnx.ModelProto, name: str) -> None:
        onnx.save(untagged(graph, folder), folder / name)

    trimmed = last_layer.attend_at_output_positions(exact, folder, at_first_tokens=not samples.words)
    quantised = int8.quantise(trimmed, measured, folder / "weights-int8.bin")
    fused = cuda.fuse(exact, folder)
    graphs: dict[tuple[str, Precision], onnx.ModelProto] = {
        ("cpu", "fp32"): attention.for_packed_rows(exact, folder),
        ("cpu", "int8"): attention.for_equal_rows(quantised, folder),
        ("cuda", "fp32"): cuda_attention.with_attention(fused, folder, np.float32),
    }
    if measured.peak < cuda.FP16_MAX:
        graphs["cuda", "fp16"] = cuda_attention.with_attention(cuda.to_fp16(fused, folder), folder, np.float16)
    for (device, precision), graph in graphs.items():
        save(graph, graph_name(device, precision))
        if not final_states:
            continue
        quantised_product = None
        if precision == "int8":
            stats = measured.stats[final_states[0]]
            quantised_product = partial(int8.vocabulary_product, stats, folder / "weights-int8-head.bin")
        with_vocabulary = heads.over_vocabulary(graph, folder, device == "cpu", quantised_product)
        save(with_vocabulary, graph_name(device, precision, "vocabulary"))

    save(heads.token_vectors(exact, folder), VECTORS_GRAPH)
    if checkpoint.head == "causal-lm":
        save(heads.only_output(traced, folder, "present"), PREFIX_GRAPH)
    onnx.save(saturation_probe(), folder / INT8_PROBE)
    return cuda_attention.layout_of(exact)


def _check_parity(graph: LoadedGraph, cases: list[list[ParityRow]], tolerance: float, past: Array | None) -> None:
    """Tracing freezes Python's branches, so a graph may be right only at the shape that it was traced with.

    For a causal model, `past` holds the keys and values of the first tokens of the last case's first row.
    """
    for rows in cases:
        errors = [graph.error(rows)]
        if "mask" in graph.input_names or "past" in graph.input_names:
            errors.append(graph.error(rows, "padded"))
        if past is not None and rows is cases[-1]:
            errors.append(graph.error(rows[:1], past=past))
        if not (error := np.max(errors)) <= tolerance:
            raise ToolkitError(
                f"its ONNX graph differs from the torch model by {error:.3g} on {len(rows)} rows of up to "
                f"{len(rows[0].ids)} tokens, where {tolerance:.3g} is allowed. Choose a model of a tested family."
            )
