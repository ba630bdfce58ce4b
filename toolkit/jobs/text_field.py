"""Find the field that holds the text, where the user has not named it and only one field can be meant."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

from toolkit.corpus.rows import Row, as_text
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError
from toolkit.task.nested import text_paths

log = logging.getLogger(__name__)

_LETTER = r"[^\W\d_]"
_WORD = re.compile(rf"^\s*{_LETTER}+[.!?]?\s*$")
_PROSE = re.compile(rf"{_LETTER}\W*\s\W*{_LETTER}|[\u0e00-\u0eff\u3040-\u9fff]{{4}}")  # Some scripts have no spaces.
_SENTENCE = re.compile(r"(\S+\s+){2}\S|.*[.!?。]$|.{40}|[^\x00-\x7f]{8}")


def find_text_field(
    source: Source, rows: Sequence[Row], fields: Sequence[str], given: str | None, besides: str = ""
) -> str | None:
    """Decide which field a task's `{text}` reads.

    Args:
        source: The corpus.
        rows: A sample of its rows.
        fields: The fields that the task reads.
        given: The field that the user named, if any.
        besides: The field of the gold labels, which is not the text. Nor are an earlier run's answers.

    Returns:
        The `text_field` for a `FieldReader`: the given one, None for `text`, or else the only text column.

    Raises:
        ToolkitError: If no column or several could be meant. The message lists them.
    """
    names = dict.fromkeys(name for row in rows for name in row.fields or ())
    has_text = any(name.strip().lower() == "text" for name in names)
    if given is not None or tuple(fields) != ("text",) or not names or has_text:
        return given
    candidates = _text_columns(rows, excluded={besides.casefold(), *_prediction_columns(names)})
    header_in_doubt = any(name in file.doubtful_headings for name in candidates for file in source.files)
    nested_paths = _nested_text_paths(rows, candidates)
    if len(candidates) == 1 and not header_in_doubt and not nested_paths:
        log.info("Reading the text from %r.", candidates[0])
        return candidates[0]

    remedy = "Name the text's field with --text-field"
    if nested_paths:
        remedy += f", such as {_listed(nested_paths[:8])}"
    if header_in_doubt:
        remedy += ", or add --no-header if the first row is data"
    if nested_paths:
        remedy += ". If a field lists the rows, name it with --rows-field"
    raise ToolkitError(f"{source.name} has no field 'text'; it has {_listed(list(names)[:50])}. {remedy}.")


def _prediction_columns(names: Collection[str]) -> set[str]:
    """Return the columns that earlier runs may have added, whatever their prefix."""
    names = {name.strip().casefold() for name in names}  # A spreadsheet may have changed the headings' letter case.
    prefixes = [name.removesuffix("label") for name in names if name.endswith("_label")]
    prefixes = [prefix for prefix in prefixes if f"{prefix}score" in names]
    return {prefix + name for prefix in prefixes for name in ("label", "scores", "error", "raw", "by")}


def _text_columns(rows: Sequence[Row], excluded: set[str]) -> list[str]:
    prose, words, sentences = (
        [name for name in _columns_matching(pattern, rows) if name.strip().casefold() not in excluded]
        for pattern in (_PROSE, _WORD, _SENTENCE)
    )
    # Two words may be a person's name, so they are no likelier to be the text than a column of single words.
    return prose if set(prose) & set(sentences) else list(dict.fromkeys(prose + words))


def _columns_matching(pattern: re.Pattern[str], rows: Sequence[Row]) -> list[str]:
    """Return the fields in which a third of the texts match. Lists and objects count, as the text may be inside."""
    texts = Counter[str]()
    matches = Counter[str]()
    for row in rows:
        for name, value in (row.fields or {}).items():
            if isinstance(value, str | list | dict) and (text := as_text(value).strip()):
                texts[name] += 1
                matches[name] += bool(pattern.search(text[:500]))
    return [name for name in texts if 3 * matches[name] >= texts[name]]


def _nested_text_paths(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    """Return the paths to the texts of those fields that hold lists or objects."""
    paths: dict[str, None] = {}
    for row in rows:
        for name in names:
            value = (row.fields or {}).get(name)
            if isinstance(value, list | dict):
                paths |= dict.fromkeys(list(text_paths({name: value})) or [name])
    return list(paths)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name if len(name) <= 40 else f"{name[:40]}…") for name in names)
