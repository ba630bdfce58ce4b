"""The label space: what kind of answers a run gives, and which labels it has."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

from toolkit.errors import ToolkitError
from toolkit.evaluation.cells import one_line
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE, Answers, UnknownLabel, UnknownOrder, plain
from toolkit.task.cell_values import as_boolean, as_list, as_number

MOST_CLASSES = 16_000  # A class and its outcome share 16 bits in `LabelComparison`.
_MOST_UNSCORED_CLASSES = 2000  # Beyond this many labels that no score names, the wrong column is being read.
_SCORE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class LabelSpace:
    """A task's answers.

    Attributes:
        answers: The kind of task and its labels.
        is_open: Whether the task may have more labels than are known, since no row has a score for each.
    """

    answers: Answers
    is_open: bool = False

    @property
    def has_classes(self) -> bool:
        """Whether the answers are labels, and not numbers or words."""
        return self.answers.task_kind in ("single-label", "multi-label")

    def with_names(self, names: Iterable[Any]) -> Self:
        """Return a copy with a further class for each of these names that is no label yet.

        Raises:
            ToolkitError: There are too many classes.
        """
        known = {plain(name) for name in (*self.answers.all_names, NONE_OF_THESE, "")}
        added = []
        for name in map(one_line, names):
            if plain(name) not in known:
                known.add(plain(name))
                added.append(name)
            if len(added) > _MOST_UNSCORED_CLASSES or len(known) > MOST_CLASSES:
                raise _too_many(_MOST_UNSCORED_CLASSES if len(known) <= MOST_CLASSES else MOST_CLASSES)
        return replace(self, answers=replace(self.answers, names=[*self.answers.names, *added]))

    def with_gold(self, values: Iterable[Any]) -> Self:
        """Return a copy with a further class for each gold label that is no label yet.

        A number beside labels that are words is a class number, so it adds no class.

        Raises:
            ToolkitError: There are too many classes.
        """
        are_words = any(as_number(name) is None and as_boolean(name) is None for name in self.answers.names)

        @lru_cache(maxsize=MOST_CLASSES)
        def is_new(item: str) -> bool:
            try:
                self.answers.labels(item)
            except ValueError as error:  # Other faults are reported later, with their line.
                return isinstance(error, UnknownLabel) or (isinstance(error, UnknownOrder) and not are_words)
            return False

        return self.with_names(filter(is_new, (item for value in values for item in self._items(value))))

    def _items(self, value: Any) -> list[str]:
        items = as_list(value)
        if items is None and isinstance(value, str) and self.answers.task_kind == "multi-label":
            with suppress(ValueError):
                return self.answers.labels(value) or []
            items = re.split(r"[,;|\n]", value)
        return [str(item) for item in ([value] if items is None else items) if item is not None]


def _too_many(most: int) -> ToolkitError:
    return ToolkitError(f"The labels have over {most:,} values. Check --gold and --prefix.")


class StoredPredictions:
    """Infers a label space from a labelled file, which does not name its task, one prediction at a time."""

    def __init__(self) -> None:
        self._scored_names: dict[str, None] = {}
        self._unscored_labels: dict[str, None] = {}
        self._first_names: tuple[str, ...] | None = None  # of the first table of scores
        self._tables_differ = False
        self._all_ranked = True  # whether every table is in falling order of score
        self._all_end_with_none = True  # whether each table's last score is one minus the best of the others
        self._all_sum_to_one = True
        self._any_list = False
        self._any_score = False
        self._all_numbers = True
        self._any_quantity = False  # whether some label is a number that names no class

    def add(self, prediction: Prediction) -> None:
        """Take one row's prediction."""
        if prediction.error:
            return
        self._any_score |= prediction.score is not None
        if prediction.scores:
            self._add_table(prediction.scores)
        if prediction.label is not None:
            self._add_label(prediction.label, prediction.scores or {})

    def label_space(self) -> LabelSpace:
        """Return the label space that the predictions so far show.

        Raises:
            ToolkitError: There are too many classes.
        """
        if self._any_quantity and self._all_numbers and not self._any_score:
            return LabelSpace(Answers("regression"))
        if self._tables_differ and self._all_ranked and not self._any_list:
            return LabelSpace(Answers("fill"))
        if len(self._scored_names) >= MOST_CLASSES:
            raise _too_many(MOST_CLASSES)
        # The second of two scores that sum to one also looks like a none label's.
        has_none = self._all_end_with_none and (self._any_list or not self._all_sum_to_one)
        none_label = str(self._first_names[-1]) if self._first_names and has_none else None
        names = [name for name in self._scored_names if name != none_label]
        answers = Answers("multi-label" if self._any_list else "single-label", names, none_label)
        if self._scored_names and not self._tables_differ:
            return LabelSpace(answers)
        return LabelSpace(answers, is_open=True).with_names(self._unscored_labels)

    def _add_table(self, table: dict[str, float]) -> None:
        names = tuple(table)
        if names != self._first_names:
            self._tables_differ |= self._first_names is not None
            self._first_names = self._first_names or names
            self._all_end_with_none &= names[-1] == self._first_names[-1]
            if len(self._scored_names) < MOST_CLASSES:
                self._scored_names.update(dict.fromkeys(map(str, names)))
        if self._all_ranked:
            self._all_ranked = all(score >= following for score, following in pairwise(table.values()))
        if self._all_end_with_none:
            *others, last = table.values()
            self._all_end_with_none = bool(others) and abs(max(others) + last - 1) < _SCORE_TOLERANCE
            self._all_sum_to_one &= math.isclose(sum(others) + last, 1, abs_tol=len(table) * _SCORE_TOLERANCE)

    def _add_label(self, label: Any, table: dict[str, float]) -> None:
        is_scored = isinstance(label, str) and label in table
        is_number = as_number(label) is not None
        self._all_numbers &= is_number
        if is_scored:
            return
        if is_number:
            has_decimals = isinstance(label, float) or "." in str(label) or "," in str(label)
            self._any_quantity |= has_decimals or (bool(table) and str(label) not in table)
        elif isinstance(label, list) or (table and "," in str(label)):
            self._any_list = True
        if not table and len(self._unscored_labels) <= _MOST_UNSCORED_CLASSES:
            self._unscored_labels.update(dict.fromkeys(map(str, label if isinstance(label, list) else [label])))
