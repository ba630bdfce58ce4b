"""Read fields as people and spreadsheets write them. In a table every cell may be text."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import plain
from toolkit.task.fields import filled, spellings

Fields = Mapping[str, Any]


def key_of(fields: Fields, name: str) -> str | None:
    """The field of that name, or else of that name in another letter case."""
    return next(iter(spellings(fields, name)), None)


def cell(fields: Fields, name: str) -> Any:
    """A field's value, or None where it is missing, null, blank or NaN."""
    return filled(fields.get(key_of(fields, name) or name))


def decoded(value: Any) -> Any:
    """The list or the object that a text spells in JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)  # as pandas writes them to a table
    return value


def number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(found := float(value)):
            return found
    return None


def folded(value: object) -> str:
    """Equal for values that differ only in letter case, in spaces and underscores, or as 1 and 1.0 do."""
    text = plain(str(value))
    return text if (found := number(text)) is None else repr(found)


def printable(value: object) -> str:
    """One line that any terminal and any UTF-8 file can take."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", str(value).encode(errors="replace").decode()).strip()


def stored_prediction(fields: Fields, prefix: str) -> Prediction:
    """What `toolkit label` or `toolkit fill` added to a row."""
    label, score, scores, error = (
        filled(fields.get(f"{prefix}_{name}")) for name in ("label", "score", "scores", "error")
    )
    if error is not None:
        return Prediction(None, None, None, re.sub(r"^(line|row) \d+: ", "", printable(error)))
    if f"{prefix}_label" not in fields and score is None:
        return Prediction(None, None, None, f"there is no field '{prefix}_label'")
    scores = decoded(scores)
    if scores is not None and not (isinstance(scores, dict) and scores):
        return Prediction(None, None, None, f"'{prefix}_scores' does not map names to scores")
    if score is not None and ((score := number(score)) is None or not 0 <= score <= 1):
        return Prediction(None, None, None, f"'{prefix}_score' is not a number from 0 to 1, with a decimal point")
    is_name = isinstance(label, str) and label in (scores or ())
    return Prediction(label if is_name else decoded(label), score, scores)
