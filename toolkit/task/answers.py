"""Gold answers as people and programs write them, brought into the form of a prediction's label."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Self, TypeGuard

from toolkit.errors import UsageError, suggest
from toolkit.task.cell_values import as_boolean, as_fraction, as_list, as_number
from toolkit.task.spec import Task
from toolkit.task.template import filled

TaskKind = Literal["single-label", "multi-label", "regression", "fill"]
ClassNames = Sequence[str] | Mapping[Any, str]
Code = float | str  # what a gold column holds in place of a label's name

NONE_OF_THESE = "(none of these)"
_NONE_SPELLINGS = {NONE_OF_THESE, "none of these", "none of the above"}
_MISSING_VALUES = {"nan", "NaN", "<NA>", "NA", "NULL", "null", "\\N", "#N/A"}  # of pandas, R, SQL, Hive and Excel
_YES_AND_NO = {"yes": True, "no": False}
SEPARATORS = ("[;\n]", r"\|", "[,;\n]")
_OPTION = "--class-names (`class_names` in Python and in [demonstrations])"
_CACHED_VALUES = 1 << 14


class UnknownLabel(ValueError):
    """A value that is no label of the task."""


class UnknownOrder(ValueError):
    """A class number or a truth value, where nothing says which label it stands for."""


def plain(name: str) -> str:
    """Return a spelling that is equal for names that differ only in letter case, spaces and underscores."""
    return " ".join(name.replace("_", " ").casefold().split())


def is_label_name(text: str) -> bool:
    """Return whether a gold text names a label, and is not a way to write a missing value or that no label fits."""
    return bool(spelling := plain(text)) and spelling not in _NONE_SPELLINGS and text not in _MISSING_VALUES


def _code(value: Any) -> Code:
    """Return a key that is equal for 1, "1.0" and TRUE, and for texts with the same plain spelling."""
    if (truth := as_boolean(value)) is not None:
        return float(truth)
    number = as_number(value)
    return plain(str(value)) if number is None else number


def is_same_name(first: Any, second: Any) -> bool:
    """Return whether two cells name the same label, even if a spreadsheet made a number or a truth value of one."""
    return _code(first) == _code(second)


@dataclass(frozen=True)
class Answers:
    """What counts as an answer to a task, and how a gold column's values are read.

    Attributes:
        task_kind: The kind of task.
        names: The labels, without the none label.
        none_label: The name of the answer that no label applies, if the task has one.
        bounds: A regression's lowest and highest value.
        numbered: Whether `names` are in the order of the gold class numbers, as a tuned classifier's are.
        codes: The name that each gold value stands for. None marks a value that means an unlabelled row.
        lists_hold_codes: Whether a list is known to hold class numbers, and never a 0 or a 1 for each class.
    """

    task_kind: TaskKind
    names: Sequence[str] = ()
    none_label: str | None = None
    bounds: tuple[float, float] | None = None
    numbered: bool = False
    codes: Mapping[Code, str | None] = field(default_factory=dict)
    lists_hold_codes: bool = False

    @classmethod
    def of(cls, task: Task, classes: Sequence[str] = (), problem: str = "single-label") -> Self:
        """Describe a task's answers.

        Args:
            task: The task.
            classes: A classifier's classes, which count where the task has no labels.
            problem: That classifier's kind of task.
        """
        names = list(task.labels or classes)
        # With `multi_label` or `none_label`, a classifier's single output is read as a probability.
        if task.range or (problem == "regression" and not (task.labels or task.multi_label or task.none_label)):
            return cls("regression", names, bounds=task.range)
        kind: TaskKind = "single-label" if names else "fill"
        if task.multi_label or (problem == "multi-label" and not task.labels):
            kind = "multi-label"
        return cls(kind, names, task.none_label, numbered=not task.labels)

    @cached_property
    def all_names(self) -> list[str]:
        """The labels, and after them the none label."""
        return [*self.names, self.none_label] if self.none_label else list(self.names)

    def with_class_names(self, class_names: ClassNames) -> Self:
        """Return a copy that reads class numbers as the user says.

        Args:
            class_names: The names of the classes 0, 1, 2 and so on; or texts such as `-1=negative`; or a mapping from
                gold values to names.

        Raises:
            UsageError: A name is no label, or the task has no classes.
        """
        if self.task_kind == "fill" or (self.task_kind == "regression" and not self._has_poles):
            raise UsageError(f"--class-names names classes, and a {self.task_kind} task has none. Leave it out.")
        codes = class_codes(class_names)
        for name in codes.values():
            if not self._is_spelled(name):
                raise UsageError(f"--class-names has {name!r}, which is no label. {suggest(name, self.all_names)}")
        return replace(self, codes=codes, lists_hold_codes=_gives_values(class_names))

    def with_stored_names(self, stored_names: Sequence[str]) -> Self:
        """Return a copy that reads class numbers by the names in a file's metadata, where -1 is an unlabelled row."""
        if self.task_kind == "regression":
            return self
        codes: dict[Code, str | None] = {-1.0: None}
        # A classifier that has other words for all of the same number of classes is read in its own order.
        is_renamed = len(stored_names) == len(self.names) and not any(map(self._is_spelled, stored_names))
        names = self.names if is_renamed and self.names and self._is_in_class_order else stored_names
        codes |= {float(number): name for number, name in enumerate(names)}
        return replace(self, codes=codes, lists_hold_codes=True)

    def parse(self, value: Any) -> Any:
        """Read one gold cell.

        Args:
            value: The cell's value.

        Returns:
            A name, a list of names, a number or a text, by the kind of task. None stands for an empty cell, and
            `NONE_OF_THESE` for a row that no answer fits, where the task has no way to say so.

        Raises:
            ValueError: The value is no answer. The message has the cause and the remedy.
        """
        if (value := filled(value)) is None:
            return None
        if self.task_kind in ("regression", "fill"):
            if isinstance(value, str) and plain(value) in _NONE_SPELLINGS:
                return NONE_OF_THESE
            if self.task_kind == "regression":
                return self._number(value)
            text = self.codes.get(_code(value), value) if self.codes else value
            return None if text is None else str(text).strip()
        labels = self.labels(value)
        if labels is None or self.task_kind == "multi-label":
            return labels
        if len(labels) > 1:
            raise ValueError(f"it has {len(labels)} labels, and the task gives one. Set `multi_label` for several.")
        return labels[0] if labels else NONE_OF_THESE

    def labels(self, value: Any) -> list[str] | None:
        """Read one gold cell as any number of labels, whatever the kind of task.

        Returns:
            The labels in the task's order, or None for an empty cell.

        Raises:
            ValueError: The value is no answer. The message has the cause and the remedy.
        """
        if (value := filled(value)) is None:
            return None
        found = self._cached_names(value) if isinstance(value, str | int | float) else self._names_in(value)
        if found is None:
            return None
        given = sorted({*found} - {self.none_label}, key=self._positions.__getitem__)
        return given or ([self.none_label] if self.none_label else [])

    def classes(self, answer: Any) -> list[str]:
        """Return the classes that a parsed answer counts for. A number counts for the nearer pole."""
        if self.task_kind == "multi-label":
            return answer
        if self.task_kind == "single-label":
            return [answer]
        if self.bounds and self._has_poles:
            return [self.names[answer >= sum(self.bounds) / 2]]
        return []

    @property
    def _has_poles(self) -> bool:
        return self.bounds is not None and len(self.names) == 2

    @property
    def _is_in_class_order(self) -> bool:
        return self.numbered or all(name == f"LABEL_{number}" for number, name in enumerate(self.names))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.all_names)}

    @cached_property
    def _by_spelling(self) -> dict[Code, list[str]]:
        """The names under their plain spellings, and those that are numbers under their values too."""
        found: dict[Code, list[str]] = {}
        for name in self.all_names:
            found.setdefault(plain(name), []).append(name)
            if (number := as_fraction(name)) is not None:
                found.setdefault(number, []).append(name)
        return found

    @cached_property
    def _by_truth(self) -> dict[bool, list[str]]:
        """The labels that TRUE and FALSE stand for, where the names leave no doubt."""
        if len(self.names) == 1:
            return {True: [self.names[0]], False: []}
        for true, false in (("true", "false"), ("yes", "no"), ("1", "0")):
            if true in self._by_spelling and false in self._by_spelling:
                return {True: self._by_spelling[true][:1], False: self._by_spelling[false][:1]}
        return {}

    @cached_property
    def _class_order(self) -> dict[Code, str]:
        """The label of each class number, where the labels themselves tell."""
        if any(isinstance(key, float) for key in self._by_spelling):
            return {}  # Among labels that are numbers, a gold number is a name.
        if self._is_in_class_order:
            return {float(number): name for number, name in enumerate(self.names)}
        if {*self._by_spelling} == {"true", "false"}:
            return {float(truth): names[0] for truth, names in self._by_truth.items()}
        return {}

    @cached_property
    def _cached_names(self) -> Callable[[Any], list[str] | None]:
        return lru_cache(_CACHED_VALUES, typed=True)(self._names_in)

    def _is_spelled(self, text: str) -> bool:
        return plain(text) in self._by_spelling or plain(text) in _NONE_SPELLINGS

    def _names_in(self, value: Any) -> list[str] | None:
        """Read a value as one answer if it is one, and else as a list."""
        try:
            if not isinstance(value, list | tuple | set | frozenset) and not self._is_number_list(value):
                return self._single(value)
        except UnknownLabel:
            if not isinstance(value, str) or (as_list(value) is None and not re.search(r"[,;|\n]|^\s*\[", value)):
                raise
        if (items := as_list(value)) is not None:
            return self._listed(items)
        if value.lstrip().startswith("["):
            raise ValueError(f'{value[:80]!r} is not a list in JSON. Write it as ["a", "b"], or as a, b.')
        # A name may hold a comma, so the other separators are tried alone first.
        for separator in SEPARATORS[:-1]:
            with suppress(UnknownLabel):
                if len(items := re.split(separator, value)) > 1:
                    return self._listed(items)
        return self._listed(re.split(SEPARATORS[-1], value))

    def _is_number_list(self, value: Any) -> bool:
        """Whether a text such as 1,0 is two class numbers, and not one with a decimal comma."""
        is_pair = isinstance(value, str) and "," in value and as_number(value) is not None
        return is_pair and self.task_kind == "multi-label" and not self._is_spelled(value)

    def _listed(self, items: list[Any]) -> list[str]:
        items = [item for item in map(filled, items) if item is not None]
        if self._are_indicators(items):
            items = [number for number, item in enumerate(items) if _code(item)]
        return [name for item in items for name in self._single(item) or ()]

    def _are_indicators(self, items: list[Any]) -> bool:
        """Whether a list has a 0 or a 1 for each class, as scikit-learn and transformers take several labels."""
        if len(items) < 2 or len(items) != (len(self.codes) or len(self.names)) or self.lists_hold_codes:
            return False
        if not {*map(_code, items)} <= {0.0, 1.0}:
            return False
        is_one_of_each = sorted(str(item).strip() for item in items) == ["0", "1"]
        if is_one_of_each and self.task_kind == "multi-label":
            if 0.0 in self._by_spelling and not self.codes:
                return False
            raise ValueError(
                f"{items} may be two class numbers, or a yes or no for each class. For class numbers, add "
                f"--class-names '0={self.names[0]},1={self.names[-1]}'. For yes or no, write true and false."
            )
        return True

    def _single(self, value: Any) -> list[str] | None:
        """Read one answer: a list with one name, an empty list for none of the labels, or None for a missing value."""
        if self.codes and (code := _code(value)) in self.codes:
            name = self.codes[code]
            return None if name is None else self._spelled(name, f" It is the name of class {value}.")
        text = str(value).strip()
        if text in self._positions:
            return [text]
        if self._is_spelled(text):
            return self._spelled(text)
        if text in _MISSING_VALUES:
            return None
        if (truth := _YES_AND_NO.get(plain(text), as_boolean(value))) in self._by_truth:
            return self._by_truth[bool(truth)]
        if (number := as_fraction(value)) is not None and len(alike := self._by_spelling.get(number, [])) == 1:
            return alike
        code = _code(value)
        if not self.codes and code in self._class_order:
            return [self._class_order[code]]
        if isinstance(code, float) and code.is_integer():
            raise self._unknown_order(text)
        return self._spelled(text)

    def _spelled(self, text: str, origin: str = "") -> list[str]:
        alike = self._by_spelling.get(plain(text), [])
        if text in alike or len(alike) == 1:
            return [text] if text in alike else alike
        if plain(text) in _NONE_SPELLINGS:
            return []
        remedy = f"Give the task's names for the classes with {_OPTION}."
        if not origin:
            remedy = f"Where no label fits, write {NONE_OF_THESE}."
        raise UnknownLabel(
            f"{text[:80]!r} is no label of the task.{origin} {suggest(text[:80], self.all_names)} {remedy}"
        )

    def _unknown_order(self, text: str) -> UnknownOrder:
        first, second = [*self.all_names, "NAME", "NAME"][:2]
        return UnknownOrder(
            f"{text[:80]!r} is no label of the task. If it is a class's number, name the classes from 0 upwards with "
            f"{_OPTION}. Other numbers are given as in --class-names '1={first},2={second}'."
        )

    def _number(self, value: Any) -> float | None:
        if self.codes:
            value = self.codes.get(_code(value), value)
        low, high = self.bounds or (-math.inf, math.inf)
        truth = as_boolean(value)
        number = as_number(value) if truth is None else float(truth)
        if number is not None and low <= number <= high:
            return number
        text = str(value).strip()
        if self.bounds and self._has_poles and plain(text) in self._by_spelling:
            return self.bounds[self.names.index(self._spelled(text)[0])]
        if text in _MISSING_VALUES:
            return None
        within = f" from {low:g} to {high:g}" if self.bounds else ""
        raise ValueError(f"{text[:80]!r} is not a number{within}. Correct it, or the task's `range`.")


def _gives_values(class_names: ClassNames) -> bool:
    """Whether each name comes with its gold value, and not just in order."""
    return isinstance(class_names, Mapping) or all(re.match(r"[^=<>]+=", str(entry)) for entry in class_names)


def has_names(class_names: ClassNames | None) -> TypeGuard[ClassNames]:
    """Return whether any class names were given. They may be a numpy array, which has no truth value."""
    return class_names is not None and len(class_names) > 0


def class_codes(class_names: ClassNames) -> dict[Code, str]:
    """Return the name that each gold value stands for.

    Args:
        class_names: As for `Answers.with_class_names`.

    Raises:
        UsageError: The names are one text, or give a value twice.
    """
    if isinstance(class_names, str):
        raise UsageError("Give the class names as a list, such as ['negative', 'positive'].")
    pairs: list[Any]
    if isinstance(class_names, Mapping):
        pairs = list(class_names.items())
    elif _gives_values(class_names):
        pairs = [entry.split("=", 1) for entry in class_names]
    else:
        pairs = list(enumerate(class_names))
    codes = {_code(value): str(name).strip() for value, name in pairs}
    if len(codes) < len(pairs):
        raise UsageError("--class-names gives one value twice. Give each value one name.")
    return codes
