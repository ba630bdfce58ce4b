"""Option groups. A command's parameter whose type is a dataclass stands for one option for each of its fields."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, with each group's options in the group's place."""
    parameters: list[Parameter] = []
    groups: dict[str, Any] = {}
    for name, own in signature(command).parameters.items():
        if is_dataclass(own.annotation):
            groups[name] = own.annotation
        parameters += signature(groups[name]).parameters.values() if name in groups else [own]

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        made = {
            name: group(**{option: given.pop(option) for option in signature(group).parameters})
            for name, group in groups.items()
        }
        command(**made, **given)

    flat.__signature__ = Signature([own.replace(kind=own.KEYWORD_ONLY) for own in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {own.name: own.annotation for own in parameters}
    return flat
