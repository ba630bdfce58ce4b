"""The last layer's attention at the output positions alone, with no keys or values computed.

A score is q·(xK) = (qKᵀ)·x, and a mix of values is (Σ p x)V. So the three products run once for each output position
and not once for each token, which is cheap enough for fp32. That matters, since this layer's error goes straight into
the logits.
"""

from pathlib import Path

from onnx import ModelProto, TensorProto

from toolkit_export.graph import CONTRIB, Rewrite, attributes


def attend_at_output_positions(model: ModelProto, folder: Path) -> ModelProto:
    """Rewrite the last layer's attention, for batches of equally long rows.

    Args:
        model: The fp32 graph.
        folder: Where its weight file lies.

    Returns:
        The new graph. A model with relative positions needs every key, and is returned as it is. So is a model that
        was traced as transformers wrote it.
    """
    attention = next((node for node in reversed(model.graph.node) if node.op_type == "MultiHeadAttention"), None)
    if attention is None or len(attention.input) > 3:
        return model
    graph = Rewrite(model, folder)
    add = graph.adder("last/")
    integers = graph.integers
    settings = attributes(attention)
    query_sum, key_product, value_product = (graph.producers[name] for name in attention.input)
    query_bias, query_product = sorted(query_sum.input, key=lambda name: name in graph.producers)
    hidden, query_weights = graph.producers[query_product].input
    flat_context = next(node.output[0] for node in model.graph.node if attention.output[0] in node.input)
    by_head = integers(0, settings["num_heads"], -1)

    def per_head(states: str, weights: str, order: list[int]) -> str:
        """Multiply [positions, heads, n] by each head's part of the weights, which `order` makes [heads, n, m]."""
        matrices = add("Transpose", add("Reshape", weights, by_head), perm=order)
        products = add("MatMul", add("Transpose", states, perm=[1, 0, 2]), matrices)
        return add("Transpose", products, perm=[1, 0, 2])

    for node in model.graph.node:
        if flat_context not in node.input:
            graph.nodes.append(node)
            continue
        # A product with a single line would use a kernel with other rounding, so a spare position is added.
        positions = add("Concat", add("Cast", "picks", to=TensorProto.INT64), integers(0), axis=0)
        row_numbers = add("Div", positions, add("Shape", hidden, start=1, end=2))
        row_states = add("Gather", hidden, row_numbers)  # [positions, tokens, channels]
        query_states = add("Gather", add("Flatten", hidden, axis=2), positions)
        query = add("Reshape", add("Add", add("MatMul", query_states, query_weights), query_bias), by_head)
        folded_query = per_head(query, key_product.input[1], [1, 2, 0])  # [positions, heads, channels]
        scores = add("FusedMatMul", folded_query, row_states, domain=CONTRIB, transB=1, alpha=settings["scale"])
        mixed = add("MatMul", add("Softmax", scores), row_states)
        context = add("Flatten", per_head(mixed, value_product.input[1], [1, 0, 2]))
        graph.add("Slice", [context, integers(0), integers(-1)], node.output[0])
    return graph.finish()
