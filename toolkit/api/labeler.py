"""The Labeler: a task with labels, loaded on a device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, Unpack, cast

from toolkit.api.bundles import Parts, StrPath, load_bundle, load_task
from toolkit.api.runner import Runner, RunOptions
from toolkit.errors import UsageError
from toolkit.scoring.method import Method
from toolkit.task.files import task_from
from toolkit.task.spec import DEFAULT_MODEL, Task


class LabelOptions(RunOptions, total=False):
    show_demonstrations: bool  # Say which examples each row got.


class Labeler(Runner):
    """Labels rows. Make one with `from_labels`, `from_model`, `from_task` or `from_bundle`."""

    def __init__(self, parts: Parts, **options: Unpack[LabelOptions]) -> None:
        shown = options.pop("show_demonstrations", False)
        if shown and parts.pool is None:
            raise UsageError("The task has no [demonstrations] to show.")
        offsets = parts.learned.offsets if parts.learned else None
        method = Method.of(parts.task, parts.export, options.get("min_score"), parts.pool, offsets)
        method = replace(method, shows_demonstrations=shown)
        super().__init__(parts, method, {"--show-demonstrations setting": shown}, **cast(RunOptions, options))

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str] | Mapping[str, str | list[str]],
        *,
        model: StrPath = DEFAULT_MODEL,
        template: str | Sequence[str] | None = None,
        multi_label: bool = False,
        none_label: str | None = None,
        **options: Unpack[LabelOptions],
    ) -> Self:
        """From label names, or a mapping from each name to the words that stand for it in the prompt."""
        if isinstance(labels, str) or not (named := dict(labels) if isinstance(labels, Mapping) else list(labels)):
            raise UsageError("Give the labels as a list, such as ['sports', 'business'].")
        settings = {"labels": named, "template": template, "multi_label": multi_label, "none_label": none_label}
        return cls.from_task(task_from({"model": str(model), **settings}), **options)

    @classmethod
    def from_model(cls, model: StrPath, **options: Unpack[LabelOptions]) -> Self:
        """From a tuned classifier, with its own labels."""
        return cls.from_task(Task(model=str(model)), **options)

    @classmethod
    def from_task(cls, task: Task | StrPath, **options: Unpack[LabelOptions]) -> Self:
        """From a task or its file. The model is exported on first use, and then cached."""
        return cls(load_task(task, options.get("device", "auto")), **options)

    @classmethod
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[LabelOptions]) -> Self:
        """From a bundle. `check_task_file` refuses one whose task file has changed since it was made."""
        return cls(load_bundle(Path(bundle), check_task_file), **options)

    @property
    def labels(self) -> list[str]:
        return list(self._model.method.decision.names)

    label = Runner._answer
    label_file = Runner._answer_file
