"""The options that commands share, and how Typer is made to parse them.

A command's parameter whose type is a dataclass is an option group: it stands for one option for each of its fields.
"""

import csv
import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, is_dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args

from typer import Argument, Option
from typer.core import TyperCommand, TyperGroup, TyperOption

from toolkit.cli.help import GroupedHelpCommand
from toolkit.errors import UsageError, flag, printable, without_credentials

if TYPE_CHECKING:
    from toolkit import Filler, Labeler, Source
    from toolkit.api.checked import GivenExamples
    from toolkit.api.evaluation_models import EvaluatedModel
    from toolkit.config import ModelAssets

log = logging.getLogger(__name__)


# Typer turns an argument into a `Path` unless its type is another, and that would take a slash out of a URL.
_TEXT_TYPES: dict[Any, Any] = {
    Path: str,
    Path | None: str | None,
    list[Path]: list[str],
    list[Path] | None: list[str] | None,
}


def _be_quiet(quiet: bool) -> bool:
    if quiet:
        logging.getLogger("toolkit").setLevel(logging.WARNING)
    return quiet


Corpora = Annotated[
    list[Path], Argument(help="Files, folders or patterns, or - for standard input.", show_default=False)
]
TextField = Annotated[
    str | None, Option(help="The field that holds the text.  [default: text, or the only text column]")
]
MinScore = Annotated[float | None, Option(min=0, max=1, help="Below this score the label is null.")]
Exact = Annotated[bool, Option("--exact", help="Use fp32 for every row.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
BundleOutput = Annotated[Path, Option("--output", "-o", help="The bundle's folder.")]
Quiet = Annotated[bool, Option("--quiet", "-q", callback=_be_quiet, help="Show only warnings and errors.")]


@dataclass(frozen=True)
class Hardware:
    """What to run a model on."""

    device: Annotated[str, Option(help="auto, cpu, cuda, or chosen GPUs such as cuda:0,1.")] = "auto"
    threads: Annotated[int | None, Option(min=1, help="CPU workers.  [default: the allowed cores]")] = None


@dataclass(frozen=True)
class ReadFlags:
    """How to read a corpus whose form is ambiguous."""

    format: Annotated[
        str | None, Option(help="jsonl, json, csv, tsv, parquet, xlsx or txt.  [default: by the extension]")
    ] = None
    encoding: Annotated[str | None, Option(help="Such as cp1252 or utf-16.  [default: utf-8]")] = None
    no_header: Annotated[
        bool, Option("--no-header", help="A table's first row is data. Its columns are column1, column2 and so on.")
    ] = False
    header_line: Annotated[
        int | None, Option(min=1, help="The number of the line that holds a table's header. Lines above are left out.")
    ] = None
    delimiter: Annotated[str | None, Option(help="What separates a table's cells: a character, or `tab`.")] = None
    quote: Annotated[
        str | None, Option(help="What a table's cells are quoted with: \" or ' or `none`, or `backslash` for \\\".")
    ] = None
    sheet: Annotated[str | None, Option(help="The workbook's sheet to read.")] = None
    rows_field: Annotated[
        str | None, Option(help="The field of a JSON object that lists the rows, such as data.items.")
    ] = None

    def source(self, paths: Path | list[Path], shares_options: bool = False) -> "Source":
        """Open the files, folders or patterns in `paths` with these options."""
        from toolkit import Source

        return Source(paths, shares_options=shares_options, **vars(self))


def allowed_words(given: str | None) -> list[str] | None:
    """From a file with one a line, or from words with commas between."""
    from toolkit.storage import local_path
    from toolkit.task.spec import read_words

    if given is None:
        return None
    return (
        split_commas(given)
        if "," in given and not given.startswith("@")
        else read_words(local_path(given.removeprefix("@")))
    )


def split_commas(text: str) -> list[str]:
    """Split an option's value at its commas. Double quotes work as in CSV, so a name in them may hold commas.

    Args:
        text: The value, such as `"arts, culture",sports`.

    Returns:
        The names without their outer spaces. Empty ones are left out.

    Raises:
        UsageError: If a quote is not closed, or text follows a closing quote.
    """
    # The csv module takes no line break outside quotes, and no space between a closing quote and its comma.
    line = re.sub(r'" +,', '",', " ".join(text.strip().splitlines()))
    try:
        names = next(csv.reader([line], skipinitialspace=True, strict=True))
    except csv.Error:
        raise UsageError(
            f"The quotes in {text!r} do not enclose whole names. Quote a name as in CSV, such as "
            '"arts, culture",sports, and double any quote inside it.'
        ) from None
    return [name.strip() for name in names if name.strip()]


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
    encoder: Annotated[str | None, Option(help="A sentence encoder for the adaptive method.")] = None
    template: Annotated[list[str] | None, Option(help="The prompt, such as '{text}{sep}It is about {label}.'")] = None
    multi_label: Annotated[bool, Option("--multi-label", help="Give every label that applies.")] = False
    none_label: Annotated[str | None, Option(help="The name to give where no label applies.")] = None
    chat: Annotated[
        bool | None, Option(help="Whether a causal model uses its chat template. It does unless --template is given.")
    ] = None

    def keys(self) -> dict[str, Any]:
        """Return the options that were given, as the keys of a task file. An empty value counts as given."""
        keys = {
            "labels": self._label_words(),
            "model": self.model,
            "encoder": self.encoder,
            "template": self.template or None,
            "multi_label": self.multi_label or None,
            "none_label": self.none_label,
            "chat": self.chat,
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

    keys_needed: ClassVar[str]  # the options that are enough without a task file

    def assets(self, keys: dict[str, Any], device: str, checked: "GivenExamples | None" = None) -> "ModelAssets":
        """Open the task file or the bundle, or else the task that these keys give, or else the folder's own."""
        from toolkit.api.bundles import load_bundle, load_task
        from toolkit.backends.devices import check_device_name
        from toolkit.task.spec import task_from

        check_device_name(device)
        task, bundle = self.task, self.bundle
        flags = [flag(name) for name, value in {"bundle": bundle, "task": task, **keys}.items() if value is not None]
        if keys.get("chat") is False:
            flags[flags.index("--chat")] = "--no-chat"
        if (bundle or task) and len(flags) > 1:
            raise conflict(*flags[:2])
        if keys and not checked and not keys.keys() & {"labels", "model"}:
            raise UsageError(f"{flags[0]} is not enough: give {self.keys_needed}. With a task file, set it there.")

        if keys:
            assets = load_task(task_from(keys), device, checked)
        elif bundle:
            assets = load_bundle(bundle, checked=checked)
        elif not task and Path("bundle").is_dir():
            assets = load_bundle(Path("bundle"), checks_task_file=True, checked=checked)
        elif task or Path("task.toml").is_file():
            assets = load_task(task or "task.toml", device, checked)
        elif checked:
            assets = load_task(task_from({}), device, checked)
        else:
            raise UsageError(
                f"There is no ./bundle or ./task.toml here. Say what to run: --task, --bundle, or {self.keys_needed}."
            )
        return assets._replace(is_for_one_job=True)


def _announced[Kind: (Labeler, Filler, EvaluatedModel)](loaded: Kind) -> Kind:
    log.info("Running %s on %s.", " and ".join(loaded.task.models), loaded.device)
    return loaded


@dataclass(frozen=True)
class LabelTask(StoredTask, TaskKeys):
    """The options that choose a task with labels."""

    keys_needed = "--labels or --model"

    @property
    def is_given(self) -> bool:
        """Whether any of these options was given."""
        return self.chat is not None or any(value or value == "" for value in vars(self).values())

    def load[Kind: (Labeler, Filler, EvaluatedModel)](
        self, kind: type[Kind], checked: "GivenExamples | None" = None, **options: Any
    ) -> Kind:
        return _announced(kind(self.assets(self.keys(), options["device"], checked), **options))


@dataclass(frozen=True)
class FillTask(StoredTask):
    """The options that choose a task to fill."""

    keys_needed = "--model and --template"

    model: Annotated[str | None, Option(help="A masked LM: a Hugging Face model or a folder.")] = None
    template: Annotated[str | None, Option(help="The prompt, such as '{subject} was born in {label}.'")] = None

    def load[Kind: (Labeler, Filler, EvaluatedModel)](self, kind: type[Kind], **options: Any) -> Kind:
        keys = {"model": self.model, "template": self.template}
        keys = {key: value for key, value in keys.items() if value is not None}
        return _announced(kind(self.assets(keys, options["device"]), **options))


def conflict(stored: object, other: str) -> UsageError:
    """Return the error for a task file or bundle that was given together with another choice of task."""
    return UsageError(f"{stored} brings its own model, labels and template, so it cannot be combined with {other}.")


def path(given: Any) -> Path:
    """Parse a file's name or URL."""
    from toolkit.storage import as_path

    return as_path(given)


def _taking_urls(parameter: Parameter) -> Parameter:
    value_type, *settings = get_args(parameter.annotation) or [None]
    if value_type not in _TEXT_TYPES:
        return parameter
    setting: Any = copy(settings[0])
    setting.parser = path
    return parameter.replace(annotation=Annotated[_TEXT_TYPES[value_type], setting])


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flat signature that Typer needs.

    Args:
        command: A function, some of whose parameters may be option groups.

    Returns:
        A function that takes each group's options in the group's place, and calls the command with the groups.
    """
    parameters: list[Parameter] = []
    group_types: dict[str, Any] = {}
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            group_types[name] = parameter.annotation
            parameters += signature(group_types[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat_command(**options: Any) -> None:
        groups = {
            name: group_type(**{option: options.pop(option) for option in signature(group_type).parameters})
            for name, group_type in group_types.items()
        }
        command(**groups, **options)

    keywords = [_taking_urls(parameter).replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    flat_command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return flat_command


class Command(GroupedHelpCommand):
    """A command that refuses an option given twice with different values. Typer would silently take the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # Shell completion parses unfinished lines.
            self._refuse_repeats(ctx, args)
        return super().parse_args(ctx, args)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Parse the arguments once with every option repeatable, which shows all the values that were given."""
        parameters = [copy(parameter) for parameter in self.params]
        single_valued = [option for option in parameters if isinstance(option, TyperOption) and not option.multiple]
        for option in single_valued:
            option.multiple = True
        given, _, _ = TyperCommand(self.name, params=parameters).make_parser(ctx).parse_args(list(args))
        for option in single_valued:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if len(values) > 1:
                ctx.fail(f"{option.opts[0]} is given as {values[0]!r} and as {values[1]!r}, but takes one. Remove one.")


class Group(TyperGroup):
    """The group of commands. Typer prints usage errors itself, and they may quote arguments such as file names."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The class of these errors is click's or Typer's private copy of it, depending on Typer's version.
        usage_error: Any = error
        if hasattr(usage_error, "format_message"):
            usage_error.message = printable(without_credentials(usage_error.message))
        raise
