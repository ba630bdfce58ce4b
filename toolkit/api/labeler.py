"""The Labeler: a task with labels, loaded on a device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack, cast

from toolkit.api.bundles import Parts, StrPath, load_bundle, load_task
from toolkit.api.runner import Runner, RunOptions
from toolkit.errors import UsageError
from toolkit.runtime.export import LINEAR
from toolkit.scoring.method import Method
from toolkit.task.files import task_from
from toolkit.task.spec import DEFAULT_MODEL, Task

if TYPE_CHECKING:
    from toolkit.api.examples import Rows
    from toolkit.api.students import Distillation


class LabelOptions(RunOptions, total=False):
    show_demonstrations: bool  # Say which examples each row got.
    agreement: float | None  # Let a student answer rows, so long as this share of labels is certified to equal fp32's.
    student: str | None  # "linear", or a small model to try beside that. By default the work decides.


def check_agreement(agreement: float | None, student: str | None, exact: bool) -> None:
    if agreement is None:
        if student:
            raise UsageError("--student goes with --agreement. Add that, or make a student with `toolkit distill`.")
    elif not 0.5 <= agreement <= 0.9999:
        raise UsageError(
            f"The agreement is {agreement:g}. Give a share from 0.5 to 0.9999, such as 0.98; for all rows, use --exact."
        )
    elif exact:
        raise UsageError("--exact runs every row in fp32, which leaves nothing to agree on. Give one of the two.")


class Labeler(Runner):
    """Labels rows. Make one with `from_labels`, `from_model`, `from_task` or `from_bundle`."""

    def __init__(self, parts: Parts, **options: Unpack[LabelOptions]) -> None:
        shown = options.pop("show_demonstrations", False)
        agreement, student = options.pop("agreement", None), options.pop("student", None)
        check_agreement(agreement, student, options.get("exact", False))
        if shown and parts.pool is None:
            raise UsageError("The task has no [demonstrations] to show.")
        offsets = parts.learned.offsets if parts.learned else None
        method = Method.of(parts.task, parts.export, options.get("min_score"), parts.pool, offsets)
        method = replace(method, shows_demonstrations=shown)
        super().__init__(parts, method, {"--show-demonstrations setting": shown}, **cast(RunOptions, options))
        if agreement is not None:
            self._agree(parts, agreement, student)

    def _agree(self, parts: Parts, target: float, student: str | None) -> None:
        from toolkit.api.students import tutor_for
        from toolkit.jobs.agreement import Agreement
        from toolkit.students.models import Subject

        if not self._model.could_agree:
            if parts.export.manifest.model_type == LINEAR:
                raise UsageError("This bundle is a student already. Leave out --agreement, or use its teacher.")
            raise UsageError("--agreement counts equal labels, and this task gives numbers. Try `toolkit distill`.")
        device, threads = self._hardware
        tutor = tutor_for(student, device if self._ray is None else "auto", threads, parts.bundled)
        subject = Subject(parts.task, self._model.method, parts.export)
        self._model = replace(self._model, agreement=Agreement(target, subject, student, tutor))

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

    def distill(
        self,
        corpus: "Rows",
        output: StrPath = "student",
        *,
        rows: int = 8000,
        student: str = LINEAR,
        text_field: str | None = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> "Distillation":
        """Label so many rows of a corpus, teach a student on them, and write it as a bundle."""
        from toolkit.api import students

        tutor, (parts, _) = students.tutor_for(student, *self._hardware), self._made_from
        return students.distill(self._model, parts, corpus, output, rows, tutor, text_field, overwrite, progress)

    label = Runner._answer
    label_file = Runner._answer_file
