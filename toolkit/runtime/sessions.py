"""A graph that ONNX Runtime has loaded, on the CPU or on one GPU."""

import contextlib
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import onnxruntime as ort

from toolkit.errors import ToolkitError
from toolkit.tokens import Array

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

_OUT_OF_MEMORY = re.compile("failed to allocate|out of memory|alloc_failed|bad.alloc|available memory", re.IGNORECASE)

# The bits of the CUDA provider's `sdpa_kernel` option. cuDNN (8) is left out: it is the default on an H100 or RTX 50,
# and builds a plan for every new batch shape. A T4 has no flash attention, and uses the TensorRT kernels.
_ATTENTION_KERNELS = {"flash": 1, "memory-efficient": 2, "TensorRT fused": 4, "unfused": 16, "TensorRT flash": 32}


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
