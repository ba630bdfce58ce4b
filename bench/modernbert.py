"""ModernBERT-base beside its peers on the CPU, on short texts and on texts of 1,000 tokens.

    python -m bench.modernbert DATA
    python -m bench.modernbert DATA --tokens 200000 --peer "torch bf16" --peer "Optimum O2" --peer OpenVINO

The task is cloze sentiment. The short texts are SST-2's, and the long ones are IMDB reviews, joined and cut to length.
Loading and converting are not timed. A job of a few long rows is too small to fit a plan on, so the table also has the
int8 tier with no reruns, which bounds the speed of a large job from above.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from bench import peers
from bench.common import agreement, print_table, read_rows, setting
from bench.cpu import EXACT, FAITHFUL
from toolkit import Labeler, Plan, Task

LONG_TOKENS = 1000
BATCH_TOKENS = 1024
TASK = Task(
    model="answerdotai/ModernBERT-base",
    template="{text} It was {label}.",
    labels={"negative": "terrible", "positive": "great"},
    calibration="none",
)
PEERS: dict[str, Callable[[peers.Problem, Path], peers.Peer]] = {
    "torch fp32": lambda problem, _: peers.torch_picked(problem, torch.float32, "cpu"),
    "OpenVINO": lambda problem, _: peers.openvino(problem, "THROUGHPUT"),
    "torch bf16": lambda problem, _: peers.torch_picked(problem, torch.bfloat16, "cpu"),
    "Optimum O2": partial(peers.optimum, int8=False),
    "Optimum int8": partial(peers.optimum, int8=True),
}


def corpora(data: Path, problem: peers.Problem, tokens: int) -> dict[str, list[str]]:
    """Return short texts and long ones, each with about so many tokens in all."""
    short = [row["text"] for row in read_rows(data / "sst2" / "test.jsonl")]
    count = np.searchsorted(np.cumsum([len(ids) for ids in problem.encode(short)]), tokens)
    reviews = [row["text"] for row in read_rows(data / "imdb" / "test.jsonl", tokens // 100)]
    ids = problem.tokenizer.encode(" ".join(reviews), add_special_tokens=False, verbose=False)
    long = [problem.tokenizer.decode(ids[start : start + LONG_TOKENS]) for start in range(0, tokens, LONG_TOKENS)]
    return {"short": short[:count], f"{LONG_TOKENS:,} tokens": long}


def main(
    data: Path,
    tokens: Annotated[int, typer.Option(help="The tokens of each of the two corpora.")] = 6000,
    peer: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(PEERS)}. By default the first two.")] = None,
) -> None:
    """Time each runner once on each corpus, after a warm-up."""
    chosen = peer or list(PEERS)[:2]
    if unknown := set(chosen) - set(PEERS):
        raise typer.BadParameter(f"There is no peer {unknown.pop()!r}. Choose among {', '.join(PEERS)}.")
    problem = peers.Problem(TASK)
    labeler = Labeler.from_task(TASK, device="cpu")

    def ours(plan: Plan | None, texts: list[str]) -> list[str]:
        return [prediction.label for prediction in labeler.label(texts, plan=plan)]

    def theirs(run: peers.Peer, texts: list[str]) -> list[str]:
        return [problem.names[best] for best in run(texts, BATCH_TOKENS).argmax(axis=1)]

    jobs = {
        EXACT: partial(ours, Plan([0.0, 0.0])),
        "toolkit, int8 with no reruns": partial(ours, Plan([0.0, 0.0], "int8", audit_share=0)),
        "toolkit": partial(ours, None),
    }
    print(setting("torch", "transformers"))
    with tempfile.TemporaryDirectory() as scratch:
        jobs |= {name: partial(theirs, PEERS[name](problem, Path(scratch))) for name in chosen}
        for job in jobs.values():
            job(["Fine.", "A slow, muddled film."])

        for length, texts in corpora(data, problem, tokens).items():
            rates, labels = {}, {}
            for name, job in jobs.items():
                started = time.perf_counter()
                labels[name] = job(texts)
                rates[name] = len(texts) / (time.perf_counter() - started)
            agreed = {name: agreement(labels[name], labels[EXACT]) for name in jobs}
            fastest = max([name for name in chosen if agreed[name] >= FAITHFUL] or [EXACT], key=rates.__getitem__)
            print(f"\n{len(texts)} rows, {length}\n")
            print_table(
                ["", "rows/s", "labels equal to fp32's", f"against {fastest}"],
                [
                    [name, f"{rate:.2f}", f"{agreed[name]:.1%}", f"{rate / rates[fastest]:.2f}x"]
                    for name, rate in rates.items()
                ],
            )


if __name__ == "__main__":
    typer.run(main)
