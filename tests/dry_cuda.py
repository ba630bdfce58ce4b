"""CUDA libraries that compute nothing, so that ONNX Runtime's real CUDA provider can run a graph without a GPU.

The provider then places the nodes, picks their kernels, checks their shapes and allocates their memory as it would on
a real card. The numbers are garbage. Each card of `CARDS` is one GPU, numbered in that order.

`DryCuda` builds the libraries, and calls a function of `tests.dry_runs` in a process that has them on its path.
"""

import ctypes
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

PROVIDER = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
HEADERS = Path("/usr/local/cuda/include")
AVAILABLE = PROVIDER.exists() and (HEADERS / "driver_types.h").exists() and all(map(shutil.which, ("gcc", "nm")))
CUDNN_VERSION = 91900


class Card(NamedTuple):
    major: int
    minor: int
    multiprocessors: int
    shared_bytes: int  # the most shared memory that a block can have
    gibibytes: int


CARDS = {
    "T4": Card(7, 5, 40, 65536, 15),
    "A100": Card(8, 0, 108, 166912, 40),
    "L4": Card(8, 9, 58, 101376, 22),
    "H100": Card(9, 0, 132, 232448, 80),
    "RTX 5090": Card(12, 0, 170, 101376, 32),
    "V100": Card(7, 0, 80, 98304, 16),
    "B200": Card(10, 0, 148, 232448, 180),
}
UNITS = {name: unit for unit, name in enumerate(CARDS)}

_CARD_ROWS = ", ".join(f'{{"{name}", {", ".join(map(str, card))}}}' for name, card in CARDS.items())
_PRELUDE = f"""
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <driver_types.h>
#define CARD_COUNT {len(CARDS)}
static const struct {{ char *name; int major, minor, multiprocessors, shared_bytes; size_t gibibytes; }} cards[] =
    {{{_CARD_ROWS}}};
static __thread int current, last_error;
static int driver_version() {{ return atoi(getenv("DRY_CUDA_DRIVER") ?: "13000"); }}
static int attribute(int which, int unit) {{
    return which == 75 ? cards[unit].major : which == 76 ? cards[unit].minor
        : which == 16 ? cards[unit].multiprocessors : cards[unit].shared_bytes;
}}
"""
# The counters that `counter` reads and sets. A cap of 0 leaves a card its own memory.
_RUNTIME_STATE = """
size_t dry_cap, dry_peak, dry_launches, dry_frees, dry_used[CARD_COUNT];
static size_t capacity() { return dry_cap ?: cards[current].gibibytes << 30; }
static int launch() {
    dry_launches++;
    int has_code = cards[current].major != 10 && cards[current].major * 10 + cards[current].minor >= 75;
    return has_code ? 0 : (last_error = cudaErrorNoKernelImageForDevice);
}
"""
_HOST_ALLOCATE = "(void **p, size_t n) { *p = aligned_alloc(256, n + 256 - n % 256); return 0; }"
# Only small buffers are written, so that a large one takes none of the host's memory.
_COPY = "(void *to, void *from, size_t n) { if (n < 1 << 22) memmove(to, from, n); return 0; }"
_FILL = "(void *p, int value, size_t n) { if (n < 1 << 22) memset(p, value, n); return 0; }"
_HANDLE = "(void **p) { *p = malloc(8); return 0; }"
_ERROR_TEXT = """(int error) {
    return (long)(error == cudaErrorMemoryAllocation ? "out of memory"
        : error == cudaErrorNoKernelImageForDevice ? "no kernel image is available" : "another error"); }"""
