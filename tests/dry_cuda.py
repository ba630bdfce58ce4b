"""CUDA libraries that compute nothing, so that ONNX Runtime's real CUDA provider can load a graph without a GPU.

It then places the nodes, picks their kernels and checks their shapes as it would on an H100. The numbers are garbage.
Run as a script, with those libraries on the path, this prints what happened to each graph of the given exports.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime as ort

from toolkit.runtime import devices
from toolkit.runtime.engine import Loaded
from toolkit.runtime.export import Export, reference_sequences

PROVIDER = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
HEADERS = Path("/usr/local/cuda/include")
AVAILABLE = PROVIDER.exists() and (HEADERS / "driver_types.h").exists() and all(map(shutil.which, ("gcc", "nm")))

_ALLOCATE = "(void **p, size_t n) { *p = aligned_alloc(256, n + 256 - n % 256); return 0; }"
_COPY = "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }"
_HANDLE = "(void **p) { *p = malloc(8); return 0; }"
_BODIES = {
    **dict.fromkeys(["cudaMalloc", "cudaMallocHost", "cudaHostAlloc"], _ALLOCATE),
    **dict.fromkeys(["cudaMemcpy", "cudaMemcpyAsync"], _COPY),
    **dict.fromkeys(
        ["cublasCreate_v2", "cudnnCreate", "cublasLtCreate", "cudaStreamCreateWithFlags", "cudaEventCreateWithFlags"],
        _HANDLE,
    ),
    **dict.fromkeys(["cudaGetDeviceCount", "cuDeviceGetCount"], "(int *n) { *n = 1; return 0; }"),
    "cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    **dict.fromkeys(["cudaDriverGetVersion", "cudaRuntimeGetVersion"], "(int *n) { *n = 13000; return 0; }"),
    **dict.fromkeys(["cudaMemset", "cudaMemsetAsync"], "(void *p, int v, size_t n) { memset(p, v, n); return 0; }"),
    "cudaStreamIsCapturing": "(void *stream, int *status) { *status = 0; return 0; }",
    "cudaDeviceGetAttribute": "(int *value) { *value = 232448; return 0; }",
    "cudaMemGetInfo": "(size_t *free, size_t *all) { *free = *all = 1UL << 36; return 0; }",
    "cudaGetDeviceProperties": """(struct cudaDeviceProp *p) {
        *p = (struct cudaDeviceProp){.major = 9, .warpSize = 32, .multiProcessorCount = 132, .maxThreadsPerBlock = 1024,
            .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
            .sharedMemPerMultiprocessor = 233472, .totalGlobalMem = 1UL << 36, .maxThreadsDim = {1024, 1024, 64},
            .maxGridSize = {2147483647, 65535, 65535}};
        return 0; }""",
}


def build(folder):
    listing = subprocess.run(["nm", "-D", "--undefined-only", PROVIDER], capture_output=True, text=True, check=True)
    libraries = defaultdict(list, {"libcurand.so.10": [], "libcuda.so.1": ["cuDeviceGetCount"]})
    for name, library in re.findall(r" U ((?:__)?cu\w+)@?(\S*)", listing.stdout):
        libraries[library or "libcuda.so.1"].append(name)
    libraries["libcudnn.so.9"] = {
        name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())
    }
    for library, names in libraries.items():
        source = "#include <stdlib.h>\n#include <string.h>\n#include <driver_types.h>\n"
        source += "\n".join(f"long {name}{_BODIES.get(name, '() { return 0; }')}" for name in names)
        options = ["-shared", "-fPIC", "-w", f"-I{HEADERS}", f"-Wl,-soname,{library},--default-symver"]
        subprocess.run(["gcc", *options, "-o", folder / library, "-xc", "-"], input=source, text=True, check=True)
    return folder


def dry_run(export, graph):
    """The logits' shape, and the operators that ran on the CPU or copied between devices, with what they gave."""
    with tempfile.TemporaryDirectory() as folder:
        plain = ort.SessionOptions

        def profiled():
            options = plain()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            return options

        ort.SessionOptions = profiled
        device, (_, precision, *ending) = devices.gpus_named("cuda"), graph.stem.split("-")
        loaded = Loaded(export.folder, export.manifest, device, precision, *ending or ["words"])
        ort.SessionOptions, session, replay = plain, loaded.sessions[0], export.manifest.replay
        rows, past = reference_sequences(replay.rows, np.array(replay.words)), np.zeros(export.manifest.past_shape, "f")
        shape = session.run(loaded.inputs(rows, np.array(replay.words), 2, past)).shape
        events = json.loads(Path(session._session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["cat"] == "Node"]
    off_device = [
        (node["op_name"], *next(iter(node["output_type_shape"][0].items())))
        for node in nodes
        if node["provider"] != "CUDAExecutionProvider" or node["op_name"].startswith("Memcpy")
    ]
    return {"shape": shape, "off_device": off_device, "nodes": len(nodes)}


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        for path in sorted(folder.glob("cuda-*.onnx")):
            print(json.dumps({"graph": str(path), **dry_run(Export.open(folder), path)}), flush=True)
