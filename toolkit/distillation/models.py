"""The two kinds of student. Each gives logits for the teacher's rows, in the form of the teacher's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer

from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import LINEAR, Export, ModelConfig, Problem
from toolkit.backends.linear import WeightTable, ngram_ids
from toolkit.distillation.targets import as_teacher_logits, plain_task, rearranged, student_classes
from toolkit.scoring.classifier import Classifier
from toolkit.scoring.decisions import MultiLabel
from toolkit.scoring.method import Method
from toolkit.task.spec import Task
from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged, tokenise

LINEAR_TOKENS = 2048  # what the linear student reads of a text that the teacher reads in windows
_ROWS_AT_ONCE = 4096


class _LinearDescription(NamedTuple):
    manifest: ModelConfig
    tokenizer: Tokenizer


class NgramReader:
    """Reads rows as a linear model's bundle does.

    Args:
        task: The linear model's task.
        config: Its model config.
        tokenizer: Its tokenizer.
    """

    def __init__(self, task: Task, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._scorer = Classifier(task, _LinearDescription(config, tokenizer))

    def read(self, rows: Sequence[Values]) -> tuple[Ragged, Array]:
        """Return the rows' n-gram ids, and which rows the tokenizer cannot read."""
        ngrams = []
        unreadable = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            rendered = self._scorer.render(rows[start : start + _ROWS_AT_ONCE])
            ngrams.append(ngram_ids(rendered.sequences.input_ids))
            unreadable.append(rendered.unreadable)
        return Ragged.concatenate(ngrams), np.concatenate(unreadable)


def label_texts(task: Task, names: Sequence[str]) -> list[str]:
    """Return the words of each named label as one text, which stands in for an example of its class."""
    label_words = [task.label_words.get(name, name.replace("_", " ")) for name in names]
    return [words if isinstance(words, str) else " ".join(words) for words in label_words]


def label_ngrams(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    """Return the n-gram ids of what `label_texts` returned."""
    return ngram_ids(tokenise(tokenizer, [f" {text}" for text in texts]))


class StudentTask:
    """A teacher's task, and how a linear student reads its rows: with the teacher's tokenizer, and no prompt.

    Args:
        task: The teacher's task.
        method: The teacher's method.
        export: The teacher's model.

    Attributes:
        task: The teacher's task without its prior, since the teacher's logits include that.
        classes: The names of a student's logits.
        problem: The kind of loss that a student is trained with.
        linear_config: The model config of a linear student.
        linear_task: The task of a linear student.
    """

    def __init__(self, task: Task, method: Method, export: Export) -> None:
        multi_label = isinstance(method.decision, MultiLabel)
        self.task = structs.replace(task, multi_label=multi_label, prior=None)
        self.export = export
        self.classes = student_classes(self.task, method.scorer.names)
        self.problem: Problem = "single-label" if len(self.classes) > 1 else "regression"
        if multi_label:
            self.problem = "multi-label"
        limit = LINEAR_TOKENS if method.windows else method.scorer.prompts.limit
        teacher_config = ModelConfig(**{name: getattr(export.manifest, name) for name in ModelConfig.__struct_fields__})
        self.linear_config = structs.replace(
            teacher_config,
            model_type=LINEAR,
            head="classifier",
            classes=self.classes,
            problem=self.problem,
            max_tokens=limit,
            past_shape=[],
        )
        self.linear_task = plain_task(self.task, f"a linear student of {task.model}", limit)

    @cached_property
    def _reader(self) -> NgramReader:
        return NgramReader(self.linear_task, self.linear_config, self.export.tokenizer)

    def read(self, rows: Sequence[Values]) -> tuple[Ragged, Array]:
        """Return the rows' n-gram ids, and which rows the tokenizer cannot read."""
        return self._reader.read(rearranged(rows, self.task, self.linear_task))

    def ngrams(self, rows: Sequence[Values]) -> Ragged:
        """Return the rows' n-gram ids."""
        return self.read(rows)[0]

    def label_ngrams(self, count: int) -> Ragged:
        """Return the n-gram ids of the first `count` labels' words, which stand in for examples of their classes."""
        return label_ngrams(self.export.tokenizer, label_texts(self.task, self.classes[:count]))


@dataclass(frozen=True)
class LinearStudent:
    """A linear model over tokens and pairs of tokens."""

    student_task: StudentTask
    table: WeightTable
    name = LINEAR

    def logits(self, rows: Sequence[Values]) -> Array:
        """Return [rows, labels], with NaN for rows that the tokenizer cannot read."""
        ngrams, unreadable = self.student_task.read(rows)
        logits = as_teacher_logits(self.student_task.task, self.table.logits(ngrams))
        return np.where(unreadable[:, None], np.nan, logits)


class TransformerStudent:
    """A small tuned classifier. It runs in fp32, so that on every device it is the student that was certified.

    Args:
        student_task: What it has learned.
        name: The model that it was tuned from.
        engine: Its export, loaded on a device.
    """

    def __init__(self, student_task: StudentTask, name: str, engine: Engine) -> None:
        self.student_task = student_task
        self.name = name
        self.engine = engine
        self.task = plain_task(student_task.task, name, engine.export.manifest.max_tokens)
        self._scorer = Classifier(self.task, engine.export)

    def logits(self, rows: Sequence[Values]) -> Array:
        """Return [rows, labels], with NaN for rows that the tokenizer cannot read."""
        teacher_task = self.student_task.task
        rendered = self._scorer.render(rearranged(rows, teacher_task, self.task))
        wanted = np.repeat(~rendered.too_long[:, None], len(self._scorer.names), axis=1)
        if not wanted.any():
            return as_teacher_logits(teacher_task, np.zeros(wanted.shape))
        with OnnxBackend(self.engine) as backend:
            class_logits = self._scorer.logits(rendered, wanted, partial(backend.run, precision="fp32")).values
        logits = as_teacher_logits(teacher_task, np.nan_to_num(class_logits))
        return np.where(rendered.unreadable[:, None], np.nan, logits)


Student = LinearStudent | TransformerStudent


class StudentTrainer(NamedTuple):
    """Trains a transformer student. It is passed in from outside, since training needs torch.

    Attributes:
        model: The name of the model to tune.
        required: Whether the user named the model, so that it is tried whatever that costs.
        train: Tunes the model on rows and the teacher's logits for them, and exports it into a folder.
    """

    model: str
    required: bool
    train: Callable[[StudentTask, Sequence[Values], Array, Path], Export]