_BODIES = {
    "cudaMalloc": """(void **p, size_t n) {
        size_t used = __sync_add_and_fetch(&dry_used[current], n);
        if (used > capacity()) { __sync_sub_and_fetch(&dry_used[current], n); return cudaErrorMemoryAllocation; }
        if (used > dry_peak) dry_peak = used;
        size_t *block = mmap(0, n + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        block[0] = n;
        block[1] = current;
        *p = (char *)block + 4096;
        return 0; }""",
    "cudaFree": """(char *p) {
        if (!p) return 0;
        size_t *block = (size_t *)(p - 4096);
        dry_frees++;
        __sync_sub_and_fetch(&dry_used[block[1]], block[0]);
        return munmap(block, block[0] + 4096); }""",
    "cudaMemGetInfo": "(size_t *free, size_t *all) { *all = capacity(); *free = *all - dry_used[current]; return 0; }",
    **dict.fromkeys(["cudaMallocHost", "cudaHostAlloc"], _HOST_ALLOCATE),
    **dict.fromkeys(["cudaMemcpy", "cudaMemcpyAsync"], _COPY),
    **dict.fromkeys(["cudaMemset", "cudaMemsetAsync"], _FILL),
    **dict.fromkeys(["cublasCreate_v2", "cudnnCreate", "cublasLtCreate"], _HANDLE),
    **dict.fromkeys(["cudaStreamCreateWithFlags", "cudaEventCreateWithFlags"], _HANDLE),
    **dict.fromkeys(["cudaGetDeviceCount", "cuDeviceGetCount"], "(int *n) { *n = CARD_COUNT; return 0; }"),
    **dict.fromkeys(["cudaDriverGetVersion", "cuDriverGetVersion"], "(int *n) { *n = driver_version(); return 0; }"),
    **dict.fromkeys(["cudaGetErrorString", "cudaGetErrorName"], _ERROR_TEXT),
    **dict.fromkeys(["cudaLaunchKernel", "cudaLaunchKernelExC", "__cudaLaunchKernel"], "() { return launch(); }"),
    **dict.fromkeys(
        ["cudaDeviceGetAttribute", "cuDeviceGetAttribute"],
        "(int *value, int which, int unit) { *value = attribute(which, unit); return 0; }",
    ),
    "cudaGetLastError": "() { int error = last_error; last_error = 0; return error; }",
    "cudaGetDevice": "(int *unit) { *unit = current; return 0; }",
    "cudaSetDevice": """(int unit) {
        current = unit;
        return driver_version() < 13000 ? cudaErrorInsufficientDriver : 0; }""",
    "cuDeviceGet": "(int *handle, int unit) { *handle = unit; return 0; }",
    "cuDeviceGetName": "(char *name, int size, int unit) { strncpy(name, cards[unit].name, size); return 0; }",
    "cudaRuntimeGetVersion": "(int *n) { *n = 13000; return 0; }",
    "cudnnGetVersion": f"() {{ return {CUDNN_VERSION}; }}",
    "cudnnGetCudartVersion": "() { return 13000; }",
    "cudaStreamIsCapturing": "(void *stream, int *status) { *status = 0; return 0; }",
    "cudaGetDeviceProperties": """(struct cudaDeviceProp *p, int unit) {
        *p = (struct cudaDeviceProp){.major = cards[unit].major, .minor = cards[unit].minor, .warpSize = 32,
            .multiProcessorCount = cards[unit].multiprocessors, .maxThreadsPerBlock = 1024,
            .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 49152,
            .sharedMemPerBlockOptin = cards[unit].shared_bytes,
            .sharedMemPerMultiprocessor = cards[unit].shared_bytes + 1024,
            .totalGlobalMem = cards[unit].gibibytes << 30, .maxThreadsDim = {1024, 1024, 64},
            .maxGridSize = {2147483647, 65535, 65535}};
        return 0; }""",
}


def _symbols_by_library():
    """The functions that the provider links to, and those that it looks up by name in the driver and in cuDNN."""
    listing = subprocess.run(["nm", "-D", "--undefined-only", PROVIDER], capture_output=True, text=True, check=True)
    libraries = defaultdict(set, {"libcurand.so.10": set()})
    for name, library in re.findall(r" U ((?:__)?cu\w+)@?(\S*)", listing.stdout):
        libraries[library or "libcuda.so.1"].add(name)
    libraries["libcuda.so.1"].update(name for name in _BODIES if re.match("cu[A-Z]", name))
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for name in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", content):
            libraries["libcudnn.so.9" if name.startswith(b"cudnn") else "libcuda.so.1"].add(name.decode())
    return libraries


class DryCuda:
    """The stand-in libraries, built in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        for library, names in _symbols_by_library().items():
            source = _PRELUDE + (_RUNTIME_STATE if library.startswith("libcudart") else "")
            source += "\n".join(f"long {name}{_BODIES.get(name, '() { return 0; }')}" for name in names)
            options = ["-shared", "-fPIC", "-w", f"-I{HEADERS}", f"-Wl,-soname,{library},--default-symver"]
            subprocess.run(["gcc", *options, "-o", folder / library, "-xc", "-"], input=source, text=True, check=True)

    def call(self, function, *arguments, driver=13000):
        """The result of a function of `tests.dry_runs`. Its arguments and its result pass through JSON."""
        settings = {
            "LD_LIBRARY_PATH": str(self.folder),
            "DRY_CUDA_DRIVER": str(driver),
            "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1",
        }
        command = [sys.executable, "-m", "tests.dry_runs", function.__name__, json.dumps(arguments, default=str)]
        printed = subprocess.check_output(command, env=os.environ | settings, text=True, timeout=300)
        return json.loads(printed.splitlines()[-1])


def counter(name):
    """One of the stand-in runtime's counters, in a process that has loaded it: cap, peak, launches or frees."""
    return ctypes.c_size_t.in_dll(ctypes.CDLL("libcudart.so.13"), f"dry_{name}")
