"""Attention in blocks: each block of queries meets only the keys near it, so the time is linear in a row's length."""

from collections.abc import Callable

import numpy as np

from toolkit_export.graph import MASKED, Rewrite

LOCAL_BLOCK = 64  # queries in a block of local attention
ALIGNMENT = 8  # CUDA's fused attention takes a bias only where the queries and the keys number a multiple of this.


class Blocks:
    """Adds the nodes that cut a row into blocks. The row may hold several sequences.

    Args:
        graph: The rewrite.
        tokens: The name of the row's length: [1].
        size: The number of queries in a block.
        before: The name of the number of keys before a block's first query: [1].
        after: The number of keys after its last.

    Attributes:
        queries: The name of the index in the row of each block's queries: [blocks, size].
        keys: Likewise for its keys. Both reach past the row's ends.
        query_tokens: The name of `queries` with each index past an end replaced by that end's.
        key_tokens: Likewise for `keys`.
    """

    def __init__(self, graph: Rewrite, tokens: str, size: int, before: str, after: int) -> None:
        self._graph = graph
        self._add = add = graph.adder("blocks/")
        self._tokens = tokens
        integers = graph.integers
        indices = graph.range(integers(0), tokens)
        starts = add("Slice", indices, integers(0), tokens, integers(0), integers(size))
        starts = add("Unsqueeze", starts, integers(1))
        self.queries = add("Add", starts, integers(*range(size)))
        self.keys = add("Add", starts, graph.range(add("Neg", before), integers(size + after)))
        last = add("Slice", indices, integers(-1), tokens)
        self.query_tokens = add("Min", self.queries, last)
        self.key_tokens = add("Max", add("Min", self.keys, last), integers(0))

    def compare(self, op: str, of_queries: str, of_keys: str) -> str:
        """Apply an operator to a value of each query and one of each key of its block: [blocks, query, key]."""
        integers = self._graph.integers
        return self._add(
            op, self._add("Unsqueeze", of_queries, integers(2)), self._add("Unsqueeze", of_keys, integers(1))
        )

    def same_sequence(self, places: str) -> str:
        """Mark the pairs that lie in one sequence, given each token's index in its sequence as int64: [tokens].

        An index past an end of the row counts as a sequence of its own, so no query lacks a key.
        """
        add = self._add
        query_starts = add("Sub", self.queries, add("Gather", places, self.query_tokens))
        key_starts = add("Sub", self.keys, add("Gather", places, self.key_tokens))
        return self.compare("Equal", query_starts, key_starts)

    def cut(self, states: str, tokens: str) -> str:
        """Turn [rows, tokens, channels] into [rows * blocks, queries or keys, channels], by the indices `tokens`."""
        add = self._add
        blocks = add("Gather", states, tokens, axis=1)
        return add("Reshape", blocks, add("Concat", self._graph.integers(-1), add("Shape", blocks, start=2), axis=0))

    def join(self, blocks: str, like: str) -> str:
        """Turn a result for each block's queries into the shape of the queries `like`: [rows, tokens, channels]."""
        add = self._add
        integers = self._graph.integers
        shape = add("Concat", add("Shape", like, end=1), integers(-1), add("Shape", like, start=2), axis=0)
        return add("Slice", add("Reshape", blocks, shape), integers(0), self._tokens, integers(1))


def as_bias(graph: Rewrite, visible: str, dtype: type) -> str:
    """Turn booleans, [blocks, query, key], into what is added to every head's scores: [blocks, 1, query, key]."""
    add = graph.adder("blocks/")
    seen, hidden = (graph.scalar(value, dtype) for value in (0, MASKED))
    return add("Where", add("Unsqueeze", visible, graph.integers(1)), seen, hidden)


class LocalBlocks(Blocks):
    """Blocks for attention that reaches `window` tokens to each side.

    Args:
        graph: The rewrite.
        places: The name of each token's index in its sequence, as int64: [tokens].
        window: How far attention reaches.
        dtype: The type of the scores.

    Attributes:
        bias: The name of what masks the other keys: [blocks, 1, query, key].
    """

    def __init__(self, graph: Rewrite, places: str, window: int, dtype: type) -> None:
        add = graph.adder("blocks/")
        reach = window + -window % ALIGNMENT
        super().__init__(graph, add("Shape", places), LOCAL_BLOCK, graph.integers(reach), reach)
        distances = np.arange(-reach, LOCAL_BLOCK + reach) - np.arange(LOCAL_BLOCK)[:, None]
        near = graph.constant(f"blocks/within{window}", np.abs(distances) <= window)
        self.bias = as_bias(graph, add("And", self.same_sequence(places), near), dtype)

    def attend(self, query: str, key: str, value: str, operator: Callable[[str, str, str], str]) -> str:
        """Cut the three values into blocks, apply an attention operator to those, and return the joined result."""
        keys_and_values = (self.cut(states, self.key_tokens) for states in (key, value))
        return self.join(operator(self.cut(query, self.query_tokens), *keys_and_values), query)
