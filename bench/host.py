"""How fast the host can feed a GPU: the file-to-file pipeline around a stand-in model, beside the tokenizer alone.

python -m bench.host bench/tasks/roberta-sst2.toml corpus.jsonl
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from unittest.mock import patch

import typer

from bench.common import print_table, read_rows, setting, write_rows
from bench.standin import StandInGpus
from toolkit import Labeler
from toolkit.api.bundles import load_task


def main(task: Path, corpus: Path, rows: int = 300_000, rounds: int = 3) -> None:
    parts = load_task(task)
    export = parts.export
    # The number keeps every text distinct, or else most would be scored from memory.
    texts = [f"{row['text']} {at}" for at, row in enumerate(islice(cycle(read_rows(corpus)), rows))]

    def tokenise() -> float:
        started = time.perf_counter()
        for start in range(0, rows, 10_000):
            export.tokenizer.encode_batch_fast(texts[start : start + 10_000], add_special_tokens=False)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        source = write_rows(Path(folder) / "in.jsonl", ({"id": at, "text": text} for at, text in enumerate(texts)))

        def label(seconds_per_token: float = 0) -> tuple[float, StandInGpus]:
            gpus = StandInGpus((0,), export=export, seconds_per_token={0: seconds_per_token})
            with patch("toolkit.runtime.devices.gpus_named", return_value=gpus):
                return Labeler(parts, device="cuda").label_file(source, overwrite=True).seconds, gpus

        alone, piped = map(median, zip(*((tokenise(), label()[0]) for _ in range(rounds)), strict=True))
        tokens = sum(count for _, count, *_ in label()[1].calls)
        # A model that takes as long as the host: stages that ran one after another would take twice that.
        overlapped = label(piped / tokens * StandInGpus.workers_per_unit)[0]

    print(f"{task.stem} on {corpus}, {tokens / rows:.0f} tokens a row. {setting('tokenizers')}\n")
    runs = {
        "tokenizer alone": alone,
        "pipeline, instant model": piped,
        "pipeline, model as slow as the host": overlapped,
    }
    print_table(
        ["", "seconds", "rows/s", "tokens/s", "of the tokenizer's rate"],
        [[name, f"{s:.1f}", f"{rows / s:,.0f}", f"{tokens / s:,.0f}", f"{alone / s:.0%}"] for name, s in runs.items()],
    )


if __name__ == "__main__":
    typer.run(main)
