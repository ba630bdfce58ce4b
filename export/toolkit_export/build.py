"""Make an export from a checkpoint, and check it against the original model."""

import math
from pathlib import Path

import numpy as np
import onnx
import torch

from toolkit.errors import ToolkitError
from toolkit.runtime.batching import graph_inputs
from toolkit.runtime.devices import Cpu, Session
from toolkit.runtime.engine import reference_sequences
from toolkit.runtime.export import INT8_PROBE, MANIFEST, TOKENIZER, Layout, Manifest, Reference, Replay, graph_name
from toolkit.storage import checksums, write_record
from toolkit.tokens import Array
from toolkit_export import activations, cuda, int8
from toolkit_export.checkpoint import load_checkpoint
from toolkit_export.graph import move_weights_out
from toolkit_export.samples import TEXTS, Samples
from toolkit_export.trace import trace

_FP16_MAX = 65504
_ALL_INPUTS = ("ids", "types", "places", "mask", "picks")
_TOKENIZER_TEXT = "Naïve [MASK] <mask> </s> [SEP] costs $1,024.50  今天!"


def _inputs(samples: Samples, rows: list[Reference], layout: Layout = "equal") -> dict[str, Array]:
    inputs = graph_inputs(reference_sequences(rows), layout, samples.checkpoint.max_tokens, _ALL_INPUTS)
    return inputs | {"words": np.array(samples.words, np.int32)}


def _error(session: Session, samples: Samples, rows: list[Reference]) -> float:
    inputs = _inputs(samples, rows)
    logits = session.run({name: inputs[name] for name in session.input_names})
    expected = np.array([row.logits for row in rows])
    return float(np.abs(logits - expected).max()) if logits.shape == expected.shape else math.inf


def _check_parity(session: Session, samples: Samples, cases: list[list[Reference]], tolerance: float) -> None:
    """Tracing freezes Python's branches, so a graph may be right only at the shape that it was traced with."""
    for rows in cases:
        # A graph without a mask takes rows of one length.
        for batch in [rows] if "mask" in session.input_names else _by_length(rows):
            if not (error := _error(session, samples, batch)) <= tolerance:
                raise ToolkitError(
                    f"its ONNX graph differs from the torch model by {error:.3g} on {len(batch)} rows of "
                    f"{len(batch[0].ids)} tokens, where {tolerance:.3g} is allowed. Choose a model of a tested family."
                )


def _by_length(rows: list[Reference]) -> list[list[Reference]]:
    return [[row for row in rows if len(row.ids) == length] for length in {len(row.ids) for row in rows}]


@torch.no_grad()
def build_export(checkpoint_folder: Path, folder: Path) -> None:
    """Fill an empty folder with an export."""
    checkpoint = load_checkpoint(checkpoint_folder)
    samples = Samples(checkpoint)
    shapes = [[5], [200, 200, 77], [512], [24, 24, 16, 11]]
    cases = [[samples.with_logits(samples.prompt(*row)) for row in enumerate(lengths)] for lengths in shapes]
    references = cases[-1]
    expected = np.array([row.logits for rows in cases for row in rows])
    if not np.isfinite(expected).all():
        raise ToolkitError("its scores are not finite even in fp32, so its weights are damaged. Save the model again.")
    tolerance = 1e-3 + 1e-4 * float(np.abs(expected).max())

    example = _inputs(samples, [samples.prompt(0, 12), samples.prompt(1, 9)])
    exact = move_weights_out(trace(checkpoint, example, folder), folder / "weights-fp32.bin")
    cpu = Cpu(1)
    onnx.save(int8.saturation_probe(), folder / INT8_PROBE)
    onnx.save(exact, folder / graph_name("cpu", "fp32"))
    _check_parity(cpu.open(folder / graph_name("cpu", "fp32"), 0), samples, cases, tolerance)

    seen = activations.measure(exact, folder, (_inputs(samples, [samples.prompt(n)]) for n in range(len(TEXTS))))
    onnx.save(int8.quantise(exact, seen, folder / "weights-int8.bin"), folder / graph_name("cpu", "int8"))
    quantised = cpu.open(folder / graph_name("cpu", "int8"), 0)
    int8_error = max(_error(quantised, samples, batch) for batch in _by_length(references))

    ragged = cuda.for_cuda(exact, folder)
    onnx.save(ragged, folder / graph_name("cuda", "fp32"))
    if seen.peak < _FP16_MAX:
        onnx.save(cuda.to_fp16(ragged, folder), folder / graph_name("cuda", "fp16"))

    (folder / TOKENIZER).write_text(checkpoint.tokenizer_definition(), encoding="utf-8")
    replay = Replay(
        text=_TOKENIZER_TEXT,
        text_ids=samples.encode(_TOKENIZER_TEXT),
        words=samples.words,
        rows=references,
        exact_tolerance=2 * tolerance,
        fast_tolerance=3 * int8_error + 20 * tolerance if math.isfinite(int8_error) else 0.0,
    )
    manifest = Manifest(
        model_type=checkpoint.model.config.model_type,
        head=checkpoint.head,
        classes=checkpoint.classes,
        problem=checkpoint.problem,
        max_tokens=checkpoint.max_tokens,
        vocabulary_size=checkpoint.model.config.vocab_size,
        framing=checkpoint.framing,
        cuda_layout=cuda.layout_of(exact),
        replay=replay,
        checksums=checksums(folder, (path.name for path in folder.iterdir())),
    )
    write_record(folder / MANIFEST, manifest)
