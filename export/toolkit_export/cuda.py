"""Rewrite the fp32 graph for CUDA: fused element-wise steps, and fp16. `cuda_attention` then adds its attention.

The results read the same weight file. Their casts of weights are folded when a session loads.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from toolkit_export import tags
from toolkit_export.graph import CONTRIB, Rewrite, attributes, tagged
from toolkit_export.tags import Tag

_FUSED = {"SkipLayerNormalization", "BiasGelu", "RotaryEmbedding", Tag.ATTENTION, Tag.CAUSAL_ATTENTION}
FP16_MAX = 65504


def fuse(model: ModelProto, folder: Path) -> ModelProto:
    """Fuse the steps that follow a product with its bias.

    Args:
        model: The fp32 graph, with its tags.
        folder: Where its weight file lies.

    Returns:
        A graph with the same inputs and outputs. Only an encoder of a known family is changed.
    """
    if not tagged(model, Tag.ATTENTION):
        return model
    graph = Rewrite(model, folder)
    head = graph.head()
    producers = graph.producers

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
        if (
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
        if node.domain in (CONTRIB, tags.DOMAIN) and node.op_type != Tag.CAUSAL_POSITIONS
    )
    graph = onnx.shape_inference.infer_shapes(typed).graph
    described = (*graph.input, *graph.value_info, *graph.output)
    values = {item.name for item in described if item.type.tensor_type.elem_type == TensorProto.FLOAT}
    return values | {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}


def to_fp16(model: ModelProto, folder: Path) -> ModelProto:
    """Run the products and fused steps in fp16, and whatever else reads nothing but their results and constants.

    As under torch's autocast, a step that mixes in an fp32 value stays in fp32. So do the embeddings and the head.

    Args:
        model: The fp32 graph, with its tags.
        folder: Where its weight file lies.

    Returns:
        The fp16 graph, with the same inputs and outputs.
    """
    graph = Rewrite(model, folder)
    floats = _float_values(model)
    head = graph.head()
    products = {node.output[0] for node in graph.weight_products()}
    halves: set[str] = set()
    cast: set[str] = set()

    def half(name: str) -> str:
        if name not in floats:
            return name
        if name not in halves and name not in cast:
            cast.add(name)
            graph.add("Cast", [name], f"{name}/fp16", to=TensorProto.FLOAT16)
            if name in graph.constants:  # A later rewrite may read it earlier, as that of DeBERTa's tables does.
                graph.nodes.insert(0, graph.nodes.pop())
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
