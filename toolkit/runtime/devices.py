"""The processors that can run a graph, and how to open a session on each."""

import contextlib
import ctypes
import io
import math
import os
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime as ort

from toolkit.errors import UsageError
from toolkit.extras import install_command
from toolkit.runtime import cgroups, nvidia
from toolkit.runtime.export import INT8_PROBE, PROBE_WIDTH, Layout, Manifest, Precision
from toolkit.runtime.sessions import CUDA_PROVIDER, CudaSession, DeviceError, OrtSession, Session

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Device(Protocol):
    """One or more processors of one kind. Each unit has its own sessions, shared by its worker threads."""

    @property
    def kind(self) -> str:
        """The first part of the names of this device's graphs."""

    @property
    def fast(self) -> Precision:
        """The precision of the fast tier."""

    @property
    def exact_cost(self) -> float:
        """The cost of an fp32 pass, in passes of the fast precision. The values for GPUs are estimates."""

    @property
    def units(self) -> tuple[int, ...]:
        """The processors' numbers."""

    @property
    def workers_per_unit(self) -> int:
        """How many batches a unit runs at once."""

    @property
    def batch_tokens(self) -> int:
        """The most tokens in a batch of several rows."""

    @property
    def window_tokens(self) -> int:
        """How many tokens to hand over at once, so that the batches are full and all workers are busy."""

    @property
    def threads(self) -> int:
        """The CPU cores that it is to use."""

    def with_threads(self, threads: int) -> "Device":
        """Return the same kind of device with another number of cores."""

    def layout(self, manifest: Manifest) -> Layout:
        """How this device's graphs of an export take a batch."""

    def open(self, graph: Path, unit: int) -> Session:
        """Load a graph on one unit. Raises DeviceError where that fails."""


@dataclass(frozen=True)
class Cpu:
    """Single-threaded workers that share a session. Rows of equal length need no padding, and share no rounding."""

    workers_per_unit: int
    kind = "cpu"
    fast: Precision = "int8"
    exact_cost = 3.0
    units = (0,)
    batch_tokens = 512

    @property
    def window_tokens(self) -> int:
        return 32_768 * max(self.workers_per_unit, 2)

    @property
    def threads(self) -> int:
        return self.workers_per_unit

    def with_threads(self, threads: int) -> Device:
        return replace(self, workers_per_unit=threads)

    def __str__(self) -> str:
        noun = "threads" if self.workers_per_unit > 1 else "thread"
        return f"cpu ({self.workers_per_unit} {noun})"

    def layout(self, manifest: Manifest) -> Layout:
        return "equal"

    def open(self, graph: Path, unit: int) -> Session:
        try:
            return self._open(graph)
        except Exception as error:
            raise DeviceError(f"ONNX Runtime cannot load {graph}: {error}. Export the model again.") from error

    def _open(self, graph: Path) -> Session:
        unsigned_weights = _int8_saturates(graph.with_name(INT8_PROBE))
        config = {"session.x64quantprecision": "1" if unsigned_weights else "0"}
        slower_than_their_parts = ("SkipLayerNormFusion", "BiasGeluFusion")
        return OrtSession(graph, config=config, disabled_optimizers=slower_than_their_parts)


class SingleBatchCpu(Cpu):
    """The CPU for a single fp32 batch: all threads work on it, and the weights are read in place from their file."""

    def _open(self, graph: Path) -> Session:
        return OrtSession(graph, config={"session.disable_prepacking": "1"}, threads=self.workers_per_unit)


def _int8_saturates(probe: Path) -> bool:
    """Whether this processor adds uint8 x int8 products in 16 bits, as x86 without VNNI does.

    Unsigned weights are exact everywhere, but nearly halve the speed of the processors that do not need them.
    """
    activations = np.full((4, PROBE_WIDTH), 255, np.uint8)
    sums = OrtSession(probe, config={"session.x64quantprecision": "0"}).run({"activations": activations})
    return bool((sums != 255 * 127 * PROBE_WIDTH).any())


@dataclass(frozen=True)
class Cuda:
    """GPUs. With two workers each, one batch is copied and launched while the other computes."""

    units: tuple[int, ...]
    kind = "cuda"
    fast: Precision = "fp16"
    workers_per_unit = 2
    threads = 1
    batch_tokens = 32_768

    @cached_property
    def exact_cost(self) -> float:
        """The highest estimate among these cards, or a usual card's where the driver cannot be asked."""
        cards = [nvidia.describe_card(unit) for unit in self.units]
        return max((card.exact_cost for card in cards if card), default=nvidia.USUAL_EXACT_COST)

    @property
    def window_tokens(self) -> int:
        return 16 * self.batch_tokens * len(self.units)

    def with_threads(self, threads: int) -> Device:
        return self

    def __str__(self) -> str:
        return "cuda:" + ",".join(map(str, self.units))

    def layout(self, manifest: Manifest) -> Layout:
        return manifest.cuda_layout

    def open(self, graph: Path, unit: int) -> Session:
        if CUDA_PROVIDER not in ort.get_available_providers():
            raise DeviceError(
                "The installed ONNX Runtime is the CPU-only build. "
                f"Run `pip uninstall onnxruntime onnxruntime-gpu`, then `{install_command('gpu')}`."
            )
        complaint = _load_cuda_libraries()
        try:
            return CudaSession(graph, unit)
        except Exception as error:
            raise DeviceError(
                f"ONNX Runtime cannot use GPU {unit}: {complaint or error}. It needs free GPU memory, NVIDIA driver "
                f"{nvidia.OLDEST_DRIVER} or later, and the CUDA libraries of the `gpu` extra: run "
                f"`{install_command('gpu')}`."
            ) from error


@cache
def _load_cuda_libraries() -> str:
    """Load CUDA and cuDNN, and return the first complaint. ONNX Runtime prints these, and stdout may be our output."""
    ort.set_default_logger_severity(3)  # It warns of plugins that we do not use.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return next((line for line in printed.getvalue().splitlines() if line.startswith("Failed")), "")


def visible_gpus() -> int:
    """Count the GPUs that the NVIDIA driver shows this process.

    Raises:
        DeviceError: The driver is installed but does not start.
    """
    driver = nvidia.load_driver()
    if driver is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise DeviceError(f"The NVIDIA driver does not start (CUDA error {status}). Check it with `nvidia-smi`.")
    return count.value


def allowed_cores() -> int:
    """Count the cores that this process may use, within its affinity and any control group's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_quota()))


def check_device_name(name: str) -> None:
    """Raise UsageError unless `name` is a value that `--device` takes."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", name):
        raise UsageError(f"Unknown device {name!r}. Use auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")


def gpus_named(name: str) -> Cuda:
    """Find the GPUs that a device name stands for.

    Args:
        name: `cuda` for all visible GPUs, or chosen ones such as `cuda:0,1`.

    Returns:
        Those GPUs, in the order given.

    Raises:
        DeviceError: No GPU is visible, or a chosen one is not.
    """
    count = visible_gpus()
    if not count:
        raise DeviceError(
            "No NVIDIA GPU is visible: the driver is absent or shows none. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use `--device cpu`."
        )
    units = tuple(dict.fromkeys(map(int, re.findall(r"\d+", name)))) or tuple(range(count))
    if max(units) >= count:
        raise DeviceError(f"There is no GPU {max(units)}: the visible ones are numbered 0 to {count - 1}.")
    return Cuda(units)
