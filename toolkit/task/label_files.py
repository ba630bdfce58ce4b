"""Read a file of label names, and say how labels were read.

A file has one name a line, quoted or not. A description may follow after a tab or `: `, and stands for the name in the
prompt. Lines that start with `# ` are passed over.
"""

import csv
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.task.spec import Words, as_word, read_text
from toolkit.task.template import escape

log = logging.getLogger(__name__)

_MOST_SHOWN = 20
_HEADER = re.compile(r"(name|label|class|category)s?\tdescriptions?", re.IGNORECASE)
_HAS_QUOTED_CELL = re.compile(r'"([^"]|"")*"(\t|$)|[^\t]*\t"([^"]|"")*"$')


def read_labels(path: Path) -> Words:
    """Read a file with one label a line, and log how it was read.

    A name may stand in double quotes. A description after a tab or `: ` stands for the name in the prompt. A line that
    starts with `# ` is a comment.

    Args:
        path: The file.

    Returns:
        Each label's name, with the words that stand for it in a prompt.

    Raises:
        ToolkitError: If the file holds no labels, holds one twice, or seems to be in another format.
    """
    lines = {number: line.strip() for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    skipped = [line for line in lines.values() if line.startswith("# ")]
    lines = {number: line for number, line in lines.items() if not line.startswith("# ")}
    if not lines:
        raise ToolkitError(f"{path} holds no labels. Write one name a line.")
    _check_one_name_a_line(path, list(lines.values()))
    labels: Words = {}
    descriptions = []
    for number, line in lines.items():
        if not labels and _HEADER.fullmatch(line):
            skipped.append(line)
            continue
        name, description = _split_line(line)
        if name in labels:
            raise ToolkitError(f"{path}, line {number}: the label {name!r} is given twice. Give each label once.")
        labels[name] = escape(description) if description else as_word(name)
        if description:
            descriptions.append(f"{name!r} as {description!r}")

    log_label_names(list(labels))
    if descriptions:
        log.info(
            "Described in the prompt: %s. To keep a colon in a name, put the name in quotes.", _listed(descriptions)
        )
    if skipped:
        shown = _listed([repr(line) for line in skipped])
        log.info("Passed over in %s: %s. To make such a line a label, put it in quotes.", path, shown)
    return labels


def log_label_names(names: Sequence[str]) -> None:
    """Log the names in quotes, so that the user sees where each begins and ends."""
    log.info("Labels (%s): %s.", f"{len(names):,}", _listed([repr(name) for name in names]))


def _listed(entries: Sequence[str]) -> str:
    shown = ", ".join(entries[:_MOST_SHOWN])
    return shown if len(entries) <= _MOST_SHOWN else f"{shown} and {len(entries) - _MOST_SHOWN:,} more"


def _check_one_name_a_line(path: Path, lines: list[str]) -> None:
    """Refuse CSV and JSON. Commas within quotes, parentheses or a description do not count."""
    separator = r"[,;]\S" if len(lines) > 1 else "[,;]"
    bare_names = [re.sub(r'"[^"]*"|\([^)]*\)|(\t|: ).*', "", line) for line in lines]
    if all(re.search(separator, name) for name in bare_names) or bare_names[0] == "[":
        raise ToolkitError(
            f"{path} seems to have commas or brackets between its entries. Write one name a line, with a tab before "
            "any description. A name that has a comma may stand in double quotes."
        )


def _split_line(line: str) -> tuple[str, str]:
    """Return a line's name and its description, which may be empty."""
    if _HAS_QUOTED_CELL.match(line):
        cells = next(csv.reader([line], "excel-tab"))
    elif quoted_name := re.fullmatch(r'"((?:[^"]|"")*)": (.*)', line):
        cells = [quoted_name[1].replace('""', '"'), quoted_name[2]]
    else:
        cells = line.split("\t" if "\t" in line else ": ", 1)
    return cells[0].strip(), cells[1].strip() if len(cells) > 1 else ""
