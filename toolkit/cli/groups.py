"""Option groups. A command's parameter whose type is a dataclass stands for one option for each of its fields."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any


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

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    flat_command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat_command
