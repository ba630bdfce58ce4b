"""Failures meant for users. Each message names the place, the cause and the remedy."""

import difflib
from collections.abc import Collection


class ToolkitError(Exception):
    """The job cannot be done as asked."""

    exit_status = 1


class UsageError(ToolkitError):
    """The arguments are missing, malformed or contradict each other."""

    exit_status = 2


def flag(name: str) -> str:
    """A keyword as the command line spells it."""
    return "--" + name.replace("_", "-")


def suggest(name: str, choices: Collection[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped name, or else lists the choices."""
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
