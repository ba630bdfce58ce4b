"""What evaluating and diagnosing need of a model: to load any kind of task, and to know what it was trained on."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from toolkit.api.bundles import Parts, StrPath, load_bundle, load_task
from toolkit.api.filler import Filler
from toolkit.api.labeler import Labeler
from toolkit.api.runner import Runner
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError, flag
from toolkit.evaluation.cells import Fields, cell
from toolkit.evaluation.results import LeftOut
from toolkit.evaluation.rows import Case, excerpt, text_fields
from toolkit.evaluation.scheme import Scheme
from toolkit.scoring.learned import fingerprint, fingerprints
from toolkit.task.fields import FieldReader, Unusable
from toolkit.task.spec import Task

_FILL_OPTIONS = {"top_k": 10, "max_length": 1, "words": None}

Seen = Callable[[Fields], bool]


class Loaded:
    """A task of any kind, which can be run under other wordings too."""

    def __init__(self, parts: Parts, **options: Any) -> None:
        self.task, self._parts = parts.task, parts._replace(engines={})
        self._fills = parts.fills
        self._options = {key: value for key, value in options.items() if value is not None}
        if self._fills:
            self._options = _FILL_OPTIONS | self._options
        elif given := [key for key in _FILL_OPTIONS if key in self._options]:
            raise UsageError(f"{flag(given[0])} is for filling, and this task has labels. Leave it out.")

    @classmethod
    def of(cls, source: Task | StrPath, **options: Any) -> Self:
        """From a task, its file, or a bundle's folder."""
        if isinstance(source, Runner):
            raise UsageError("Give a Task, a task file or a bundle's folder, such as `labeler.task`.")
        if not isinstance(source, Task) and Path(source).is_dir():
            return cls(load_bundle(Path(source), False), **options)
        return cls(load_task(source, options.get("device", "auto")), **options)

    def reworded(self, task: Task) -> Runner:
        learned = self._parts.learned
        if learned and learned.offsets:  # They belong to the words that the model was trained with.
            before, now = (own.all_patterns()[0].words for own in (self.task, task))
            offsets = dict(zip(before, learned.offsets, strict=True))
            same = all(before.get(name) == words for name, words in now.items())
            learned = structs.replace(learned, offsets=[offsets[name] for name in now] if same else None)
            task = task if same else structs.replace(task, calibration="content-free")
        return (Filler if self._fills else Labeler)(self._parts._replace(task=task, learned=learned), **self._options)

    @cached_property
    def runner(self) -> Runner:
        return self.reworded(self.task)

    @property
    def device(self) -> str:
        return self.runner.device


def scheme_of(runner: Runner) -> Scheme:
    return Scheme.of_model(runner._model.method.decision, runner.task)


def text_by(runner: Runner, text_field: str | None) -> Callable[[Case], str]:
    read = runner.task.reader(text_field)
    return lambda case: excerpt(read(case.fields))


def seen_by(runner: Runner, text_field: str | None) -> Seen:
    read = runner.task.reader(text_field)
    return lambda fields: not isinstance(values := read(fields), Unusable) and runner._was_trained_on(values)


def seen_in(trained_on: Path, cases: Sequence[Case], text_field: str | None, gold: str, prefix: str) -> Seen:
    """Recognises the rows that a bundle was trained on, or the labelled ones in a file of examples."""
    if trained_on.is_dir():
        parts = load_bundle(trained_on, False)
        if parts.learned is None:
            raise UsageError(f"--trained-on names {trained_on}, which was not trained. Leave the option out.")
        read, seen = parts.task.reader(text_field), parts.learned.seen
    else:
        rows = [row.fields for row in Source(trained_on).rows() if row.fields]
        # Training passes over the rows of a sample that are not filled in.
        rows = [fields for fields in rows if cell(fields, gold) is not None] or rows
        if not rows or not (names := text_fields(rows[0], text_field, gold, prefix)):
            raise ToolkitError(f"{trained_on} has no rows with text. Give --trained-on the examples, or the bundle.")
        read = FieldReader(names)
        seen = fingerprints(values for values in map(read, rows) if not isinstance(values, Unusable))
    if not seen or all(isinstance(read(case.fields), Unusable) for case in cases):
        cause = read(cases[0].fields) if seen else "its rows lack the text's field"
        raise ToolkitError(f"The rows cannot be compared with {trained_on}: {cause}. Name the field with --text-field.")
    return lambda fields: not isinstance(values := read(fields), Unusable) and fingerprint(values) in seen


def unseen(cases: Sequence[Case], tests: Sequence[Seen], left_out: LeftOut, source: str) -> list[Case]:
    kept = [case for case in cases if not any(seen(case.fields) for seen in tests)]
    left_out.trained_on += len(cases) - len(kept)
    if not kept:
        raise ToolkitError(
            f"The model was trained on all {len(cases):,} rows that {source} offers, so they say nothing about other "
            "rows. Check some that it has not seen: `toolkit sample` draws others with another --seed."
        )
    return kept
