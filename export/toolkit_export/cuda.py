"""Rewrite the fp32 graph for CUDA: attention over ragged batches, fused element-wise steps, and fp16.

The results read the same weight file. Their casts of weights are folded when a session loads.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from toolkit.tokens import Layout
from toolkit_export import relative_scores
from toolkit_export.graph import CONTRIB, Rewrite, attributes

_ATTENTION = {"MultiHeadAttention", "PackedMultiHeadAttention"}
_FUSED = {"SkipLayerNormalization", "BiasGelu", *_ATTENTION}
_BIAS_INPUT = 5
FP16_MAX = 65504


def layout_of(model: ModelProto) -> Layout:
    """Return "packed" wherever the flash kernel applies, which is our own attention with no bias, else "padded"."""
    attention = [node for node in model.graph.node if node.op_type == "MultiHeadAttention"]
    return "packed" if attention and all(len(node.input) <= _BIAS_INPUT for node in attention) else "padded"


def _pack(graph: Rewrite, node: NodeProto) -> None:
    """A packed batch is one row of all tokens, which only attention must split into sequences."""
    output = node.output[0]
    first = graph.integers(0)
    inputs = [graph.add("Squeeze", [name, first], f"{name}/flat") for name in node.input]
    inputs += ["", graph.input("token_offset", "sequences", "width"), graph.input("cumulative_lengths", "bounds")]
    flat = graph.add("PackedMultiHeadAttention", inputs, f"{output}/flat", domain=CONTRIB, **attributes(node))
    graph.add("Unsqueeze", [flat, first], output)


def _mask(graph: Rewrite, node: NodeProto, scores: str) -> None:
    """Attend with `scores` as the bias. Padding is masked there: a separate mask would rule out the fused kernels."""
    output = node.output[0]
    real = graph.add("Cast", [graph.input("mask", "rows", "tokens")], f"{output}/real", to=TensorProto.BOOL)
    keys = graph.add("Unsqueeze", [real, graph.integers(1, 2)], f"{output}/keys")
    hidden = graph.constant("hidden", np.array(-3e4, np.float32))
    bias = graph.add("Where", [keys, scores, hidden], f"{output}/bias")
    graph.add(node.op_type, [*node.input[:_BIAS_INPUT], bias], output, domain=CONTRIB, **attributes(node))


def for_cuda(model: ModelProto, folder: Path) -> ModelProto:
    """Rewrite a traced graph for ragged batches on a GPU.

    Args:
        model: The fp32 graph.
        folder: Where its weight file lies.

    Returns:
        The fp32 graph for CUDA. A model traced as transformers wrote it takes a mask already, and is unchanged.
    """
    if not any(node.op_type == "MultiHeadAttention" for node in model.graph.node):
        return model
    graph = Rewrite(model, folder)
    head = graph.head()
    producers = graph.producers
    relative = relative_scores.RelativeScores(graph) if layout_of(model) == "padded" else None

    def addends(name: str) -> list[str]:
        return list(producers[name].input) if name in producers and producers[name].op_type == "Add" else []

    def product_and_bias(name: str) -> list[str]:
        terms = sorted(addends(name), key=lambda term: term in graph.constants)
        biased = terms and terms[1] in graph.constants and producers[terms[0]].op_type == "MatMul"
        return terms if biased else []

    for node in model.graph.node:
        output = node.output[0]
        settings = attributes(node)
        fusable = output not in head
        if node.op_type == "MultiHeadAttention" and relative:
            _mask(graph, node, relative.add_scores(node))
        elif node.op_type == "MultiHeadAttention":
            _pack(graph, node)
        elif (
            fusable
            and node.op_type == "Gelu"
            and settings.get("approximate", b"none") == b"none"
            and (terms := product_and_bias(node.input[0]))
        ):
            graph.add("BiasGelu", terms, output, domain=CONTRIB)
        elif (
            fusable
            and node.op_type == "LayerNormalization"
            and (summed := addends(node.input[0]))
            and (terms := product_and_bias(summed[0]))
        ):
            inputs = [terms[0], summed[1], *node.input[1:], terms[1]]
            graph.add("SkipLayerNormalization", inputs, output, domain=CONTRIB, epsilon=settings["epsilon"])
        else:
            graph.nodes.append(node)
    return graph.finish()


def _float_values(model: ModelProto) -> set[str]:
    typed = ModelProto()
    typed.CopyFrom(model)
    typed.graph.value_info.extend(
        helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        for node in model.graph.node
        if node.domain == CONTRIB
    )
    graph = onnx.shape_inference.infer_shapes(typed).graph
    described = (*graph.input, *graph.value_info, *graph.output)
    values = {item.name for item in described if item.type.tensor_type.elem_type == TensorProto.FLOAT}
    return values | {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}


def to_fp16(model: ModelProto, folder: Path) -> ModelProto:
    """Run the products and fused steps in fp16, and whatever else reads nothing but their results and constants.

    As under torch's autocast, a step that mixes in an fp32 value stays in fp32. So do the embeddings and the head.

    Args:
        model: The fp32 graph for CUDA.
        folder: Where its weight file lies.

    Returns:
        The fp16 graph, with the same inputs and outputs.
    """
    graph = Rewrite(model, folder)
    floats = _float_values(model)
    head = graph.head()
    products = {node.output[0] for node in graph.weight_products()}
    if any(item.name == "past" for item in model.graph.input):  # Our decoder's other products are its attention.
        products = {node.output[0] for node in model.graph.node if node.op_type == "MatMul"}
    products.add(relative_scores.TABLES)  # Its input is constant, so the cast is then done once, at load.
    halves: set[str] = set()
    cast: set[str] = set()

    def half(name: str) -> str:
        if name not in floats:
            return name
        if name not in halves and name not in cast:
            cast.add(name)
            graph.add("Cast", [name], f"{name}/fp16", to=TensorProto.FLOAT16)
        return f"{name}/fp16"

    def is_safe(name: str) -> bool:
        return name in halves or (name in graph.constants and np.abs(graph.value(name)).max(initial=0) <= FP16_MAX)

    for node in model.graph.node:
        operands = [name for name in node.input if name in floats]
        follows = not halves.isdisjoint(operands) and (node.op_type == "MatMul" or all(map(is_safe, operands)))
        # A cast is the model's own choice of precision, and a power can leave fp16's range.
        in_head = not head.isdisjoint(operands)
        if (
            in_head
            or node.op_type in ("Cast", "Pow")
            or not (follows or node.output[0] in products or node.op_type in _FUSED)
        ):
            graph.nodes.append(node)
            continue
        changed = NodeProto()
        changed.CopyFrom(node)
        changed.input[:] = [half(name) for name in node.input]
        results = [name for name in node.output if name in floats]
        halves.update(results)
        changed.output[:] = [half(name) for name in node.output]
        graph.nodes.append(changed)
        for name in results:
            graph.add("Cast", [half(name)], name, to=TensorProto.FLOAT)
    return graph.finish()
