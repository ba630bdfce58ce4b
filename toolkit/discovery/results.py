"""What discovery finds, as Python objects, as text, as JSON and as a label file."""

from dataclasses import asdict, dataclass
from itertools import chain, count
from typing import Any

from toolkit.evaluation.cases import excerpt
from toolkit.evaluation.cells import one_line
from toolkit.reporting import Printed, format_summary

EXAMPLES = 3  # of each group, and of each confusion
_GROUPS_SHOWN = 20
_CONFUSIONS_SHOWN = 10
_EXAMPLE_WIDTH = 110
_NAME_KEYWORDS = 2


@dataclass(frozen=True)
class Group:
    """Rows that are alike.

    Attributes:
        name: Its first keywords. No other group or label has that name.
        keywords: The words that set it apart, best first.
        share: Its share of the sampled rows that have a text, from 0 to 1.
        examples: The texts of its most typical rows, each up to 2,000 characters.
        label: The label that is nearest to most of its rows, or None where no labels were given.
        fits: False where no label fits it. A few stray rows are not judged. None where no labels were given.
    """

    name: str
    keywords: list[str]
    share: float
    examples: list[str]
    label: str | None = None
    fits: bool | None = None


@dataclass(frozen=True)
class Confusion:
    """Two labels between which many rows are close calls.

    Attributes:
        labels: Their names.
        share: The close calls' share of the rows that get either label.
        examples: The texts of the closest calls.
    """

    labels: tuple[str, str]
    share: float
    examples: list[str]


@dataclass(frozen=True)
class Discovery(Printed):
    """The groups of a corpus. It prints as the output of `toolkit discover`.

    Attributes:
        groups: The largest first. With labels, those whose label is likeliest to be missing come first.
        confusions: The pairs of labels that are confused, the worst first.
        labels: The labels that were given, each with its description or else an empty string.
        rows: How many rows were sampled and have a text.
        unusable_rows: How many were sampled and have none that the encoder can read.
        models: The models' names.
    """

    groups: list[Group]
    confusions: list[Confusion]
    labels: dict[str, str]
    rows: int
    unusable_rows: int
    models: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return what `toolkit discover --json` prints."""
        return asdict(self)

    def label_file(self) -> str:
        """Return a file for `--labels @FILE`: the given labels, and one for each group that none of them fits."""
        new: dict[str, str] = {}
        for group in self.groups:
            if not group.fits:
                description = ", ".join(group.keywords)
                new[group.name] = "" if description in new.values() else description  # Labels' words must differ.
        return "".join(_label_line(name, description) for name, description in (self.labels | new).items())

    def __str__(self) -> str:
        unfit = [group for group in self.groups if group.fits is False]
        others = [group for group in self.groups if group.fits is not False]
        sections = []
        if self.labels:
            sections.append(_groups_section("Groups that no label fits", unfit))
            sections.append(_confusions_section(self.confusions))
        if others:
            sections.append(_groups_section("Other groups" if self.labels else "Groups", others))
        summary = {
            "sample": f"{self.rows:,} rows",
            "left out": f"{self.unusable_rows:,} rows with no text that can be read" if self.unusable_rows else "",
            "models": one_line(", ".join(self.models)),
        }
        return "\n\n".join([*sections, format_summary(summary)])

    def _repr_html_(self) -> str:
        from toolkit.display import result_html

        rows = [
            [f"{group.share:.1%}", _heading(group), excerpt(group.examples[:1])]
            for group in self.groups[:_GROUPS_SHOWN]
        ]
        shares = {group.name: group.share for group in self.groups}
        confused = "; ".join(" and ".join(pair.labels) for pair in self.confusions[:_CONFUSIONS_SHOWN])
        return result_html(rows, shares, ["Share", "Keywords", "Typical row"], confused and f"Confused: {confused}.")


def group_name(keywords: list[str], taken: set[str]) -> str:
    """Return a group's first keywords, with more of them or with a number if that name is taken."""
    longer = (" ".join(keywords[:length]) for length in range(_NAME_KEYWORDS, len(keywords) + _NAME_KEYWORDS))
    numbered = (f"{' '.join(keywords[:_NAME_KEYWORDS]) or 'group'} {number}" for number in count(1))
    return next(name for name in chain(longer, numbered) if name not in taken)


def _label_line(name: str, description: str) -> str:
    """Quotes keep a name's commas, colons and hash signs from being read as syntax."""
    cells = [name, description] if description and description != name else [name]
    return "\t".join('"' + " ".join(cell.split()).replace('"', '""') + '"' for cell in cells) + "\n"


def _entry(share: float, heading: str, examples: list[str]) -> str:
    lines = [excerpt([text]) for text in examples]
    lines = [line if len(line) <= _EXAMPLE_WIDTH else line[: _EXAMPLE_WIDTH - 1] + "…" for line in lines]
    return "\n".join([f"{share:6.1%}  {one_line(heading)}", *(f"        - {line}" for line in lines)])


def _section(title: str, entries: list[str], most: int, note: str = "") -> str:
    heading = f"{title}: {len(entries):,}{note}" if entries else f"{title}: none"
    rest = [f"The other {len(entries) - most:,} are in --json."] if len(entries) > most else []
    return "\n".join([heading, *entries[:most], *rest])


def _heading(group: Group) -> str:
    keywords = ", ".join(group.keywords) or "(no words)"
    if group.label is None:
        return keywords
    return f"{keywords} [{group.label}]" if group.fits else f"{keywords} [no label; the nearest is {group.label}]"


def _groups_section(title: str, groups: list[Group]) -> str:
    entries = [_entry(group.share, _heading(group), group.examples) for group in groups]
    return _section(title, entries, _GROUPS_SHOWN, f", with {sum(group.share for group in groups):.0%} of the rows")


def _confusions_section(confusions: list[Confusion]) -> str:
    entries = [
        _entry(pair.share, f"of the rows of {' and '.join(map(repr, pair.labels))} are close calls", pair.examples)
        for pair in confusions
    ]
    return _section("Pairs of labels that are confused", entries, _CONFUSIONS_SHOWN)
