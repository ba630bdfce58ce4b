"""Rewrite every weight product in int8, in a way that keeps the model's answers.

Each product is taken in a `Basis` that flattens its activations. They are then quantised token by token, or with one
fixed step where a layer norm keeps all tokens alike. Either way, no row affects another.
"""

from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from toolkit.tokens import Array
from toolkit_export.activations import Activations, Seen
from toolkit_export.basis import TINY, Basis, in_parts
from toolkit_export.graph import CONTRIB, Rewrite, WeightFile, attributes, reads

_BLOCK, _HEAD_BLOCK = 32, 64
_UNEVEN = 2.5  # Where the highest peak is so many times the usual one, each token needs a step of its own.


class _Quantised(NamedTuple):
    tokens: str  # uint8 around 128
    steps: str
    fixed: bool
    basis: Basis
    mean: Array


def _fixed_step(seen: Seen, basis: Basis) -> float | None:
    """With one step for all tokens, the kernel scales its result and adds the bias as it goes."""
    if seen.tokens is None:
        return None
    sizes = np.abs(basis.of_values(seen.tokens))
    peaks = sizes.max(axis=1)
    if not peaks.max() < _UNEVEN * np.median(peaks):
        return None
    # The range at which clipping and rounding together do the least harm. Clipping counts double, for unlike texts.
    ranges, large = np.linspace(np.median(peaks), peaks.max(), 32), sizes[sizes > np.median(peaks)]
    clipping = np.square(np.maximum(large - ranges[:, None], 0)).sum(axis=1) / sizes.size
    return float(ranges[np.argmin(2 * clipping + np.square(ranges / 127) / 12)]) / 127


def _rounded(x: _Quantised, matrix: Array) -> tuple[Array, Array, Array]:
    """Columns of weights in int8, with each one's step, and what its rounding takes from the product on average."""
    changed = x.basis.of_weights(matrix)
    steps = np.maximum(np.abs(changed).max(axis=0), TINY) / 127
    weights = np.rint(changed / steps)
    return weights.astype(np.int8), steps, x.mean @ (changed - weights * steps)


class _Writer:
    """Adds the nodes of int8 products to a graph."""

    def __init__(self, graph: Rewrite, weights_path: Path) -> None:
        self.graph, self._file, self._prefix = graph, WeightFile(weights_path), f"{weights_path.stem}/int8/"
        self._add = graph.adder(self._prefix)

    def _constant(self, value: Array | float, dtype: type = np.float32) -> str:
        return self.graph.constant(
            f"{self._prefix}constant{len(self.graph.constants)}", np.asarray(value, dtype), self._file
        )

    def in_basis(self, x: str, basis: Basis) -> str:
        values = x if basis.scales is None else self._add("Mul", x, self._constant(1 / basis.scales))
        blocks = self._add("Reshape", values, self.graph.integers(-1, len(basis.rotation)))
        return self._add("MatMul", blocks, self._constant(basis.rotation))

    def quantise(self, x: str, values: str, basis: Basis, seen: Seen, step: float | None) -> _Quantised:
        """`values` is `x` in the basis. Without a `step`, each token gets its own."""
        add, integers = self._add, self.graph.integers
        if step:
            steps = self._constant(step)
            tokens = add("QuantizeLinear", values, steps, self._constant(128, np.uint8))
        else:
            values = add("Reshape", values, integers(-1, len(seen.mean)))
            # Two reductions only read; Abs would write a copy.
            highest, lowest = (add(op, values, integers(-1), keepdims=0) for op in ("ReduceMax", "ReduceMin"))
            steps = add("Mul", add("Max", highest, add("Neg", lowest), self._constant(TINY)), self._constant(1 / 127))
            middle = numpy_helper.from_array(np.array([128], np.uint8))
            tokens = add(
                "QuantizeLinear", values, steps, add("ConstantOfShape", add("Shape", steps), value=middle), axis=0
            )
            steps = add("Reshape", steps, add("Concat", add("Shape", x, end=-1), integers(1), axis=0))
        return _Quantised(add("Reshape", tokens, add("Shape", x)), steps, bool(step), basis, basis.of_values(seen.mean))

    def multiply(self, x: _Quantised, matrix: Array, bias: Array | None, output: str) -> str:
        weights, steps, drift = map(np.hstack, zip(*(_rounded(x, own) for own in in_parts(matrix)), strict=True))
        inputs = [
            x.tokens,
            self._constant(weights, np.int8),
            x.steps,
            self._constant(steps),
            self._constant(128, np.uint8),
        ]
        if bias is None and not x.fixed:
            return self.graph.add("MatMulIntegerToFloat", inputs, output, domain=CONTRIB)
        offset = self._constant((0 if bias is None else bias) + drift)
        if x.fixed:
            return self.graph.add(
                "MatMulIntegerToFloat", [*inputs, self._constant(0, np.int8), offset], output, domain=CONTRIB
            )
        return self.graph.add("Add", [self._add("MatMulIntegerToFloat", *inputs, domain=CONTRIB), offset], output)


