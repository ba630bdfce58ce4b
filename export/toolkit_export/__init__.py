"""Turn a transformers checkpoint into an export. Importing `cache` or `source` does not import torch."""

import os

import toolkit  # noqa: F401  (switches ONNX Runtime's telemetry off)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
