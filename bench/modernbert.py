"""ModernBERT-base beside its peers on the CPU, on short texts and on texts of 1,000 tokens.

python -m bench modernbert DATA
python -m bench modernbert DATA --tokens 200000 --peer "torch bf16" --peer "Optimum O2" --peer OpenVINO

The task is cloze sentiment. The short texts are SST-2's, and the long ones are IMDB reviews, joined and cut to length.
Loading and converting are not timed. A job of a few long rows is too small to fit a plan on, so the table also has the
int8 tier with no reruns, which bounds the speed of a large job from above.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from bench.shared import peers
from bench.shared.data import SENTIMENT, read_rows
from bench.shared.measuring import timed_call
from bench.shared.metrics import agreement
from bench.shared.report import EXACT, Speed, print_speeds, setting
from toolkit import Labeler, Plan, Task

BATCH_TOKENS = 1024
TASK = Task(
    model="answerdotai/ModernBERT-base",
    template="{text} It was {label}.",
    labels=SENTIMENT,
    calibration="none",
)
PEERS: dict[str, Callable[[peers.Problem, Path], peers.Peer]] = {
    "torch fp32": lambda problem, _: peers.torch_picked(problem, torch.float32, "cpu"),
    "OpenVINO": partial(peers.openvino, hint="THROUGHPUT"),
    "torch bf16": lambda problem, _: peers.torch_picked(problem, torch.bfloat16, "cpu"),
    "Optimum O2": partial(peers.optimum, int8=False),
    "Optimum int8": partial(peers.optimum, int8=True),
}


def corpora(data: Path, problem: peers.Problem, tokens: int, long_tokens: int) -> dict[str, list[str]]:
    """Return short texts and long ones, each with about so many tokens in all."""
    short = [row["text"] for row in read_rows(data / "sst2" / "test.jsonl")]
    count = np.searchsorted(np.cumsum([len(ids) for ids in problem.encode(short)]), tokens)
    reviews = [row["text"] for row in read_rows(data / "imdb" / "test.jsonl", tokens // 10)]
    ids = problem.tokenizer.encode(" ".join(reviews), add_special_tokens=False, verbose=False)
    long = [
        problem.tokenizer.decode(ids[start : start + long_tokens]).strip() for start in range(0, tokens, long_tokens)
    ]
    return {"short": short[:count], f"{long_tokens:,} tokens": long}


def main(
    data: Path,
    tokens: Annotated[int, typer.Option(help="The tokens of each of the two corpora.")] = 6000,
    long_tokens: Annotated[int, typer.Option(help="The length of a long text.")] = 1000,
    peer: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(PEERS)}. By default the first two.")] = None,
) -> None:
    """Time each runner once on each corpus, after a warm-up."""
    chosen = peer or list(PEERS)[:2]
    if unknown := set(chosen) - set(PEERS):
        raise typer.BadParameter(f"There is no peer {unknown.pop()!r}. Choose among {', '.join(PEERS)}.")
    chosen = peers.installed(chosen)
    peers.use_all_cores()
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

        for length, texts in corpora(data, problem, tokens, long_tokens).items():
            runs = {name: timed_call(job, texts) for name, job in jobs.items()}
            speeds = {
                name: Speed(rows=len(texts), rate=len(texts) / seconds, agreed=agreement(labels, runs[EXACT].result))
                for name, (seconds, labels) in runs.items()
            }
            print(f"\nTexts: {length}\n")
            print_speeds(speeds, chosen or [EXACT])
