"""What the parser does for every command, beyond Typer's own rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from toolkit.errors import printable, without_credentials


class Command(TyperCommand):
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
