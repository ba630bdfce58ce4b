"""Turn a transformers checkpoint into an export. Only `cache` and `source` can be imported without torch."""

import os

import toolkit  # noqa: F401  (switches ONNX Runtime's telemetry off)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
