"""Probes of int8: whether a processor computes its product exactly, and how far it moves a model's outputs."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper
from torch.nn.functional import normalize

from toolkit.backends.engine import LoadedGraph
from toolkit.backends.export import PROBE_WIDTH, OutputHead, ParityRow, Precision
from toolkit.tokens import Array
from toolkit_export.graph import CONTRIB
from toolkit_export.int8 import PAIR_LIMIT
from toolkit_export.samples import TEXTS, Samples

# Texts are cut and joined to these lengths, so the prompts are not the ones that int8's scales were fitted to.
_PROMPT_TOKENS = 26, 40
_DEVIATIONS = 3  # of the error, in its bound. A high quantile of so few prompts would be far less steady.
_FEWEST_WEIGHTS = 1_000_000  # A smaller model spends too little of a small job in products for int8 to gain.


def saturation_probe() -> ModelProto:
    """Return a graph of one int8 product with the largest pair of weights that an export has, scaled to two 127s."""
    pairs = np.tile([[127], [PAIR_LIMIT - 127]], (PROBE_WIDTH // 2, PROBE_WIDTH))
    constants: dict[str, Array] = {
        "weights": pairs.astype(np.int8),
        "scale": np.array(2 * 127 / PAIR_LIMIT, np.float32),
        "one": np.array(1, np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulIntegerToFloat", ["activations", "weights", "one", "scale"], ["logits"], domain=CONTRIB
            )
        ],
        "probe",
        [helper.make_tensor_value_info("activations", TensorProto.UINT8, ["rows", PROBE_WIDTH])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["rows", PROBE_WIDTH])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def int8_errors(
    samples: Samples, weights: int, load: Callable[[Precision, OutputHead], LoadedGraph]
) -> dict[OutputHead, float]:
    """Measure the bounds on int8's error that let a small job use it without fitting a threshold.

    Args:
        samples: The model's prompts.
        weights: How many of the model's weights are in int8.
        load: Loads one of the export's graphs.

    Returns:
        The manifest's `int8_errors`. An output head whose error is zero or not finite is left out.
    """
    if weights < _FEWEST_WEIGHTS:
        return {}
    rows = [samples.prompt(*shape) for shape in product(range(len(TEXTS)), _PROMPT_TOKENS)]
    exact = _outputs(load("fp32", "words"), rows)
    errors_of = _vector_errors if samples.checkpoint.head == "sentence-encoder" else _gap_errors
    bounds: dict[OutputHead, float] = {}
    output_heads: list[OutputHead] = ["words", "vocabulary"] if samples.words else ["words"]
    for output_head in output_heads:
        errors = errors_of(_outputs(load("int8", output_head), rows), exact)
        bounds[output_head] = _DEVIATIONS * float(np.sqrt(np.square(errors).mean()))
    return {output_head: bound for output_head, bound in bounds.items() if 0 < bound < np.inf}


def _outputs(graph: LoadedGraph, rows: list[ParityRow]) -> Array:
    batches, outputs = zip(*graph.reference_logits(rows), strict=True)
    return np.concatenate(outputs, dtype=float)[np.argsort(np.concatenate(batches))]


def _gap_errors(fast: Array, exact: Array) -> Array:
    """Return the errors in the gaps between neighbouring outputs, or in a model's only output."""
    return np.diff(fast - exact) if exact.shape[1] > 1 else fast - exact


def _vector_errors(fast: Array, exact: Array) -> Array:
    """Return the unit vectors' errors along directions in which texts differ. They are larger there than elsewhere."""
    vectors = normalize(torch.from_numpy(exact))
    errors = normalize(torch.from_numpy(fast)) - vectors
    return (errors @ normalize(vectors - vectors.mean(dim=0)).T).numpy()
