"""What the tests ask of ONNX Runtime's CUDA provider. Each function runs in a process made by `DryCuda.call`."""

import gc
import json
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort

from tests.dry_cuda import UNITS, counter
from toolkit.backends import devices
from toolkit.backends.engine import Engine, LoadedGraph, OnnxBackend
from toolkit.backends.export import Export, parity_sequences
from toolkit.tokens import Ragged, Sequences


def _engine(folder, card):
    """An engine whose checks at load run, and pass whatever the garbage."""
    real_error = LoadedGraph.error

    def no_error(graph, rows):
        real_error(graph, rows)
        return 0

    with patch.object(LoadedGraph, "error", no_error):
        engine = Engine.open(Export.open(Path(folder)), f"cuda:{UNITS[card]}")
        assert engine.fastest == "fp16"
    return engine


def _run(engine, lengths, precision):
    """Run rows of these lengths, and return the number of rows in each batch."""
    lengths = np.array(lengths)
    ids = Ragged.from_flat(np.full(lengths.sum(), 7, np.int32), lengths)
    sequences = Sequences(ids, lengths, np.zeros((len(lengths), 1), int))
    shares = []
    with OnnxBackend(engine) as workers:
        workers.run(sequences, np.array([7, 8]), precision=precision, on_batch=shares.append)
    return [round(share * len(lengths)) for share in shares]


@contextmanager
def _native_output():
    """A file that receives what native code prints."""
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield file
        finally:
            os.dup2(stdout, 1)


def attention_kernels(folder, cards, length, default_kernels=False):
    """By card, the fp16 attention kernels that rows of one length get."""
    if default_kernels:
        devices._ATTENTION_KERNELS.clear()
    kernels = {}
    for card in cards:
        graph = LoadedGraph(
            Path(folder), Export.open(Path(folder)).manifest, devices.Cuda((UNITS[card],)), "fp16", "words"
        )
        ids = Ragged.repeat([7] * length, 2)
        past = np.zeros(graph.manifest.past_shape, np.float32)
        inputs = graph.inputs(Sequences(ids, ids.lengths, np.zeros((2, 1), int)), None, 1, past)
        with _native_output() as output:
            try:
                graph.sessions[UNITS[card]].run(inputs)
            except devices.DeviceError:
                if not default_kernels:  # The stand-in cuDNN cannot build a plan.
                    raise
            output.seek(0)
            kernels[card] = sorted(set(re.findall(r"DataType=fp16 SdpaKernel=(\w+)", output.read())))
    return kernels


def _profile(path):
    """The shape of a graph's output for the reference rows on an H100, and a record of each node that ran."""
    export = Export.open(path.parent)
    replay = export.manifest.parity_cases
    _, precision, *output_head = path.stem.split("-")
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        with patch.object(ort, "SessionOptions", return_value=options):
            device = devices.Cuda((UNITS["H100"],))
            graph = LoadedGraph(export.folder, export.manifest, device, precision, *output_head or ["words"])
        session = graph.sessions[UNITS["H100"]]
        words = np.array(replay.words)
        past = np.zeros(export.manifest.past_shape, np.float32)
        shape = session.run(graph.inputs(parity_sequences(replay.rows, words), words, 2, past)).shape
        events = json.loads(Path(session._session.end_profiling()).read_text())
    nodes = []
    for event in events:
        if event["cat"] == "Node":
            [(kind, dimensions)] = event["args"]["output_type_shape"][0].items()
            on_gpu = event["args"]["provider"] == devices.CUDA_PROVIDER
            operator = event["args"]["op_name"]
            nodes.append({"operator": operator, "on_gpu": on_gpu, "type": kind, "shape": dimensions})
    return {"shape": shape, "nodes": nodes}


def profiles(paths):
    """By path, what `_profile` gives for each graph."""
    return {path: _profile(Path(path)) for path in paths}


def peak_bytes(folder, card, lengths):
    """The most memory that a card holds while rows of these lengths run in fp16."""
    devices.Cuda.workers_per_unit = 1  # The peak then does not depend on how two threads overlap.
    _run(_engine(folder, card), lengths, "fp16")
    return counter("peak").value


def alternating_tiers(folder, length, cap_share, shrink=True):
    """Run full batches in fp32 and fp16 by turns, within a share of the memory that fp32 takes when it has plenty.

    Returns the tokens of each turn's batches, and how often memory was freed.
    """
    devices.Cuda.workers_per_unit = 1  # The peak then does not depend on how two threads overlap.
    lengths = [length] * (devices.Cuda.batch_tokens // length)
    _run(_engine(folder, "H100"), lengths, "fp32")
    counter("cap").value = int(cap_share * counter("peak").value)
    if not shrink:
        devices.CudaSession._shrink_arenas = lambda session: None
    engine = _engine(folder, "L4")
    gc.collect()  # The first engine's memory must not be freed while frees are counted.
    frees_before = counter("frees").value
    turns = [_run(engine, lengths, precision) for precision in ["fp32", "fp16"] * 3]
    return {"tokens": [max(rows) * length for rows in turns], "frees": counter("frees").value - frees_before}


def exact_costs():
    return {card: devices.Cuda((unit,)).exact_cost for card, unit in UNITS.items()}


def refusals(folder, cards):
    """By card, why an export does not load on it."""
    messages = {}
    for card in cards:
        try:
            Engine.open(Export.open(Path(folder)), f"cuda:{UNITS[card]}")
        except devices.DeviceError as error:
            messages[card] = str(error)
    return messages


if __name__ == "__main__":
    ort.preload_dlls = lambda: None  # It would load the real CUDA libraries that torch brings.
    print("\n" + json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
