"""Other endings for a language model's graph. They share its body and its weights."""

from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from toolkit_export.graph import Rewrite


def only_output(model: ModelProto, folder: Path, name: str) -> ModelProto:
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node
    graph.outputs = [output for output in model.graph.output if output.name == name]
    return graph.finish()


def token_vectors(model: ModelProto, folder: Path, vocabulary: int) -> ModelProto | None:
    """A graph that only looks tokens up in the model's first table, which a student starts from."""
    graph = Rewrite(model, folder)
    tables = (graph.constants.get(node.input[0]) for node in model.graph.node if node.op_type == "Gather")
    if not (table := next((own for own in tables if own and len(own.dims) == 2 and own.dims[0] >= vocabulary), None)):
        return None
    graph.inputs = []
    vectors = graph.add("Gather", [table.name, graph.input("ids", "tokens")], "vectors")
    graph.outputs = [helper.make_tensor_value_info(vectors, TensorProto.FLOAT, ["tokens", "width"])]
    return graph.finish()


def over_vocabulary(model: ModelProto, folder: Path) -> ModelProto:
    """Log-probabilities over the whole vocabulary, of which only a few leave the device.

    Each pick's line holds those of its `targets`, then the `top` highest among `words`, then their places in `words`.
    """
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node
    makers = {node.output[0]: node for node in model.graph.node}
    lookups = {node.output[0]: node.input[0] for node in model.graph.node if "words" in node.input}
    product = next(node for node in model.graph.node if node.op_type == "MatMul" and node.input[0] in lookups)
    weights, columns = lookups.pop(product.input[0]), makers[product.input[1]]

    def add(op: str, *inputs: str, **attributes: object) -> str:
        return graph.add(op, inputs, f"vocabulary/{len(graph.nodes)}", **attributes)

    logits = add("Gemm", add("Flatten", columns.input[0]), weights, *lookups.values(), transB=1)
    everything = add("LogSoftmax", logits, axis=-1)
    targets = add("GatherElements", everything, graph.input("targets", "picked", "targeted"), axis=1)
    graph.inputs.append(helper.make_tensor_value_info("top", TensorProto.INT64, [1]))
    best = ["vocabulary/best", "vocabulary/places"]
    graph.nodes.append(helper.make_node("TopK", [add("Gather", everything, "words", axis=1), "top"], best, "top"))
    lines = add("Concat", targets, best[0], add("Cast", best[1], to=TensorProto.FLOAT), axis=1)
    graph.outputs = [helper.make_tensor_value_info(lines, TensorProto.FLOAT, ["picked", "line"])]
    return graph.finish()
