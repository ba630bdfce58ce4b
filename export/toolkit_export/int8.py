"""Rewrite every weight product in int8, in a way that keeps the model's answers.

A few channels of a transformer's activations are far larger than the rest, and would take most of the 8-bit range.
Two exact changes of basis flatten them first: each channel is scaled, and each block of channels is rotated by a
Hadamard matrix. The weights get the inverse. Activations are then quantised per token, so no row affects another.
"""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from toolkit.runtime.export import PROBE_WIDTH
from toolkit.tokens import Array
from toolkit_export.activations import Activations
from toolkit_export.graph import CONTRIB, Rewrite, WeightFile

_BLOCK = 32
_TINY = 1e-12


def _hadamard(size: int) -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def _channel_scales(fourth_moment: Array, weights: Array) -> Array:
    """Scales that share each channel's size evenly between activation and weights.

    The fourth moment heeds outliers without resting on one token. The median is a floor for channels that the sample
    never excited. Random signs keep a common mean from gathering in one rotated channel.
    """
    sizes = [fourth_moment, np.square(np.square(weights, dtype=np.float64)).mean(axis=1)]
    activation, weight = (size + np.median(size) + _TINY**2 for size in sizes)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(weight))
    return (signs * (activation / weight) ** 0.125).astype(np.float32)


def _quantise_tokens(graph: Rewrite, x: str, scales: Array, rotation: Array, file: WeightFile) -> tuple[str, str]:
    """Add the nodes that turn `x` into uint8 around 128, and return it with each token's step."""

    def add(op: str, *inputs: str, **attributes: object) -> str:
        return graph.add(op, inputs, f"{x}/int8/{len(graph.nodes)}", **attributes)

    shape, last = add("Shape", x), graph.integers(-1)
    scaled = add("Mul", x, graph.constant(f"{x}/scales", 1 / scales, file))
    blocks = add("Reshape", scaled, graph.integers(-1, len(rotation)))
    rotated = add("MatMul", blocks, graph.constant(f"hadamard{len(rotation)}", rotation))
    tokens = add("Reshape", rotated, graph.integers(-1, len(scales)))
    # Two reductions only read; Abs would write a copy.
    highest, lowest = add("ReduceMax", tokens, last, keepdims=0), add("ReduceMin", tokens, last, keepdims=0)
    peak = add("Max", highest, add("Neg", lowest), graph.constant("tiny", np.array(_TINY, np.float32)))
    step = add("Mul", peak, graph.constant("1/127", np.array(1 / 127, np.float32)))
    middle = add("ConstantOfShape", add("Shape", step), value=numpy_helper.from_array(np.array([128], np.uint8)))
    quantised = add("QuantizeLinear", tokens, step, middle, axis=0)
    column = add("Concat", add("Shape", x, end=-1), graph.integers(1), axis=0)
    return add("Reshape", quantised, shape), add("Reshape", step, column)


def quantise(model: ModelProto, activations: Activations, weights_path: Path) -> ModelProto:
    graph, file = Rewrite(model, weights_path.parent), WeightFile(weights_path)
    sharing: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.weight_products():
        sharing[node.input[0]].append(node)
    zero_point = graph.constant("128", np.array(128, np.uint8))

    for node in model.graph.node:
        group = sharing.get(node.input[0], []) if node.op_type == "MatMul" else []
        if node not in group:
            graph.nodes.append(node)
        elif node == group[0]:
            matrices = [graph.value(product.input[1]) for product in group]
            scales = _channel_scales(activations.fourth_moments[node.input[0]], np.hstack(matrices))
            rotation = _hadamard(math.gcd(len(scales), _BLOCK))
            tokens, steps = _quantise_tokens(graph, node.input[0], scales, rotation, file)
            for product, matrix in zip(group, matrices, strict=True):
                blocks = (matrix * scales[:, None]).reshape(-1, len(rotation), matrix.shape[1])
                rotated = (rotation @ blocks).reshape(matrix.shape)
                step = np.maximum(np.abs(rotated).max(axis=0), _TINY) / 127
                output = product.output[0]
                weights = graph.constant(f"{output}/weights", np.rint(rotated / step).astype(np.int8), file)
                inputs = [tokens, weights, steps, graph.constant(f"{output}/steps", step, file), zero_point]
                graph.add("MatMulIntegerToFloat", inputs, output, domain=CONTRIB)
    return graph.finish()


def saturation_probe() -> ModelProto:
    """The int8 product alone, with the largest weights, for finding out whether a processor computes it exactly."""
    constants: dict[str, Array] = {
        "weights": np.full((PROBE_WIDTH, PROBE_WIDTH), 127, np.int8),
        "one": np.array(1, np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulIntegerToFloat", ["activations", "weights", "one", "one"], ["logits"], domain=CONTRIB
            )
        ],
        "probe",
        [helper.make_tensor_value_info("activations", TensorProto.UINT8, ["rows", PROBE_WIDTH])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["rows", PROBE_WIDTH])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets)
