"""Where torch computes, in what precision, and how its results are made repeatable."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.backends import devices
from toolkit.errors import ToolkitError

log = logging.getLogger(__name__)


def torch_device(name: str) -> torch.device:
    """Choose where to train. Training uses one GPU: of several, the first.

    Args:
        name: "auto", "cpu", "cuda", or chosen GPUs such as "cuda:1". With "auto", a GPU that torch cannot use gives
            a warning, and the CPU is used.

    Returns:
        The device.

    Raises:
        ToolkitError: A GPU was asked for, and torch cannot use it.
    """
    if name == "cpu":
        return torch.device("cpu")
    try:
        if name != "auto" or devices.visible_gpus():
            return _working_gpu(name)
    except ToolkitError as error:
        if name != "auto":
            raise
        log.warning("Training on the CPU, because the GPU cannot be used. %s", error)
    return torch.device("cpu")


def _working_gpu(name: str) -> torch.device:
    """The first of the named GPUs, once a kernel has run on it. Raises ToolkitError with the cause otherwise."""
    if not torch.cuda.is_available():
        raise ToolkitError(f"torch {torch.__version__} cannot use a GPU here. {_why_no_cuda()}, or use `--device cpu`.")
    device = torch.device("cuda", devices.gpus_named(name).units[0])
    try:
        torch.ones(1, device=device).item()  # torch lists a card as available even where it has no code for it.
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ToolkitError(
            f"torch {torch.__version__} cannot run on GPU {device.index}: {cause}. "
            "Free its memory, install a build of torch for this card, or use `--device cpu`."
        ) from error
    return device


def _why_no_cuda() -> str:
    """The cause and the remedy, where torch finds no GPU."""
    if torch.version.cuda is None:
        return "Install a CUDA build of torch"
    needed = int(torch.version.cuda.partition(".")[0])
    driver = devices.driver_cuda_version()
    if driver and driver[0] < needed:
        return (
            f"It is built for CUDA {needed}, and the NVIDIA driver runs CUDA {driver[0]}.{driver[1]} at most. Update "
            f"the driver (CUDA 13 needs {devices.OLDEST_DRIVER} or later), install a torch for CUDA {driver[0]}"
        )
    return "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def has_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def session(device: torch.device, threads: int | None, seed: int) -> Iterator[None]:
    """Make torch repeatable inside the block. The caller's random state and settings come back afterwards.

    Args:
        device: Where torch computes.
        threads: The CPU's threads, by default one for each allowed core.
        seed: The seed of torch's random numbers.

    Raises:
        ToolkitError: The device ran out of memory.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads_before = torch.get_num_threads()
    strict_before = torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads or min(threads_before, devices.allowed_cores()))
    torch.use_deterministic_algorithms(strict_before or device.type == "cuda")  # Our CPU kernels are so anyway.
    torch.set_flush_denormal(True)  # Late in training, gradients get so small that a CPU takes its slow path.
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    except torch.OutOfMemoryError:
        raise ToolkitError(
            f"Out of memory on {device}. Free some, lower `max_tokens` in the task, or choose a smaller model."
        ) from None
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads_before)
        torch.use_deterministic_algorithms(strict_before)
