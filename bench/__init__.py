"""Speed and memory, beside peers. Importing this switches off every peer's usage reporting."""

import os

os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    TRANSFORMERS_VERBOSITY="error",
)
