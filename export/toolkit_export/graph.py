"""Small tools for rewriting ONNX graphs whose weights lie in shared files."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from toolkit.tokens import Array
from toolkit_export import tags

CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
MASKED = -3e4  # added to the attention score of a key that a query may not see; it fits in fp16
_INLINE_BYTES = 1024
_ALIGNMENT = 64
_HEAD_INPUTS = ("picks", "pooled", "words")  # Only the model's head reads these inputs.


class WeightFile:
    """Large tensors, each stored once, in a file that ONNX Runtime maps into memory.

    Args:
        path: The file, which is emptied.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[bytes, int] = {}  # by the hash of a tensor's content
        path.write_bytes(b"")

    def store(self, name: str, value: Array) -> TensorProto:
        """Return an initializer that refers to the value in the file, or that holds a small value itself."""
        if value.nbytes <= _INLINE_BYTES:
            return numpy_helper.from_array(value, name)
        content = np.ascontiguousarray(value).data
        key = hashlib.sha256(content).digest()
        if key not in self._offsets:
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._offsets[key] = file.tell()
                file.write(content)
        tensor = TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for field, entry in (("location", self.path.name), ("offset", self._offsets[key]), ("length", value.nbytes)):
            tensor.external_data.add(key=field, value=str(entry))
        return tensor


def all_inputs(node: NodeProto) -> Iterator[str]:
    """Yield the name of every value that a node reads, in its subgraphs too."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from all_inputs(inner)


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def has_tag(node: NodeProto, kind: tags.Tag) -> bool:
    """Say whether a node is a tag of this kind."""
    return node.domain == tags.DOMAIN and node.op_type == kind


def tagged(model: ModelProto, kind: tags.Tag) -> list[NodeProto]:
    """Return a graph's tags of one kind, in the order in which they run."""
    return [node for node in model.graph.node if has_tag(node, kind)]


