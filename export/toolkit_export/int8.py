"""Rewrite every weight product in int8, in a way that keeps the model's answers.

Each product is taken in a `Basis` that flattens its activations. They are then quantised with a scale for each token,
or with one static scale where a layer norm keeps all tokens alike. Either way, no row affects another.

Weights are quantised by column. What runs only at the mask or the first token stays in fp32. A BERT-shaped model's keys
and values are always quantised by token, since much attention rests on separators, whose states are small.

x86 processors without VNNI add each two neighbouring products in 16 bits. The weights' steps keep those sums in range,
so such a processor runs its fastest kernel with exact results. For an export of 0.3, whose sums saturate there, a probe
switches to a slower kernel.
"""

from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from toolkit.tokens import Array
from toolkit_export.activations import Activations, ActivationStats
from toolkit_export.basis import EPSILON, Basis, column_blocks
from toolkit_export.graph import CONTRIB, Rewrite, WeightFile, all_inputs, attributes, tagged
from toolkit_export.tags import Tag

_BLOCK = 32  # channels that are rotated together
_ATTENTION_BLOCK = 64  # likewise within an attention head, where the rotation costs no time
_UNEVEN = 2.5  # Where the highest peak is so many times the median, each token needs a scale of its own.
_INT8_MAX = 127
PAIR_LIMIT = 128  # Two neighbouring weights that sum to no more cannot overflow 16 bits: 255 * 128 < 2**15.
_ZERO_POINT = 128  # of the activations, which are unsigned


class _QuantisedInput(NamedTuple):
    """The activations that one or more products read."""

    tokens: str  # the name of the uint8 values
    scale: str  # the name of their static scale, or of each token's
    is_static: bool
    basis: Basis
    mean: Array  # of the activations in that basis: [channels]


def _static_scale(stats: ActivationStats, basis: Basis) -> float | None:
    """Return one scale for all tokens, if they are alike. The kernel then scales and adds the bias as it goes."""
    if stats.tokens is None:
        return None
    magnitudes = np.abs(basis.transform_activations(stats.tokens))
    peaks = magnitudes.max(axis=1)
    if not peaks.max() < _UNEVEN * np.median(peaks):
        return None
    # Find the range at which clipping and rounding together do the least harm. Clipping counts double, since a corpus
    # may have larger values than the sample.
    ranges = np.linspace(np.median(peaks), peaks.max(), 32)
    large = magnitudes[magnitudes > np.median(peaks)]
    excess: Array = large - ranges[:, None]
    clipped: Array = np.maximum(excess, 0)
    clipping_error = np.square(clipped).sum(axis=1) / magnitudes.size
    rounding_error = np.square(ranges / _INT8_MAX) / 12
    return float(ranges[np.argmin(2 * clipping_error + rounding_error)]) / _INT8_MAX


def _quantise_weights(source: _QuantisedInput, matrix: Array) -> tuple[Array, Array, Array]:
    """Return the weights in int8, each column's scale, and the bias that corrects each column's mean error.

    x86 without VNNI adds each pair of neighbouring products in 16 bits. The scales keep those sums from saturating, so
    such a processor can use its fastest kernel, and computes what any other does.
    """
    transformed = source.basis.transform_weights(matrix)
    pair_sums = transformed[:-1:2] + transformed[1::2]
    # Rounding the two weights adds at most 1 to their sum, so a sum within `_INT8_MAX` stays within `PAIR_LIMIT`.
    peaks = np.maximum(np.abs(transformed).max(axis=0), np.abs(pair_sums).max(axis=0, initial=0))
    scales = np.maximum(peaks, EPSILON) / _INT8_MAX
    weights = np.rint(transformed / scales)
    return weights.astype(np.int8), scales, source.mean @ (transformed - weights * scales)


