"""The steps of `bench gpu`. Each runs in a process of its own, on the model that its folder is named for.

torch is imported only by the steps that use it, so toolkit is timed without it, as it runs with a bundle.
"""

import json
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import typer
from msgspec import structs

from bench.gpu import DEFAULT_METHOD, TOOLKIT, Figure
from bench.shared.data import read_rows
from bench.shared.measuring import timed
from bench.shared.metrics import agreement
from toolkit import Labeler, Plan, Task, export

if TYPE_CHECKING:
    from bench.shared.peers import Peer, Problem

WORDS_PER_ROW = {"short": (8, 48), "long": (150, 400)}
CORPUS_WORDS = {
    "roberta-base": 20_000_000,
    "deberta-v3-base": 1_500_000,
    DEFAULT_METHOD: 3_000_000,
    "modernbert-base": 10_000_000,
    "qwen2.5-0.5b": 4_000_000,
    "roberta-large": 6_000_000,
}
REHEARSAL_WORDS = 20_000
# The slower runners label the first 1/share of the corpus. Labels are compared with fp32's on the smallest such part.
TORCH_SHARE = 8
SMALLEST_SHARE = 64
PARITY_ROWS = 24  # of each length
COUNTED_ROWS = 2000  # Tokens are counted on these, which are drawn as all the others are.


