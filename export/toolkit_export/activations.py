"""Measure the values that reach each weight product, on sample text."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper

from toolkit.tokens import Array
from toolkit_export.graph import Rewrite


@dataclass(frozen=True)
class Activations:
    fourth_moments: dict[str, Array]  # by channel, for each value that is multiplied by weights
    peak: float  # over those values and their products


def measure(model: ModelProto, folder: Path, samples: Iterable[dict[str, Array]]) -> Activations:
    products = Rewrite(model, folder).weight_products()
    inputs = list(dict.fromkeys(node.input[0] for node in products))
    watched = list(dict.fromkeys([*inputs, *(node.output[0] for node in products)]))
    probe = ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in watched)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = ort.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])

    sums: dict[str, Array] = {}
    tokens, peak = 0, 0.0
    for sample in samples:
        feed = {item.name: sample[item.name] for item in session.get_inputs()}
        values = dict(zip(watched, session.run(watched, feed), strict=True))
        tokens += sample["ids"].size
        peak = max([peak, *(float(np.abs(value).max()) for value in values.values())])
        for name in inputs:
            squares = np.square(values[name].reshape(-1, values[name].shape[-1]), dtype=np.float64)
            sums[name] = sums.get(name, 0) + np.square(squares).sum(axis=0)
    return Activations({name: total / tokens for name, total in sums.items()}, peak)
