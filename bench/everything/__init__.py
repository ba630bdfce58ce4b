"""Every command and its Python counterpart, each beside a peer or a floor. Linux only.

python -m bench everything DATA [NAME ...] [--seconds 60]

DATA holds mr, imdb, clinc150 and lama_trex. A large input is sized for one run over it to take about `--seconds` on two
cores, and one that takes `--grace` more is stopped. Models that are not cached are exported first, untimed.

A command is timed from start to exit. Python and the peers are timed without imports, and without loading where the
call lets them be. The gap is Python's time over the peer's or floor's; it is the command's where that is marked *.
"""

import multiprocessing
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from bench.everything.lines import LINES, Result
from bench.everything.workbench import OutOfTime, Workbench
from bench.shared.data import BERT, ROBERTA
from bench.shared.report import print_table, setting
from toolkit.task.spec import DEFAULT_MODEL

HEADER = ["Line", "Input", "Command, s", "Python, s", "Peer or floor", "Its s", "Gap", "Note"]
LAZY_IMPORTS = ("toolkit.evaluation.diagnosing", "toolkit.evaluation.evaluator", "toolkit.train.job")


def cells(result: Result) -> list[str]:
    command, python, theirs = (
        "" if own is None else f"{own:,.{2 if own >= 0.1 else 4}f}"
        for own in (result.command, result.python, result.beside.seconds)
    )
    beside = f"{'Floor' if result.beside.floor else 'Peer'}: {result.beside.name}"
    return [result.input, command + "*" * result.by_command, python, beside, theirs, f"{result.gap:,.2f}x", result.note]


def verdict(results: dict[str, Result]) -> Iterator[str]:
    """A floor cannot be reached, and a peer should be beaten, so each kind has a worst gap of its own."""
    for floor, kind in ((False, "peer"), (True, "floor")):
        if among := [name for name, own in results.items() if own.beside.floor == floor]:
            name = max(among, key=lambda name: results[name].gap)
            yield f"The worst gap to a {kind}: {name}, at {results[name].gap:,.2f} times its time."
    if results:
        name = max(results, key=lambda name: results[name].lost)
        yield f"The most time lost: {name}, {results[name].lost:+.1f} s."


def main(
    data: Path,
    names: Annotated[list[str] | None, typer.Argument(help=f"By default all: {', '.join(LINES)}.")] = None,
    seconds: float = 60,
    grace: Annotated[float, typer.Option(help="How much longer a run may take, for start-up and exports.")] = 60,
    base: str = ROBERTA,
    large: str = "FacebookAI/roberta-large",
    nli: str = DEFAULT_MODEL,
    filler: str = BERT,
) -> None:
    if unknown := set(names or ()) - set(LINES):
        raise typer.BadParameter(f"There is no line {min(unknown)}. Choose among {', '.join(LINES)}.")
    results, failed = {}, []

    def line(name: str) -> list[str]:
        try:
            # A fork keeps the imports, and takes a line's memory and any crash away with it.
            with workbench.line(), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                results[name] = child.submit(LINES[name], workbench).result()
        except (Exception, OutOfTime) as error:
            traceback.print_exc()
            failed.append(name)
            cause = " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())
            return [name, *[""] * (len(HEADER) - 2), f"FAILED. {cause[:200]}"]
        return [name, *cells(results[name])]

    for module in LAZY_IMPORTS:
        import_module(module)
    print(setting("torch", "transformers"), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        models = {"base": base, "large": large, "nli": nli, "fill": filler}
        workbench = Workbench(data, Path(folder), seconds, seconds + grace, models)
        print_table(HEADER, map(line, names or LINES))
    print("", *verdict(results), *[f"Failed: {', '.join(failed)}."] * bool(failed), sep="\n")
    raise typer.Exit(int(bool(failed)))
