"""Tags: nodes by which a family's module shows the graph rewrites where its parts are.

A tag's output has the shape of its first input, and `graph.untagged` replaces the tag by that input. Its other inputs
and its attributes are what a rewrite needs to compute the output in another way.
"""

from enum import StrEnum

DOMAIN = "toolkit"


class Tag(StrEnum):
    """The kinds of tag, each with its inputs and attributes."""

    # Queries, keys and values, and for DeBERTa their relative scores and the two tables that those come from. The
    # attributes are `heads`, `head_size`, `scale`, `window`, and as `limit` the most tokens in a sequence.
    # This tag stands for a step that is not traced, so each graph must replace it by its device's operators.
    ATTENTION = "Attention"
    # The result of the last layer's attention at the output positions, the layer's input, the queries' weights and
    # bias, and the weights of the keys and of the values. For DeBERTa the keys' bias and its two tables follow.
    # The attributes are those of that attention.
    LAST_ATTENTION = "LastAttention"
    # The result of a causal model's attention, its queries, keys and values, and the prefix's keys and values.
    # The attributes are `heads`, `key_heads` and `head_size`.
    CAUSAL_ATTENTION = "CausalAttention"
    # A causal model's position ids. The attributes are those of its attention.
    CAUSAL_POSITIONS = "CausalPositions"
    # The logits of chosen words, the states that they come from, all words' vectors, and any bias.
    WORD_LOGITS = "WordLogits"
    # The graph's output, and the table of input embeddings.
    TOKEN_VECTORS = "TokenVectors"
