"""Attention as a CPU runs it fastest: by the standard operator, and over rows of several lengths in one batch."""

from functools import partial
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from toolkit_export.graph import Rewrite, attributes

_OPSET = 23  # the first with the Attention operator


def to_standard_operator(model: ModelProto, folder: Path) -> ModelProto:
    """Replace MultiHeadAttention, which copies each head first, by ONNX's Attention, which reads it in place.

    Args:
        model: A graph for the CPU.
        folder: Where its weight files lie.

    Returns:
        A graph with the same inputs and outputs.
    """
    graph = Rewrite(model, folder)
    for node in model.graph.node:
        if node.op_type == "MultiHeadAttention":
            heads = attributes(node)["num_heads"]
            scale = attributes(node)["scale"]
            inputs = filter(None, node.input)
            graph.add("Attention", inputs, node.output[0], q_num_heads=heads, kv_num_heads=heads, scale=scale)
            graph.opsets[""] = _OPSET
        else:
            graph.nodes.append(node)
    return graph.finish()


def _with_bias_nodes(model: ModelProto, attention: NodeProto) -> list[NodeProto]:
    """Return any nodes that make an attention node's bias from its queries and keys, and last that node."""
    needed = set(attention.input[3:])
    nodes = [attention]
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(set(node.input) - set(attention.input[:3]))
    return nodes[::-1]


def _loop_body(graph: Rewrite, attention: NodeProto, groups: str) -> GraphProto:
    """Return the body of a loop over `groups`, which appends one group's attention to a sequence of tensors."""
    prefix = f"{attention.output[0]}/group/"
    nodes = _with_bias_nodes(graph.source, attention)
    local_values = [*attention.input[:3], *(name for node in nodes for name in node.output)]
    renamed = {name: prefix + name for name in local_values}
    iteration = f"{prefix}turn"
    condition = f"{prefix}going"
    earlier_results = f"{prefix}earlier"
    outer_nodes = graph.nodes
    graph.nodes = []
    add = graph.adder(prefix)
    integers = graph.integers

    group = add("Gather", groups, iteration)
    start, end, length = (add("Gather", group, integers(column)) for column in range(3))
    slices = [add("Slice", name, start, end, integers(1)) for name in attention.input[:3]]
    by_row = add("Concat", integers(-1), length, add("Shape", slices[0], start=2), axis=0)
    for tokens, name in zip(slices, attention.input, strict=False):
        graph.add("Reshape", [tokens, by_row], renamed[name])
    for node in nodes:
        inputs = [renamed.get(name, name) for name in node.input]
        outputs = [renamed[name] for name in node.output]
        graph.nodes.append(helper.make_node(node.op_type, inputs, outputs, outputs[0], **attributes(node)))
    context = add("Reshape", renamed[attention.output[0]], add("Shape", slices[0]))
    results = add("SequenceInsert", earlier_results, context)

    boolean = partial(helper.make_tensor_value_info, elem_type=TensorProto.BOOL, shape=[])
    sequence = partial(helper.make_tensor_sequence_value_info, elem_type=TensorProto.FLOAT, shape=None)
    counter = helper.make_tensor_value_info(iteration, TensorProto.INT64, [])
    body_inputs = [counter, boolean(condition), sequence(earlier_results)]
    body_outputs = [boolean(add("Identity", condition)), sequence(results)]
    body = helper.make_graph(graph.nodes, prefix, body_inputs, body_outputs)
    graph.nodes = outer_nodes
    return body


def to_packed(model: ModelProto, folder: Path) -> ModelProto:
    """Let a graph take a batch as one row of all tokens. Attention takes each group of equally long rows in turn.

    Close calls are too few to fill batches of one length, and a batch reads all the weights however small it is.

    Args:
        model: A graph from `to_standard_operator`.
        folder: Where its weight file lies.

    Returns:
        A graph with the further input `groups`, which holds each group's start, end and row length. A model that was
        traced as transformers wrote it is returned as it is.
    """
    if not any(node.op_type == "Attention" for node in model.graph.node):
        return model
    graph = Rewrite(model, folder)
    add = graph.adder("groups/")
    groups = add("Cast", graph.input("groups", "groups", "start_end_length"), to=TensorProto.INT64)
    count = add("Squeeze", add("Shape", groups, end=1))
    for node in model.graph.node:
        if node.op_type == "Attention":
            by_group = add("Loop", count, "", add("SequenceEmpty"), body=_loop_body(graph, node, groups))
            graph.add("ConcatFromSequence", [by_group], node.output[0], axis=1)
        else:
            graph.nodes.append(node)
    return graph.finish()
