"""The options by which `toolkit label` is given one task or several."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from toolkit.cli.options import LabelTask, TaskKeys, conflict
from toolkit.errors import UsageError, flag

if TYPE_CHECKING:
    from toolkit.api.checked import GivenExamples
    from toolkit.api.labeler import Labeler
    from toolkit.api.multi_task import MultiTaskLabeler
    from toolkit.config import ModelAssets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelTasks(TaskKeys):
    """The options of `LabelTask`, with task files and bundles that repeat, and with statements to judge."""

    task: Annotated[
        list[Path] | None, Option(help="A task file. Repeat it for several: each file's name is then its prefix.")
    ] = None
    bundle: Annotated[
        list[Path] | None, Option(help="A folder made by `toolkit export` or `train`. It repeats like --task.")
    ] = None
    ask: Annotated[
        list[str] | None,
        Option(help="Add NAME_label: whether a statement is true, or the answer to a question. Repeatable."),
    ] = None

    def load(self, checked: "GivenExamples | None", prefix: str | None, **options: Any) -> "Labeler | MultiTaskLabeler":
        """Load one task as a `Labeler`, through `LabelTask.assets`, or else several as a `MultiTaskLabeler`.

        Args:
            checked: The rows of `--examples`.
            prefix: The value of `--prefix`, if it was given.
            **options: Those of a `Labeler`.
        """
        from toolkit.api.labeler import Labeler

        keys = {field.name: getattr(self, field.name) for field in fields(TaskKeys)}
        stored = [LabelTask(task=path) for path in dict.fromkeys(self.task or ())]
        stored += [LabelTask(bundle=path) for path in dict.fromkeys(self.bundle or ())]
        if self.ask or len(stored) > 1:
            return self._load_several(stored, checked, prefix, options)
        paths: dict[str, Any] = {"task": stored[0].task, "bundle": stored[0].bundle} if stored else {}
        return LabelTask(**keys, **paths).load(Labeler, checked, **options)

    def _load_several(
        self, stored: list[LabelTask], checked: "GivenExamples | None", prefix: str | None, options: dict[str, Any]
    ) -> "MultiTaskLabeler":
        from toolkit.api.multi_task import MultiTaskLabeler, check_names, load_statements, name_of
        from toolkit.scoring.entailment import is_nli_model

        keys = self.keys()
        statements = list(map(_name_and_statement, dict.fromkeys(self.ask or ())))
        if statements and keys.keys() == {"model"}:
            keys = {}  # The model is the statements' alone.
        if stored and keys:
            raise conflict("--task" if self.task else "--bundle", flag(next(iter(keys))))
        chosen = [(name_of(own.task or own.bundle or ""), own) for own in stored]
        if keys or (checked and not stored):
            chosen.append(("pred" if prefix is None else prefix, LabelTask()))
        elif prefix is not None:
            raise UsageError("Here each task's name is its prefix. Leave out --prefix, and rename the tasks instead.")
        if checked and len(chosen) > 1:
            raise UsageError("--examples teach one task, and there are several. Give each to `toolkit export` first.")
        check_names([name for name, _ in [*chosen, *statements]])

        tasks: dict[str, ModelAssets] = {name: own.assets(keys, options["device"], checked) for name, own in chosen}
        if checked and not keys and not stored:
            _refuse_checked_statements(tasks[chosen[0][0]].task.labels)
        # With labels, --model is theirs. It judges the statements too only if it can.
        is_model_for_statements = not keys or all(is_nli_model(assets.export) for assets in tasks.values())
        tasks |= load_statements(dict(statements), self.model if is_model_for_statements else None)
        labeler = MultiTaskLabeler(tasks, **options)
        for name, own in labeler.labelers.items():
            log.info("Running %s on %s for %s.", " and ".join(own.task.models), own.device, name)
        return labeler


def _refuse_checked_statements(labels: Iterable[str]) -> None:
    """Refuse examples that are checked answers to `--ask`. They would add a column, and leave that one as it is."""
    from toolkit.task.cell_values import as_boolean

    if all(as_boolean(name) is not None or name.casefold() in ("yes", "no") for name in labels):
        raise UsageError(
            "--ask does not learn from --examples. To learn these answers, leave out --ask, and name the column with "
            "--prefix."
        )


def _name_and_statement(given: str) -> tuple[str, str]:
    name, separator, statement = given.partition("=")
    if not separator or len(name.split()) != 1:
        raise UsageError(
            f"--ask {given!r} does not begin with a name of one word. Write it as in "
            "--ask 'refund=The customer asks for a refund.'"
        )
    return name.strip(), statement
