"""Other output heads for a model's graph. They share its body and its weights."""

from collections.abc import Callable
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from toolkit_export.graph import Rewrite, tagged
from toolkit_export.tags import Tag


def only_output(model: ModelProto, folder: Path, name: str) -> ModelProto:
    """Return the part of a graph that computes the output `name`. The graph's weight file lies in `folder`."""
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node
    graph.outputs = [output for output in model.graph.output if output.name == name]
    return graph.finish()


def token_vectors(model: ModelProto, folder: Path) -> ModelProto:
    """Make a graph that only looks tokens up in the model's embedding table, which a linear student starts from.

    Args:
        model: The fp32 graph, with its tags.
        folder: Where its weight file lies.

    Returns:
        A graph from `ids` to `vectors`.
    """
    graph = Rewrite(model, folder)
    [node] = tagged(model, Tag.TOKEN_VECTORS)
    graph.inputs = []
    vectors = graph.add("Gather", [node.input[1], graph.input("ids", "tokens")], "vectors")
    graph.outputs = [helper.make_tensor_value_info(vectors, TensorProto.FLOAT, ["tokens", "width"])]
    return graph.finish()


def _word_product(model: ModelProto) -> tuple[str, list[str]]:
    """Return the name of a language model's final states, and those of its words' vectors and of any bias."""
    [node] = tagged(model, Tag.WORD_LOGITS)
    return node.input[1], node.input[2:]


def final_states(model: ModelProto) -> str:
    """Return the name of the states that a language model multiplies with its words' vectors."""
    return _word_product(model)[0]


def _top_k(graph: Rewrite, values: str, name: str) -> list[str]:
    """Add a node for the `top` highest values, and return the names of those and of their indices."""
    outputs = [f"vocabulary/{name}", f"vocabulary/{name}/places"]
    graph.nodes.append(helper.make_node("TopK", [values, "top"], outputs, outputs[0]))
    return outputs


def _rescored_top_k(graph: Rewrite, states: str, tables: list[str], best: str, indices: str) -> tuple[str, str]:
    """Share the best words' total probability among them anew, by their logits in fp32, and sort them again."""
    add = graph.adder("vocabulary/")
    last_axis = graph.integers(-1)
    vectors, *bias = (add("Gather", table, add("Gather", "words", indices)) for table in tables)
    logits = add("Squeeze", add("MatMul", vectors, add("Unsqueeze", states, last_axis)), last_axis)
    log_shares = add("LogSoftmax", add("Sum", logits, *bias), axis=-1)
    # Any log-probability, less its log-softmax among the best words, is the log of their total.
    among_best = add("LogSoftmax", best, axis=-1)
    log_total = add("Sub", add("ReduceMax", best, last_axis), add("ReduceMax", among_best, last_axis))
    best, order = _top_k(graph, add("Add", log_shares, log_total), "mended")
    return best, add("GatherElements", indices, order, axis=1)


def over_vocabulary(
    model: ModelProto, folder: Path, on_cpu: bool, quantised_product: Callable[..., str] | None
) -> ModelProto:
    """Give a language model log-probabilities over its whole vocabulary, of which only a few leave the device.

    Args:
        model: A graph that gives the logits of chosen words.
        folder: Where its weight files lie.
        on_cpu: Whether the graph is for the CPU.
        quantised_product: Adds a cheaper product with the vocabulary, as `int8.vocabulary_product` does.

    Returns:
        A graph with the further inputs `targets` and `top`. For each output position it gives the log-probabilities
        of the `targets`, then the `top` highest among `words`, and then the indices of those in `words`.
    """
    graph = Rewrite(model, folder)
    graph.nodes += model.graph.node

    add = graph.adder("vocabulary/")
    states, tables = _word_product(model)
    states = add("Flatten", states)
    logits = quantised_product(graph, states, *tables) if quantised_product else add("Gemm", states, *tables, transB=1)
    log_probabilities = add("LogSoftmax", logits, axis=-1)
    targets = add("GatherElements", log_probabilities, graph.input("targets", "picked", "targeted"), axis=1)
    graph.inputs.append(helper.make_tensor_value_info("top", TensorProto.INT64, [1]))
    if on_cpu:  # There Gather copies columns one number at a time, which takes several times as long.
        by_position = add("Concat", add("Shape", log_probabilities, end=1), graph.integers(1), axis=0)
        of_words = add("GatherElements", log_probabilities, add("Expand", "words", by_position), axis=1)
    else:
        of_words = add("Gather", log_probabilities, "words", axis=1)
    best, indices = _top_k(graph, of_words, "best")
    if quantised_product:
        best, indices = _rescored_top_k(graph, states, tables, best, indices)
    output = add("Concat", targets, best, add("Cast", indices, to=TensorProto.FLOAT), axis=1)
    graph.outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["picked", "line"])]
    return graph.finish()
