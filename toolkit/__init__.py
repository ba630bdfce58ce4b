"""Label very large text corpora from label names or a few examples."""

import os

import lazy_loader

# ONNX Runtime reads this when it is first imported; its own switch comes after the start-up event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# __init__.pyi lists the public names. Each is imported on first use, so a command waits only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
