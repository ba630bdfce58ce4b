"""Read a gold column whose labels are not known in advance, and whose cells may hold probabilities."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from toolkit.task.answers import NONE_OF_THESE, SEPARATORS, Answers, is_label_name, plain
from toolkit.task.cell_values import as_fraction, as_list, as_number, as_object
from toolkit.task.template import filled

Gold = str | list[str] | dict[str, float]  # one label, several labels, or each label's probability

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_FRACTION = re.compile(r"0[.,]\d*[1-9]\d*|\d(\.\d+)?e-\d+")
_LONGEST_NAME = 500
# Probabilities of rival labels add up to 1, or to less where only the best are given. Rounding may add a little.
_ROUNDED_SUM = 1.05
_MOST_ABOVE_ROUNDED = 0.1  # a share of the rows
_IMPOSSIBLE_SUM = 1.5


def read_gold(value: Any, known_names: Collection[str] = ()) -> Gold | None:
    """Bring a gold cell into one of three forms. Probabilities without names are keyed by their class numbers.

    Args:
        value: The cell's value.
        known_names: The labels that the user named. A cell that spells one is that label, whatever it looks like.

    Returns:
        A label as it is written, a list of such labels, or a probability for each. None stands for an empty cell.

    Raises:
        ValueError: The value has none of these forms. The message has the cause and the remedy.
    """
    if (value := filled(value)) is None:
        return None
    if isinstance(value, str | int | float) and (text := _spelled(value)) in known_names:
        return text
    if isinstance(value, str):
        value = _decoded(value.strip())
    if isinstance(value, Mapping):
        return {_spelled(name): _probability(name, share) for name, share in value.items() if share is not None}
    if isinstance(value, list | tuple | set | frozenset):
        if _has_entry_for_each_class(items := list(value)):
            return {str(number): _probability(number, share) for number, share in enumerate(items)}
        return [_spelled(item) for item in map(filled, items) if item is not None]
    if isinstance(value, float) and not value.is_integer():
        if not 0 < value < 1:
            raise ValueError(f"{value} is no probability. If such numbers are labels, name them all with --labels.")
        return {"0": 1 - value, "1": value}
    return _spelled(value)


def _decoded(text: str) -> Any:
    """Return the object, list or probability that a table's cell spells, or else the text."""
    if text.startswith("{") and ":" in text:
        if (table := as_object(text)) is None:
            raise ValueError(f'{text[:80]!r} is not JSON. Write probabilities as {{"a": 0.9, "b": 0.1}}.')
        return table
    if text.startswith(("[", "{")) and (items := as_list(text)) is not None:
        return items
    return as_number(text) if _FRACTION.fullmatch(text) else text


def _spelled(value: Any) -> str:
    """Return a label as text, in which 1.0 is 1."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping | list | tuple):
        raise ValueError(f"{str(value)[:80]} is no label. Give names, or an object of names and probabilities.")
    text = str(value).strip()
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def _probability(name: Any, value: Any) -> float:
    share = float(value) if isinstance(value, bool) else as_fraction(value)
    if share is None or not 0 <= share <= 1:
        raise ValueError(f"{name!r} has {str(value)[:80]!r}, which is no probability. Give a number from 0 to 1.")
    return share


def _has_entry_for_each_class(items: list[Any]) -> bool:
    """Tell probabilities and indicators from a list of class numbers, such as [0, 1]."""
    if len(items) < 2 or sorted(map(str, items)) == ["0", "1"]:
        return False
    numbers = (float(item) if isinstance(item, bool) else as_number(item) for item in items)
    return all(number is not None and 0 <= number <= 1 for number in numbers)


class LabelCounter:
    """Finds the labels of a gold column, and whether a row can have several.

    Args:
        multi_label: Whether the user said that a row can have several, so that `a, b` is two labels.
        most: The most labels that are allowed.
    """

    def __init__(self, multi_label: bool, most: int) -> None:
        self._splits_texts = multi_label
        self._has_several = multi_label
        self._most = most
        self._spellings: dict[str, Counter[str]] = {}  # by the plain spelling
        self._rows = 0
        self._rows_above_one = 0

    def add_form(self, gold: Gold) -> None:
        """Note what a cell says about the kind of task."""
        self._rows += 1
        if isinstance(gold, list):
            self._has_several = True
        elif isinstance(gold, dict):
            total = sum(gold.values())
            self._has_several |= total > _IMPOSSIBLE_SUM
            self._rows_above_one += total > _ROUNDED_SUM

    def add_names(self, gold: Gold) -> None:
        """Count a cell's labels.

        Raises:
            ValueError: A name cannot be a label's, or there are too many labels.
        """
        names = (_parts(gold) if self._splits_texts else [gold]) if isinstance(gold, str) else gold
        for name in filter(is_label_name, names):
            if (key := plain(name)) not in self._spellings:
                self._check_new(name)
                self._spellings[key] = Counter()
            self._spellings[key][name] += 1

    def _check_new(self, name: str) -> None:
        if len(name) > _LONGEST_NAME or name.encode(errors="replace").decode() != name:
            raise ValueError(f"{name[:80]!r} is too long for a label, or is not Unicode. Correct it, or check --gold.")
        if len(self._spellings) >= self._most:
            raise ValueError(
                f"there are over {self._most:,} labels, which is the limit. Check --gold, or merge some. If a cell "
                "such as `a, b` holds two labels, add --multi-label."
            )

    def _is_combination(self, key: str) -> bool:
        """Whether a name is made of other labels, as `a, b` is where a and b occur by themselves."""
        parts = _parts(key)
        return len(parts) > 1 and all(part in self._spellings for part in parts)

    @property
    def multi_label(self) -> bool:
        """Whether a row can have several labels."""
        exceeds_one = self._rows_above_one > _MOST_ABOVE_ROUNDED * self._rows
        return self._has_several or exceeds_one or any(map(self._is_combination, self._spellings))

    @property
    def names(self) -> list[str]:
        """The labels in alphabetical order, each in its commonest spelling."""
        found = {key: counts.most_common(1)[0][0] for key, counts in self._spellings.items()}
        if any(map(self._is_combination, found)):
            parts = {plain(part): part for name in found.values() for part in _parts(name)}
            found = {key: found.get(key, part) for key, part in parts.items()}
        return [found[key] for key in sorted(found)]


def _parts(text: str) -> list[str]:
    return [part.strip() for part in re.split("|".join(SEPARATORS), text) if part.strip()]


def target_of(gold: Gold, answers: Answers) -> dict[str, float] | None:
    """Return the probability of each label that a row has.

    Args:
        gold: What `read_gold` returned.
        answers: The labels, and how they are spelled.

    Returns:
        The probabilities, which add up to 1 for a single-label task. None stands for a row that teaches nothing.

    Raises:
        ValueError: The cell has an unknown label. The message has the cause and the remedy.
    """
    is_single = answers.task_kind == "single-label"
    target: dict[str, float] = {}
    if isinstance(gold, dict):
        for written, share in gold.items():
            for name in answers.labels(written) or ():
                target[name] = min(target.get(name, 0) + share, 1)
    elif (answer := answers.parse(gold)) is None:
        return None
    elif answer != NONE_OF_THESE:
        target = dict.fromkeys(answers.classes(answer), 1.0)
    if not is_single:
        return {name: share for name, share in target.items() if name != answers.none_label}
    if total := sum(target.values()):
        return {name: share / total for name, share in target.items()}
    return {answers.none_label: 1.0} if answers.none_label else None
