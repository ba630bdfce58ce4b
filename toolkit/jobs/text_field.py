"""Find the field that holds the text, where the user has not said and it is plain."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from toolkit.corpus.rows import Row, as_text
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError

log = logging.getLogger(__name__)

_LETTER = r"[^\W\d_]"
_WORD = re.compile(rf"^\s*{_LETTER}+[.!?]?\s*$")
_PROSE = re.compile(rf"{_LETTER}\W*\s\W*{_LETTER}|[\u0e00-\u0eff\u3040-\u9fff]{{4}}")  # Some scripts have no spaces.
_SENTENCE = re.compile(r"(\S+\s+){2}\S|.*[.!?。]$|.{40}|[^\x00-\x7f]{8}")


def _columns_with(pattern: re.Pattern[str], rows: Sequence[Row]) -> list[str]:
    """The fields in which a third of the texts match. Lists and objects count, since the text may be inside one."""
    texts, matches = Counter[str](), Counter[str]()
    for row in rows:
        for name, value in (row.fields or {}).items():
            if isinstance(value, str | list | dict) and (text := as_text(value).strip()):
                texts[name] += 1
                matches[name] += bool(pattern.search(text[:500]))
    return [name for name in texts if 3 * matches[name] >= texts[name]]


def _header_may_be_data(source: Source, name: str, rows: Sequence[Row]) -> bool:
    if source.files[0].format not in ("csv", "tsv", "xlsx") or source.files[0].reading.no_header:
        return False
    recurs = any(key == value for row in rows for key, value in (row.fields or {}).items())
    return recurs or bool(_SENTENCE.match(name))


def find_text_field(
    source: Source, rows: Sequence[Row], fields: Sequence[str], given: str | None, besides: str = ""
) -> str | None:
    """The `text_field` for a FieldReader of `fields`: the given one, None for `text`, or else the only text column.

    `rows` are a sample of the source. Where several columns could be meant, this refuses and lists them.
    `besides` holds gold labels, and is not the text. Nor are an earlier run's answers.
    """
    names = dict.fromkeys(name for row in rows for name in row.fields or ())
    if given is not None or tuple(fields) != ("text",) or not names or any(n.strip().lower() == "text" for n in names):
        return given
    runs = [name.removesuffix("label") for name in names if name.endswith("_label") and f"{name[:-5]}score" in names]
    added = {besides.casefold(), *(run + name for run in runs for name in ("label", "scores", "error", "raw", "by"))}
    prose, words, sentences = (
        [name for name in _columns_with(pattern, rows) if name.strip().casefold() not in added]
        for pattern in (_PROSE, _WORD, _SENTENCE)
    )
    # Two words may be a person's name, so they are no likelier to be the text than a column of single words.
    found = prose if set(prose) & set(sentences) else list(dict.fromkeys(prose + words))
    doubtful = [name for name in found if _header_may_be_data(source, name, rows)]
    nested = any(isinstance(row.fields.get(name), list | dict) for row in rows if row.fields for name in found)
    if len(found) == 1 and not doubtful and not nested:
        log.info("Reading the text from %r.", found[0])
        return found[0]
    listed = ", ".join(repr(name if len(name) <= 40 else f"{name[:40]}…") for name in list(names)[:50])
    raise ToolkitError(
        f"{source.name} has no field 'text'; it has {listed}. Name the text's field with --text-field"
        + (", or add --no-header if the first row is data." if doubtful else ".")
    )
