"""Small tools for rewriting ONNX graphs whose weights lie in shared files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from toolkit.tokens import Array

CONTRIB = "com.microsoft"
_INLINE_BYTES = 1024
_ALIGNMENT = 64


class WeightFile:
    """Large tensors, each stored once, in a file that ONNX Runtime maps into memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[bytes, int] = {}
        path.write_bytes(b"")

    def store(self, name: str, value: Array) -> TensorProto:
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


def reads(node: NodeProto) -> Iterator[str]:
    """Every value that a node uses, in its branches too."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Rewrite:
    """A new graph in the making, from the nodes of an old one."""

    def __init__(self, model: ModelProto, folder: Path) -> None:
        self.source, self.folder = model, folder
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs, self.outputs = list(model.graph.input), list(model.graph.output)
        self.makers = {node.output[0]: node for node in model.graph.node}
        self.opsets = {entry.domain: entry.version for entry in model.opset_import} | {CONTRIB: 1}
        self.nodes: list[NodeProto] = []

    def value(self, name: str) -> Array:
        tensor = TensorProto()
        tensor.CopyFrom(self.constants[name])
        return numpy_helper.to_array(tensor, str(self.folder))

    def constant(self, name: str, value: Array, file: WeightFile | None = None) -> str:
        self.constants[name] = file.store(name, value) if file else numpy_helper.from_array(value, name)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(f"integers{list(values)}", np.array(values, np.int64))

    def input(self, name: str, *axes: str) -> str:
        if all(known.name != name for known in self.inputs):
            self.inputs.append(helper.make_tensor_value_info(name, TensorProto.INT32, axes))
        return name

    def add(self, op: str, inputs: Iterable[str], output: str, **settings: Any) -> str:
        self.nodes.append(helper.make_node(op, list(inputs), [output], name=output, **settings))
        return output

    def adder(self, prefix: str) -> Callable[..., str]:
        """Adds a node from its operator and inputs, and names its output."""
        return lambda op, *inputs, **settings: self.add(op, inputs, f"{prefix}{len(self.nodes)}", **settings)

    def head(self) -> set[str]:
        """The values that exist only at the picked positions. They cost little, so they stay in fp32."""
        values = {"picks", "pooled", "words"}
        for node in self.source.graph.node:
            if not values.isdisjoint(reads(node)):
                values.update(node.output)
        return values

    def weight_products(self) -> list[NodeProto]:
        """The products with a weight matrix that run for every token, which is where the time goes."""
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
        """The model, less whatever its outputs do not need."""
        outputs = self.outputs
        needed, kept = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(filter(None, reads(node)))
        inputs = [item for item in self.inputs if item.name in needed]
        constants = [tensor for name, tensor in self.constants.items() if name in needed]
        return helper.make_model(
            helper.make_graph(kept[::-1], "toolkit", inputs, outputs, constants),
            ir_version=self.source.ir_version,
            opset_imports=[helper.make_opsetid(*entry) for entry in self.opsets.items()],
        )


def move_weights_out(model: ModelProto, path: Path) -> ModelProto:
    """The same graph with every constant as an initializer, and the large ones in a file."""
    rewrite, file = Rewrite(model, path.parent), WeightFile(path)
    for name in list(rewrite.constants):
        rewrite.constant(name, rewrite.value(name), file)
    for node in model.graph.node:
        if node.op_type == "Constant":
            rewrite.constant(node.output[0], numpy_helper.to_array(node.attribute[0].t), file)
        elif node.op_type == "Identity" and node.input[0] in rewrite.constants:
            rewrite.constant(node.output[0], rewrite.value(node.input[0]), file)
        elif node.op_type == "Transpose" and node.input[0] in rewrite.constants:
            order = onnx.helper.get_node_attr_value(node, "perm")
            rewrite.constant(node.output[0], rewrite.value(node.input[0]).transpose(order), file)
        else:
            rewrite.nodes.append(node)
    return rewrite.finish()
