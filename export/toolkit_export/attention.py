"""Attention as plain products, which on a CPU is faster than the fused operator where rows are short."""

from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from toolkit_export.graph import CONTRIB, Rewrite, attributes

_BY_HEAD = [0, 2, 1, 3]
_SHORT = 128  # tokens


def _branch(nodes: list[NodeProto]) -> GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, result.name, [], [result])


def _written_out(graph: Rewrite, node: NodeProto) -> list[NodeProto]:
    nodes: list[NodeProto] = []

    def add(op: str, *inputs: str, **settings: Any) -> str:
        name = f"{node.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **settings))
        return name

    settings = attributes(node)
    split = graph.integers(0, 0, settings["num_heads"], -1)
    query, key, value = (add("Transpose", add("Reshape", name, split), perm=_BY_HEAD) for name in node.input)
    scores = add("FusedMatMul", query, key, domain=CONTRIB, transB=1, alpha=settings["scale"])
    context = add("MatMul", add("Softmax", scores, axis=-1), value)
    add("Reshape", add("Transpose", context, perm=_BY_HEAD), graph.integers(0, 0, -1))
    return nodes


def by_length(model: ModelProto, folder: Path) -> ModelProto:
    """With a bias on the scores, neither form is faster, so the fused one stays."""
    graph = Rewrite(model, folder)
    short = graph.add("Less", [graph.add("Shape", ["ids"], "length", start=1), graph.integers(_SHORT)], "short")
    for node in model.graph.node:
        if node.op_type == "MultiHeadAttention" and len(node.input) == 3:
            fused = helper.make_node(
                node.op_type, node.input, [f"{node.output[0]}/fused"], node.name, domain=CONTRIB, **attributes(node)
            )
            graph.add(
                "If",
                [short],
                node.output[0],
                then_branch=_branch(_written_out(graph, node)),
                else_branch=_branch([fused]),
            )
        else:
            graph.nodes.append(node)
    return graph.finish()
