"""The processors that can run a graph: finding them, and opening an ONNX Runtime session on each.

On a GPU, BERT-shaped models, ModernBERT and causal models run packed, with no padding. DeBERTa and the rest run in
buckets whose rows are within 15% of their width, except where a bucket would be under 4,096 tokens. DeBERTa uses
memory-efficient attention, since cuDNN's plans anew for every batch shape. CUDA graphs are not used, since they need
fixed shapes. Embeddings and the head stay in fp32, and the fp32 tier has TF32 off. A model that overflows on the
export's sample text gets no fp16 graph. What fp32 costs beside fp16 is estimated from each card's peak rates.

A GPU's batch holds at most 32,768 tokens, which is enough to fill it. Its rows times its longest row are at most
65,536, the size of the packed kernel's workspace. It has at most 2^30 attention scores and 2^28 logits, since CUDA
kernels index in 32 bits. A single row with 2^31 attention scores stops the run, with the `max_tokens` that fits. When
memory runs out, every graph on that GPU frees what it is not using. If the batch still does not fit, that GPU goes on
with half as many tokens, and tries more again as batches succeed.

At load, each GPU graph runs the export's reference rows, alone and beside a row of up to 512 tokens. An fp32 logit may
be off by 0.002 plus 0.02% of the largest, or else the GPU is not used. An fp16 logit may be off by 20 times that, or
else fp32 alone is used, with a warning.
"""

import contextlib
import ctypes
import io
import math
import os
import platform
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Protocol

import numpy as np
import onnxruntime as ort

from toolkit.backends.export import INT8_PROBE, PROBE_WIDTH, Manifest, Precision
from toolkit.errors import ToolkitError, UsageError
from toolkit.extras import install_command
from toolkit.tokens import Array, Layout, usable_cores

OLDEST_DRIVER = 580  # the first for CUDA 13, which ONNX Runtime's wheel is built with
_OLDEST_CUDA = 13
# That wheel holds machine code for compute capabilities 7.5, 8.0, 8.6, 8.9, 9.0 and 12.0, and no PTX. Machine code
# runs on any later minor version too.
_OLDEST_MINOR_BY_MAJOR = {7: 5, 8: 0, 9: 0, 12: 0}

_CAPABILITY_MAJOR = 75  # values of CUdevice_attribute
_CAPABILITY_MINOR = 76

# The cost of an fp32 pass (without TF32) in fp16 passes, by compute capability. These are estimates from the cards'
# published peak rates, not measurements. Most cards have about four times the fp32 rate in fp16.
_EXACT_COSTS = {(7, 5): 5.0, (8, 0): 15.0, (9, 0): 15.0, (10, 0): 15.0, (10, 3): 15.0}
USUAL_EXACT_COST = 4.0

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

_NO_PREPACKING = {"session.disable_prepacking": "1"}
_SLOWER_THAN_THEIR_PARTS = ("SkipLayerNormFusion", "BiasGeluFusion")
_PER_OUTPUT_INPUTS = ("picks", "pooled", "targets")  # These have an entry for each output position.
_PROCESSOR_KEYS = ("model name", "flags", "Features", "CPU implementer", "CPU part")  # in /proc/cpuinfo

_OUT_OF_MEMORY = re.compile("failed to allocate|out of memory|alloc_failed|bad.alloc|available memory", re.IGNORECASE)

# The bits of the CUDA provider's `sdpa_kernel` option. cuDNN (8) is left out: it is the default on an H100 or RTX 50,
# and builds a plan for every new batch shape. A T4 has no flash attention, and uses the TensorRT kernels.
_ATTENTION_KERNELS = {"flash": 1, "memory-efficient": 2, "TensorRT fused": 4, "unfused": 16, "TensorRT flash": 32}

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def cpu_quota(root: Path = Path("/")) -> float:
    """Find the tightest quota of this process's control group and its ancestors, in cgroup v1 or v2.

    Args:
        root: The folder that holds `proc` and `sys`.

    Returns:
        The quota in cores, or infinity where there is none.
    """
    try:
        return min(map(_quota_of, _group_folders(root)), default=math.inf)
    except (OSError, ValueError):  # The system is not Linux, or hides /proc.
        return math.inf


def _group_folders(root: Path) -> Iterator[Path]:
    """The folder of each visible group that limits this process's CPU time."""
    groups = {}  # by the type of file system
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)

    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, source = line.partition(" - ")
        file_system = source.partition(" ")[0]
        if file_system not in groups:
            continue
        mounted_group, mount_point = mount.split()[3:5]
        mounted_group = mounted_group.replace(r"\134", "\\")  # systemd puts backslashes in the names of groups.
        folder = root / mount_point.lstrip("/")
        yield folder
        # A container may have its own group mounted as the top, while /proc gives that group's path on the host.
        if groups[file_system].is_relative_to(mounted_group):
            for name in groups[file_system].relative_to(mounted_group).parts:
                folder = folder / name
                yield folder


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines()