class _Writer:
    """Adds the nodes of int8 products to a graph, and their weights to a file."""

    def __init__(self, graph: Rewrite, weights_path: Path) -> None:
        self._graph = graph
        self._file = WeightFile(weights_path)
        self._prefix = f"{weights_path.stem}/int8/"
        self._add = graph.adder(self._prefix)

    def _constant(self, value: Array | float, dtype: type = np.float32) -> str:
        name = f"{self._prefix}constant{len(self._graph.constants)}"
        return self._graph.constant(name, np.asarray(value, dtype), self._file)

    def transform(self, name: str, basis: Basis) -> str:
        """Add the nodes that put a value into a basis. The result has one block of channels on each line."""
        scaled = name if basis.scales is None else self._add("Mul", name, self._constant(1 / basis.scales))
        blocks = self._add("Reshape", scaled, self._graph.integers(-1, len(basis.rotation)))
        return self._add("MatMul", blocks, self._constant(basis.rotation))

    def quantise(
        self, name: str, transformed: str, basis: Basis, stats: ActivationStats, static_scale: float | None
    ) -> _QuantisedInput:
        """Add the nodes that quantise a value.

        Args:
            name: The value, whose shape the result has.
            transformed: The same value in the basis.
            basis: That basis.
            stats: The value's statistics.
            static_scale: The scale for all tokens, or None to give each token its own.
        """
        add = self._add
        integers = self._graph.integers
        if static_scale:
            scale = self._constant(static_scale)
            tokens = add("QuantizeLinear", transformed, scale, self._constant(_ZERO_POINT, np.uint8))
        else:
            by_token = add("Reshape", transformed, integers(-1, len(stats.mean)))
            # Two reductions only read the values, where Abs would write a copy of them.
            highest = add("ReduceMax", by_token, integers(-1), keepdims=0)
            lowest = add("ReduceMin", by_token, integers(-1), keepdims=0)
            peaks = add("Max", highest, add("Neg", lowest), self._constant(EPSILON))
            scale = add("Mul", peaks, self._constant(1 / _INT8_MAX))
            zero_point = numpy_helper.from_array(np.array([_ZERO_POINT], np.uint8))
            zero_points = add("ConstantOfShape", add("Shape", scale), value=zero_point)
            tokens = add("QuantizeLinear", by_token, scale, zero_points, axis=0)
            scale = add("Reshape", scale, add("Concat", add("Shape", name, end=-1), integers(1), axis=0))
        tokens = add("Reshape", tokens, add("Shape", name))
        return _QuantisedInput(tokens, scale, bool(static_scale), basis, basis.transform_activations(stats.mean))

    def multiply(self, source: _QuantisedInput, matrix: Array, bias: Array | None, output: str) -> str:
        """Add the int8 product of a quantised value and an fp32 matrix, plus any bias, under the name `output`."""
        by_block = [_quantise_weights(source, columns) for columns in column_blocks(matrix)]
        weights, weight_scales, correction = map(np.hstack, zip(*by_block, strict=True))
        inputs = [
            source.tokens,
            self._constant(weights, np.int8),
            source.scale,
            self._constant(weight_scales),
            self._constant(_ZERO_POINT, np.uint8),
        ]
        if bias is None and not source.is_static:
            return self._graph.add("MatMulIntegerToFloat", inputs, output, domain=CONTRIB)
        offset = self._constant((0 if bias is None else bias) + correction)
        if source.is_static:
            weight_zero_point = self._constant(0, np.int8)
            return self._graph.add("MatMulIntegerToFloat", [*inputs, weight_zero_point, offset], output, domain=CONTRIB)
        product = self._add("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
        return self._graph.add("Add", [product, offset], output)


class _Quantiser:
    """Chooses a basis and a kind of scale for each weight product of a graph, and rewrites the products."""

    def __init__(self, model: ModelProto, activations: Activations, weights_path: Path) -> None:
        self._graph = Rewrite(model, weights_path.parent)
        self._writer = _Writer(self._graph, weights_path)
        self._stats = activations.stats
        self._gelu_outputs = {node.output[0] for node in model.graph.node if node.op_type == "Gelu"}
        self._products: dict[str, list[NodeProto]] = defaultdict(list)  # by the name of their input
        for node in self._graph.weight_products():
            self._products[node.input[0]].append(node)
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in all_inputs(node):
                self._consumers[name].append(node)

        attention = tagged(model, Tag.ATTENTION)
        # Much attention rests on the separators, whose states are small. So keys and values do far better with a scale
        # for each token. With relative positions they do not.
        self._keys_and_values = {name for node in attention if len(node.input) == 3 for name in node.input[1:]}
        # Attention only mixes tokens, so the basis of its result can be folded into the values' weights at no cost.
        self._folded: dict[str, Basis] = {}  # by the names of an attention node's values and of its result
        for node in attention:
            context = node.output[0]
            if context in self._products and self._consumers[context] == self._products[context]:
                head_size = len(self._stats[context].mean) // attributes(node)["heads"]
                basis = self._basis_of(context, np.gcd(head_size, _ATTENTION_BLOCK))
                self._folded[node.input[2]] = basis
                self._folded[context] = basis

    def _basis_of(self, name: str, block: int = _BLOCK) -> Basis:
        if name in self._gelu_outputs:  # This is the widest value, and scaling it would cost more than it gains.
            return Basis.unscaled(len(self._stats[name].mean), block)
        matrices = np.hstack([self._graph.value(node.input[1]) for node in self._products[name]])
        return Basis.balanced(self._stats[name].fourth_moment, matrices, block)

    def _bias_of(self, product: NodeProto) -> tuple[Array | None, str]:
        """Return the bias that is added to a product and the name of their sum, or else None and the product's name."""
        graph = self._graph
        consumers = self._consumers[product.output[0]]
        width = graph.constants[product.input[1]].dims[1]
        if len(consumers) == 1 and consumers[0].op_type == "Add":
            for term in consumers[0].input:
                if term in graph.constants and graph.constants[term].dims == [width]:
                    return graph.value(term), consumers[0].output[0]
        return None, product.output[0]

    def _rewrite_products_of(self, name: str) -> set[str]:
        """Add every product that reads one value, and return the names of the old nodes that they replace."""
        stats = self._stats[name]
        basis = self._folded.get(name) or self._basis_of(name)
        transformed = name if name in self._folded else self._writer.transform(name, basis)
        quantise_with = cache(partial(self._writer.quantise, name, transformed, basis, stats))
        static_scale = _static_scale(stats, basis)
        replaced = set()
        for product in self._products[name]:
            matrix = self._graph.value(product.input[1])
            bias, output = self._bias_of(product)
            source = quantise_with(None if output in self._keys_and_values else static_scale)
            if output in self._folded:  # These are an attention node's values, which in our encoder have no bias.
                matrix = self._folded[output].transform_activations(matrix)
            self._writer.multiply(source, matrix, bias, output)
            replaced |= {product.output[0], output}
        return replaced

    def rewrite(self) -> ModelProto:
        replaced: set[str] = set()
        for node in self._graph.source.graph.node:
            if node.output[0] in replaced:
                continue
            if node.op_type == "MatMul" and node in self._products.get(node.input[0], ()):
                replaced |= self._rewrite_products_of(node.input[0])
            else:
                self._graph.nodes.append(node)
        return self._graph.finish()


def quantise(model: ModelProto, activations: Activations, weights_path: Path) -> ModelProto:
    """Rewrite the weight products that run for every token in int8.

    Args:
        model: The fp32 graph.
        activations: The statistics of those products' inputs.
        weights_path: The file to write the int8 weights to, beside the graph's own weight file.

    Returns:
        A graph with the same inputs and outputs.
    """
    return _Quantiser(model, activations, weights_path).rewrite()


def vocabulary_product(
    stats: ActivationStats, weights_path: Path, graph: Rewrite, states: str, weights: str, *bias: str
) -> str:
    """Add a language model's product with its whole vocabulary, in int8.

    Args:
        stats: The statistics of the final states.
        weights_path: The file to write the int8 weights to.
        graph: The graph to add the nodes to.
        states: The name of the final states: [output positions, channels].
        weights: The name of the words' vectors: [vocabulary, channels].
        bias: The name of the words' bias, if they have one.

    Returns:
        The name of the logits. They are right up to a constant for each position, which softmax ignores.
    """
    writer = _Writer(graph, weights_path)
    matrix = graph.value(weights).T
    matrix = matrix - matrix.mean(axis=1, keepdims=True)
    basis = Basis.balanced(stats.fourth_moment, matrix, _BLOCK)
    # The sample has too few output positions to fit a static scale on.
    source = writer.quantise(states, writer.transform(states, basis), basis, stats, None)
    return writer.multiply(source, matrix, graph.value(bias[0]) if bias else np.zeros(1), "vocabulary/logits")
