"""The options that say which task to run, and how they become a loaded model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from toolkit.cli.options import split_commas
from toolkit.errors import UsageError, flag

if TYPE_CHECKING:
    from toolkit import Filler, Labeler
    from toolkit.api.evaluation_models import EvaluatedModel

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", "Labeler", "Filler", "EvaluatedModel")


@dataclass(frozen=True)
class TaskKeys:
    """The options that stand in for a task file."""

    labels: Annotated[
        list[str] | None, Option(help="Label names with commas between, or @FILE with one name a line.")
    ] = None
    label: Annotated[list[str] | None, Option(help="One label name, commas and all. Repeat it for each.")] = None
    model: Annotated[
        str | None, Option(help="A Hugging Face model or a folder. Without labels, a tuned classifier.")
    ] = None
    template: Annotated[list[str] | None, Option(help="The prompt, such as '{text}{sep}It is about {label}.'")] = None
    multi_label: Annotated[bool, Option("--multi-label", help="Give every label that applies.")] = False
    none_label: Annotated[str | None, Option(help="The name to give where no label applies.")] = None

    def keys(self) -> dict[str, Any]:
        """Return the options that were given, as the keys of a task file. An empty value counts as given."""
        keys = {
            "labels": self._label_words(),
            "model": self.model,
            "template": self.template or None,
            "multi_label": self.multi_label or None,
            "none_label": self.none_label,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def _label_words(self) -> Any:
        from toolkit.storage import local_path
        from toolkit.task.label_files import log_label_names, read_labels

        if not self.labels:
            return self.label or None
        if any(entry.startswith("@") for entry in self.labels):
            if len(self.labels) > 1 or self.label:
                raise UsageError("--labels @FILE stands alone. Put the other labels in that file.")
            return read_labels(local_path(self.labels[0][1:]).expanduser())
        names = [name for entry in self.labels for name in split_commas(entry)]
        if not names:
            raise UsageError("--labels holds no names. Write them as in --labels sports,business.")
        names += self.label or []
        log_label_names(names)
        return names


@dataclass(frozen=True)
class StoredTask:
    """A task file or a bundle. A subclass adds the options that can stand in for them."""

    task: Annotated[Path | None, Option(help="A task file. Its model is exported once, then cached.")] = None
    bundle: Annotated[Path | None, Option(help="A folder made by `toolkit export`.")] = None

    def _load(self, kind: type[Kind], keys: dict[str, Any], needed: str, options: dict[str, Any]) -> Kind:
        from toolkit.api.bundles import load_bundle, load_task
        from toolkit.runtime.devices import check_device_name
        from toolkit.task.files import task_from

        check_device_name(device := options["device"])
        task, bundle = self.task, self.bundle
        flags = [flag(name) for name, value in {"bundle": bundle, "task": task, **keys}.items() if value is not None]
        if (bundle or task) and len(flags) > 1:
            raise conflict(*flags[:2])
        if keys and not keys.keys() & {"labels", "model"}:
            raise UsageError(f"{flags[0]} is not enough: give {needed}. With a task file, set it there.")

        if keys:
            parts = load_task(task_from(keys), device)
        elif bundle or (not task and Path("bundle").is_dir()):
            parts = load_bundle(bundle or Path("bundle"), check_task_file=not bundle)
        elif task or Path("task.toml").is_file():
            parts = load_task(task or "task.toml", device)
        else:
            raise UsageError(
                f"There is no ./bundle or ./task.toml here. Say what to run: --task, --bundle, or {needed}."
            )
        loaded = kind(parts, **options)
        log.info("Running %s on %s.", loaded.task.model, loaded.device)
        return loaded


@dataclass(frozen=True)
class LabelTask(StoredTask, TaskKeys):
    """The options that choose a task with labels."""

    @property
    def is_given(self) -> bool:
        """Whether any of these options was given."""
        return any(value or value == "" for value in vars(self).values())

    def load(self, kind: type[Kind], **options: Any) -> Kind:
        return self._load(kind, self.keys(), "--labels or --model", options)


@dataclass(frozen=True)
class FillTask(StoredTask):
    """The options that choose a task to fill."""

    model: Annotated[str | None, Option(help="A masked LM: a Hugging Face model or a folder.")] = None
    template: Annotated[str | None, Option(help="The prompt, such as '{subject} was born in {label}.'")] = None

    def load(self, kind: type[Kind], **options: Any) -> Kind:
        keys = {"model": self.model, "template": self.template}
        keys = {key: value for key, value in keys.items() if value is not None}
        return self._load(kind, keys, "--model and --template", options)


def conflict(stored: object, other: str) -> UsageError:
    """Return the error for a task file or bundle that was given together with another choice of task."""
    return UsageError(f"{stored} brings its own model, labels and template, so it cannot be combined with {other}.")
