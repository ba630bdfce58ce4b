"""From a command's options to a loaded model, and to a finished file."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Exit

from toolkit.cli.options import be_quiet, split_commas
from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit.api import Filler, Labeler, Summary

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded", "Labeler", "Filler")


def label_words(lists: list[str] | None, singles: list[str] | None) -> Any:
    from toolkit.task.files import read_labels

    if not lists:
        return singles
    if not any(entry.startswith("@") for entry in lists):
        if names := [name for entry in lists for name in split_commas(entry)] + (singles or []):
            return names
        raise UsageError("--labels holds no names. Write them as in --labels sports,business.")
    if len(lists) > 1 or singles:
        raise UsageError("--labels @FILE stands alone. Put the other labels in that file.")
    return read_labels(Path(lists[0][1:]).expanduser())


def task_keys(
    labels: list[str] | None,
    label: list[str] | None,
    model: str | None,
    template: list[str] | None,
    multi_label: bool,
    none_label: str | None,
) -> dict[str, Any]:
    """The options that stand in for a task file."""
    keys = {"labels": label_words(labels, label), "model": model, "template": template}
    return keys | {"multi_label": multi_label, "none_label": none_label}


def load(
    kind: type[Loaded], bundle: Path | None, task: Path | None, settings: dict[str, Any], options: dict[str, Any]
) -> Loaded:
    """What the options describe. `settings` are task keys, unset where they are false."""
    from toolkit.runtime.devices import check_device_name
    from toolkit.task.files import task_from

    check_device_name(options["device"])
    needed = "--labels or --model" if "labels" in settings else "--model and --template"
    settings = {key: value for key, value in settings.items() if value}
    flags = [f"--{key.replace('_', '-')}" for key in settings]
    chosen = [flag for flag, given in (("--bundle", bundle), ("--task", task)) if given]
    if chosen and len(chosen + flags) > 1:
        first, second = (chosen + flags)[:2]
        raise UsageError(f"{first} brings its own model, labels and template, so it cannot be combined with {second}.")
    if settings and not settings.keys() & {"labels", "model"}:
        raise UsageError(f"{flags[0]} is not enough: give {needed}. With a task file, set it there.")

    if settings:
        loaded = kind.from_task(task_from(settings), **options)
    elif bundle or (not task and Path("bundle").is_dir()):
        loaded = kind.from_bundle(bundle or "bundle", check_task_file=not bundle, **options)
    elif task or Path("task.toml").is_file():
        loaded = kind.from_task(task or "task.toml", **options)
    else:
        raise UsageError(f"There is no ./bundle or ./task.toml here. Say what to run: --task, --bundle, or {needed}.")
    log.info("Running %s on %s.", loaded.task.model, loaded.device)
    return loaded


def run_file(
    prepare: Callable[[], Callable[..., "Summary"]],
    corpus: list[Path],
    output: Path | None,
    quiet: bool,
    keep: str | None,
    **job: Any,
) -> None:
    """`prepare` loads the model, and gives its method for files."""
    from toolkit.api.runner import label_job

    be_quiet(quiet)
    job["keep"] = None if keep is None else split_commas(keep)
    target = label_job(corpus, output, **job).output.path  # A wrong path should not wait for a model to download.
    on_screen = str(target) == "-" and sys.stdout.isatty()
    try:
        summary = prepare()(corpus, output, progress=not (quiet or on_screen), **job)
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command to go on.")
        raise Exit(130) from None
    log.log(logging.WARNING if summary.tally.errors else logging.INFO, "%s", summary)
    if summary.tally.errors:
        raise Exit(3)
