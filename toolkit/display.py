"""Results as HTML for a notebook's cell. There is no script, and the templates escape every text."""

from collections.abc import Sequence

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from toolkit.errors import printable

_MOST_BARS = 20


def templates(*packages: str) -> Environment:
    """Return the shared templates, together with those in the `pages` folders of some packages."""
    return Environment(
        loader=ChoiceLoader([PackageLoader(package, "pages") for package in ("toolkit", *packages)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def result_html(
    rows: Sequence[Sequence[str]], shares: dict[str, float] | None = None, header: Sequence[str] = (), note: str = ""
) -> str:
    """Return a table of texts, beside a bar chart.

    Args:
        rows: The table's cells.
        shares: Values from 0 to 1, by name. The largest are drawn.
        header: The table's headings, if it has any.
        note: A sentence to show below.
    """
    bars = sorted((shares or {}).items(), key=lambda bar: -bar[1])
    page = templates().get_template("result.html")
    return printable(
        page.render(rows=rows, header=header, bars=bars[:_MOST_BARS], hidden_bars=len(bars[_MOST_BARS:]), note=note)
    )
