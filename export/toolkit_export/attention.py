"""Attention as a CPU runs it fastest: by the standard operator, and over rows of several lengths in one batch."""

from functools import partial
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from toolkit_export.graph import Rewrite, attributes

_OPSET = 23


def standard(model: ModelProto, folder: Path) -> ModelProto:
    """ONNX's own operator reads each head in place, where ONNX Runtime's older one copies it first."""
    graph = Rewrite(model, folder)
    for node in model.graph.node:
        if node.op_type == "MultiHeadAttention":
            heads, scale = (attributes(node)[name] for name in ("num_heads", "scale"))
            inputs = filter(None, node.input)
            graph.add("Attention", inputs, node.output[0], q_num_heads=heads, kv_num_heads=heads, scale=scale)
            graph.opsets[""] = _OPSET
        else:
            graph.nodes.append(node)
    return graph.finish()


def _with_bias(model: ModelProto, attention: NodeProto) -> list[NodeProto]:
    """An attention node, after any nodes that make its bias from its queries and keys."""
    needed, nodes = set(attention.input[3:]), [attention]
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(set(node.input) - set(attention.input[:3]))
    return nodes[::-1]


def _one_group(graph: Rewrite, attention: NodeProto, groups: str) -> GraphProto:
    """The body of a loop, which adds one group's attention to a list."""
    prefix, nodes = f"{attention.output[0]}/group/", _with_bias(graph.source, attention)
    inner = {name: prefix + name for name in (*attention.input[:3], *(name for own in nodes for name in own.output))}
    turn, going, earlier = (prefix + name for name in ("turn", "going", "earlier"))
    outer, graph.nodes = graph.nodes, []
    add, integers = graph.adder(prefix), graph.integers

    group = add("Gather", groups, turn)
    start, end, length = (add("Gather", group, integers(at)) for at in range(3))
    parts = [add("Slice", name, start, end, integers(1)) for name in attention.input[:3]]
    rows = add("Concat", integers(-1), length, add("Shape", parts[0], start=2), axis=0)
    for part, name in zip(parts, attention.input, strict=False):
        graph.add("Reshape", [part, rows], inner[name])
    for node in nodes:
        inputs, outputs = ([inner.get(name, name) for name in names] for names in (node.input, node.output))
        graph.nodes.append(helper.make_node(node.op_type, inputs, outputs, outputs[0], **attributes(node)))
    found = add("SequenceInsert", earlier, add("Reshape", inner[attention.output[0]], add("Shape", parts[0])))

    flag = partial(helper.make_tensor_value_info, elem_type=TensorProto.BOOL, shape=[])
    listed = partial(helper.make_tensor_sequence_value_info, elem_type=TensorProto.FLOAT, shape=None)
    before = [helper.make_tensor_value_info(turn, TensorProto.INT64, []), flag(going), listed(earlier)]
    after = [flag(add("Identity", going)), listed(found)]
    body, graph.nodes = graph.nodes, outer
    return helper.make_graph(body, prefix, before, after)


def packed(model: ModelProto, folder: Path) -> ModelProto:
    """The batch is one row of all tokens, and attention takes each of its `groups` of equally long rows in turn.

    Close calls are too few to fill batches of one length, and a batch reads all the weights however small it is.
    """
    if not any(node.op_type == "Attention" for node in model.graph.node):
        return model
    graph = Rewrite(model, folder)
    add = graph.adder("groups/")
    groups = add("Cast", graph.input("groups", "groups", "start_end_length"), to=TensorProto.INT64)
    count = add("Squeeze", add("Shape", groups, end=1))
    for node in model.graph.node:
        if node.op_type == "Attention":
            found = add("Loop", count, "", add("SequenceEmpty"), body=_one_group(graph, node, groups))
            graph.add("ConcatFromSequence", [found], node.output[0], axis=1)
        else:
            graph.nodes.append(node)
    return graph.finish()
