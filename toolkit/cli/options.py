"""The options that several commands share, and the Labeler that they choose."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit.api import Labeler

log = logging.getLogger(__name__)

Corpus = Annotated[Path, Argument(help="A JSON Lines file, or - for standard input.", show_default=False)]
BundleFolder = Annotated[Path | None, Option("--bundle", help="A folder made by `toolkit export`.")]
TaskFile = Annotated[Path | None, Option("--task", help="A task file. Its model is exported once, then cached.")]
Labels = Annotated[
    list[str] | None, Option("--labels", help="Label names with commas between, or @FILE with one name a line.")
]
Label = Annotated[list[str] | None, Option("--label", help="One label name, commas and all. Repeat it for each.")]
ModelName = Annotated[
    str | None, Option("--model", help="A Hugging Face model or a folder. Without labels, a tuned classifier.")
]
Template = Annotated[
    list[str] | None, Option("--template", help="The prompt, such as '{text}{sep}It is about {label}.'")
]
MultiLabel = Annotated[bool, Option("--multi-label", help="Give every label that applies.")]
NoneLabel = Annotated[str | None, Option("--none-label", help="The name to give where no label applies.")]
TextField = Annotated[str | None, Option("--text-field", help="The field that holds the text.  [default: text]")]
DeviceName = Annotated[str, Option("--device", help="auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")]
Threads = Annotated[int | None, Option("--threads", min=1, help="CPU workers.  [default: the allowed cores]")]
MinScore = Annotated[float | None, Option("--min-score", min=0, max=1, help="Below this score the label is null.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]


def split_commas(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def be_quiet(quiet: bool) -> None:
    if quiet:
        logging.getLogger("toolkit").setLevel(logging.WARNING)


def _label_words(lists: list[str], singles: list[str]) -> Any:
    from toolkit.task.files import read_labels

    if not any(entry.startswith("@") for entry in lists):
        if names := [name for entry in lists for name in split_commas(entry)] + singles:
            return names
        raise UsageError("--labels holds no names. Write them as in --labels sports,business.")
    if len(lists) > 1 or singles:
        raise UsageError("--labels @FILE stands alone. Put the other labels in that file.")
    return read_labels(Path(lists[0][1:]).expanduser())


def open_labeler(
    bundle: Path | None,
    task: Path | None,
    labels: list[str] | None,
    label: list[str] | None,
    settings: dict[str, Any],
    **options: Any,
) -> "Labeler":
    """The Labeler that the options describe. `settings` are task keys, unset where they are false."""
    from toolkit.api import Labeler
    from toolkit.runtime.devices import check_device_name
    from toolkit.task.files import task_from

    check_device_name(options["device"])
    settings = {key: value for key, value in settings.items() if value}
    if labels or label:
        settings["labels"] = _label_words(labels or [], label or [])
    flags = [f"--{key.replace('_', '-')}" for key in settings]
    chosen = [flag for flag, given in (("--bundle", bundle), ("--task", task)) if given]
    if chosen and len(chosen + flags) > 1:
        first, second = (chosen + flags)[:2]
        raise UsageError(f"{first} brings its own model, labels and template, so it cannot be combined with {second}.")
    if settings and not settings.keys() & {"labels", "model"}:
        raise UsageError(f"{flags[0]} goes with --labels or --model. In a task file, set it there.")

    if settings:
        labeler = Labeler.from_task(task_from(settings), **options)
    elif bundle or (not task and Path("bundle").is_dir()):
        labeler = Labeler.from_bundle(bundle or "bundle", check_task_file=not bundle, **options)
    elif task or Path("task.toml").is_file():
        labeler = Labeler.from_task(task or "task.toml", **options)
    else:
        raise UsageError(
            "There is no ./bundle or ./task.toml here. Say what to label with: --labels sports,business, "
            "or --model, --task or --bundle."
        )
    log.info("Running %s on %s.", labeler.task.model, labeler.device)
    return labeler
