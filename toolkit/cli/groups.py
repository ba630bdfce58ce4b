"""Option groups. A command's parameter whose type is a dataclass stands for one option for each of its fields."""

import functools
from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

# Typer turns an argument into a `Path` unless its type is another, and that would take a slash out of a URL.
_TEXT_TYPES: dict[Any, Any] = {Path: str, Path | None: str | None, list[Path]: list[str]}


def path(given: Any) -> Path:
    """Parse a file's name or URL. The help shows this function's name as the option's type."""
    from toolkit.storage import as_path

    return as_path(given)


def _taking_urls(parameter: Parameter) -> Parameter:
    value_type, *settings = get_args(parameter.annotation) or [None]
    if value_type not in _TEXT_TYPES:
        return parameter
    setting = copy(settings[0])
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
