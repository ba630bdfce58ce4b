"""The two ways to write a torch module as ONNX: Optimum where it is installed, and else the function that it wraps.

Both functions take the same arguments: the module, example inputs by name in the order of its `forward`, the dynamic
axes of its inputs and of its outputs, and the path to write.
"""

from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit_export.versions import INSTALLED_MAJOR

OPSET = 20
Axes = dict[str, dict[int, str]]


def has_optimum() -> bool:
    """Say whether optimum-onnx is installed, beside a transformers that it works with."""
    return INSTALLED_MAJOR == 4 and any(metadata.distributions(name="optimum-onnx"))


def export_with_optimum(
    module: nn.Module, inputs: dict[str, Tensor], axes: Axes, output_axes: Axes, path: Path
) -> None:
    """Export through Optimum."""
    from optimum.exporters.onnx import OnnxConfig, export
    from optimum.utils import NormalizedTextConfig

    example = inputs

    class Config(OnnxConfig):
        NORMALIZED_CONFIG_CLASS = NormalizedTextConfig
        inputs = axes
        outputs = output_axes

        def generate_dummy_inputs(self, framework: str = "pt", **_: Any) -> dict[str, Tensor]:
            return example

    export(module, Config(module.config, task="feature-extraction"), path, opset=OPSET, disable_dynamic_axes_fix=True)


def export_with_torch(module: nn.Module, inputs: dict[str, Tensor], axes: Axes, output_axes: Axes, path: Path) -> None:
    """Export through torch's TorchScript exporter, as Optimum does."""
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=list(output_axes),
        dynamic_axes=axes | output_axes,
        opset_version=OPSET,
        dynamo=False,
    )
