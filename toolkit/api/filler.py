"""The Filler: a masked LM that answers from its whole vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self, Unpack, cast

from toolkit.api.bundles import Parts, StrPath, load_bundle, load_task
from toolkit.api.runner import Runner, RunOptions
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.method import Method
from toolkit.storage import digest
from toolkit.task.spec import Task


class FillerOptions(RunOptions, total=False):
    top_k: int  # answers for each row
    max_length: int  # of an answer, in tokens
    words: Sequence[str] | None  # the only answers allowed


class Filler(Runner):
    """Fills the `{label}` slot of a task that has no labels. Make one with `from_task` or `from_bundle`."""

    def __init__(self, parts: Parts, **options: Unpack[FillerOptions]) -> None:
        own = FillOptions(options.pop("top_k", 5), options.pop("max_length", 1), options.pop("words", None))
        method = Method.filling(parts.task, parts.export, own, options.get("min_score"))
        super().__init__(parts, method, {"filling options": digest(own)}, **cast(RunOptions, options))

    @classmethod
    def from_task(cls, task: Task | StrPath, **options: Unpack[FillerOptions]) -> Self:
        return cls(load_task(task), **options)

    @classmethod
    def from_bundle(cls, bundle: StrPath, *, check_task_file: bool = False, **options: Unpack[FillerOptions]) -> Self:
        return cls(load_bundle(Path(bundle), check_task_file), **options)

    fill = Runner._answer
    fill_file = Runner._answer_file
