"""The two kinds of student, as what gives logits for the teacher's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import LINEAR, Export, ModelConfig, Problem
from toolkit.backends.linear import WeightTable, ngram_ids
from toolkit.distillation.targets import as_teachers, plain_task, rearranged, student_classes
from toolkit.scoring.classifier import Classifier
from toolkit.scoring.decisions import MultiLabel
from toolkit.scoring.method import Method
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged

_LINEAR_TOKENS = 2048
_ROWS_AT_ONCE = 4096


class _Described(NamedTuple):
    manifest: ModelConfig
    tokenizer: Tokenizer


class StudentTask:
    """A teacher's task, and how a linear student reads its rows: with the teacher's tokenizer, and no prompt."""

    def __init__(self, task: Task, method: Method, export: Export) -> None:
        several, names = isinstance(method.decision, MultiLabel), method.scorer.names
        self.task = structs.replace(task, multi_label=several, prior=None)  # The teacher's logits include the prior.
        self.export, self.classes = export, student_classes(self.task, names)
        self.problem: Problem = "multi-label" if several else "single-label" if self.classes[1:] else "regression"
        limit = _LINEAR_TOKENS if method.windows else method.scorer.prompts.limit
        own: dict[str, Any] = {
            "model_type": LINEAR,
            "head": "classifier",
            "classes": self.classes,
            "problem": self.problem,
        }
        model_config = {name: getattr(export.manifest, name) for name in ModelConfig.__struct_fields__}
        self.linear_config = structs.replace(ModelConfig(**model_config), **own, max_tokens=limit, past_shape=[])
        self.linear_task = plain_task(self.task, f"a linear student of {task.model}", limit)

    @cached_property
    def _reader(self) -> Classifier:
        return Classifier(self.linear_task, _Described(self.linear_config, self.export.tokenizer))

    def read(self, rows: Sequence[Values]) -> tuple[Ragged, Array]:
        """Return the rows' n-gram ids, and which rows the tokenizer cannot read."""
        rows = rearranged(rows, self.task, self.linear_task)
        ngrams, unreadable = [], []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            rendered = self._reader.render(rows[start : start + _ROWS_AT_ONCE])
            ngrams.append(ngram_ids(rendered.sequences.input_ids))
            unreadable.append(rendered.unreadable)
        return Ragged.concatenate(ngrams), np.concatenate(unreadable)

    def ngrams(self, rows: Sequence[Values]) -> Ragged:
        return self.read(rows)[0]

    def label_ngrams(self, count: int) -> Ragged:
        """Each label's words as a row, which is all that is known of a class before its first example."""
        words = [self.task.label_words.get(name, name) for name in self.classes[:count]]
        texts = [own if isinstance(own, str) else " ".join(own) for own in words]
        encodings = self.export.tokenizer.encode_batch([f" {text}" for text in texts], add_special_tokens=False)
        return ngram_ids(Ragged.from_lists([encoding.ids for encoding in encodings]))


@dataclass(frozen=True)
class LinearStudent:
    student_task: StudentTask
    table: WeightTable
    name = LINEAR

    def logits(self, rows: Sequence[Values]) -> Array:
        """Return [rows, labels], with NaN for rows that the tokenizer cannot read."""
        ngrams, unreadable = self.student_task.read(rows)
        return np.where(unreadable[:, None], np.nan, as_teachers(self.student_task.task, self.table.logits(ngrams)))


class TransformerStudent:
    """It runs in fp32, so that it is the student that was certified on whatever device."""

    def __init__(self, student_task: StudentTask, name: str, engine: Engine) -> None:
        self.student_task, self.name, self.engine = student_task, name, engine
        self.task = plain_task(student_task.task, name, engine.export.manifest.max_tokens)
        self._scorer = Classifier(self.task, engine.export)

    def logits(self, rows: Sequence[Values]) -> Array:
        rendered = self._scorer.render(rearranged(rows, self.student_task.task, self.task))
        wanted = np.repeat(~rendered.too_long[:, None], len(self._scorer.names), axis=1)
        if not wanted.any():
            return as_teachers(self.student_task.task, np.zeros(wanted.shape))
        with OnnxBackend(self.engine) as workers:
            found = self._scorer.logits(rendered, wanted, partial(workers.run, precision="fp32"))
        logits = as_teachers(self.student_task.task, np.nan_to_num(found.values))
        return np.where(rendered.unreadable[:, None], np.nan, logits)


Student = LinearStudent | TransformerStudent


class StudentTrainer(NamedTuple):
    """Trains a transformer, which takes torch."""

    model: str
    insists: bool  # The user named it, so it is tried whatever that costs.
    teach: Callable[
        [StudentTask, Sequence[Values], Array, Path], Export
    ]  # from rows and the teacher's logits to a folder
