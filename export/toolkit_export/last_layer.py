"""The last layer's attention for the picked tokens alone, with no keys or values made.

A score is q·(xK) = (qKᵀ)·x, and a mix of values is (Σ p x)V. So the three products run once a pick and not once a
token, which is cheap enough for fp32. That matters, since this layer's error goes straight into the logits.
"""

from pathlib import Path

from onnx import ModelProto, TensorProto

from toolkit_export.graph import CONTRIB, Rewrite, attributes


def at_picks(model: ModelProto, folder: Path) -> ModelProto:
    """For batches of equally long rows. Relative positions need every key, so such a model stays as it is."""
    last = next((node for node in reversed(model.graph.node) if node.op_type == "MultiHeadAttention"), None)
    if last is None or len(last.input) > 3:
        return model
    graph = Rewrite(model, folder)
    add, integers, settings = graph.adder("last/"), graph.integers, attributes(last)
    biased, key, value = (graph.makers[name] for name in last.input)
    bias, product = sorted(biased.input, key=lambda name: name in graph.makers)
    hidden, query_weights = graph.makers[product].input
    flat = next(node.output[0] for node in model.graph.node if last.output[0] in node.input)
    by_head = integers(0, settings["num_heads"], -1)

    def per_head(states: str, weights: str, order: list[int]) -> str:
        matrices = add("Transpose", add("Reshape", weights, by_head), perm=order)
        return add("Transpose", add("MatMul", add("Transpose", states, perm=[1, 0, 2]), matrices), perm=[1, 0, 2])

    for node in model.graph.node:
        if flat not in node.input:
            graph.nodes.append(node)
            continue
        # With one pick more, no product has a single line, for which a kernel with other rounding would be used.
        picks = add("Concat", add("Cast", "picks", to=TensorProto.INT64), integers(0), axis=0)
        rows = add("Gather", hidden, add("Div", picks, add("Shape", hidden, start=1, end=2)))
        own = add("Gather", add("Flatten", hidden, axis=2), picks)
        query = add("Reshape", add("Add", add("MatMul", own, query_weights), bias), by_head)
        wanted = per_head(query, key.input[1], [1, 2, 0])
        scores = add("FusedMatMul", wanted, rows, domain=CONTRIB, transB=1, alpha=settings["scale"])
        mixed = add("MatMul", add("Softmax", scores), rows)
        context = add("Flatten", per_head(mixed, value.input[1], [1, 0, 2]))
        graph.add("Slice", [context, integers(0), integers(-1)], node.output[0])
    return graph.finish()
