"""toolkit beside batched torch on one GPU: parity first, then tokens/s and FLOP/s from file to file.

python -m bench gpu

It needs no network. A model that is not in the Hugging Face cache is built at its real shape, with random weights.
Each step is a child process that prints its figures as it gets them. A step that fails does not stop the others, and
steps are stopped when the time is up. `--rehearse` runs the same steps on a CPU with small models.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Self

import typer

from bench.shared.data import read_rows
from bench.shared.report import print_table, setting
from toolkit import ToolkitError
from toolkit.backends.devices import describe_card, gpus_named

DEFAULT_METHOD = "default"  # the adaptive method, with its NLI model and its encoder
MODELS = ("roberta-base", "deberta-v3-base", DEFAULT_METHOD, "modernbert-base", "qwen2.5-0.5b", "roberta-large")
STEP_SECONDS = {"prepare": 200, "parity": 90, "toolkit": 120, "eager": 120, "compiled": 150}  # at most, in this order
TOOLKIT = "toolkit"
_FIGURES = "figures.jsonl"


@dataclass(frozen=True)
class Figure:
    """One timed run from file to file."""

    model: str
    rows: str  # "short" or "long"
    runner: str
    tokens_per_second: float
    flops: float
    agreement: float  # the share of labels that equal fp32's

    def record(self, folder: Path) -> None:
        """Print the figure, and add it to those that the model's folder holds."""
        print(
            f"{self.model}, {self.rows} rows, {self.runner}: {self.tokens_per_second:,.0f} tokens/s, "
            f"{self.flops / 1e12:.1f} TFLOP/s, {self.agreement:.1%} of labels equal to fp32's",
            flush=True,
        )
        with (folder / _FIGURES).open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(self)) + "\n")

    @classmethod
    def recorded_in(cls, folder: Path) -> list[Self]:
        """Read the figures that a model's steps have recorded so far."""
        path = folder / _FIGURES
        return [cls(**row) for row in read_rows(path)] if path.exists() else []


def comparisons(figures: list[Figure]) -> list[tuple[Figure, Figure | None]]:
    """Pair each of toolkit's figures with the fastest peer's for the same model and rows, if there is one."""
    pairs = []
    for ours in (figure for figure in figures if figure.runner == TOOLKIT):
        alike = [figure for figure in figures if (figure.model, figure.rows) == (ours.model, ours.rows)]
        peers = [figure for figure in alike if figure.runner != TOOLKIT]
        pairs.append((ours, max(peers, key=lambda peer: peer.tokens_per_second, default=None)))
    return pairs


def _ratio(ours: Figure, peer: Figure | None) -> str:
    return f"{ours.tokens_per_second / peer.tokens_per_second:.2f}x {peer.runner}" if peer else "no peer finished"


def run_step(step: str, folder: Path, rehearse: bool, seconds: float) -> str:
    """Run one step in a child process, and return "passed", "failed" or "out of time"."""
    if seconds <= 0:
        return "out of time"
    command = [sys.executable, "-m", "bench.gpu.steps", step, str(folder), *(["--rehearse"] if rehearse else [])]
    settings = {"TOOLKIT_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen(command, env=os.environ | settings, start_new_session=True) as child:
        try:
            return "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # The exporter and torch's compilers are the step's children.


def _hardware() -> str:
    try:
        card = describe_card(gpus_named("cuda:0").units[0])
    except ToolkitError as error:
        sys.exit(f"{error}\nThis benchmark needs a GPU. --rehearse runs its steps on a CPU.")
    return card.name if card else "cuda:0"


def main(
    model: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(MODELS)}. By default the first two.")] = None,
    seconds: Annotated[float, typer.Option(help="The time for all steps together.")] = 510,
    rehearse: Annotated[bool, typer.Option(help="Run the steps on a CPU, with small models.")] = False,
) -> None:
    """Measure parity and speed on the first GPU. The exit status is 1 if a step failed or a parity check is missing."""
    names = list(dict.fromkeys(model or MODELS[:2]))
    if unknown := [name for name in names if name not in MODELS]:
        raise typer.BadParameter(f"There is no model {unknown[0]!r}. Choose among {', '.join(MODELS)}.")
    deadline = time.monotonic() + seconds
    hardware = "A rehearsal on the CPU, whose figures mean nothing" if rehearse else _hardware()
    print(f"{hardware}; {setting('torch', 'transformers')}", flush=True)

    outcomes: dict[tuple[str, str], str] = {}
    figures: list[Figure] = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            folder.mkdir()
            for step, most_seconds in STEP_SECONDS.items():
                outcomes[name, step] = run_step(step, folder, rehearse, min(most_seconds, deadline - time.monotonic()))
                print(f"{name}, step {step}: {outcomes[name, step]}", flush=True)
                for ours, peer in comparisons(Figure.recorded_in(folder)):
                    if peer:
                        print(f"{name}, {ours.rows} rows, against the best so far: {_ratio(ours, peer)}", flush=True)
            figures += Figure.recorded_in(folder)

    print()
    print_table(
        ["model", "rows", "parity", "tokens/s, file to file", "against the best batched torch"],
        [
            [
                ours.model,
                ours.rows,
                outcomes[ours.model, "parity"],
                f"{ours.tokens_per_second:,.0f}",
                _ratio(ours, peer),
            ]
            for ours, peer in comparisons(figures)
        ],
    )
    for (name, step), outcome in outcomes.items():
        if outcome != "passed":
            print(f"Unfinished: {name}, step {step}: {outcome}")
    if "failed" in outcomes.values() or any(outcomes[name, "parity"] != "passed" for name in names):
        raise typer.Exit(1)
