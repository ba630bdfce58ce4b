"""The rate, scaling and driver's share of a run around an instant stand-in model. Linux only.

python -m bench shards measure corpus.jsonl
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from unittest.mock import patch

import typer

from bench.shared.data import ROBERTA, SENTIMENT, read_rows, write_rows
from bench.shared.report import print_table, setting
from bench.shared.standin import StandInGpus
from toolkit import Labeler, Task, export
from toolkit.backends.export import Bundle
from toolkit.pipeline import ray_setup

ROW_TOKENS = 25
H100_TOKENS_PER_SECOND = 3_000_000  # an aim, and no measurement
RUNS = {"one worker, one core": 1, "two workers, two cores": 2, "two workers on Ray": 2}

app = typer.Typer()


def make_bundle(folder: Path) -> Path:
    """A tiny model with roberta-base's tokenizer. The stand-in never runs its graphs."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(ROBERTA)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=130, **shape)
    transformers.RobertaForMaskedLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return export(
        Task(model=str(folder / "model"), template="{text} It was {label}.", labels=SENTIMENT), folder / "bundle"
    )


def make_corpus(corpus: Path, bundle: Path, rows: int, path: Path) -> Path:
    """Rows of about ROW_TOKENS tokens. A number keeps each text distinct, or else most would be scored from memory."""
    tokenizer = Bundle.open(bundle).export.tokenizer
    encodings = tokenizer.encode_batch([row["text"] for row in read_rows(corpus)], add_special_tokens=False)
    texts = [tokenizer.decode(encoding.ids[: ROW_TOKENS - 3]) for encoding in encodings if len(encoding) >= ROW_TOKENS]
    return write_rows(path, ({"id": at, "text": f"{text} {at}"} for at, text in enumerate(islice(cycle(texts), rows))))


def busy_seconds() -> float:
    """The CPU time of all processes, since Ray's workers are not this one's children."""
    user, nice, system, _, _, interrupts, soft_interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK")


@app.command(hidden=True)
def tokenise(bundle: Path, corpus: Path, rows: int = 200_000) -> None:
    tokenizer = Bundle.open(bundle).export.tokenizer
    texts = [row["text"] for row in read_rows(corpus, rows)]
    started = time.perf_counter()
    for start in range(0, len(texts), 10_000):
        encodings = tokenizer.encode_batch_fast(texts[start : start + 10_000], add_special_tokens=False)
    rate = len(texts) / (time.perf_counter() - started)
    print(json.dumps({"rate": rate, "tokens": sum(map(len, encodings)) / len(encodings)}))


@app.command(hidden=True)
def label(bundle: Path, corpus: Path, workers: int, ray: bool = False) -> None:
    """Label from file to file. The workers' start is timed, and a Ray cluster's is not."""
    stand_in = partial(StandInGpus, export=Bundle.open(bundle).export)
    with (
        patch("toolkit.backends.devices.gpus_named", return_value=stand_in(tuple(range(workers)))),
        patch("toolkit.pipeline.cluster.Cuda", stand_in),
        patch.dict(ray_setup.PRIVATE_NODE, num_gpus=workers),
        ray_setup.connection("local") if ray else tempfile.TemporaryFile(),
    ):
        labeler = Labeler.from_bundle(bundle, device="cuda", ray="local" if ray else None)
        busy, driver = busy_seconds(), time.process_time()
        summary = labeler.label_file(corpus, overwrite=True)
        driver = time.process_time() - driver
        driver_share = driver / max(busy_seconds() - busy, driver)  # The system counts in coarse ticks.
    Path(summary.output).unlink()
    print(json.dumps({"rate": summary.rate, "driver": driver_share}))


def on_cores(cores: int, *arguments: object) -> str:
    """Run a hidden subcommand on so many cores, and return what it prints."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = [sys.executable, "-m", "bench", "shards", *map(str, arguments)]
    return subprocess.check_output(command, preexec_fn=lambda: os.sched_setaffinity(0, allowed), text=True)


@app.command()
def measure(corpus: Path, rows: int = 3_000_000, rounds: int = 3, folder: Path | None = None, ray: bool = True) -> None:
    """`corpus` gives the texts. `folder` keeps the bundle and the rows that are made from them."""
    runs = {name: workers for name, workers in RUNS.items() if ray or "Ray" not in name}
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        bundle = folder / "bundle" if (folder / "bundle").exists() else make_bundle(folder)
        source = folder / f"{rows}.jsonl"
        source = source if source.exists() else make_corpus(corpus, bundle, rows, source)
        found: dict[str, list[dict[str, float]]] = {name: [] for name in ("tokenizer", *runs)}
        for _ in range(rounds):
            found["tokenizer"].append(json.loads(on_cores(1, "tokenise", bundle, source)))
            for name, workers in runs.items():
                flags = ["--ray"] if "Ray" in name else []
                found[name].append(json.loads(on_cores(workers, "label", bundle, source, workers, *flags)))
            print({name: round(results[-1]["rate"]) for name, results in found.items()}, file=sys.stderr)
    rates = {name: median(result["rate"] for result in results) for name, results in found.items()}
    tokens = found["tokenizer"][0]["tokens"]
    one_worker = rates["one worker, one core"]
    print(f"{rows:,} rows of {tokens:.0f} tokens from {corpus}, median of {rounds}. {setting('tokenizers', 'ray')}\n")
    table = [
        ["the tokenizer alone, one core", f"{rates['tokenizer']:,.0f}", f"{rates['tokenizer'] / one_worker:.2f}x", ""]
    ]
    for name, workers in runs.items():
        driver = f"{median(result['driver'] for result in found[name]):.1%}" if workers > 1 else ""
        table.append([name, f"{rates[name]:,.0f}", f"{rates[name] / one_worker:.2f}x", driver])
    print_table(["", "rows/s", "of one worker", "driver's share of CPU time"], table)
    cores = math.ceil(8 * H100_TOKENS_PER_SECOND / (rates["two workers, two cores"] / 2 * tokens))
    print(f"\nOne worker has {one_worker / rates['tokenizer']:.0%} of the tokenizer's rate.")
    print(f"{cores} such cores would feed eight GPUs at {H100_TOKENS_PER_SECOND:,} tokens/s each.")
