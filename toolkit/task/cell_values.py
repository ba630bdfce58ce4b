"""Numbers, truth values and lists in the spellings that spreadsheets and data frames give them in a table's cell."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

# What Excel and LibreOffice write for TRUE and FALSE, in each language that translates them.
_TRUE_WORDS = (
    "true wahr vrai verdadero verdadeiro vero waar sant sann sand tosi prawda pravda igaz doğru dogru adevărat "
    "cert tõene tiesa patiess točno egia истина істина αληθές αληθες"
)
_FALSE_WORDS = (
    "false falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis yanl\u0131ş yanliş fals väär "
    "netiesa aplams netočno gezurra ложь хибність ψευδές ψευδες"
)
_BOOLEANS = dict.fromkeys(_TRUE_WORDS.casefold().split(), True) | dict.fromkeys(_FALSE_WORDS.casefold().split(), False)

_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_NUMPY_ARRAY = re.compile(r"array\((\[.*\])(,\s*dtype=[^()]*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")
_BRACKETED = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}|set\(()\)", re.DOTALL)
_QUOTED = re.compile(r"""(?:np\.str_\()?('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")\)?(?=[\s,]|$)|([^\s,][^,]*)""")


def as_number(value: Any) -> float | None:
    """Return the finite number that a cell holds, with a decimal point or a decimal comma, or else None."""
    if isinstance(value, bool):
        return None
    if isinstance(value, str):
        if "_" in value:  # Python reads 1_0 as ten, and no table means that.
            return None
        value = value.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_fraction(value: Any) -> float | None:
    """Return the number that a cell holds, where 87% is 0.87, or else None."""
    if isinstance(value, str) and value.rstrip().endswith("%"):
        percent = as_number(value.rstrip()[:-1])
        return None if percent is None else percent / 100
    return as_number(value)


def as_count(value: Any) -> int | None:
    """Return the whole number above zero that a cell holds, with or without thousands separators, or else None."""
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value.strip()):
        value = re.sub(r"\D", "", value)
    number = as_number(value)
    return int(number) if number is not None and number >= 1 and number.is_integer() else None


def as_boolean(value: Any) -> bool | None:
    """Return the truth value that a cell holds, in any spreadsheet's language, or else None."""
    if isinstance(value, bool):
        return value
    return _BOOLEANS.get(value.strip().casefold()) if isinstance(value, str) else None


def as_object(value: Any) -> dict[Any, Any] | None:
    """Return the object that a cell holds, also as text in JSON or as pandas writes it to a table, or else None."""
    if isinstance(value, str):
        text = value
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                value = ast.literal_eval(text)
    return value if isinstance(value, dict) else None


def as_list(value: Any) -> list[Any] | None:
    """Return the items of a list, or of a list's text in JSON, Python, numpy, R, Spark or PostgreSQL.

    Items that are not quoted in a text come back as texts, unless the whole text is JSON.

    Args:
        value: A cell's value.

    Returns:
        The items, or None if the value is no list.
    """
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not isinstance(value, str):
        return None
    text = value.strip()
    if array := _NUMPY_ARRAY.fullmatch(text):
        text = array[1]
    if not (bracketed := _BRACKETED.fullmatch(text)):
        return None
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    inside = next(group for group in bracketed.groups() if group is not None)
    # numpy puts no commas between items, so Python's parser would join ['a' 'b'] into the one item 'ab'.
    items: list[Any] = []
    for quoted, bare in _QUOTED.findall(inside):
        items += [_unquoted(quoted)] if quoted else _bare_items(bare)
    return items


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
    return text[1:-1]


def _bare_items(text: str) -> list[str]:
    """Split at spaces only between numbers and truth values, since a label's name may hold spaces."""
    text = _NUMPY_SCALAR.sub(lambda scalar: scalar[1] or scalar[2] or "", text)
    words = text.split()
    if all(as_number(word) is not None or as_boolean(word) is not None for word in words):
        return words
    return [text.strip()]
