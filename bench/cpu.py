"""toolkit beside its peers on the CPU, file to file, with each one's agreement with fp32.

    python -m bench.cpu bench/tasks/roberta-sst2.toml corpus.jsonl

Loading is not timed. Each peer first gets its best batch setting. Peers run once on a sample; those that come within
reach of the fastest then run on all rows, in turn with toolkit, and the median of those rounds is reported.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import typer

from bench import peers
from bench.common import agreement, labels_in, print_table, read_rows, setting, timed, write_rows
from toolkit import Labeler
from toolkit.task.files import read_task

FAITHFUL = 0.99
TOKENS = (256, 512, 1024, 2048)


def main(task: Path, corpus: Path, rows: int = 2000, sample: int = 300, rounds: int = 3) -> None:
    problem = peers.Problem(read_task(task))
    with tempfile.TemporaryDirectory() as name:
        scratch, everything = Path(name), read_rows(corpus, rows)
        whole, part = (
            write_rows(scratch / "all.jsonl", everything),
            write_rows(scratch / "part.jsonl", everything[:sample]),
        )
        output, texts = scratch / "out.jsonl", [row["text"] for row in everything]
        trial = texts[: max(sample // 3, 8)]

        exact = Labeler.from_task(task, device="cpu", exact=True)
        results = {"toolkit --exact": (len(texts), [exact.label_file(whole, output).seconds], 1.0)}
        reference = labels_in(output)
        del exact

        def measure(name: str, job: Callable[[Path, Path], object], source: Path) -> None:
            seconds, labels = timed(job, source, output), labels_in(output)
            earlier = results[name][1] if name in results and results[name][0] == len(labels) else []
            results[name] = (len(labels), [*earlier, seconds], agreement(labels, reference))
            typer.echo(f"{name}: {len(labels) / seconds:.1f} rows/s", err=True)

        def rate(name: str) -> float:
            return results[name][0] / median(results[name][1])

        makers = {
            "transformers pipeline": (partial(peers.pipeline, problem), (8, 32)),
            "Optimum O2": (partial(peers.optimum, problem, scratch, int8=False), TOKENS),
            "Optimum int8": (partial(peers.optimum, problem, scratch, int8=True), TOKENS),
            "torch bf16": (partial(peers.torch_sorted, problem, torch.bfloat16), TOKENS),
            "OpenVINO bf16, one stream": (partial(peers.openvino, problem, "LATENCY"), TOKENS),
            "OpenVINO bf16, a stream per core": (partial(peers.openvino, problem, "THROUGHPUT"), TOKENS),
        }
        jobs = {}
        for name, (make, settings) in makers.items():
            peer = make()
            peer(trial[:8], settings[0])
            best = min(settings, key=partial(timed, peer, trial))
            jobs[name] = partial(problem.label_file, peer, best)
            measure(name, jobs[name], part)

        # A sample is too small to settle 99%, so near misses go on as well.
        plausible = [name for name in jobs if results[name][2] >= FAITHFUL - 0.015]
        jobs = {name: jobs[name] for name in plausible if rate(name) >= 0.85 * max(map(rate, plausible))}
        ours = Labeler.from_task(task, device="cpu")
        ours.fit(texts)
        jobs["toolkit"] = partial(ours.label_file, overwrite=True)
        for _ in range(rounds):
            for name, job in jobs.items():
                measure(name, job, whole)

    faithful = [name for name in makers if results[name][2] >= FAITHFUL]
    fastest = max(faithful, key=rate)
    print(f"{task.stem} on {corpus}. {setting('torch', 'transformers', 'openvino')}\n")
    print_table(
        ["", "rows", "rows/s", "labels equal to fp32's", f"against {fastest}"],
        [
            [
                name,
                results[name][0],
                f"{rate(name):.1f}",
                f"{results[name][2]:.2%}",
                f"{rate(name) / rate(fastest):.2f}x",
            ]
            for name in [*makers, "toolkit --exact", "toolkit"]
        ],
    )


if __name__ == "__main__":
    typer.run(main)