class Rewrite:
    """Builds a new graph from the nodes of an old one. It starts with the old inputs, outputs and constants.

    Args:
        model: The old graph.
        folder: Where its weight files lie.

    Attributes:
        source: The old graph.
        constants: The initializers, by name.
        producers: The old graph's nodes, by the name of their first output.
        nodes: The new graph's nodes so far, in topological order.
    """

    def __init__(self, model: ModelProto, folder: Path) -> None:
        self.source = model
        self.folder = folder
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = list(model.graph.input)
        self.outputs = list(model.graph.output)
        self.producers = {node.output[0]: node for node in model.graph.node}
        self.opsets = {entry.domain: entry.version for entry in model.opset_import} | {CONTRIB: 1}
        self.nodes: list[NodeProto] = []
        self._numbers = itertools.count()

    def value(self, name: str) -> Array:
        """Read a constant, from its weight file if it lies there."""
        tensor = TensorProto()
        tensor.CopyFrom(self.constants[name])  # Reading would otherwise pull the data into the graph's own tensor.
        return numpy_helper.to_array(tensor, str(self.folder))

    def constant(self, name: str, value: Array, file: WeightFile | None = None) -> str:
        """Add or replace a constant, stored in `file` if one is given, and return its name."""
        self.constants[name] = file.store(name, value) if file else numpy_helper.from_array(value, name)
        return name

    def integers(self, *values: int) -> str:
        """Add an int64 vector, such as a shape or some axes, and return its name."""
        return self.constant(f"integers{list(values)}", np.array(values, np.int64))

    def scalar(self, value: float, dtype: type) -> str:
        """Add one number, and return its name."""
        return self.constant(f"{dtype.__name__}({value})", np.array(value, dtype))

    def range(self, start: str, end: str) -> str:
        """Add the integers between two bounds, each of shape [1], and return their name."""
        add = self.adder("range/")
        return add("Range", add("Squeeze", start), add("Squeeze", end), self.scalar(1, np.int64))

    def input(self, name: str, *axes: str) -> str:
        """Add an int32 input with these dynamic axes, unless the graph has it, and return its name."""
        if all(known.name != name for known in self.inputs):
            self.inputs.append(helper.make_tensor_value_info(name, TensorProto.INT32, axes))
        return name

    def add(self, op: str, inputs: Iterable[str], output: str, **settings: Any) -> str:
        """Add a node with one output, and return that output's name. `settings` are its attributes and domain."""
        self.nodes.append(helper.make_node(op, list(inputs), [output], name=output, **settings))
        return output

    def adder(self, prefix: str) -> Callable[..., str]:
        """Return a function like `add` that takes an operator and its inputs, and numbers the output after `prefix`."""
        return lambda op, *inputs, **settings: self.add(op, inputs, f"{prefix}{next(self._numbers)}", **settings)

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """Collect the nodes that are added meanwhile in a list of their own."""
        outer_nodes = self.nodes
        self.nodes = []
        yield self.nodes
        self.nodes = outer_nodes

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str], dtype: type) -> str:
        """Add an If node, and return its output's name. Each function adds a branch's nodes, and names its result."""

        def branch(add_nodes: Callable[[], str]) -> GraphProto:
            with self.subgraph() as nodes:
                result = add_nodes()
            output = helper.make_tensor_value_info(result, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
            return helper.make_graph(nodes, result, [], [output])

        return self.adder("choice/")("If", condition, then_branch=branch(then), else_branch=branch(otherwise))

    def head(self) -> set[str]:
        """Return the values that exist only at the output positions. They cost little, so they stay in fp32."""
        values = set(_HEAD_INPUTS)
        for node in self.source.graph.node:
            if not values.isdisjoint(all_inputs(node)):
                values.update(node.output)
        return values

    def weight_products(self) -> list[NodeProto]:
        """Return the products with a weight matrix that run for every token. They take most of a model's time."""
        head = self.head()
        return [
            node
            for node in self.source.graph.node
            if node.op_type == "MatMul"
            and node.input[0] not in head
            and node.input[1] in self.constants
            and len(self.constants[node.input[1]].dims) == 2
        ]

    def finish(self) -> ModelProto:
        """Return the new graph, without the nodes, inputs and constants that its outputs do not need."""
        needed = {output.name for output in self.outputs}
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(filter(None, all_inputs(node)))
        inputs = [item for item in self.inputs if item.name in needed]
        constants = [tensor for name, tensor in self.constants.items() if name in needed]
        return helper.make_model(
            helper.make_graph(kept[::-1], "toolkit", inputs, self.outputs, constants),
            ir_version=self.source.ir_version,
            opset_imports=[helper.make_opsetid(*entry) for entry in self.opsets.items()],
        )


def untagged(model: ModelProto, folder: Path) -> ModelProto:
    """Return a graph in which each tag just passes its first input on. The graph's weight files lie in `folder`."""
    graph = Rewrite(model, folder)
    graph.opsets.pop(tags.DOMAIN, None)
    for node in model.graph.node:
        if has_tag(node, tags.Tag.ATTENTION):
            raise ValueError("The graph has no attention nodes yet.")
        if node.domain == tags.DOMAIN:
            graph.add("Identity", node.input[:1], node.output[0])
        else:
            graph.nodes.append(node)
    return graph.finish()


def move_weights_out(model: ModelProto, folder: Path, path: Path) -> ModelProto:
    """Make every constant an initializer, and store the large ones in a file.

    Args:
        model: A graph as torch traced it.
        folder: Where any weight files of that graph lie.
        path: The weight file to write.

    Returns:
        The same graph, in which copies and transposes of constants are constants too.
    """
    traced = Rewrite(model, folder)
    graph = Rewrite(model, path.parent)
    file = WeightFile(path)
    for name in traced.constants:
        graph.constant(name, traced.value(name), file)
    for node in model.graph.node:
        if node.op_type == "Constant":
            graph.constant(node.output[0], numpy_helper.to_array(node.attribute[0].t, str(folder)), file)
        elif node.op_type == "Identity" and node.input[0] in graph.constants:
            graph.constant(node.output[0], graph.value(node.input[0]), file)
        elif node.op_type == "Transpose" and node.input[0] in graph.constants:
            order = onnx.helper.get_node_attr_value(node, "perm")
            graph.constant(node.output[0], graph.value(node.input[0]).transpose(order), file)
        else:
            graph.nodes.append(node)
    return graph.finish()
