"""The label space: what kind of answers a run gives, and which labels it has."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

from toolkit.corpus.inputs import as_text
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.evaluation.cells import one_line
from toolkit.evaluation.ranked_tables import SCORE_TOLERANCE, RankedTables
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE, Answers, UnknownLabel, UnknownOrder, plain
from toolkit.task.cell_values import as_boolean, as_list, as_number

MOST_CLASSES = 16_000  # A class and its outcome share 16 bits in `LabelComparison`.
_MOST_UNSCORED_CLASSES = 2000  # Beyond this many labels that no score names, the wrong column is being read.
_TRUTH_VALUES = ("true", "false")


@dataclass(frozen=True)
class LabelSpace:
    """A task's answers.

    Attributes:
        answers: The kind of task and its labels.
        is_open: Whether the task may have more labels than are known, since no row has a score for each.
        is_ranked: Whether each row has one label, and lists its best ones in falling order of score.
    """

    answers: Answers
    is_open: bool = False
    is_ranked: bool = False

    @property
    def has_classes(self) -> bool:
        """Whether the answers are labels, and not numbers or words."""
        return self.answers.task_kind in ("single-label", "multi-label")

    def find(self, name: object) -> str:
        """Return the label that `--for-label` names, as the task spells it.

        Raises:
            UsageError: It is no label, or the task has none.
        """
        if not self.has_classes:
            raise UsageError(f"--for-label names a class, and a {self.answers.task_kind} task has none. Leave it out.")
        with suppress(ValueError):
            if len(found := self.answers.labels(name) or []) == 1:
                return found[0]
        raise UsageError(f"--for-label: {str(name)!r} is no label. {suggest(str(name), self.answers.all_names)}")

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
        self._ranked: RankedTables | None = RankedTables()  # None once a table is not in falling order of score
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

    def label_space(self, *, has_classes: bool = False) -> LabelSpace:
        """Return the label space that the predictions so far show.

        Args:
            has_classes: Whether the user has named a class, so that the best few answers are not a filled slot's.

        Raises:
            ToolkitError: There are too many classes.
        """
        if self._any_quantity and self._all_numbers and not self._any_score:
            return LabelSpace(Answers("regression"))
        seen = self._scored_names or self._unscored_labels
        if seen and not self._any_list and all(plain(name) in _TRUTH_VALUES for name in seen):
            spellings = {plain(name): name for name in (*_TRUTH_VALUES, *seen)}
            return LabelSpace(Answers("single-label", list(spellings.values())))
        ranked = self._ranked if self._scored_names else None
        if ranked and self._tables_differ and not (has_classes or self._any_list) and ranked.look_like_words():
            return LabelSpace(Answers("fill"))
        if len(self._scored_names) >= MOST_CLASSES:
            raise _too_many(MOST_CLASSES)
        # The second of two scores that sum to one also looks like a none label's.
        has_none = self._all_end_with_none and (self._any_list or not self._all_sum_to_one)
        none_label = str(self._first_names[-1]) if self._first_names and has_none else None
        if ranked and self._tables_differ:
            none_label = ranked.none_label()
        names = [name for name in self._scored_names if name != none_label]
        answers = Answers("multi-label" if self._any_list else "single-label", names, none_label)
        may_be_cut_short = ranked is not None and not self._all_sum_to_one and none_label is None
        if self._scored_names and not self._tables_differ and not may_be_cut_short:
            return LabelSpace(answers)
        is_ranked = ranked is not None and self._tables_differ and not self._any_list
        return LabelSpace(answers, is_open=True, is_ranked=is_ranked).with_names(self._unscored_labels)

    def scored_label(self, name: object, source: str, prefix: str) -> str:
        """Return the label that `--for-label` names, as the scores spell it. A yes-or-no task's name means "true".

        Raises:
            UsageError: It is no label, or the rows have no tables.
        """
        space = self.label_space(has_classes=True)
        if space.has_classes and not self._scored_names:
            raise UsageError(
                f"--for-label needs each row's score for that label, and {source} has no '{prefix}_scores'. Label the "
                "corpus without --scores 0."
            )
        is_yes_or_no = {*map(plain, space.answers.all_names)} == {*_TRUTH_VALUES}
        return space.find("true" if is_yes_or_no and name == prefix else name)

    def _add_table(self, table: dict[str, float]) -> None:
        names = tuple(table)
        if names != self._first_names:
            self._tables_differ |= self._first_names is not None
            self._first_names = self._first_names or names
            self._all_end_with_none &= names[-1] == self._first_names[-1]
            if len(self._scored_names) < MOST_CLASSES:
                self._scored_names.update(dict.fromkeys(map(str, names)))
        if self._ranked and all(score >= following for score, following in pairwise(table.values())):
            self._ranked.add(table)
        else:
            self._ranked = None
        if self._all_sum_to_one:
            self._all_sum_to_one = math.isclose(sum(table.values()), 1, abs_tol=len(table) * SCORE_TOLERANCE)
        if self._all_end_with_none:
            *others, last = table.values()
            self._all_end_with_none = bool(others) and abs(max(others) + last - 1) < SCORE_TOLERANCE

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
        if (not table or isinstance(label, list)) and len(self._unscored_labels) <= _MOST_UNSCORED_CLASSES:
            self._unscored_labels.update(dict.fromkeys(map(as_text, label if isinstance(label, list) else [label])))
