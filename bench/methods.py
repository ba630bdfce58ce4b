"""Multi-mask decoding, `fill` and in-context learning beside torch, file to file, with agreement.

python -m bench methods masks examples/requests.jsonl
python -m bench methods fill lama_trex/test.jsonl --task lama.toml --rows 6000
python -m bench methods causal sst2/test.jsonl --examples sst2/train.jsonl
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import typer

from bench.shared import method_peers
from bench.shared.data import ROBERTA, labels_in, read_rows, without_gold, write_rows
from bench.shared.measuring import timed
from bench.shared.metrics import agreement, mean_precision
from bench.shared.peers import TORCH, use_all_cores
from bench.shared.report import EXACT, Speed, print_speeds
from toolkit import Demonstrations, Filler, Labeler, Task
from toolkit.task.spec import read_task

PHRASES = ["weather", "lost luggage", "cooking a recipe", "flight status", "my credit score", "playing some music"]


def both(make: Callable[[bool], method_peers.Peer]) -> dict[str, method_peers.Peer]:
    return {TORCH: make(False), f"{TORCH}, head at every position": make(True)}


def main(
    method: str, corpus: Path, task: Path | None = None, examples: Path | None = None, rows: int = 2000, rounds: int = 3
) -> None:
    use_all_cores()
    with tempfile.TemporaryDirectory() as name:
        scratch, everything = Path(name), read_rows(corpus, rows)
        source, output = write_rows(scratch / "in.jsonl", everything), scratch / "out.jsonl"
        if method == "fill" and task:
            settings = read_task(task)
            peers = both(partial(method_peers.fill, settings.model, settings.template, settings.template_by))
        elif method == "causal" and examples:
            shown, template = read_rows(examples, 8), "Review: {text}\nSentiment: {label}"
            fixed = Demonstrations(str(write_rows(scratch / "shown.jsonl", shown)), "fixed")
            labels, model = sorted({row["label"] for row in shown}), "HuggingFaceTB/SmolLM2-135M-Instruct"
            settings = Task(model=model, template=template, labels=labels, calibration="none", demonstrations=fixed)
            prefix = "".join(template.format(**row) + "\n\n" for row in shown)
            peers = {TORCH: method_peers.in_context(model, prefix, template.removesuffix(" {label}"), labels)}
        elif method == "masks":
            template = "{text}. This is about {label}."
            settings = Task(model=ROBERTA, template=template, labels=PHRASES, calibration="none")
            peers = both(partial(method_peers.max_first, settings.model, template, PHRASES))
        else:
            raise typer.BadParameter("Give masks, fill with --task, or causal with --examples.")

        def ours(exact: bool) -> partial[object]:
            loaded = (Filler if method == "fill" else Labeler).from_task(settings, device="cpu", exact=exact)
            loaded.fit(everything[:200])
            return partial(loaded.fill_file if method == "fill" else loaded.label_file, source, output, overwrite=True)

        def theirs(peer: method_peers.Peer, budget: int) -> None:
            found = read_rows(source)
            answers = zip(found, peer(without_gold(found), budget), strict=True)
            write_rows(output, (row | {"pred_label": label} for row, label in answers))

        trial = without_gold(everything[: max(len(everything) // 12, 4)])
        jobs: dict[str, Callable[[], object]] = {}
        for runner, peer in peers.items():
            peer(trial[:4], 256)
            jobs[runner] = partial(theirs, peer, min((512, 1024, 2048), key=partial(timed, peer, trial)))
        seconds = {EXACT: [timed(ours(True))]}
        reference = labels_in(output)
        agreed, jobs["toolkit"] = {EXACT: 1.0}, ours(False)
        if method == "fill":
            print(f"Mean P@1 over relations, --exact: {mean_precision(reference, everything):.2%}")
        for _ in range(rounds):
            for runner, job in jobs.items():
                seconds.setdefault(runner, []).append(timed(job))
                agreed[runner] = agreement(labels_in(output), reference)
    count = len(everything)
    speeds = {
        runner: Speed(rows=count, rate=count / median(times), agreed=agreed[runner])
        for runner, times in seconds.items()
    }
    print_speeds(speeds, peers)
