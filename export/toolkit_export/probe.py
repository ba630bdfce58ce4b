"""A graph for finding out whether a processor computes the int8 product exactly."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from toolkit.backends.export import PROBE_WIDTH
from toolkit.tokens import Array
from toolkit_export.graph import CONTRIB
from toolkit_export.int8 import PAIR_LIMIT


def saturation_probe() -> ModelProto:
    """Return a graph of one int8 product with the largest pair of weights that an export has, scaled to two 127s."""
    pairs = np.tile([[127], [PAIR_LIMIT - 127]], (PROBE_WIDTH // 2, PROBE_WIDTH))
    constants: dict[str, Array] = {
        "weights": pairs.astype(np.int8),
        "scale": np.array(2 * 127 / PAIR_LIMIT, np.float32),
        "one": np.array(1, np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulIntegerToFloat", ["activations", "weights", "one", "scale"], ["logits"], domain=CONTRIB
            )
        ],
        "probe",
        [helper.make_tensor_value_info("activations", TensorProto.UINT8, ["rows", PROBE_WIDTH])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["rows", PROBE_WIDTH])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets)