def _quota_of(folder: Path) -> float:
    """One group's quota in cores. With no quota, v2 writes "max" and v1 writes -1."""
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
        return int(quota) / int(period) if int(quota) > 0 else math.inf
    except (OSError, ValueError):
        return math.inf


@dataclass(frozen=True)
class Card:
    """One GPU."""

    name: str
    capability: tuple[int, int]  # the major and minor compute capability

    @property
    def exact_cost(self) -> float:
        """The estimated cost of an fp32 pass, in fp16 passes."""
        return _EXACT_COSTS.get(self.capability, USUAL_EXACT_COST)

    @property
    def is_supported(self) -> bool:
        """Whether ONNX Runtime's wheel has code for this card."""
        major, minor = self.capability
        return major in _OLDEST_MINOR_BY_MAJOR and minor >= _OLDEST_MINOR_BY_MAJOR[major]


def load_driver() -> ctypes.CDLL | None:
    """Load the driver's library, or return None where no driver is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


def describe_card(unit: int) -> Card | None:
    """Ask the driver about one GPU.

    Args:
        unit: The GPU's number among those that this process sees.

    Returns:
        The card, or None where there is no working driver or no such GPU.
    """
    driver = load_driver()
    handle = ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), unit):
        return None
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), handle)
    major = ctypes.c_int()
    minor = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, handle)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, handle)
    return Card(name.value.decode(errors="replace"), (major.value, minor.value))


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver runs, as major and minor, or None where there is no driver."""
    driver = load_driver()
    version = ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def why_unsupported(units: Iterable[int]) -> str:
    """Explain why ONNX Runtime's wheel cannot run on some GPUs.

    Another build of ONNX Runtime may run on them, so this explains a failure and is no reason not to try.

    Args:
        units: The GPUs' numbers.

    Returns:
        The cause and the remedy, or an empty string where the cards and the driver are supported.
    """
    for unit in units:
        card = describe_card(unit)
        if card and not card.is_supported:
            major, minor = card.capability
            return (
                f"GPU {unit} ({card.name}) has compute capability {major}.{minor}, and ONNX Runtime's wheel has code "
                "only for 7.5 to 9.0 and 12.0. Choose other GPUs or the CPU with `--device`, or install an ONNX "
                "Runtime that was built for this card."
            )
    version = driver_cuda_version()
    if version and version[0] < _OLDEST_CUDA:
        return (
            f"The NVIDIA driver runs CUDA {version[0]}.{version[1]} at most, and ONNX Runtime needs CUDA "
            f"{_OLDEST_CUDA}. Install driver {OLDEST_DRIVER} or later, or use `--device cpu`."
        )
    return ""


class DeviceError(ToolkitError):
    """A device cannot run the model, or computes it wrongly."""


class Session(Protocol):
    """A loaded graph. Several threads may run it at once."""

    input_names: frozenset[str]

    def run(self, inputs: dict[str, Array]) -> Array:
        """Return the graph's one output. Raises MemoryError where the batch does not fit."""


class OrtSession:
    """A graph on one execution provider, which never falls back to another.

    Args:
        graph: The ONNX file.
        provider: The name of the execution provider.
        provider_options: That provider's options.
        config: ONNX Runtime's session configuration entries.
        disabled_optimizers: The names of graph optimizers to leave out.
        threads: How many threads work on one batch.
    """

    def __init__(
        self,
        graph: Path,
        provider: str = CPU_PROVIDER,
        *,
        provider_options: Mapping[str, Any] | None = None,
        config: Mapping[str, str] | None = None,
        disabled_optimizers: Sequence[str] = (),
        threads: int = 1,
    ) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # A pattern is kept for every shape seen.
        options.log_severity_level = 4  # Failures arrive as exceptions.
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        providers = [(provider, provider_options or {})]
        self._session = ort.InferenceSession(
            graph, options, providers, enable_fallback=False, disabled_optimizers=disabled_optimizers
        )
        if self._session.get_providers()[0] != provider:
            raise RuntimeError(f"its {provider} did not start")
        self.input_names = frozenset(item.name for item in self._session.get_inputs())
        self._output = self._session.get_outputs()[0].name

    def run(self, inputs: dict[str, Array]) -> Array:
        """Return the graph's one output.

        Raises:
            MemoryError: The batch does not fit.
            DeviceError: The run failed for any other reason.
        """
        return self._run(inputs, None)

    def _run(self, inputs: dict[str, Array], options: ort.RunOptions | None) -> Array:
        try:
            binding = self._session.io_binding()
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output(self._output, "cpu")
            self._session.run_with_iobinding(binding, options)
            return binding.copy_outputs_to_cpu()[0]
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError from error
            raise DeviceError(f"ONNX Runtime could not run the model: {error}") from error


