"""Attention on CUDA's fused kernels, over ragged batches.

The flash kernel takes packed sequences, but no window, prefix or branches. For those, a packed batch is cut into blocks
for the memory-efficient kernel, whose bias hides the other sequences' tokens.
"""

from functools import partial
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from toolkit.tokens import Layout
from toolkit_export.blocks import ALIGNMENT, Blocks, LocalBlocks, as_bias
from toolkit_export.graph import CONTRIB, MASKED, Rewrite, attributes, has_tag, tagged
from toolkit_export.relative_scores import RelativeScores
from toolkit_export.tags import Tag

_CAUSAL_BLOCK = 128  # queries in a block. Each block has its own copy of the prefix.


def layout_of(model: ModelProto) -> Layout:
    """Return the layout in which the CUDA graphs of a graph with tags take a batch."""
    attention = tagged(model, Tag.ATTENTION)
    is_packed = all(len(node.input) == 3 for node in attention) if attention else tagged(model, Tag.CAUSAL_ATTENTION)
    return "packed" if is_packed else "padded"


def _biased(graph: Rewrite, query: str, key: str, value: str, *, bias: str, heads: int, scale: float) -> str:
    """A separate mask would rule out the fused kernels, so any masking is part of the bias."""
    add = graph.adder("attention/")
    return add("MultiHeadAttention", query, key, value, "", "", bias, domain=CONTRIB, num_heads=heads, scale=scale)


def _longest(graph: Rewrite) -> str:
    """The length of a packed batch's longest sequence, as a shape, which the host knows without asking the GPU."""
    return graph.adder("attention/")("Shape", graph.input("token_offset", "sequences", "width"), start=1)


def _flat_input(graph: Rewrite, name: str) -> str:
    add = graph.adder("attention/")
    return add("Cast", add("Reshape", graph.input(name, "rows", "tokens"), graph.integers(-1)), to=TensorProto.INT64)


class _PaddedAttention:
    """DeBERTa's attention, whose relative scores need padded rows."""

    def __init__(self, graph: Rewrite, dtype: type) -> None:
        self._graph = graph
        self._add = graph.adder("attention/")
        self._hidden = graph.scalar(MASKED, dtype)
        self._scores = RelativeScores(graph)
        is_real = self._add("Cast", graph.input("mask", "rows", "tokens"), to=TensorProto.BOOL)
        self._real_keys = self._add("Unsqueeze", is_real, graph.integers(1, 2))

    def replace(self, node: NodeProto) -> str:
        settings = attributes(node)
        bias = self._add("Where", self._real_keys, self._scores.add_scores(node), self._hidden)
        return _biased(self._graph, *node.input[:3], bias=bias, heads=settings["heads"], scale=settings["scale"])


class _PackedAttention:
    """An encoder's attention, global or local."""

    def __init__(self, graph: Rewrite, dtype: type) -> None:
        self._graph = graph
        self._add = graph.adder("attention/")
        self._dtype = dtype
        windows = {attributes(node)["window"] for node in tagged(graph.source, Tag.ATTENTION)} - {0}
        self._blocks = {window: LocalBlocks(graph, _flat_input(graph, "places"), window, dtype) for window in windows}

    def replace(self, node: NodeProto) -> str:
        graph = self._graph
        add = self._add
        settings = attributes(node)
        heads, scale, window = settings["heads"], settings["scale"], settings["window"]

        def whole_sequences() -> str:
            inputs = [add("Squeeze", name, graph.integers(0)) for name in node.input]
            inputs += ["", graph.input("token_offset", "sequences", "width")]
            inputs.append(graph.input("cumulative_lengths", "bounds"))
            flat = add("PackedMultiHeadAttention", *inputs, domain=CONTRIB, num_heads=heads, scale=scale)
            return add("Unsqueeze", flat, graph.integers(0))

        def in_blocks() -> str:
            blocks = self._blocks[window]
            query, key, value = node.input
            return blocks.attend(query, key, value, partial(_biased, graph, bias=blocks.bias, heads=heads, scale=scale))

        if not window:
            return whole_sequences()
        outreaches_window = add("Greater", _longest(graph), graph.integers(window + 1))
        return graph.choose(outreaches_window, in_blocks, whole_sequences, self._dtype)


