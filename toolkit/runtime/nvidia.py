"""What the NVIDIA driver says about itself and its GPUs. Asking takes no GPU memory."""

import ctypes
import os
from collections.abc import Iterable
from dataclasses import dataclass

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
