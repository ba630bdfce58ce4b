"""`python -m bench NAME ...` runs one benchmark, and imports no other, whose libraries may be missing.

Each module or package beside this file is a benchmark, with a Typer `app` or a function `main`.
"""

import ast
import pkgutil
import sys
import warnings
from importlib import import_module
from pathlib import Path

import typer

FOLDER = Path(__file__).parent


def benchmarks() -> dict[str, str]:
    """Return each benchmark's name with the first line of its docstring, which is read from the source."""
    summaries = {}
    for _, name, is_package in pkgutil.iter_modules([FOLDER]):
        if name not in ("__main__", "shared"):
            source = FOLDER / (f"{name}/__init__.py" if is_package else f"{name}.py")
            docstring = ast.get_docstring(ast.parse(source.read_bytes())) or ""
            summaries[name.replace("_", "-")] = docstring.partition("\n")[0]
    return summaries


def app_of(name: str) -> typer.Typer:
    """Import a benchmark, and return its command. Its help is the module's docstring."""
    module = import_module("bench." + name.replace("-", "_"))
    docstring = (module.__doc__ or "").replace("\n\npython -m", "\n\n\b\npython -m")  # Click keeps the lines after \\b.
    app = typer.Typer(help=docstring, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    if hasattr(module, "app"):
        app.add_typer(module.app)
    else:
        app.command(help="\n\n".join(filter(None, [docstring, module.main.__doc__])))(module.main)
    return app


def main(name: str = "--help", *arguments: str) -> None:
    known = benchmarks()
    if name == "--help":
        print("Usage: python -m bench NAME [SUBCOMMAND] ...\n")
        print("\n".join(f"  {listed:<18} {summary}" for listed, summary in known.items()))
    elif name in known:
        app_of(name)(list(arguments), prog_name=f"python -m bench {name}")
    else:
        sys.exit(f"There is no benchmark named {name!r}. `python -m bench --help` lists them.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The peers' warnings would break up the tables.
    main(*sys.argv[1:])