class _CausalAttention:
    """A causal model's attention. A block's keys are the prefix, and the tokens back to its first sequence's start."""

    def __init__(self, graph: Rewrite, dtype: type) -> None:
        self._graph = graph
        self._add = add = graph.adder("attention/")
        integers = graph.integers
        settings = attributes(tagged(graph.source, Tag.CAUSAL_POSITIONS)[0])
        self._key_heads = settings["key_heads"]
        self._head_size = settings["head_size"]
        self._group = settings["heads"] // self._key_heads

        slots = add("Shape", "past", start=3, end=4)
        fewest_keys = add("Add", slots, add("Sub", _longest(graph), integers(1)))
        alignment = integers(ALIGNMENT)
        aligned_keys = add("Mul", add("Div", add("Add", fewest_keys, integers(ALIGNMENT - 1)), alignment), alignment)
        places = _flat_input(graph, "places")
        blocks = Blocks(graph, add("Shape", places), _CAUSAL_BLOCK, add("Sub", aligned_keys, slots), 0)
        self._blocks = blocks

        slot_numbers = graph.range(integers(0), slots)
        slots_by_block = add("Expand", slot_numbers, add("Concat", add("Shape", blocks.keys, end=1), slots, axis=0))
        last_slot = add("Slice", slot_numbers, integers(-1), slots)
        after_prefix = add("Add", blocks.key_tokens, add("Add", last_slot, integers(1)))
        self._keys = add("Concat", slots_by_block, after_prefix, axis=1)

        is_dummy = add("Equal", slots_by_block, integers(0))
        for_each_query = integers(1, _CAUSAL_BLOCK, 1)
        in_prefix = add("Expand", add("Unsqueeze", add("Not", is_dummy), integers(1)), for_each_query)
        visible = add("Concat", in_prefix, self._visible_tokens(places), axis=2)
        # A token's position is the count of those before it that it sees.
        counts = add("ReduceSum", add("Cast", visible, to=TensorProto.FLOAT), integers(2), keepdims=0)
        position_ids = add("Sub", add("Cast", counts, to=TensorProto.INT64), integers(1))
        position_ids = add("Reshape", position_ids, integers(1, -1))
        self._position_ids = add("Slice", position_ids, integers(0), add("Shape", places), integers(1))
        self._bias = add("Tile", as_bias(graph, visible, dtype), integers(1, 1, self._group, 1))

    def _visible_tokens(self, places: str) -> str:
        """A token sees the tokens of its sequence up to itself that are in the trunk or in its own branch."""
        add = self._add
        blocks = self._blocks
        integers = self._graph.integers
        branches = _flat_input(self._graph, "types")
        key_branches = add("Gather", branches, blocks.key_tokens)
        in_trunk = add("Unsqueeze", add("Equal", key_branches, integers(0)), integers(1))
        same_branch = blocks.compare("Equal", add("Gather", branches, blocks.query_tokens), key_branches)
        earlier = add(
            "And", blocks.same_sequence(places), blocks.compare("GreaterOrEqual", blocks.queries, blocks.keys)
        )
        return add("And", earlier, add("Or", in_trunk, same_branch))

    def _swap(self, blocks: str, shape: list[int], order: list[int], width: int) -> str:
        """View each block in a shape of four axes, reorder those, and view the result as lines of `width`."""
        add = self._add
        integers = self._graph.integers
        if self._group == 1:
            return blocks
        reordered = add("Transpose", add("Reshape", blocks, integers(0, *shape)), perm=order)
        return add("Reshape", reordered, integers(0, -1, width))

    def replace(self, node: NodeProto) -> str:
        if has_tag(node, Tag.CAUSAL_POSITIONS):
            return self._position_ids
        add = self._add
        graph = self._graph
        blocks = self._blocks
        _, query, *keys_and_values, past = node.input
        key_heads, group, size = self._key_heads, self._group, self._head_size
        prefix = add("Reshape", add("Transpose", past, perm=[0, 2, 1, 3]), graph.integers(0, 0, -1))
        key, value = (
            blocks.cut(add("Concat", add("Gather", prefix, graph.integers(index)), states, axis=1), self._keys)
            for index, states in enumerate(keys_and_values)
        )
        # The heads that share a key head become further queries of that head, so no key is repeated.
        queries = blocks.cut(query, blocks.query_tokens)
        queries = self._swap(queries, [-1, key_heads, group, size], [0, 3, 1, 2, 4], key_heads * size)
        context = _biased(graph, queries, key, value, bias=self._bias, heads=key_heads, scale=size**-0.5)
        context = self._swap(context, [group, -1, key_heads, size], [0, 2, 3, 1, 4], group * key_heads * size)
        return blocks.join(context, query)


def with_attention(model: ModelProto, folder: Path, dtype: type) -> ModelProto:
    """Give a graph its attention nodes, for batches in the layout that `layout_of` names.

    Args:
        model: A graph with tags.
        folder: Where its weight file lies.
        dtype: The type of the queries, keys and values.

    Returns:
        The graph for CUDA. A model traced as transformers wrote it takes a mask already, and stays as it is.
    """
    graph = Rewrite(model, folder)
    attention: _CausalAttention | _PackedAttention | _PaddedAttention | None = None
    for node in model.graph.node:
        if not any(has_tag(node, kind) for kind in (Tag.ATTENTION, Tag.CAUSAL_ATTENTION, Tag.CAUSAL_POSITIONS)):
            graph.nodes.append(node)
            continue
        if attention is None and not has_tag(node, Tag.ATTENTION):
            attention = _CausalAttention(graph, dtype)
        elif attention is None:
            attention = (_PackedAttention if layout_of(model) == "packed" else _PaddedAttention)(graph, dtype)
        graph.add("Identity", [attention.replace(node)], node.output[0])
    return graph.finish()
