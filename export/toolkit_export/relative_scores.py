"""DeBERTa's relative attention scores, in the form that suits a GPU.

The traced graph multiplies each token with 2n + 1 offsets, for rows of n tokens, because a CPU can then skip a gather.
A GPU's fp16 products are fast only at widths that are multiples of 8, which n is. So here the product has 2n offsets,
and one gather both picks the n that a token needs and transposes the scores from position to content.
"""

import numpy as np
from onnx import NodeProto

from toolkit_export.graph import Rewrite, attributes, tagged
from toolkit_export.tags import Tag


class RelativeScores:
    """Adds the nodes for each layer's scores. What all layers share is added at once.

    Args:
        graph: The rewrite of a graph whose attention tags all take DeBERTa's bias.
    """

    def __init__(self, graph: Rewrite) -> None:
        self._graph = graph
        self._add = graph.adder("relative/")
        attention = tagged(graph.source, Tag.ATTENTION)
        tables = list(dict.fromkeys(table for node in attention for table in node.input[4:]))
        heads, head_size, limit = (attributes(attention[0])[name] for name in ("heads", "head_size", "limit"))
        places = graph.input("places", "rows", "tokens")
        rows = self._add("Shape", places, end=1)
        width = self._add("Shape", places, start=1)
        self._by_head = graph.integers(-1, heads, head_size)
        self._by_row = self._add("Concat", graph.integers(heads), rows, graph.integers(-1), axis=0)
        self._cut_tables = self._cut(tables, limit, width)
        self._indices = self._gather_indices(places)

    def _cut(self, tables: list[str], centre: int, width: str) -> dict[str, str]:
        """Cut every table to the 2n offsets from 1 - n to n, in two launches for all layers."""
        graph = self._graph
        start = self._add("Sub", graph.integers(centre + 1), width)
        end = self._add("Add", graph.integers(centre + 1), width)
        stacked = self._add("Concat", *tables, axis=0)
        reachable = self._add("Slice", stacked, start, end, graph.integers(1))
        parts = {table: f"{reachable}/{number}" for number, table in enumerate(tables)}
        first, *others = parts.values()
        graph.add("Split", [reachable], first, axis=0, num_outputs=len(parts))
        graph.nodes[-1].output.extend(others)
        return parts

    def _gather_indices(self, places: str) -> list[str]:
        """Indices [query, key] into one row's flattened product [n, 2n], for the queries' product and the keys'.

        Token i's score for token j lies in column n - 1 - i + j, so at i * (2n - 1) + n - 1 + j. The indices are made
        from an input, because ONNX Runtime would leave a `Range` on the CPU and copy the result for every batch.
        """
        add = self._add
        integers = self._graph.integers
        across = add("Slice", places, integers(0), integers(1), integers(0))  # [1, n]
        last = add("Slice", across, integers(-1), integers(2**31), integers(1))  # n - 1
        one = self._graph.constant("relative/one", np.array(1, np.int32))
        stride = add("Add", add("Add", last, last), one)
        starts = add("Add", add("Mul", across, stride), last)
        as_column = integers(-1, 1)
        for_queries = add("Add", add("Reshape", starts, as_column), across)
        for_keys = add("Add", add("Reshape", across, as_column), starts)
        return [for_queries, for_keys]

    def add_scores(self, attention: NodeProto) -> str:
        """Add the nodes for one attention tag's bias, and return the name of that: [rows, heads, query, key]."""
        add = self._add
        terms = []
        for states, table, indices in zip(attention.input[:2], attention.input[4:], self._indices, strict=True):
            # ONNX Runtime folds both transposes into the product.
            by_head = add("Transpose", add("Reshape", states, self._by_head), perm=[1, 0, 2])
            by_offset = add("MatMul", by_head, add("Transpose", self._cut_tables[table], perm=[0, 2, 1]))
            terms.append(add("Gather", add("Reshape", by_offset, self._by_row), indices, axis=2))
        return add("Transpose", add("Add", *terms), perm=[1, 0, 2, 3])