def quantise(model: ModelProto, activations: Activations, weights_path: Path) -> ModelProto:
    graph = Rewrite(model, weights_path.parent)
    writer, gelus = (
        _Writer(graph, weights_path),
        {node.output[0] for node in model.graph.node if node.op_type == "Gelu"},
    )
    sharing: dict[str, list[NodeProto]] = defaultdict(list)
    users: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.weight_products():
        sharing[node.input[0]].append(node)
    for node in model.graph.node:
        for name in reads(node):
            users[name].append(node)

    def basis_of(x: str, block: int = _BLOCK) -> Basis:
        if x in gelus:  # The widest value: scaling it costs more time than its gain in error saves.
            return Basis.unscaled(len(activations.values[x].mean), block)
        matrices = np.hstack([graph.value(node.input[1]) for node in sharing[x]])
        return Basis.balanced(activations.values[x].fourth_moment, matrices, block)

    def bias_of(product: NodeProto) -> tuple[Array | None, str]:
        """The bias that is added to a product, if any, and the name of their sum."""
        name, width = product.output[0], graph.constants[product.input[1]].dims[1]
        for user in users[name] if len(users[name]) == 1 and users[name][0].op_type == "Add" else ():
            for term in user.input:
                if term in graph.constants and graph.constants[term].dims == [width]:
                    return graph.value(term), user.output[0]
        return None, name

    attention = [node for node in model.graph.node if node.op_type == "MultiHeadAttention"]
    # Much attention rests on the separators, whose states are small. So keys and values do far better with a step for
    # each token. With relative positions they do not.
    attended = {name for node in attention if len(node.input) == 3 for name in node.input[1:]}
    # Attention only mixes tokens, so the basis of its result can be given to the values' weights, at no cost in time.
    ahead: dict[str, Basis] = {}
    for node in attention:
        if (x := node.output[0]) in sharing and users[x] == sharing[x]:
            size = len(activations.values[x].mean) // attributes(node)["num_heads"]
            ahead[node.input[2]] = ahead[x] = basis_of(x, np.gcd(size, _HEAD_BLOCK))

    made: set[str] = set()
    for node in model.graph.node:
        x = node.input[0] if node.op_type == "MatMul" else ""
        if node in sharing.get(x, ()) and node.output[0] not in made:
            seen, basis = activations.values[x], ahead.get(x) or basis_of(x)
            quantised = cache(partial(writer.quantise, x, x if x in ahead else writer.in_basis(x, basis), basis, seen))
            step = _fixed_step(seen, basis)
            for product in sharing[x]:
                matrix, (bias, output) = graph.value(product.input[1]), bias_of(product)
                tokens = quantised(None if output in attended else step)
                matrix = ahead[output].of_values(matrix) if output in ahead else matrix  # Our values have no bias.
                made |= {product.output[0], writer.multiply(tokens, matrix, bias, output)}
        elif node.output[0] not in made:
            graph.nodes.append(node)
    return graph.finish()


def vocabulary_product(seen: Seen, weights_path: Path, graph: Rewrite, x: str, weights: str, *bias: str) -> str:
    """A language model's logits for every token, up to a constant for each pick, which softmax ignores."""
    writer, matrix = _Writer(graph, weights_path), graph.value(weights).T
    matrix = matrix - matrix.mean(axis=1, keepdims=True)
    basis = Basis.balanced(seen.fourth_moment, matrix, _BLOCK)
    tokens = writer.quantise(x, writer.in_basis(x, basis), basis, seen, None)  # Picks are too few to fix a step by.
    return writer.multiply(tokens, matrix, graph.value(bias[0]) if bias else np.zeros(1), "vocabulary/logits")
