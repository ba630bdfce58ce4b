"""Lay out a check file for the person who fills it in: the text, the answer, the likely labels, and then the rest."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from toolkit.corpus.inputs import TABLES, Fields, FileName, as_text, is_stream
from toolkit.corpus.writing import Column, write_rows
from toolkit.evaluation.cells import key_of, one_line, prediction_prefixes, stored_prediction
from toolkit.evaluation.check_file import added_fields
from toolkit.task.answers import plain

_HINT = "Choose the right label in every row, from the top down, also where the first guess is right."
_LIKELY_LABELS = 3
_SENTENCE_WORDS = 4  # A field with this many words on average is taken for a text.
# Widths are in characters.
_TEXT_WIDTH = 80
_PAIR_WIDTH = 50  # for each of several texts
_LABEL_WIDTHS = (24, 50)
_SCORE_WIDTH = 7


def write_check_file(output: Path, rows: Sequence[Fields], gold: str, prefix: str, choices: Sequence[str]) -> None:
    """Write rows to be checked. A spreadsheet gets the layout, and any other format gets the rows as they are.

    Args:
        output: The file, which is replaced if it exists.
        rows: The rows, each with its prediction and its gold field.
        gold: The field to fill in.
        prefix: What the predictions' fields begin with.
        choices: The answers for the drop-down list, if there is a fixed set.
    """
    if is_stream(output) or FileName.of(output).format not in (*TABLES, "xlsx"):
        write_rows(output, rows, overwrite=True)
        return
    answer = key_of(rows[0], gold) or gold
    texts = fields_to_read(rows, gold, prefix)
    narrowest, widest = _LABEL_WIDTHS
    label_width = min(max([narrowest, *map(len, choices)]), widest)
    columns = dict.fromkeys(texts, Column(_TEXT_WIDTH if len(texts) == 1 else _PAIR_WIDTH))
    columns[answer] = Column(label_width, choices, is_input=True, hint=_HINT)

    likely_field = f"{prefix}_likely"
    likely = [_likely_labels(row, prefix) for row in rows]
    if any(likely) and not any(key_of(row, likely_field) for row in rows):
        rows = [{**row, likely_field: labels} for row, labels in zip(rows, likely, strict=True)]
        columns[likely_field] = Column(label_width + _SCORE_WIDTH)
    write_rows(output, rows, columns=columns, overwrite=True)


def fields_to_read(rows: Sequence[Fields], gold: str, prefix: str) -> list[str]:
    """Return the fields that a checker reads. A labelled file does not record which ones the model read."""
    added = {plain(gold), *added_fields([prefix, *prediction_prefixes(rows[0] if rows else ())])}
    texts: dict[str, list[str]] = {}
    for row in rows:
        for name, value in row.items():
            if plain(name) not in added and isinstance(value, str | list | dict):
                texts.setdefault(name, []).append(as_text(value))
    if name_of_text := key_of(texts, "text"):
        return [name_of_text]
    sentences = [name for name in texts if fmean(len(text.split()) for text in texts[name]) >= _SENTENCE_WORDS]
    return sentences or heapq.nlargest(1, texts, key=lambda name: sum(map(len, texts[name])))


def _likely_labels(row: Fields, prefix: str) -> str:
    """Return the best labels with their scores, one on each line. Without scores, return the prediction alone."""
    prediction = stored_prediction(row, prefix)
    if not prediction.scores:
        return as_text(prediction.label)
    given = len(prediction.label) if isinstance(prediction.label, list) else 0
    best = heapq.nlargest(max(_LIKELY_LABELS, given), prediction.scores.items(), key=lambda item: item[1])
    return "\n".join(f"{one_line(name)} ({score:.0%})" for name, score in best)
