"""What evaluating and diagnosing need of a model. Every use of a runner's internals by them is in `EvaluatedModel`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import structs

from toolkit.api.bundles import StrPath, load_task
from toolkit.api.labeler import Filler, Labeler, Runner
from toolkit.config import ModelAssets
from toolkit.corpus.inputs import Row
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError, flag
from toolkit.evaluation.cases import text_fields, value_in
from toolkit.evaluation.cells import Fields
from toolkit.evaluation.label_space import LabelSpace
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.learned import fingerprint, fingerprints
from toolkit.scoring.scorer import Scorer
from toolkit.storage import as_path, remote
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import FieldReader, Unusable, Values

_FILL_OPTIONS = {"top_k": 10, "max_length": 1, "words": None}
_STUDENT_METHODS = ("distill", "pet", "ipet", "linear")  # The order of their classes says nothing of gold numbers.


class EvaluatedModel:
    """A model with a task of any kind, which can be run under other wordings too.

    Args:
        parts: The task, with its export and what was learned.
        runner: A runner of those parts, if there is one already.
        **options: The options of a `Labeler` or a `Filler`. None stands for the default.

    Raises:
        UsageError: An option for filling is given for a task with labels.
    """

    def __init__(self, parts: ModelAssets, runner: Runner | None = None, **options: Any) -> None:
        self.task = parts.task
        self._parts = parts if parts.engines is not None else parts._replace(engines={})
        self._options = {key: value for key, value in options.items() if value is not None}
        if parts.fills:
            self._options = _FILL_OPTIONS | self._options
        elif given := [key for key in _FILL_OPTIONS if key in self._options]:
            raise UsageError(f"{flag(given[0])} is for filling, and this task has labels. Leave it out.")
        self._given_runner = runner

    @classmethod
    def of(cls, source: Runner | Task | StrPath, **options: Any) -> Self:
        """Wrap a `Labeler` or a `Filler`, or load a task, a task file or a bundle's folder."""
        if isinstance(source, Runner):
            return cls(source.predictor.assets, source)
        if not isinstance(source, Task) and (remote(as_path(source)) or as_path(source).is_dir()):
            return cls(ModelAssets.from_bundle(as_path(source)), **options)
        return cls(load_task(source, options.get("device", "auto")), **options)

    @cached_property
    def _runner(self) -> Runner:
        return self._given_runner or (Filler if self._parts.fills else Labeler)(self._parts, **self._options)

    @property
    def device(self) -> str:
        """Where the model runs."""
        return self._runner.device

    @property
    def scorer(self) -> Scorer:
        """The scorer of the task's wording."""
        return self._runner.predictor.method.scorer

    @property
    def label_space(self) -> LabelSpace:
        """The kind of task, and its labels."""
        if not isinstance(self._runner, Labeler):
            return LabelSpace(Answers("fill"))
        manifest = self._parts.export.manifest
        answers = Answers.of(self.task, manifest.classes, manifest.problem)
        names = [name for name in self._runner.labels if name != self.task.none_label]
        is_student = self._parts.learned is not None and self._parts.learned.method in _STUDENT_METHODS
        return LabelSpace(replace(answers, names=names, numbered=answers.numbered and not is_student))

    def predict(self, rows: Any, text_field: str | None) -> Iterable[Prediction]:
        """Answer rows lazily and in order. Where they can be indexed, the plan is fitted on a random sample of them."""
        return self._runner.predict(rows, text_field=text_field)

    def content_free(self) -> dict[str, float]:
        """Return the labels' probabilities for an empty text, before calibration, where the labels' words are fixed."""
        if not self.task.labels or self.task.has_row_words:
            return {}
        with self._runner.predictor.running() as predictor:
            log_probabilities = self.scorer.content_free(partial(predictor.backend.run, precision="fp32"))
        return dict(zip(self.scorer.names, np.exp(log_probabilities).mean(axis=0).tolist(), strict=True))

    def reworded(self, task: Task) -> "EvaluatedModel":
        """Return the same model under another wording. The two share their loaded graphs, and any frozen head.

        Raises:
            ToolkitError: The task has other labels than the frozen head.
        """
        if self._parts.head and list(task.labels) != list(self.task.labels):
            raise ToolkitError("the bundle's frozen head knows only its own labels; diagnose the task file instead")
        learned = self._parts.learned
        if learned and learned.offsets:  # They belong to the words that the model was trained with.
            before = self.task.all_patterns()[0].words
            now = task.all_patterns()[0].words
            if all(before.get(name) == words for name, words in now.items()):
                offsets = dict(zip(before, learned.offsets, strict=True))
                learned = structs.replace(learned, offsets=[offsets[name] for name in now])
            else:
                learned = structs.replace(learned, offsets=None)
                task = structs.replace(task, calibration="content-free")
        return EvaluatedModel(self._parts._replace(task=task, learned=learned), **self._options)

    def training_rows(self, text_field: str | None) -> "TrainingRows":
        """Return the rows that the model was trained on. An untrained model has none."""
        return TrainingRows(self.task.reader(text_field), self._parts.training_rows)


@dataclass(frozen=True)
class TrainingRows:
    """Recognises rows by the fingerprints of their texts."""

    read: Callable[[object], Values | Unusable]
    seen: frozenset[str]

    def holds(self, fields: Fields) -> bool:
        """Return whether a row is one of them."""
        if not self.seen:
            return False
        values = self.read(fields)
        return not isinstance(values, Unusable) and fingerprint(values) in self.seen

    @classmethod
    def named(cls, path: Path, rows: Sequence[Row], text_field: str | None, gold: str, prefix: str) -> Self:
        """Read what `--trained-on` names.

        Args:
            path: A trained bundle, or a file of examples.
            rows: The first of the rows to evaluate.
            text_field: The text's field, if it was named or found.
            gold: The answers' field.
            prefix: What the fields of stored predictions begin with.

        Raises:
            ToolkitError: The bundle was not trained, or the two sets of rows have no text field in common.
        """
        if path.is_dir():
            parts = ModelAssets.from_bundle(path)
            if parts.learned is None and not parts.training_rows:
                raise UsageError(f"--trained-on names {path}, which was not trained. Leave the option out.")
            found = cls(parts.task.reader(text_field), parts.training_rows)
        else:
            found = cls._of_examples(Source(path), text_field, gold, prefix)
        if not found.seen or all(isinstance(found.read(row.fields), Unusable) for row in rows):
            cause = found.read(rows[0].fields) if found.seen else "its rows lack the text's field"
            raise ToolkitError(f"The rows cannot be compared with {path}: {cause}. Name the field with --text-field.")
        return found

    @classmethod
    def _of_examples(cls, source: Source, text_field: str | None, gold: str, prefix: str) -> Self:
        def readable() -> Iterable[Mapping[str, Any]]:
            return (row.fields for row in source.rows() if row.fields)

        # Training passes over the rows of a check file that are not filled in.
        has_gold = any(value_in(fields, gold) is not None for fields in readable())
        examples = (fields for fields in readable() if not has_gold or value_in(fields, gold) is not None)
        first = next(examples, None)
        if first is None or not (names := text_fields(first, text_field, gold, prefix)):
            raise ToolkitError(f"{source.name} has no rows with text. Give --trained-on the examples, or the bundle.")
        read = FieldReader(names)
        texts = map(read, chain([first], examples))
        return cls(read, fingerprints(values for values in texts if not isinstance(values, Unusable)))
