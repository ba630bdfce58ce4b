"""Where the int8 graph's time goes, and what share of a bare int8 product's rate it reaches.

    python -m bench.operators bench/tasks/roberta-sst2.toml corpus.jsonl

The batches are those of a real run. The bare product is one MatMulIntegerToFloat at each of the model's shapes, on a
full batch, with its weights in the cache. Everything runs on as many threads as labelling does.
"""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
import typer
from msgspec import structs
from onnx import TensorProto, helper, numpy_helper

from bench.common import Rows, print_table, read_rows, setting, timed
from toolkit import Labeler
from toolkit.backends.engine import Engine
from toolkit.backends.export import graph_name

PRODUCTS = ("MatMulIntegerToFloat", "MatMulInteger", "DynamicQuantizeMatMul", "QGemm")
Shape = tuple[int, int]  # of a product's weights
Inputs = dict[str, np.ndarray]


def on_workers(engine: Engine, run: Callable[[Inputs], object], batches: Iterable[Inputs]) -> float:
    def discarding(inputs: Inputs) -> None:
        run(inputs)

    with ThreadPoolExecutor(engine.device.workers_per_unit) as pool:
        return timed(lambda: list(pool.map(discarding, batches)))


def real_batches(labeler: Labeler, session: Any, rows: Rows) -> list[Inputs]:
    plan = structs.replace(labeler.fit(rows[:1]), precision="int8")
    with patch.object(session, "run", wraps=session.run) as run:
        list(labeler.label(rows, plan=plan))
    return [call.args[0] for call in run.call_args_list]


def profile(engine: Engine, graph: Path, batches: list[Inputs]) -> list[dict[str, Any]]:
    """An event for each node in each batch, from a session with the product's own settings."""
    plain = ort.SessionOptions
    with tempfile.TemporaryDirectory() as folder:

        def profiling() -> ort.SessionOptions:
            options = plain()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/{next(serial)}"
            return options

        serial = count()
        with patch.object(ort, "SessionOptions", profiling):
            session: Any = engine.device.open(graph, 0)
        on_workers(engine, session.run, batches)
        events = json.loads(Path(session._session.end_profiling()).read_text())
    if sum(event["name"] == "model_run" for event in events) != len(batches):
        raise typer.BadParameter("The profiler ran out of room for events. Give fewer --rows.")
    # The nodes in a branch have events of their own.
    return [event for event in events if event["name"].endswith("_kernel_time") and event["args"]["op_name"] != "If"]


def products_in(events: list[dict[str, Any]]) -> Counter[Shape]:
    """The multiplications and additions at each shape."""
    operations: Counter[Shape] = Counter()
    for own in (event["args"] for event in events if event["args"]["op_name"] in PRODUCTS):
        [source], [target] = (own[side][0].values() for side in ("input_type_shape", "output_type_shape"))
        operations[source[-1], target[-1]] += 2 * math.prod(source) * target[-1]
    return operations


def bare_rate(engine: Engine, shape: Shape, seconds: float = 0.5) -> float:
    """Operations a second."""
    chance, tokens = np.random.default_rng(0), engine.device.batch_tokens
    constants = {"weights": chance.integers(-127, 128, shape, np.int8), "one": np.array(1, np.float32)}
    graph = helper.make_graph(
        [helper.make_node(PRODUCTS[0], ["x", "weights", "one", "one"], ["y"], domain="com.microsoft")],
        "bare",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [tokens, shape[0]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [tokens, shape[1]])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model, options = helper.make_model(graph, ir_version=9, opset_imports=opsets), ort.SessionOptions()
    options.intra_op_num_threads = 1
    run = partial(ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run, None)
    inputs = {"x": chance.integers(0, 256, (tokens, shape[0]), np.uint8)}
    calls = math.ceil(20 * seconds / on_workers(engine, run, [inputs] * 20))
    return 2 * tokens * math.prod(shape) * calls / on_workers(engine, run, [inputs] * calls)


def by_operator(events: list[dict[str, Any]], batches: int) -> list[list[str]]:
    spent, nodes = Counter[str](), Counter[str]()
    for event in events:
        name = event["args"]["op_name"]
        name += ", on the way to int8" * ("/int8/" in event["name"] and name not in PRODUCTS)
        spent[name] += event["dur"]
        nodes[name] += 1
    return [[name, f"{nodes[name] / batches:.0f}", f"{own / spent.total():.1%}"] for name, own in spent.most_common()]


def main(task: Path, corpus: Path, rows: int = 1000, rounds: int = 3) -> None:
    labeler, chosen = Labeler.from_task(task, device="cpu"), read_rows(corpus, rows)
    engine, output_head = labeler.predictor.engines["main"], labeler.predictor.method.scorer.output_head
    if (loaded := engine.graph("int8")) is None:
        raise typer.BadParameter("This model has no int8 graph that runs here.")
    session = loaded.sessions[0]
    batches = real_batches(labeler, session, chosen)
    events = profile(engine, engine.export.folder / graph_name("cpu", "int8", output_head), batches)
    operations = products_in(events)

    def one_round() -> tuple[float, ...]:
        graph = on_workers(engine, session.run, batches)
        bare = sum(own / bare_rate(engine, shape) for shape, own in operations.items())
        return bare, graph, timed(lambda: list(labeler.label(chosen)))

    bare, graph, whole = map(median, zip(*(one_round() for _ in range(rounds)), strict=True))
    within = sum(event["dur"] for event in events if event["args"]["op_name"] in PRODUCTS)
    runs = {
        "Bare products": bare,
        "The same products within the graph": graph * within / sum(event["dur"] for event in events),
        "The int8 graph": graph,
        "Labelling, with the plan and the reruns in fp32": whole,
    }
    tokens = sum(batch["ids"].size for batch in batches)
    print(f"{task.stem} on {len(chosen):,} rows of {corpus}: {tokens:,} tokens in {len(batches):,} batches.")
    print(f"{setting()}; onnxruntime {ort.__version__}; {engine.device}\n")
    print_table(["Operator", "Nodes", "Share of the time"], by_operator(events, len(batches)))
    print()
    print_table(
        ["", "Seconds", "Tokens/s", "int8 GOP/s", "Of the bare rate"],
        [
            [name, f"{own:.2f}", f"{tokens / own:,.0f}", f"{operations.total() / own / 1e9:,.0f}", f"{bare / own:.0%}"]
            for name, own in runs.items()
        ],
    )


if __name__ == "__main__":
    typer.run(main)
