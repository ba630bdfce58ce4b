"""Attention as a CPU runs it fastest: by the standard operator, and over rows of several lengths in one batch."""

from functools import partial
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from toolkit_export.blocks import LOCAL_BLOCK, LocalBlocks, as_bias
from toolkit_export.graph import CONTRIB, Rewrite, attributes, has_tag
from toolkit_export.tags import Tag

_OPSET = 23  # the first with the Attention operator, which unlike MultiHeadAttention reads each head in place
# That operator holds all of a row's scores at once, which is 3 GB at 8,192 tokens. MultiHeadAttention does not.
_LONGEST_STANDARD = 1024


def _attend(graph: Rewrite, node: NodeProto, inputs: list[str]) -> str:
    """Add the attention that a tag asks for, on these queries, keys, values and any bias of equally long rows."""
    add = graph.adder("attention/")
    integers = graph.integers
    settings = attributes(node)
    heads = settings["heads"]
    operator = partial(add, "Attention", q_num_heads=heads, kv_num_heads=heads, scale=settings["scale"])
    graph.opsets[""] = _OPSET
    window = settings["window"]
    length = add("Shape", inputs[0], start=1, end=2)
    if not window and len(inputs) == 3 and settings["limit"] > _LONGEST_STANDARD:
        tiled = partial(add, "MultiHeadAttention", *inputs, domain=CONTRIB, num_heads=heads, scale=settings["scale"])
        is_long = add("Greater", length, integers(_LONGEST_STANDARD))
        return graph.choose(is_long, tiled, partial(operator, *inputs), np.float32)
    if not window:
        return operator(*inputs)

    query, key, value = inputs
    longest_whole = LOCAL_BLOCK + 3 * window  # Up to about this length, blocks would save less than their copies cost.

    def whole_rows() -> str:
        columns = np.arange(longest_whole)
        near = graph.constant(f"attention/within{window}", np.abs(columns - columns[:, None])[None] <= window)
        ends = add("Concat", length, length, axis=0)
        return operator(*inputs, as_bias(graph, add("Slice", near, integers(0, 0), ends, integers(1, 2)), np.float32))

    def in_blocks() -> str:
        blocks = LocalBlocks(graph, graph.range(integers(0), length), window, np.float32)
        bias = add("Tile", blocks.bias, add("Concat", add("Shape", query, end=1), integers(1, 1, 1), axis=0))
        return blocks.attend(query, key, value, lambda *states: operator(*states, bias))

    return graph.choose(add("Greater", length, integers(longest_whole)), in_blocks, whole_rows, np.float32)


def for_equal_rows(model: ModelProto, folder: Path) -> ModelProto:
    """Give a graph its attention nodes, for batches whose rows are equally long.

    Args:
        model: A graph with tags.
        folder: Where its weight files lie.

    Returns:
        A graph with the same inputs and outputs.
    """
    graph = Rewrite(model, folder)
    for node in model.graph.node:
        if has_tag(node, Tag.ATTENTION):
            graph.add("Identity", [_attend(graph, node, node.input[:4])], node.output[0])
        else:
            graph.nodes.append(node)
    return graph.finish()


def _bias_nodes(model: ModelProto, attention: NodeProto) -> list[NodeProto]:
    """Return any nodes that make an attention tag's bias from its queries and keys."""
    needed = set(attention.input[3:4])
    nodes = []
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(set(node.input) - set(attention.input[:3]))
    return nodes[::-1]


def _loop_body(graph: Rewrite, attention: NodeProto, groups: str) -> GraphProto:
    """Return the body of a loop over `groups`, which appends one group's attention to a sequence of tensors."""
    prefix = f"{attention.output[0]}/group/"
    bias_nodes = _bias_nodes(graph.source, attention)
    local_values = [*attention.input[:3], *(name for node in bias_nodes for name in node.output)]
    renamed = {name: prefix + name for name in local_values}
    iteration = f"{prefix}turn"
    condition = f"{prefix}going"
    earlier_results = f"{prefix}earlier"
    add = graph.adder(prefix)
    integers = graph.integers

    with graph.subgraph() as nodes:
        group = add("Gather", groups, iteration)
        start, end, length = (add("Gather", group, integers(column)) for column in range(3))
        slices = [add("Slice", name, start, end, integers(1)) for name in attention.input[:3]]
        by_row = add("Concat", integers(-1), length, add("Shape", slices[0], start=2), axis=0)
        for tokens, name in zip(slices, attention.input, strict=False):
            graph.add("Reshape", [tokens, by_row], renamed[name])
        for node in bias_nodes:
            inputs = [renamed.get(name, name) for name in node.input]
            outputs = [renamed[name] for name in node.output]
            nodes.append(helper.make_node(node.op_type, inputs, outputs, outputs[0], **attributes(node)))
        context = _attend(graph, attention, [renamed[name] for name in attention.input[:4]])
        results = add("SequenceInsert", earlier_results, add("Reshape", context, add("Shape", slices[0])))
        goes_on = add("Identity", condition)

    boolean = partial(helper.make_tensor_value_info, elem_type=TensorProto.BOOL, shape=[])
    sequence = partial(helper.make_tensor_sequence_value_info, elem_type=TensorProto.FLOAT, shape=None)
    counter = helper.make_tensor_value_info(iteration, TensorProto.INT64, [])
    body_inputs = [counter, boolean(condition), sequence(earlier_results)]
    return helper.make_graph(nodes, prefix, body_inputs, [boolean(goes_on), sequence(results)])


def for_packed_rows(model: ModelProto, folder: Path) -> ModelProto:
    """Let a graph take a batch as one row of all tokens. Attention takes each group of equally long rows in turn.

    Close calls are too few to fill batches of one length, and a batch reads all the weights however small it is.

    Args:
        model: A graph with tags.
        folder: Where its weight file lies.

    Returns:
        A graph with the further input `groups`, which holds each group's start, end and row length. A causal model,
        or one that was traced as transformers wrote it, stays as it is.
    """
    graph = Rewrite(model, folder)
    add = graph.adder("groups/")
    groups = add("Cast", graph.input("groups", "groups", "start_end_length"), to=TensorProto.INT64)
    count = add("Squeeze", add("Shape", groups, end=1))
    for node in model.graph.node:
        if has_tag(node, Tag.ATTENTION):
            by_group = add("Loop", count, "", add("SequenceEmpty"), body=_loop_body(graph, node, groups))
            graph.add("ConcatFromSequence", [by_group], node.output[0], axis=1)
        else:
            graph.nodes.append(node)
    return graph.finish()
