"""Measure the values that reach each weight product, on sample text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper

from toolkit.tokens import Array
from toolkit_export.graph import Rewrite


@dataclass(frozen=True)
class Seen:
    """One value that is multiplied by weights."""

    mean: Array  # by channel
    fourth_moment: Array
    tokens: Array | None  # each token's channels, where they come from a layer norm


@dataclass(frozen=True)
class Activations:
    values: dict[str, Seen]
    peak: float  # over the body's values and their products


def measure(
    model: ModelProto, folder: Path, samples: Iterable[dict[str, Array]], others: Sequence[str] = ()
) -> Activations:
    """Of the values that reach the body's weight products, and of `others`."""
    products = Rewrite(model, folder).weight_products()
    body = dict.fromkeys(name for node in products for name in (node.input[0], node.output[0]))
    inputs, watched = dict.fromkeys([*(node.input[0] for node in products), *others]), [*body, *others]
    normed = {node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization"}
    probe = ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in watched)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = ort.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])

    sums: dict[str, Array] = {}
    kept: dict[str, list[Array]] = defaultdict(list)
    counts, peak = Counter[str](), 0.0
    for sample in samples:
        feed = {item.name: sample[item.name] for item in session.get_inputs()}
        values = dict(zip(watched, session.run(watched, feed), strict=True))
        peak = max([peak, *(float(np.abs(values[name]).max()) for name in body)])
        for name in inputs:
            tokens = values[name].reshape(-1, values[name].shape[-1])
            moments = tokens.sum(axis=0), np.square(np.square(tokens, dtype=np.float64)).sum(axis=0)
            sums[name] = sums.get(name, 0) + np.array(moments)
            counts[name] += len(tokens)
            kept[name] += [tokens] * (name in normed)
    means = {name: total / counts[name] for name, total in sums.items()}
    seen = {name: Seen(own[0], own[1], np.vstack(kept[name]) if kept[name] else None) for name, own in means.items()}
    return Activations(seen, peak)
