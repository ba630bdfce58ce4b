"""What `evaluate`, `diagnose` and `discover` share."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from toolkit.cli import options

if TYPE_CHECKING:
    from toolkit import Diagnosis, Discovery, Evaluation, RecallEvaluation
    from toolkit.api.evaluation_models import EvaluatedModel


@dataclass(frozen=True)
class Answering:
    """The options that say how a model answers."""

    max_length: Annotated[
        int | None, Option(min=1, max=10, help="Filling: the most tokens in an answer.  [default: 1]")
    ] = None
    words: Annotated[
        str | None, Option(help="Filling: the only answers allowed, in a file or with commas between.")
    ] = None
    exact: options.Exact = False


@dataclass(frozen=True)
class Reporting:
    """The options for the HTML page."""

    report: Annotated[Path | None, Option(help="Also write a self-contained HTML page.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the report.")] = False


def load(chosen: options.LabelTask, *, words: str | None, **run: Any) -> "EvaluatedModel":
    """Load the chosen task, whether it has labels or is one to fill."""
    from toolkit.api.evaluation_models import EvaluatedModel

    return chosen.load(EvaluatedModel, words=options.allowed_words(words), **run)


def print_result(result: "Evaluation | RecallEvaluation | Diagnosis | Discovery", as_json: bool) -> None:
    """Print a result as text or as JSON."""
    text = json.dumps(result.to_dict()) if as_json else str(result)
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))  # A pipe on Windows is not UTF-8.


def show(result: "Evaluation | RecallEvaluation | Diagnosis", as_json: bool) -> None:
    """Print a result, and exit with status 3 if some rows had errors."""
    print_result(result, as_json)
    if result.left_out.errors:
        raise Exit(3)
