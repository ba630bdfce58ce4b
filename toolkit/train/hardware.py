"""Where torch computes, in what precision, and how its results are made repeatable."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.errors import ToolkitError
from toolkit.runtime import devices

log = logging.getLogger(__name__)


def torch_device(name: str) -> torch.device:
    """Training uses one GPU: of several, the first."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", devices.gpus_named(name).units[0])
    remedy = "Install a CUDA build of torch, and check `nvidia-smi`"
    if name.startswith("cuda"):
        raise ToolkitError(f"torch {torch.__version__} cannot use a GPU here. {remedy}, or use `--device cpu`.")
    if name == "auto" and torch.version.cuda is None and _has_gpu():
        log.warning("Training on the CPU, because this torch has no CUDA. %s.", remedy)
    return torch.device("cpu")


def _has_gpu() -> bool:
    try:
        return devices.visible_gpus() > 0
    except devices.DeviceError:
        return False


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def session(device: torch.device, threads: int | None, seed: int) -> Iterator[None]:
    """Deterministic kernels. The caller's random state and settings come back afterwards."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads_before, strict_before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads or min(threads_before, devices.allowed_cores()))
    torch.use_deterministic_algorithms(strict_before or device.type == "cuda")  # Our CPU kernels are so anyway.
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    except torch.OutOfMemoryError:
        raise ToolkitError(
            f"Out of memory on {device}. Free some, lower `max_tokens` in the task, or choose a smaller model."
        ) from None
    finally:
        torch.set_num_threads(threads_before)
        torch.use_deterministic_algorithms(strict_before)
