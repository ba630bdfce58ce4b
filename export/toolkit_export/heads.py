"""Other endings for a language model's graph. They share its body and its weights."""

from collections.abc import Callable
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from toolkit_export.graph import Rewrite


def only_output(model: ModelProto, folder: Path, name: str) -> ModelProto:
    """The part of a graph that computes the output `name`."""
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node
    graph.outputs = [output for output in model.graph.output if output.name == name]
    return graph.finish()


def token_vectors(model: ModelProto, folder: Path, vocabulary: int) -> ModelProto | None:
    """A graph that only looks tokens up in the model's first table, which a student starts from."""
    graph = Rewrite(model, folder)
    tables = (graph.constants.get(node.input[0]) for node in model.graph.node if node.op_type == "Gather")
    table = next((found for found in tables if found and len(found.dims) == 2 and found.dims[0] >= vocabulary), None)
    if not table:
        return None
    graph.inputs = []
    vectors = graph.add("Gather", [table.name, graph.input("ids", "tokens")], "vectors")
    graph.outputs = [helper.make_tensor_value_info(vectors, TensorProto.FLOAT, ["tokens", "width"])]
    return graph.finish()


def _word_product(model: ModelProto) -> tuple[str, list[str]]:
    """The states that the chosen words' vectors are multiplied with; and the table of those vectors, and any bias."""
    makers = {node.output[0]: node for node in model.graph.node}
    lookups = {node.output[0]: node.input[0] for node in model.graph.node if "words" in node.input}
    product = next(node for node in model.graph.node if node.op_type == "MatMul" and node.input[0] in lookups)
    return makers[product.input[1]].input[0], [lookups.pop(product.input[0]), *lookups.values()]


def final_states(model: ModelProto) -> str:
    """The name of the states that a language model multiplies with its words' vectors."""
    return _word_product(model)[0]


def _highest(graph: Rewrite, values: str, name: str) -> list[str]:
    outputs = [f"vocabulary/{name}", f"vocabulary/{name}/places"]
    graph.nodes.append(helper.make_node("TopK", [values, "top"], outputs, outputs[0]))
    return outputs


def _rescored_top_k(graph: Rewrite, states: str, tables: list[str], best: str, places: str) -> tuple[str, str]:
    """The best words share their probability anew, by their own logits in fp32."""
    add = graph.adder("vocabulary/")
    last = graph.integers(-1)
    vectors, *bias = (add("Gather", table, add("Gather", "words", places)) for table in tables)
    logits = add("Squeeze", add("MatMul", vectors, add("Unsqueeze", states, last)), last)
    shares = add("LogSoftmax", add("Sum", logits, *bias), axis=-1)
    together = add("Sub", *(add("ReduceMax", values, last) for values in (best, add("LogSoftmax", best, axis=-1))))
    best, order = _highest(graph, add("Add", shares, together), "mended")
    return best, add("GatherElements", places, order, axis=1)


def over_vocabulary(model: ModelProto, folder: Path, on_cpu: bool, rough: Callable[..., str] | None) -> ModelProto:
    """Log-probabilities over the whole vocabulary, of which only a few leave the device.

    Each pick's line holds those of its `targets`, then the `top` highest among `words`, then their places in `words`.
    `rough` adds a cheaper product with the vocabulary.
    """
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node

    add = graph.adder("vocabulary/")
    states, tables = _word_product(model)
    states = add("Flatten", states)
    logits = rough(graph, states, *tables) if rough else add("Gemm", states, *tables, transB=1)
    everything = add("LogSoftmax", logits, axis=-1)
    targets = add("GatherElements", everything, graph.input("targets", "picked", "targeted"), axis=1)
    graph.inputs.append(helper.make_tensor_value_info("top", TensorProto.INT64, [1]))
    if on_cpu:  # There Gather copies columns one number at a time, which takes several times as long.
        lines = add("Concat", add("Shape", everything, end=1), graph.integers(1), axis=0)
        among = add("GatherElements", everything, add("Expand", "words", lines), axis=1)
    else:
        among = add("Gather", everything, "words", axis=1)
    best, places = _highest(graph, among, "best")
    if rough:
        best, places = _rescored_top_k(graph, states, tables, best, places)
    lines = add("Concat", targets, best, add("Cast", places, to=TensorProto.FLOAT), axis=1)
    graph.outputs = [helper.make_tensor_value_info(lines, TensorProto.FLOAT, ["picked", "line"])]
    return graph.finish()