class MappedSession(OrtSession):
    """A graph whose fp32 weights are not prepacked, but read in place from their file, which processes then share.

    It loads in a tenth of the time, and each batch then costs about as much as 20 more tokens.
    """

    def run(self, inputs: dict[str, Array]) -> Array:
        """See `OrtSession.run`. A lone output position is doubled, since a product of one line has other rounding."""
        if len(inputs.get("picks", ())) != 1:
            return super().run(inputs)
        doubled = {name: inputs[name].repeat(2, axis=0) for name in _PER_OUTPUT_INPUTS if name in inputs}
        return super().run(inputs | doubled)[:1]


class CudaSession(OrtSession):
    """A graph on one GPU.

    Each session has an arena, which keeps the memory of its largest batch. When a GPU's memory runs out, all its
    sessions give back what they are not using. Doing that after every batch would stall the GPU for no gain.

    Args:
        graph: The ONNX file.
        unit: The GPU's number.
    """

    _used: ClassVar["weakref.WeakSet[CudaSession]"] = weakref.WeakSet()  # the sessions that have run a batch
    _used_lock = threading.Lock()

    def __init__(self, graph: Path, unit: int) -> None:
        self._unit = unit
        self._first_inputs: dict[str, Array] = {}  # These are the reference rows, so they are small.
        self._shrink_arenas()  # The weights need room.
        options = {"device_id": unit, "use_tf32": 0, "sdpa_kernel": sum(_ATTENTION_KERNELS.values())}
        super().__init__(graph, CUDA_PROVIDER, provider_options=options)

    def run(self, inputs: dict[str, Array]) -> Array:
        """Return the graph's one output.

        Raises:
            MemoryError: The batch does not fit, even in the memory that other sessions gave back.
            DeviceError: The run failed for any other reason.
        """
        if not self._first_inputs:
            with self._used_lock:
                self._first_inputs = inputs
                self._used.add(self)
        with contextlib.suppress(MemoryError):
            return self._run(inputs, None)
        self._shrink_arenas()
        return self._run(inputs, None)

    def _shrink_arenas(self) -> None:
        """Free the idle memory of every session on this GPU. ONNX Runtime does so only at the end of a run."""
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._unit}")
        with self._used_lock:
            sessions = [session for session in self._used if session._unit == self._unit]
        for session in sessions:
            with contextlib.suppress(MemoryError):
                session._run(session._first_inputs, options)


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
        if "int8" in graph.name:
            unsigned_weights = _int8_saturates(graph.with_name(INT8_PROBE))
            config = {"session.x64quantprecision": "1" if unsigned_weights else "0"}
            return OrtSession(graph, config=config, disabled_optimizers=_SLOWER_THAN_THEIR_PARTS)
        session = MappedSession(graph, config=_NO_PREPACKING, disabled_optimizers=_SLOWER_THAN_THEIR_PARTS)
        # Without `groups`, each length of row needs a batch of its own. Those are many, and repay prepacking.
        if "picks" in session.input_names and "groups" not in session.input_names:
            return OrtSession(graph, disabled_optimizers=_SLOWER_THAN_THEIR_PARTS)
        return session


class SingleBatchCpu(Cpu):
    """The CPU for a single fp32 batch: all threads work on it, and the weights are read in place from their file."""

    def _open(self, graph: Path) -> Session:
        return OrtSession(graph, config=_NO_PREPACKING, threads=self.workers_per_unit)


def cpu_identity() -> list[str]:
    """Describe what decides the CPU's kernels: ONNX Runtime's build, and the processor's model and features."""
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            processor = [line for line in takewhile(str.strip, lines) if line.startswith(_PROCESSOR_KEYS)]
    except OSError:
        processor = []
    return [ort.__version__, ort.get_build_info(), *(processor or [platform.node(), platform.processor()])]


def _int8_saturates(probe: Path) -> bool:
    """Whether an export's uint8 x int8 products overflow here, as those of release 0.3 do on x86 without VNNI.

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
        cards = [describe_card(unit) for unit in self.units]
        return max((card.exact_cost for card in cards if card), default=USUAL_EXACT_COST)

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
                f"{OLDEST_DRIVER} or later, and the CUDA libraries of the `gpu` extra: run "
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
    driver = load_driver()
    if driver is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise DeviceError(f"The NVIDIA driver does not start (CUDA error {status}). Check it with `nvidia-smi`.")
    return count.value


def allowed_cores() -> int:
    """Count the cores that this process may use, within its affinity and any control group's quota."""
    return math.ceil(min(usable_cores(), cpu_quota()))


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
