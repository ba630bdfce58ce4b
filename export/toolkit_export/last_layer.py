"""The last layer's attention at the output positions alone, with no keys or values computed.

A score is q·(xK) = (qKᵀ)·x, and a mix of values is (Σ p x)V. So the three products run once for each output position
and not once for each token, which is cheap enough for fp32. That matters, since this layer's error goes straight into
the logits.
"""

from pathlib import Path

from onnx import ModelProto, TensorProto

from toolkit_export.graph import CONTRIB, Rewrite, attributes, tagged
from toolkit_export.tags import Tag


def attend_at_output_positions(model: ModelProto, folder: Path) -> ModelProto:
    """Rewrite the last layer's attention, for batches of equally long rows.

    Args:
        model: The fp32 graph, with its tags.
        folder: Where its weight file lies.

    Returns:
        The new graph. A model whose attention has relative or rotary positions needs every key, and is returned as
        it is. So is one that averages its states, or that was traced as transformers wrote it.
    """
    attention = next(iter(tagged(model, Tag.LAST_ATTENTION)), None)
    if attention is None:
        return model
    graph = Rewrite(model, folder)
    add = graph.adder("last/")
    integers = graph.integers
    settings = attributes(attention)
    _, hidden, query_weights, query_bias, key_weights, value_weights = attention.input
    by_head = integers(0, settings["heads"], -1)

    def per_head(states: str, weights: str, order: list[int]) -> str:
        """Multiply [positions, heads, n] by each head's part of the weights, which `order` makes [heads, n, m]."""
        matrices = add("Transpose", add("Reshape", weights, by_head), perm=order)
        products = add("MatMul", add("Transpose", states, perm=[1, 0, 2]), matrices)
        return add("Transpose", products, perm=[1, 0, 2])

    for node in model.graph.node:
        if node.output != attention.output:
            graph.nodes.append(node)
            continue
        # A product with a single line would use a kernel with other rounding, so a spare position is added.
        positions = add("Concat", add("Cast", "picks", to=TensorProto.INT64), integers(0), axis=0)
        row_numbers = add("Div", positions, add("Shape", hidden, start=1, end=2))
        row_states = add("Gather", hidden, row_numbers)  # [positions, tokens, channels]
        query_states = add("Gather", add("Flatten", hidden, axis=2), positions)
        query = add("Reshape", add("Add", add("MatMul", query_states, query_weights), query_bias), by_head)
        folded_query = per_head(query, key_weights, [1, 2, 0])  # [positions, heads, channels]
        scores = add("FusedMatMul", folded_query, row_states, domain=CONTRIB, transB=1, alpha=settings["scale"])
        mixed = add("MatMul", add("Softmax", scores), row_states)
        context = add("Reshape", per_head(mixed, value_weights, [1, 0, 2]), integers(0, 1, -1))
        graph.add("Slice", [context, integers(0), integers(-1)], node.output[0])
    return graph.finish()
