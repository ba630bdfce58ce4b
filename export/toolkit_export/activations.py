"""Calibration for quantising: measure the values that reach each weight product, on sample text."""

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
class ActivationStats:
    """The statistics of one value that is multiplied by weights.

    Attributes:
        mean: [channels].
        fourth_moment: [channels].
        tokens: The value at every sampled token, if it comes from a layer norm: [tokens, channels].
    """

    mean: Array
    fourth_moment: Array
    tokens: Array | None


@dataclass(frozen=True)
class Activations:
    """What was measured in one graph.

    Attributes:
        stats: The statistics of each measured value, by its name.
        peak: The largest magnitude among the inputs and outputs of the weight products.
    """

    stats: dict[str, ActivationStats]
    peak: float


def measure(
    model: ModelProto, folder: Path, samples: Iterable[dict[str, Array]], others: Sequence[str] = ()
) -> Activations:
    """Run samples through a graph, and measure the inputs of the weight products that run for every token.

    Args:
        model: The fp32 graph.
        folder: Where its weight file lies.
        samples: Batches of the graph's inputs.
        others: The names of further values to measure.

    Returns:
        The statistics.
    """
    products = Rewrite(model, folder).weight_products()
    around_products = dict.fromkeys(name for node in products for name in (node.input[0], node.output[0]))
    measured = dict.fromkeys([*(node.input[0] for node in products), *others])
    watched = [*around_products, *others]
    normalised = {node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization"}
    session = _session_with_outputs(model, folder, watched)

    sums: dict[str, Array] = {}  # of the first and the fourth powers: [2, channels]
    kept: dict[str, list[Array]] = defaultdict(list)
    counts = Counter[str]()
    peak = 0.0
    for sample in samples:
        feed = {item.name: sample[item.name] for item in session.get_inputs()}
        values = dict(zip(watched, session.run(watched, feed), strict=True))
        peak = max([peak, *(float(np.abs(values[name]).max()) for name in around_products)])
        for name in measured:
            tokens = values[name].reshape(-1, values[name].shape[-1])
            fourth_powers = np.square(np.square(tokens, dtype=np.float64))
            sums[name] = sums.get(name, 0) + np.array([tokens.sum(axis=0), fourth_powers.sum(axis=0)])
            counts[name] += len(tokens)
            if name in normalised:
                kept[name].append(tokens)

    stats = {}
    for name, total in sums.items():
        mean, fourth_moment = total / counts[name]
        stats[name] = ActivationStats(mean, fourth_moment, np.vstack(kept[name]) if kept[name] else None)
    return Activations(stats, peak)


def _session_with_outputs(model: ModelProto, folder: Path, names: list[str]) -> ort.InferenceSession:
    exposed = ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return ort.InferenceSession(exposed.SerializeToString(), options, ["CPUExecutionProvider"])
