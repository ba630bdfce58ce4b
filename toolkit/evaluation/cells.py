"""Read a row's fields as spreadsheets and data frames save them. In a table every cell may be text."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from toolkit.corpus.inputs import Row
from toolkit.errors import printable
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import plain
from toolkit.task.cell_values import as_boolean, as_fraction, as_list, as_number, as_object
from toolkit.task.template import filled

Fields = Mapping[str, Any]

_DIGITS = re.compile(r"[\d.,'\s]+")


@lru_cache(maxsize=64)
def _keys_by_spelling(keys: tuple[Any, ...]) -> dict[str, Any]:
    return {plain(str(key)): key for key in reversed(keys)}


_plain_name = lru_cache(maxsize=64)(plain)


def key_of(fields: Fields, name: str) -> str | None:
    """Return the row's key of that name, or else one that differs only in letter case, spaces and underscores."""
    return name if name in fields else _keys_by_spelling(tuple(fields)).get(_plain_name(name))


def cell(fields: Fields, name: str) -> Any:
    """Return a field's value, or None where it is missing, null, blank or NaN."""
    key = key_of(fields, name)
    return None if key is None else filled(fields[key])


def folded(value: object) -> str:
    """Return a text that is equal for values with the same plain spelling, and for 1 and 1.0."""
    text = plain(str(value))
    number = None if "," in text else as_number(text)
    return text if number is None else repr(number)


def one_line(value: object) -> str:
    """Return a user's text on one line, with its control characters spelled out."""
    return printable(" ".join(str(value).split()))


def has_prediction(fields: Fields, prefix: str) -> bool:
    """Return whether the row has the fields that `toolkit label` adds under this prefix."""
    return bool(key_of(fields, f"{prefix}_label") or key_of(fields, f"{prefix}_score"))


def prediction_prefixes(names: Iterable[Any]) -> list[str]:
    """Return the prefix of each prediction that fields of these names hold."""
    fields = dict.fromkeys(map(str, names))
    prefixes = (name[: -len("_label")] for name in fields if name.casefold().endswith("_label"))
    return [prefix for prefix in prefixes if key_of(fields, f"{prefix}_score")]


def first_field_names(rows: Iterable[Row]) -> list[Any]:
    """Return the names of the fields of the first row that has any."""
    return next((list(row.fields) for row in rows if row.fields), [])


def prefix_and_label(for_label: str, prefix: str, names: Iterable[Any]) -> tuple[str, str]:
    """Return the prefix and the label that `--for-label` stands for. Like `--only`, it may name a task.

    Args:
        for_label: A label, `TASK=LABEL`, or the name of a yes-or-no task. That name is returned as the label.
        prefix: The prefix that was given, or the default one.
        names: The names of a labelled row's fields.
    """
    prefixes = prediction_prefixes(names)
    task, separator, label = str(for_label).partition("=")
    if task in prefixes and separator and prefix in (task, "pred"):
        return task, label
    if task in prefixes and prefix == "pred" and prefix not in prefixes:
        return task, for_label
    return prefix, for_label


def is_marked_trained_on(fields: Fields, prefix: str) -> bool:
    """Return whether `toolkit label` marked the row as one that its bundle was trained on."""
    mark = cell(fields, f"{prefix}_trained_on")
    return mark is not None and (as_boolean(mark) is True or as_number(mark) == 1)


def stored_prediction(fields: Fields, prefix: str) -> Prediction:
    """Read what `toolkit label` or `toolkit fill` added to a row.

    Args:
        fields: The row.
        prefix: What the added fields' names begin with.

    Returns:
        The prediction. Its `error` says why a row has none that can be used.
    """
    if (error := cell(fields, f"{prefix}_error")) is not None:
        return _failure(re.sub(r"^(line|row) \d+: ", "", one_line(error)))
    written_score = cell(fields, f"{prefix}_score")
    if written_score is None and key_of(fields, f"{prefix}_label") is None:
        return _failure(f"there is no field '{prefix}_label'")

    scores = None
    if (written_scores := cell(fields, f"{prefix}_scores")) is not None:
        scores = _score_table(written_scores)
        if not scores:
            return _failure(f"'{prefix}_scores' does not map names to scores")

    score = None if written_score is None else as_fraction(written_score)
    if written_score is not None and (score is None or not 0 <= score <= 1):
        # Where the point separates thousands, a spreadsheet turns 0.87040942 into 87.040.942. It leaves JSON alone.
        if not (scores and _DIGITS.fullmatch(str(written_score))):
            return _failure(f"'{prefix}_score' is not a number from 0 to 1")
        score = max(scores.values())

    label = cell(fields, f"{prefix}_label")
    if label is None and scores and (key := key_of(fields, f"{prefix}_label")) and fields[key] in list(scores):
        label = fields[key]  # A language model may fill a slot with a token that looks blank.
    is_list_text = isinstance(label, str) and label.lstrip().startswith("[") and label not in (scores or ())
    if is_list_text and (labels := as_list(label)) is not None:
        label = labels
    return Prediction(label, score, scores)


def _failure(cause: str) -> Prediction:
    return Prediction(None, None, None, cause)


def _score_table(value: Any) -> dict[str, float] | None:
    """Read an object of scores, or its text as JSON or as pandas writes it to a table."""
    if (value := as_object(value)) is None:
        return None
    if {*map(type, value.values())} == {float}:
        return value
    # Arrow gives every row the keys of all rows, with nulls for the labels that were not scored.
    return {name: as_number(score) or 0.0 for name, score in value.items() if score is not None}
