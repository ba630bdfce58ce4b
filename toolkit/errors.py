"""Failures meant for users. Each message names the place, the cause and the remedy."""

import re
from collections.abc import Collection

# C0 controls but tab and line feed, DEL, C1 controls, line and paragraph separators, the bidirectional embeddings,
# overrides and isolates, and lone surrogates, which stand for the bytes of a file name that is not UTF-8.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class ToolkitError(Exception):
    """The job cannot be done as asked."""

    exit_status = 1


class UsageError(ToolkitError):
    """The arguments are missing, malformed or contradict each other."""

    exit_status = 2


def printable(text: str) -> str:
    r"""Make a text safe to write to a terminal, by spelling out its control characters.

    Args:
        text: Any text, such as a message that holds the name of a label, file or column.

    Returns:
        The text with each control character as its Python escape. Line feeds and tabs stay as they are.

    Example:
        >>> print(printable("\x1b[31mred"))
        \x1b[31mred
    """
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_credentials(text: str) -> str:
    """Take the user, password and query out of each URL in a text."""
    text = re.sub(r"(?<=://)(?:[^\s/]*|[^\s/:]*:(?!\d+/)\S*)@", "", text)
    return re.sub(r"""(://[^\s?]*)\?[^\s'"]*""", r"\1", text)


def flag(name: str) -> str:
    """A keyword as the command line spells it."""
    return "--" + name.replace("_", "-")


def suggest(name: str, choices: Collection[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped name, or else lists the choices."""
    import difflib  # The command line imports this module before it can handle Ctrl-C.

    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
