"""Prompts under trial, and their zero-shot scores on ONNX Runtime's fast tier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

from msgspec import structs

from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import Export, OutputHead
from toolkit.examples.labelled import Labelled
from toolkit.scoring.method import Method
from toolkit.scoring.scorer import RunModel
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.train import measure

_MOST_RUNS = 8


@dataclass(frozen=True)
class Candidate:
    """A prompt, and its scores in a search."""

    task: Task
    zero_shot: float  # on the training examples, uncalibrated
    dev: float | None = None  # after its longest fine-tuning
    steps: int = 0  # of that fine-tuning
    given: bool = False  # whether it is the prompt that the search began with


class ZeroShotEvaluator:
    """Runs an untuned model. Each output head is loaded on first use."""

    def __init__(self, export: Export, device: str, threads: int | None) -> None:
        self.export = export
        self._engine = cache(partial(Engine.open, export, device, threads))

    @contextmanager
    def running(self, output_head: OutputHead) -> Iterator[RunModel]:
        """Yield a function that runs the model in its fastest precision."""
        engine = self._engine(output_head)
        with OnnxBackend(engine) as backend:
            yield partial(backend.run, precision=engine.fastest)

    def evaluate(self, task: Task, examples: Sequence[Labelled]) -> tuple[float, float]:
        """Return the task's metric on the examples, and the likelihood that breaks its ties."""
        method = Method.of(task, self.export)
        answers = Answers.of(task)
        if method.scorer.runs_per_pass > _MOST_RUNS:  # Many long names would take longer than the whole search.
            method = Method.of(structs.replace(task, decoding="one-pass", masks="longest"), self.export)
        with self.running(method.scorer.output_head) as run:
            logits = measure.raw_logits(method.scorer, [example.values for example in examples], run)
        return measure.score(answers, method.decision, logits, examples), measure.likelihood(answers, logits, examples)
