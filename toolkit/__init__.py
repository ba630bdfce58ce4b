"""Label very large text corpora from label names or a few examples."""

# ruff: noqa: F405

import importlib
import os
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError, UsageError

# ONNX Runtime reads this when it is first imported; its own switch comes after the start-up event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from toolkit.api import *  # noqa: F403

__all__ = [
    "Demonstrations",
    "Diagnosis",
    "Estimate",
    "Evaluation",
    "Filler",
    "Labeler",
    "Plan",
    "Prediction",
    "Sample",
    "Search",
    "Source",
    "Summary",
    "Task",
    "ToolkitError",
    "Training",
    "UsageError",
    "diagnose",
    "evaluate",
    "export",
    "sample",
    "search_prompts",
    "train_bundle",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, which keeps `toolkit --help` quick."""
    if name in __all__:
        return getattr(importlib.import_module("toolkit.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
