"""Rows with their gold labels, from a file or from Python."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from toolkit.corpus.rows import Row
from toolkit.errors import ToolkitError, suggest
from toolkit.evaluation.cells import Fields, cell, key_of, printable
from toolkit.evaluation.results import LeftOut
from toolkit.evaluation.sampling import STRATUM_FIELDS, Stratum, stratum_of
from toolkit.scoring.decisions import Prediction

_LONGEST_TEXT = 400
_ROWS_FOR_FIELDS = 1000


@dataclass(frozen=True)
class Case:
    line: int
    fields: Fields
    gold: Any  # as it was written; None where it was not
    stratum: Stratum | None
    file: str = ""  # where the corpus has several


def read_cases(rows: Iterable[Row], source: str, gold: str, left_out: LeftOut, *, need_gold: bool) -> list[Case]:
    """With `need_gold`, other rows are counted and not kept, so a corpus with few checked rows takes no room."""
    cases: list[Case] = []
    seen: dict[str, None] = {}
    for row in rows:
        if row.fields is None:
            left_out.add_error(row.file, row.line, row.problem)
            continue
        if left_out.no_gold < _ROWS_FOR_FIELDS:
            seen.update(dict.fromkeys(map(str, islice(row.fields, 50))))
        if (given := cell(row.fields, gold)) is None and need_gold:
            left_out.no_gold += 1
            continue
        try:
            cases.append(Case(row.line, row.fields, given, stratum_of(row.fields), row.file))
        except ValueError as error:
            raise ToolkitError(f"{row.file or source}, line {row.line}: {error}") from None
    if not seen:
        cause = f"; {left_out.first_error}" if left_out.errors else ""
        raise ToolkitError(f"{source} has no rows that can be read{cause}. Give a file of rows with named fields.")
    if not cases:
        raise no_gold(source, gold, seen)
    _check_strata(cases, source)
    return cases


def no_gold(source: str, gold: str, fields: Fields) -> ToolkitError:
    if key_of(fields, gold):
        return ToolkitError(f"{source}: {gold!r} is empty in every row. Fill in the right labels, or use --gold.")
    return ToolkitError(
        f"{source} has no field {gold!r}. Name the gold labels' field with --gold. {suggest(gold, fields)}"
    )


def _check_strata(cases: Sequence[Case], source: str) -> None:
    """Weights from different draws, or from none, would give figures about no corpus at all."""
    first, counts = cases[0].stratum, Counter[int]()
    known: dict[int, Stratum] = {}
    for case in cases if any(case.stratum for case in cases) else ():
        if first and (own := case.stratum):
            counts[own.number] += 1
            is_new, alike = own.number not in known, known.setdefault(own.number, own) == own
            fits = not is_new or sum(stratum.rows for stratum in known.values()) <= own.corpus_rows
            if alike and fits and own.corpus_rows == first.corpus_rows and counts[own.number] <= own.rows:
                continue
        raise ToolkitError(
            f"{case.file or source}, line {case.line}: the file mixes rows of a sample with others, or repeats them. "
            f"Evaluate each sample alone, or remove the fields {', '.join(STRATUM_FIELDS)} to count every row alike."
        )


def scored(
    cases: Sequence[Case], predictions: Iterable[Prediction], left_out: LeftOut, source: str
) -> tuple[list[Case], list[Prediction]]:
    """The rows that have no error, and their predictions."""
    kept = []
    for case, prediction in zip(cases, predictions, strict=True):
        if prediction.error:
            left_out.add_error(case.file, case.line, prediction.error)
        else:
            kept.append((case, prediction))
    if not kept:
        raise ToolkitError(
            f"{source} has no row that can be scored; {left_out.first_error}. Correct that field, or check "
            "--text-field and --prefix."
        )
    return [case for case, _ in kept], [prediction for _, prediction in kept]


def text_fields(fields: Fields, text_field: str | None, gold: str, prefix: str) -> tuple[str, ...]:
    """Where a row's text is when no task says so: in the named field, in `text`, or else in all its own texts."""
    if text_field or key_of(fields, "text"):
        return (text_field or "text",)
    added = {key_of(fields, gold), *STRATUM_FIELDS}
    own = [key for key in fields if isinstance(key, str) and key not in added and not key.startswith(f"{prefix}_")]
    return tuple(key for key in own if isinstance(fields[key], str))


def excerpt(texts: Iterable[object]) -> str:
    text = " | ".join(printable(text) for text in texts if text)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
