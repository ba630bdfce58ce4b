"""Render a chat template in Jinja's sandbox. This is the child process of `chat.read_chat_format`.

The sandbox keeps a template from Python's objects, but not from computing or allocating without end. A process of its
own bounds those. It reads a JSON request on standard input, and writes a JSON list with a reply for each conversation.
"""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS = 2
MOST_CHARACTERS = 20_000  # of a rendered conversation
_MOST_BYTES = 2**29
# The date that a template is told. Llama 3's templates fall back on this one where they are told none.
_DATE = datetime(2024, 7, 26)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, with which transformers marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    """Return the settings and functions that transformers gives a template, less chance and the clock."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_DATE.strftime)
    del environment.filters["random"]
    del environment.globals["lipsum"]
    return environment


def _limit_resources() -> None:
    if sys.platform == "win32":  # There the parent's timeout is the only bound.
        return
    import resource

    for kind, limit in ((resource.RLIMIT_CPU, CPU_SECONDS), (resource.RLIMIT_AS, _MOST_BYTES)):
        with suppress(ValueError, OSError):  # The limit is lower already, or the system has none of this kind.
            resource.setrlimit(kind, (limit, limit))


def _reply(source: str, variables: dict[str, Any]) -> dict[str, str]:
    """Return the rendered `text`, or else the `fault` that stopped it."""
    text = ""
    try:
        for piece in _environment().from_string(source).generate(variables):
            if len(text) + len(piece) > MOST_CHARACTERS:
                return {"fault": f"it writes more than {MOST_CHARACTERS:,} characters"}
            text += piece
        text.encode()  # This refuses a lone surrogate, as a tokenizer would.
    except MemoryError:
        return {"fault": "it takes too much memory"}
    except Exception as error:  # A template's expressions can raise any type.
        return {"fault": f"it fails with {type(error).__name__}: {str(error)[:200]!r}"}
    return {"text": text}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    _limit_resources()
    replies = [
        _reply(request["template"], request["variables"] | {"messages": messages})
        for messages in request["conversations"]
    ]
    json.dump(replies, sys.stdout)
