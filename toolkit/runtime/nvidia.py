"""What the NVIDIA driver says about itself and its GPUs. Asking takes no GPU memory."""

import ctypes
import os
from dataclasses import dataclass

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
