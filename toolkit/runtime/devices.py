"""The processors that can run a graph, and how to open a session on each."""

import contextlib
import ctypes
import io
import math
import os
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime as ort

from toolkit.errors import ToolkitError, UsageError
from toolkit.extras import install_command
from toolkit.runtime import nvidia
from toolkit.runtime.export import INT8_PROBE, PROBE_WIDTH, Layout, Manifest, Precision
from toolkit.tokens import Array

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class DeviceError(ToolkitError):
    """A device cannot run the model, or computes it wrongly."""


class Session(Protocol):
    input_names: frozenset[str]

    def run(self, inputs: dict[str, Array]) -> Array:
        """The graph's one output. Raises MemoryError where the batch does not fit."""


class Device(Protocol):
    """One or more processors of one kind. Each unit has its own sessions, shared by its worker threads."""

    @property
    def kind(self) -> str: ...
    @property
    def fast(self) -> Precision: ...
    @property
    def exact_cost(self) -> float:
        """The cost of an fp32 pass, in passes of the fast precision. The values for GPUs are estimates."""

    @property
    def units(self) -> tuple[int, ...]: ...
    @property
    def workers_per_unit(self) -> int: ...
    @property
    def batch_tokens(self) -> int: ...
    @property
    def window_tokens(self) -> int: ...
    def layout(self, manifest: Manifest) -> Layout: ...
    def open(self, graph: Path, unit: int) -> Session: ...


class OrtSession:
    def __init__(
        self,
        graph: Path,
        provider: str,
        settings: dict[str, Any],
        disabled: tuple[str, ...] = (),
        unsigned_weights: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # A pattern is kept for every shape seen.
        options.log_severity_level = 4  # Failures arrive as exceptions.
        options.add_session_config_entry("session.x64quantprecision", str(int(unsigned_weights)))
        self._session = ort.InferenceSession(
            graph, options, [(provider, settings)], enable_fallback=False, disabled_optimizers=disabled
        )
        if self._session.get_providers()[0] != provider:
            raise RuntimeError(f"its {provider} did not start")
        self.input_names = frozenset(item.name for item in self._session.get_inputs())
        self._output = self._session.get_outputs()[0].name

    def run(self, inputs: dict[str, Array]) -> Array:
        try:
            binding = self._session.io_binding()
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output(self._output, "cpu")
            self._session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()[0]
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if re.search("failed to allocate|out of memory|alloc_failed|bad.alloc|available memory", str(error), re.I):
                raise MemoryError from error
            raise DeviceError(f"ONNX Runtime could not run the model: {error}") from error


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

    def __str__(self) -> str:
        return f"cpu ({self.workers_per_unit} thread{'s' * (self.workers_per_unit > 1)})"

    def layout(self, manifest: Manifest) -> Layout:
        return "equal"

    def open(self, graph: Path, unit: int) -> Session:
        try:
            # On a CPU these fused operators are slower than their parts.
            slower = ("SkipLayerNormFusion", "BiasGeluFusion")
            return OrtSession(graph, _CPU, {}, slower, _int8_saturates(graph.with_name(INT8_PROBE)))
        except Exception as error:
            raise DeviceError(f"ONNX Runtime cannot load {graph}: {error}. Export the model again.") from error


def _int8_saturates(probe: Path) -> bool:
    """Whether this processor adds uint8 x int8 products in 16 bits, as x86 without VNNI does.

    Unsigned weights are exact everywhere, but nearly halve the speed of the processors that do not need them.
    """
    activations = np.full((4, PROBE_WIDTH), 255, np.uint8)
    return bool((OrtSession(probe, _CPU, {}).run({"activations": activations}) != 255 * 127 * PROBE_WIDTH).any())


@dataclass(frozen=True)
class Cuda:
    """GPUs. With two workers each, one batch is copied and launched while the other computes."""

    units: tuple[int, ...]
    kind = "cuda"
    fast: Precision = "fp16"
    workers_per_unit = 2
    batch_tokens = 32_768

    @cached_property
    def exact_cost(self) -> float:
        """An estimate for the dearest of these cards, or for a usual card where the driver cannot be asked."""
        cards = [nvidia.describe_card(unit) for unit in self.units]
        return max((card.exact_cost for card in cards if card), default=nvidia.USUAL_EXACT_COST)

    @property
    def window_tokens(self) -> int:
        return 16 * self.batch_tokens * len(self.units)

    def __str__(self) -> str:
        return "cuda:" + ",".join(map(str, self.units))

    def layout(self, manifest: Manifest) -> Layout:
        return manifest.cuda_layout

    def open(self, graph: Path, unit: int) -> Session:
        if _CUDA not in ort.get_available_providers():
            raise DeviceError(
                "The installed ONNX Runtime is the CPU-only build. "
                f"Run `pip uninstall onnxruntime onnxruntime-gpu`, then `{install_command('gpu')}`."
            )
        complaints = _load_cuda_libraries()
        try:
            return OrtSession(graph, _CUDA, {"device_id": unit, "use_tf32": 0})
        except Exception as error:
            raise DeviceError(
                f"ONNX Runtime cannot use GPU {unit}: {complaints or error}. It needs free GPU memory, a driver for "
                f"CUDA 13, and the CUDA libraries of the `gpu` extra: run `{install_command('gpu')}`."
            ) from error


@cache
def _load_cuda_libraries() -> str:
    """Load CUDA and cuDNN, and return the first complaint. ONNX Runtime prints these, and stdout may be our output."""
    ort.set_default_logger_severity(3)  # It warns of plugins that we do not use.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return next((line for line in printed.getvalue().splitlines() if line.startswith("Failed")), "")


def visible_gpus() -> int:
    """How many GPUs the NVIDIA driver shows this process. Raises DeviceError where the driver is there but broken."""
    driver = nvidia.load_driver()
    if driver is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, 100):  # 100: no device
        raise DeviceError(f"The NVIDIA driver does not start (CUDA error {status}). Check it with `nvidia-smi`.")
    return count.value


def allowed_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", name):
        raise UsageError(f"Unknown device {name!r}. Use auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")


def gpus_named(name: str) -> Cuda:
    """The GPUs that `cuda` or `cuda:0,1` stands for."""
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
