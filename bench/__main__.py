"""`python -m bench NAME ...` runs one benchmark, and imports no other, whose libraries may be missing."""

import ast
import runpy
import sys
from pathlib import Path


def benchmarks() -> dict[str, str]:
    """Return each benchmark's name with the first line of its docstring, which is read from the source."""
    sources = {path.stem: path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
    return {
        name.replace("_", "-"): (ast.get_docstring(ast.parse(source)) or "").splitlines()[0]
        for name, source in sources.items()
        if '__name__ == "__main__"' in source
    }


def main(arguments: list[str]) -> None:
    known = benchmarks()
    if not arguments or arguments[0] == "--help":
        print("Usage: python -m bench NAME [SUBCOMMAND] ...\n")
        print("\n".join(f"  {name:<18} {summary}" for name, summary in known.items()))
        return
    if arguments[0] not in known:
        sys.exit(f"There is no benchmark named {arguments[0]!r}. `python -m bench --help` lists them.")
    sys.argv = arguments
    runpy.run_module("bench." + arguments[0].replace("-", "_"), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
