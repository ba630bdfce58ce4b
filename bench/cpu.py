"""toolkit beside its peers on the CPU, file to file, with each one's agreement with fp32.

python -m bench cpu bench/tasks/roberta-sst2.toml corpus.jsonl
python -m bench cpu bench/tasks/roberta-sst2.toml corpus.jsonl --only "stream per core"

The folder of the peers in bench/requirements-peers.txt goes on PYTHONPATH. Those not found are left out.

Loading is not timed. Each peer first gets its best batch setting. Peers run once on a sample; those that come within
reach of the fastest then run on all rows, in turn with toolkit, and the median of those rounds is reported.

Results are kept in bench/out. `--only` times toolkit and the runners whose names hold those words.
The others keep their figures from an earlier run on the same rows; any that has none runs on the sample alone.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

from bench.shared import peers
from bench.shared.data import labels_in, read_rows, write_rows
from bench.shared.measuring import timed
from bench.shared.metrics import agreement
from bench.shared.report import EXACT, FAITHFUL, print_speeds, setting
from bench.shared.results import recalled, remember
from toolkit import Labeler
from toolkit.storage import digest
from toolkit.task.spec import read_task

TOKENS = (256, 512, 1024, 2048)
MOST_TOKENS = 500  # The peers cannot split a text that is too long for the model, so such rows are left out.


def kept(key: str, inputs: str) -> dict[str, Any]:
    record = recalled(key) or {}
    return record if record.get("inputs") == inputs else {"inputs": inputs, "results": {}}


def main(
    task: Path,
    corpus: Path,
    rows: int = 2000,
    sample: int = 300,
    rounds: int = 3,
    only: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    peers.use_all_cores()
    problem, key = peers.Problem(read_task(task)), f"cpu-{task.stem}"
    fitting = (row for row in read_rows(corpus) if len(problem.tokenizer.tokenize(row["text"])) <= MOST_TOKENS)
    everything = list(islice(fitting, rows))
    record = kept(key, digest([problem.task, everything]))
    results, times = record["results"], dict[tuple[str, Path], list[float]]()

    def chosen(name: str) -> bool:
        return not only or any(words.lower() in name.lower() for words in only)

    def rate(name: str) -> float:
        return results[name]["rate"]

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        whole = write_rows(scratch / "all.jsonl", everything)
        part = write_rows(scratch / "part.jsonl", everything[:sample])
        output, texts = scratch / "out.jsonl", [row["text"] for row in everything]
        trial = texts[: max(sample // 3, 8)]
        makers = {
            "transformers pipeline": (partial(peers.pipeline, problem), (8, 32)),
            "Optimum O2": (partial(peers.optimum, problem, scratch, int8=False), TOKENS),
            "Optimum int8": (partial(peers.optimum, problem, scratch, int8=True), TOKENS),
            "torch fp32": (partial(peers.torch_sorted, problem, torch.float32), TOKENS),
            "torch bf16": (partial(peers.torch_sorted, problem, torch.bfloat16), TOKENS),
            "OpenVINO, one stream": (partial(peers.openvino, problem, scratch, "LATENCY"), TOKENS),
            "OpenVINO, a stream per core": (partial(peers.openvino, problem, scratch, "THROUGHPUT"), TOKENS),
        }
        makers = {name: makers[name] for name in peers.installed(makers)}
        if not any(map(chosen, names := [*makers, EXACT, "toolkit"])):
            raise typer.BadParameter(f"--only matches none of: {'; '.join(names)}.")

        def measure(name: str, job: Callable[[Path, Path], object], source: Path) -> None:
            times.setdefault((name, source), []).append(timed(job, source, output))
            labels = labels_in(output)
            if name == EXACT:
                record["reference"] = labels
            agreed = agreement(labels, record["reference"])
            results[name] = {"rows": len(labels), "rate": len(labels) / median(times[name, source]), "agreed": agreed}
            remember(key, record)
            typer.echo(f"{name}: {len(labels) / times[name, source][-1]:.1f} rows/s", err=True)

        if chosen(EXACT) or EXACT not in results:
            measure(EXACT, Labeler.from_task(task, device="cpu", exact=True).label_file, whole)
        jobs = {}
        for name, (make, settings) in makers.items():
            if chosen(name) or name not in results:
                peer = make()
                peer(trial[:8], settings[0])
                job = partial(problem.label_file, peer, min(settings, key=partial(timed, peer, trial)))
                measure(name, job, part)
                if chosen(name):
                    jobs[name] = job

        # A sample is too small to settle 99%, so near misses go on as well.
        plausible = [name for name in jobs if results[name]["agreed"] >= FAITHFUL - 0.015]
        jobs = {name: jobs[name] for name in plausible if rate(name) >= 0.85 * max(map(rate, plausible))}
        ours = Labeler.from_task(task, device="cpu")
        ours.fit(texts)
        jobs["toolkit"] = partial(ours.label_file, overwrite=True)
        for _ in range(rounds):
            for name, job in jobs.items():
                measure(name, job, whole)

    print(f"{task.stem} on {corpus}. {setting('torch', 'transformers', 'openvino')}\n")
    print_speeds({name: results[name] for name in names}, makers)
    if earlier := [name for name in names if name not in {measured for measured, _ in times}]:
        print(f"\nFrom an earlier run: {'; '.join(earlier)}.")
