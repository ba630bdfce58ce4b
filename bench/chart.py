"""Draw speed against agreement, from the results that `bench cpu` kept for the two headline tasks.

python -m bench chart docs/speed.svg
"""

from pathlib import Path
from typing import Any

import typer

from bench.shared.results import recalled

PANELS = {"roberta-sst2": "roberta-base, cloze", "default-agnews": "The default model, 4 labels"}
# Both can be read on white and on near black.
GREY, BLUE = "#737b85", "#2478e8"
STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], GREY),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "toolkit",
}
AGREEMENTS = (100, 99.9, 99, 90, 50)
LINE = 0.055  # the height of a name, as a share of the panel's


def draw(axes: Any, title: str, results: dict[str, dict[str, float]]) -> None:
    """Most points share the top agreement, so the names stand in a column beside them, in order of speed."""
    top, height = 1.08 * max(own["rate"] for own in results.values()), 0.0
    axes.set_xscale("symlog", linthresh=0.1, linscale=0.8)
    axes.set(xlim=(-0.03, 60), ylim=(0, top), xlabel="Labels equal to fp32's", ylabel="Rows a second", title=title)
    axes.set_xticks([100 - share for share in AGREEMENTS], [f"{share}%" for share in AGREEMENTS])
    axes.minorticks_off()
    for left, (name, own) in zip(
        range(len(results), 0, -1), sorted(results.items(), key=lambda pair: pair[1]["rate"]), strict=True
    ):
        ours, point = name.startswith("toolkit"), (100 * (1 - own["agreed"]), own["rate"])
        colour, height = BLUE if ours else GREY, min(max(own["rate"] / top, height + LINE), 1 - LINE * (left - 1))
        axes.plot(*point, "o", color=colour, markersize=7 if ours else 5)
        axes.annotate(
            name,
            point,
            (1.03, height),
            textcoords="axes fraction",
            va="center",
            color=colour,
            weight="bold" if ours else "normal",
            arrowprops={"arrowstyle": "-", "color": colour, "linewidth": 0.4, "relpos": (0, 0.5), "shrinkB": 4},
        )


def main(output: Path) -> None:
    records = {task: recalled(f"cpu-{task}") for task in PANELS}
    if missing := [task for task, record in records.items() if not record]:
        raise typer.BadParameter(f"Run `python -m bench cpu` on bench/tasks/{missing[0]}.toml first.")

    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure((11, 3.8), layout="constrained")
        for axes, (task, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
            draw(axes, title, records[task]["results"])
        figure.savefig(output, transparent=True, metadata={"Date": None, "Creator": None})
