"""The last layer's attention at the output positions alone, with no keys or values computed.

A score is q·(xK) = (qKᵀ)·x, and a mix of values is (Σ p x)V. So the three products run once for each output position
and not once for each token, which is cheap enough for fp32. That matters, since this layer's error goes straight into
the logits.
"""

from pathlib import Path

from onnx import ModelProto, TensorProto

from toolkit_export.graph import CONTRIB, Rewrite, attributes, tagged
from toolkit_export.tags import Tag


def attend_at_output_positions(model: ModelProto, folder: Path, at_first_tokens: bool) -> ModelProto:
    """Rewrite the last layer's attention, for batches of equally long rows.

    Args:
        model: The fp32 graph, with its tags.
        folder: Where its weight file lies.
        at_first_tokens: Whether every output position is the first of its row, as a classifier's is.

    Returns:
        The new graph. A model with rotary positions needs every key, and is returned as it is. So is one with relative
        positions unless `at_first_tokens`, one that averages its states, and one that transformers wrote.
    """
    attention = next(iter(tagged(model, Tag.LAST_ATTENTION)), None)
    if attention is None:
        return model
    _, hidden, query_weights, query_bias, key_weights, value_weights, *relative = attention.input
    if relative and not at_first_tokens:
        return model
    graph = Rewrite(model, folder)
    add = graph.adder("last/")
    integers = graph.integers
    settings = attributes(attention)
    by_head = integers(0, settings["heads"], -1)

    def swapped(values: str) -> str:
        return add("Transpose", values, perm=[1, 0, 2])

    def head_matrices(weights: str, order: list[int]) -> str:
        """Split weights by head, into [channels, heads, head size], and put those axes in this order."""
        return add("Transpose", add("Reshape", weights, by_head), perm=order)

    def per_head(states: str, matrices: str) -> str:
        """Multiply [positions, heads, n] by [heads, n, m]."""
        return swapped(add("MatMul", swapped(states), matrices))

    def relative_scores(query: str, row_states: str, key_matrices: str) -> str:
        """DeBERTa's further scores for first tokens: [positions, heads, tokens]. A table's middle is offset 0."""
        key_bias, key_table, query_table = relative
        middle = integers(settings["limit"])
        length = add("Shape", hidden, start=1, end=2)
        position_keys = add("Slice", key_table, middle, add("Add", middle, length), integers(1))
        position_queries = add("Slice", query_table, middle, add("Sub", middle, length), integers(1), integers(-1))
        to_positions = per_head(query, add("Transpose", position_keys, perm=[0, 2, 1]))
        # The positions' queries are the same for every row, so they take the keys' weights in as the row's query does.
        folded = add("Transpose", add("MatMul", position_queries, key_matrices), perm=[1, 2, 0])
        from_positions = add("Transpose", add("MatMul", swapped(row_states), folded), perm=[1, 2, 0])
        from_bias = add("MatMul", position_queries, add("Reshape", key_bias, integers(settings["heads"], -1, 1)))
        return add("Sum", to_positions, from_positions, add("Squeeze", from_bias, integers(2)))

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
        key_matrices = head_matrices(key_weights, [1, 2, 0])
        folded_query = per_head(query, key_matrices)  # [positions, heads, channels]
        scores = add("FusedMatMul", folded_query, row_states, domain=CONTRIB, transB=1, alpha=settings["scale"])
        if relative:
            scores = add("Add", scores, relative_scores(query, row_states, key_matrices))
        mixed = add("MatMul", add("Softmax", scores), row_states)
        context = add("Reshape", per_head(mixed, head_matrices(value_weights, [1, 0, 2])), integers(0, 1, -1))
        graph.add("Slice", [context, integers(0), integers(-1)], node.output[0])
    return graph.finish()
