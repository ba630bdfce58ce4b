"""How `--help` lays out a command: options under headings, plain names for their values, and an example.

An option has the same heading and value name in every command that takes it.
"""

from inspect import signature
from typing import Any, Literal, get_args, get_origin

from typer.core import TyperCommand, TyperOption

# The options under each heading. Any other is the command's own, and comes first.
_HEADINGS = {
    "The task": "labels label task bundle ask model encoder template multi-label none-label chat",
    "Labelled rows": "examples gold class-names dev shots total",
    "Output": "output output-format keep prefix scores only show-demonstrations json report overwrite restart quiet",
    "Speed and hardware": "exact agreement student device threads ray",
    "Reading the input": "text-field format encoding no-header header-line delimiter quote sheet rows-field",
}
# The options whose values have each name. Any other takes N if it is a whole number, and else its own name.
_VALUE_NAMES = {
    "NAMES": "labels class-names keep vary",
    "NAME": "label none-label sheet encoding preset",
    "LABEL": "only for-label ignore",
    "FIELD": "gold text-field rows-field group-by",
    "FILE": "task examples dev after report",
    "FOLDER": "bundle",
    "PATH": "output corpus unlabeled trained-on",
    "MODEL": "encoder student generator",
    "TEMPLATE": "try-template",
    "WORDS": "try-words",
    "NAME=STATEMENT": "ask",
    "SHARE": "agreement precision recall",
    "SCORE": "min-score",
    "FORMAT": "output-format",
    "CHARACTER": "delimiter",
    "STYLE": "quote",
    "ADDRESS": "ray",
}
_EXAMPLES = {
    "label": "toolkit label corpus.jsonl --labels sports,business,politics",
    "fill": "toolkit fill corpus.jsonl --model google-bert/bert-base-cased --template '{text} is in {label}.'",
    "discover": "toolkit discover corpus.jsonl --labels sports,business",
    "sample": "toolkit sample corpus.labeled.jsonl -n 100 -o check.xlsx",
    "evaluate": "toolkit evaluate check.xlsx --report report.html",
    "diagnose": "toolkit diagnose corpus.jsonl --labels sports,business",
    "export": "toolkit export task.toml -o bundle",
    "train": "toolkit train --examples few.jsonl --unlabeled corpus.jsonl -o bundle",
    "search": "toolkit search verbalizer task.toml --examples few.jsonl",
    "distill": "toolkit distill corpus.jsonl --labels sports,business -o student",
    "bench": "toolkit bench corpus.jsonl --labels sports,business",
}


class GroupedHelpCommand(TyperCommand):
    """A command with that help. Typer groups options only through Rich, whose boxes are slow to load and to read."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [parameter for parameter in self.params if not isinstance(parameter, TyperOption)]
        return [*(_name(own) if own.required else f"[{_name(own)}]" for own in arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", "Options", *_HEADINGS)}
        assert self.callback is not None
        declared = signature(self.callback).parameters
        for parameter in self.params:
            if isinstance(parameter, TyperOption):
                value_type, _ = get_args(declared[parameter.name or ""].annotation)
                line = _usage(parameter, value_type), _description(parameter)
                sections[_find(parameter, _HEADINGS) or "Options"].append(line)
            else:
                sections["Arguments"].append((_name(parameter), _description(parameter)))
        for heading, lines in sections.items():
            if lines:
                with formatter.section(heading):
                    formatter.write_dl(lines)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Example"):
            formatter.write(f"  {_EXAMPLES[self.name or '']}\n")


def _name(argument: Any) -> str:
    return argument.name.upper() + ("" if argument.nargs == 1 else "...")


def _long_name(option: Any) -> str:
    return max(option.opts, key=len).removeprefix("--")


def _find(option: Any, table: dict[str, str]) -> str | None:
    return next((key for key, names in table.items() if _long_name(option) in names.split()), None)


def _usage(option: Any, value_type: Any) -> str:
    spellings = ", ".join(sorted([*option.opts, *option.secondary_opts], key=len))
    if option.is_flag:
        return spellings
    if get_origin(value_type) is Literal:
        return f"{spellings} {'|'.join(get_args(value_type))}"
    is_whole_number = value_type in (int, int | None)
    return f"{spellings} {_find(option, _VALUE_NAMES) or ('N' if is_whole_number else _long_name(option).upper())}"


def _description(parameter: Any) -> str:
    if isinstance(parameter, TyperOption) and parameter.required:
        return f"{parameter.help}  [required]"
    has_default = not parameter.required and parameter.default is not None and parameter.default is not False
    return f"{parameter.help}  [default: {parameter.default}]" if has_default else parameter.help
