"""What the lines of `bench everything` work with: tasks, inputs of the right size, shared bundles and a stopwatch."""

import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
import tomli_w
import transformers

import toolkit
from bench.shared.data import NONE, SEEDS, SENTIMENT, Rows, label_names, lama_templates, read_rows, write_rows
from bench.shared.measuring import run_toolkit, timed_call
from toolkit import Task
from toolkit_export.source import locate

# Rough tokens a second on two cores. They only size the inputs.
RATES = {"base": 5500, "large": 1800, "nli": 4400, "fill": 5000}
LABELS = 77
PROMPT_TOKENS = 8
MOST_TOKENS = 480  # The peers cannot split a text that is too long for the model.


class OutOfTime(BaseException):
    """Not an Exception, so that the code being timed does not handle it."""


class Case(NamedTuple):
    model: str  # a key of RATES
    set: str


@dataclass(frozen=True)
class Input:
    task: Task
    rows: Rows
    path: Path
    title: str


class Workbench:
    def __init__(self, data: Path, root: Path, seconds: float, limit: float, models: dict[str, str]) -> None:
        self.data, self.root, self.seconds, self.models = data, root, seconds, models
        self.limit, self.folder = limit, root

    @contextmanager
    def line(self) -> Iterator[None]:
        """Give a line a folder of its own."""
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            self.folder = Path(folder)
            yield

    def task(self, case: Case) -> Task:
        """Uncalibrated, so that a peer can give the same labels."""
        model = self.models[case.model]
        if case.set == "lama_trex":
            return Task(model=model, template=lama_templates(self.data / case.set), template_by="relation")
        if case.set == "clinc150":
            intents = [name for name in label_names(self.data / case.set / "test.jsonl") if name != NONE]
            drawn = random.Random(SEEDS[0]).sample(intents, min(LABELS, len(intents)))
            labels = {name: name.replace("_", " ") for name in sorted(drawn)}
            prompt = "This is about {label}."
        else:
            labels, prompt = SENTIMENT, "It was {label}."
        template = "{text}" + ("{sep}" if case.model == "nli" else " ") + prompt
        return Task(model=model, template=template, labels=labels, calibration="none")

    def task_file(self, task: Task) -> Path:
        (path := self.folder / "task.toml").write_text(tomli_w.dumps(msgspec.to_builtins(task)), encoding="utf-8")
        return path

    def bundle(self, case: Case) -> Path:
        """Made once for all the lines with the same task."""
        task = self.task(case)
        if not (folder := self.root / f"{case.model}-{len(task.labels)}").exists():
            toolkit.export(task, folder)
        return folder

    def _rows(self, case: Case, task: Task) -> Iterator[dict[str, Any]]:
        for split in ("test", "train"):
            rows = read_rows(self.data / case.set / f"{split}.jsonl")
            yield from (row for row in rows if not task.labels or row["label"] in task.labels)

    def input(self, case: Case, passes: float | None, fewest: int = 10) -> Input:
        """As many rows as can be labelled `passes` times in the time; or with None, `fewest`."""
        task, rows, lengths = self.task(case), [], []
        tokenizer = transformers.AutoTokenizer.from_pretrained(locate(task.model))
        # Entailment runs a sequence for each label, and max-first about one for each label of several tokens.
        sequences = len(task.labels) if case.model == "nli" or case.set == "clinc150" else 1
        left = self.seconds * RATES[case.model] / passes / sequences if passes else 0
        for row in self._rows(case, task):
            if left <= 0 and len(rows) >= fewest:
                break
            if (length := len(tokenizer.tokenize(row.get("text") or row["subject"]))) <= MOST_TOKENS:
                rows.append(row)
                lengths.append(length)
                left -= length + PROMPT_TOKENS
        title = f"{len(rows):,} rows of {case.set}, {sum(lengths) / len(rows):.0f} tokens each"
        return self._written(task, rows, f"{title}; {Path(task.model).name}")

    def examples(self, case: Case, shots: int) -> Input:
        task = self.task(case)
        every = list(self._rows(case, task))
        rows = [row for name in task.labels for row in [own for own in every if own["label"] == name][:shots]]
        return self._written(task, rows, f"{len(rows):,} examples of {case.set}; {Path(task.model).name}")

    def labelled(self, case: Case, count: int) -> Input:
        """Real rows, repeated as needed, with made-up predictions of which four in five are right."""
        task, chance = self.task(case), random.Random(0)
        names = list(task.labels)

        def predicted(row: dict[str, Any]) -> dict[str, Any]:
            label, score = row["label"] if chance.random() < 0.8 else chance.choice(names), chance.uniform(0.51, 1)
            scores = dict.fromkeys(names, round((1 - score) / (len(names) - 1), 8)) | {label: round(score, 8)}
            return row | {"pred_label": label, "pred_score": scores[label], "pred_scores": scores}

        distinct = [predicted(row) for row in islice(self._rows(case, task), count)]
        return self._written(task, list(islice(cycle(distinct), count)), f"{count:,} labelled rows of {case.set}")

    def _written(self, task: Task, rows: Rows, title: str) -> Input:
        path = write_rows(self.folder / "in.jsonl", rows)
        return Input(task, rows, path, title + f"; {len(task.labels)} labels" * bool(task.labels))

    def time(self, job: Callable[..., Any], *arguments: object, **options: object) -> tuple[float, Any]:
        """A job's seconds and its result."""

        def stop(*_: object) -> NoReturn:
            raise OutOfTime(f"stopped after {self.limit:.0f} s")

        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, self.limit)
        try:
            return timed_call(job, *arguments, **options)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def python(self, *arguments: object) -> float:
        """A new interpreter's seconds, from start to exit."""
        seconds, done = self.time(
            subprocess.run, [sys.executable, *map(str, arguments)], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"exit status {done.returncode}: {done.stderr[-180:]}")
        return seconds

    def command(self, *arguments: object) -> float:
        return self.time(run_toolkit, *arguments, "-q")[0]