class Steps:
    """The steps for one model.

    Args:
        folder: Where the steps keep their files. Its name is the model's.
        rehearse: Whether to use the CPU and a small model.
    """

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.folder = folder
        self.name = folder.name
        self.model = self.name  # of `shapes.SHAPES`
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda:0"
        self.failed = False

    def prepare(self) -> None:
        """Write the model, the corpora, their sizes and the bundle."""
        from bench.gpu import shapes

        self._write_checkpoint(self.model, "model")
        words = REHEARSAL_WORDS if self.rehearse else CORPUS_WORDS[self.name]
        for rows, (shortest, longest) in WORDS_PER_ROW.items():
            lines = shapes.write_corpus(self._corpus(rows), words, shortest, longest).read_bytes().splitlines(True)
            for share in (TORCH_SHARE, SMALLEST_SHARE):
                self._corpus(rows, share).write_bytes(b"".join(lines[: max(len(lines) // share, 2)]))
        problem = self._problem()
        (self.folder / "work.json").write_text(json.dumps({rows: self._work(problem, rows) for rows in WORDS_PER_ROW}))
        export(self._task(problem), self.folder / "bundle")

    def parity(self) -> None:
        """Compare both of toolkit's precisions with a reference in fp32, and keep fp32's labels for the later steps."""
        problem = self._problem()
        labeler = Labeler.from_bundle(self.folder / "bundle", device=self.device)
        exact = self._exact_plan(labeler)
        for rows in WORDS_PER_ROW:
            with self._attempt(f"fp32 labels of {rows} rows"):
                texts = [row["text"] for row in read_rows(self._corpus(rows, SMALLEST_SHARE))]
                labels = [prediction.label for prediction in labeler.label(texts, plan=exact)]
                (self.folder / f"{rows}.fp32.json").write_text(json.dumps(labels))

        texts = [row["text"] for rows in WORDS_PER_ROW for row in read_rows(self._corpus(rows), PARITY_ROWS)]
        expected = self._expected_scores(problem, texts, exact)
        # Random weights give all rows nearly the same scores, so the error must also be small beside their spread.
        spread = np.ptp(expected, axis=0).max()
        fast = "int8" if self.rehearse else "fp16"
        for precision, allowed in (("fp32", min(1e-3, spread / 20)), (fast, min(0.03, spread / 2))):
            with self._attempt(f"parity in {precision}"):
                predictions = labeler.label(texts, plan=structs.replace(exact, precision=precision))
                scores = [[prediction.scores[name] for name in problem.names] for prediction in predictions]
                error = np.abs(scores - expected).max()
                print(
                    f"{self.name}, parity in {precision}: scores differ from the reference's by at most {error:.2g}, "
                    f"and {allowed:.2g} is allowed",
                    flush=True,
                )
                self.failed |= not error <= allowed

    def toolkit(self) -> None:
        """Time `label_file` at its default settings, with the fitting of its plan, on a model that is loaded."""
        labeler = Labeler.from_bundle(self.folder / "bundle", device=self.device)
        summaries = []

        def label_file(corpus: Path, output: Path) -> None:
            summaries.append(labeler.label_file(corpus, output, overwrite=True))

        for rows in WORDS_PER_ROW:
            with self._attempt(f"{TOOLKIT} on {rows} rows"):
                self._time(TOOLKIT, label_file, rows, self._corpus(rows, SMALLEST_SHARE), self._corpus(rows))
                print(summaries[-1], flush=True)  # It shows how many rows were rerun in fp32.

    def eager(self) -> None:
        """Time torch in sorted batches, and transformers' pipeline."""
        from bench.shared import peers

        problem = self._problem()
        with self._attempt("torch"):
            peer = self._peer(problem, None)
            for budget in (16_384, 65_536):
                self._time_peer(f"torch fp16, sorted batches of {budget:,} tokens", problem, peer, budget, TORCH_SHARE)
        if problem.causal or self.name == DEFAULT_METHOD:  # No pipeline does what these do.
            return
        with self._attempt("pipeline"):
            peer = peers.pipeline(problem, peers.half_precision(self.device), self.device)
            self._time_peer("pipeline fp16, batches of 128 rows", problem, peer, 128, SMALLEST_SHARE)

    def compiled(self) -> None:
        """Time `torch.compile` in sorted batches. A rehearsal traces the model, and generates no code."""
        problem = self._problem()
        peer = self._peer(problem, "eager" if self.rehearse else "inductor")
        self._time_peer("torch.compile fp16, sorted batches of 32,768 tokens", problem, peer, 32_768, TORCH_SHARE)

    def _write_checkpoint(self, name: str, folder_name: str) -> None:
        from bench.gpu import shapes

        cached = None if self.rehearse else shapes.cached_checkpoint(name)
        if cached:
            shutil.copytree(cached, self.folder / folder_name)
        else:
            shapes.write_checkpoint(self.folder / folder_name, name, self.rehearse)
        print(f"{name}: {'the published' if cached else 'random'} weights", flush=True)

    def _task(self, problem: "Problem") -> Task:
        return problem.task

    def _exact_plan(self, labeler: Labeler) -> Plan:
        return Plan([0.0] * len(labeler.labels))

    def _expected_scores(self, problem: "Problem", texts: list[str], plan: Plan) -> np.ndarray:
        """The scores of torch in fp32."""
        import torch

        from bench.shared import peers

        return peers.torch_sorted(problem, torch.float32, self.device)(texts, 4096)

    def _peer(self, problem: "Problem", compiler: str | None) -> "Peer":
        from bench.shared import peers

        return peers.torch_picked(problem, peers.half_precision(self.device), self.device, compiler)

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Report a failure inside the block, and let the step go on."""
        try:
            yield
        except Exception:
            self.failed = True
            print(f"{self.name}, {what}: failed\n{traceback.format_exc()}", flush=True)

    def _corpus(self, rows: str, share: int = 1) -> Path:
        return self.folder / f"{rows}.{share}.jsonl"

    def _problem(self) -> "Problem":
        from bench.gpu import shapes
        from bench.shared import peers

        template = shapes.template_for(self.model)
        model = str(self.folder / "model")
        return peers.Problem(Task(model=model, template=template, labels=shapes.WORDS, calibration="none"))

    def _work(self, problem: "Problem", rows: str) -> dict[str, float]:
        """The mean tokens and floating-point operations of a row, as the stock model would compute them unpadded."""
        config = json.loads((self.folder / "model" / "config.json").read_text())
        width = config["hidden_size"]
        texts = [row["text"] for row in read_rows(self._corpus(rows), COUNTED_ROWS)]
        lengths = np.array([len(ids) for ids in problem.encode(texts)], float)
        heads = config["num_attention_heads"]
        attention_weights = 2 * width**2 * (1 + config.get("num_key_value_heads", heads) / heads)
        is_gated = config["model_type"] in ("modernbert", "qwen2")
        network_weights = (3 if is_gated else 2) * width * config["intermediate_size"]
        per_layer = 2 * lengths * (attention_weights + network_weights) + 4 * width * lengths**2
        operations = config["num_hidden_layers"] * per_layer.sum()
        return {"tokens": lengths.sum() / len(texts), "operations": operations / len(texts)}

    def _time_peer(self, runner: str, problem: "Problem", peer: "Peer", setting: int, share: int) -> None:
        for rows in WORDS_PER_ROW:
            with self._attempt(f"{runner} on {rows} rows"):
                corpus = self._corpus(rows, share)
                # A peer warms up on the timed rows themselves, so it has met every batch shape.
                self._time(runner, partial(problem.label_file, peer, setting), rows, corpus, corpus)

    def _time(
        self, runner: str, label_file: Callable[[Path, Path], None], rows: str, warm_up: Path, corpus: Path
    ) -> None:
        output = self.folder / "out.jsonl"
        label_file(warm_up, output)
        seconds = timed(label_file, corpus, output)
        with output.open("rb") as file:
            rate = sum(1 for _ in file) / seconds
        work = json.loads((self.folder / "work.json").read_text())[rows]
        agreed = self._agreement(output, rows)
        Figure(self.name, rows, runner, work["tokens"] * rate, work["operations"] * rate, agreed).record(self.folder)

    def _agreement(self, output: Path, rows: str) -> float:
        """NaN where the parity step left no labels to compare with."""
        path = self.folder / f"{rows}.fp32.json"
        if not path.exists():
            return float("nan")
        reference = json.loads(path.read_text())
        return agreement([row["pred_label"] for row in read_rows(output, len(reference))], reference)


class DefaultMethodSteps(Steps):
    """The adaptive method, beside torch with as many passes of each model as the short rows need.

    Tokens and operations are counted as entailment alone would spend them, for all runners alike. The peer fits no
    head, so its labels differ from toolkit's by design.
    """

    def __init__(self, folder: Path, rehearse: bool) -> None:
        super().__init__(folder, rehearse)
        self.model = "deberta-v3-base"

    def prepare(self) -> None:
        from bench.gpu import shapes

        self._write_checkpoint(shapes.ENCODER, shapes.ENCODER)
        super().prepare()

    def _task(self, problem: "Problem") -> Task:
        from bench.gpu import shapes

        return structs.replace(problem.task, encoder=str(self.folder / shapes.ENCODER))

    def _exact_plan(self, labeler: Labeler) -> Plan:
        plan = labeler.fit([row["text"] for row in read_rows(self._corpus("short"), COUNTED_ROWS)])
        (self.folder / "passes.json").write_text(json.dumps(plan.head.passes))
        return plan.exact("")

    def _expected_scores(self, problem: "Problem", texts: list[str], plan: Plan) -> np.ndarray:
        """The scores of toolkit's fp32 on the CPU under the same head, which torch does not have."""
        predictions = Labeler.from_bundle(self.folder / "bundle", device="cpu").label(texts, plan=plan)
        return np.array([[prediction.scores[name] for name in problem.names] for prediction in predictions])

    def _peer(self, problem: "Problem", compiler: str | None) -> "Peer":
        from bench.gpu import shapes
        from bench.shared import peers

        passes = json.loads((self.folder / "passes.json").read_text())
        dtype = peers.half_precision(self.device)
        return peers.torch_shortlisted(problem, self.folder / shapes.ENCODER, passes, dtype, self.device, compiler)


def main(step: str, folder: Path, rehearse: bool = False) -> None:
    """Run one step. The exit status is 1 if any part of it failed."""
    steps = (DefaultMethodSteps if folder.name == DEFAULT_METHOD else Steps)(folder, rehearse)
    getattr(steps, step)()
    raise typer.Exit(int(steps.failed))


if __name__ == "__main__":
    typer.run(main)
