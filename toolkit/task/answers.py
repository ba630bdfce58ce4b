"""Gold answers as people write them, brought into the form of a prediction's label."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from toolkit.errors import suggest
from toolkit.task.fields import MissingField, filled, find_field
from toolkit.task.spec import Task

Kind = Literal["one", "several", "number", "text"]


def gold_of(row: Mapping[str, Any], key: str) -> object:
    if isinstance(value := find_field(row, key), MissingField):
        raise ValueError(f"{value}. Add it, or name the answers' field with --gold.")
    return value


def plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _listed(text: str) -> list[Any]:
    try:
        return json.loads(text) if text.lstrip().startswith("[") else re.split("[,;\n]", text)
    except (ValueError, RecursionError):
        raise ValueError(f'{text[:80]!r} is not a list in JSON. Write it as ["a", "b"], or as a, b.') from None


@dataclass(frozen=True)
class Answers:
    """What counts as an answer to a task."""

    kind: Kind
    names: Sequence[str] = ()
    none_label: str | None = None
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(cls, task: Task, classes: Sequence[str] = (), problem: str = "single-label") -> Self:
        """`classes` and `problem` are a classifier's own, and count where the task has no labels."""
        names, problem = list(task.labels or classes), "single-label" if task.labels else problem
        if task.range or problem == "regression":
            return cls("number", names, bounds=task.range)
        several = task.multi_label or problem == "multi-label"
        return cls("several" if several else "one" if names else "text", names, task.none_label)

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in filter(None, [*self.names, self.none_label]):
            found.setdefault(plain(name), []).append(name)
        return found

    def _name(self, value: object) -> str:
        text = str(value).strip()
        if plain(text) not in self._by_spelling and re.fullmatch(r"-?\d+\.0", text):
            text = text[:-2]  # A table program writes a column of whole numbers that has gaps as 1.0, 2.0.
        alike = self._by_spelling.get(plain(text), [])
        if text in alike or len(alike) == 1:
            return text if text in alike else alike[0]
        choices = list(filter(None, [*self.names, self.none_label]))
        raise ValueError(f"{text[:80]!r} is no label of the task. {suggest(text[:80], choices)}")

    def _number(self, value: Any) -> float:
        low, high = self.bounds or (-math.inf, math.inf)
        with suppress(ValueError, TypeError, OverflowError):
            if low <= float(value) <= high and math.isfinite(float(value)):
                return float(value)
        if self.bounds and len(self.names) == 2 and plain(str(value)) in self._by_spelling:
            return self.bounds[self.names.index(self._name(value))]
        within = f" from {low:g} to {high:g}" if self.bounds else ""
        raise ValueError(f"{str(value)[:80]!r} is not a number{within}. Correct it, or the task's `range`.")

    def parse(self, value: Any) -> Any:
        """None for an empty cell. Raises ValueError with cause and remedy."""
        if (value := filled(value)) is None:
            return None
        if self.kind == "number":
            return self._number(value)
        if self.kind == "text":
            return str(value).strip()
        if self.kind == "one":
            if isinstance(value, list) and len(value) != 1:
                raise ValueError(f"it has {len(value)} labels, and the task gives one. Set `multi_label` for several.")
            return self._name(value[0] if isinstance(value, list) else value)
        if isinstance(value, str) and plain(value) not in self._by_spelling:
            value = _listed(value)
        given = {
            self._name(item) for item in (value if isinstance(value, list | tuple) else [value]) if str(item).strip()
        }
        return [name for name in self.names if name in given] or ([self.none_label] if self.none_label else [])

    def classes(self, answer: Any) -> list[str]:
        """The classes that an answer counts for. A number counts for the nearer pole."""
        if self.kind == "number" and self.bounds and len(self.names) == 2:
            return [self.names[answer >= sum(self.bounds) / 2]]
        return answer if self.kind == "several" else [answer] if self.kind == "one" else []
