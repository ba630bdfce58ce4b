"""One self-contained page, with no script, that fetches nothing. Every text is escaped by the template."""

import math
from pathlib import Path

from toolkit.corpus.writing import write_whole
from toolkit.display import templates
from toolkit.errors import printable
from toolkit.evaluation.diagnosis import TITLES, Diagnosis
from toolkit.evaluation.recall_results import RecallEvaluation
from toolkit.evaluation.results import Evaluation, counted, shown, title_of

_PAGES = {Evaluation: "evaluation.html", RecallEvaluation: "recall.html", Diagnosis: "diagnosis.html"}


class Axis:
    """Round ticks that enclose some values, and each value's place from 0 to 1."""

    def __init__(self, values: list[float], percent: bool = False) -> None:
        low, high = min(values), max(values)
        if high - low < 1e-9:
            low -= 0.1
            if not percent or high < 0.9:
                high += 0.1
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        self._low = first * step
        self._span = (last - first) * step
        self.ticks = [
            (self.place(at * step), f"{100 * at * step:g}%" if percent else f"{at * step:g}")
            for at in range(first, last + 1)
        ]

    def place(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return (value - self._low) / self._span


def write_report(result: Evaluation | RecallEvaluation | Diagnosis, path: Path) -> None:
    """Write an evaluation or a diagnosis as an HTML page, in place of any file at `path`."""
    write_whole(path, _render(result, "page.html").encode(errors="replace"))


def cell_html(result: Evaluation | RecallEvaluation | Diagnosis) -> str:
    """Return the report's tables and plots for a notebook's cell."""
    return printable(_render(result, "cell.html"))


def _render(result: Evaluation | RecallEvaluation | Diagnosis, layout: str) -> str:
    pages = templates(__package__)
    pages.globals |= {"Axis": Axis, "TITLES": TITLES}
    pages.filters |= {"shown": shown, "counted": counted, "title_of": title_of, "percent": "{:.1%}".format}
    page = pages.get_template(_PAGES[type(result)])
    return page.render(result=result, scope=result.scope, layout=layout)
