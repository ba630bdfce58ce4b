"""Collect a stream of gold answers and predictions into compact arrays, and weight them."""

import heapq
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from toolkit.evaluation.cases import Case
from toolkit.evaluation.check_file import Stratum
from toolkit.evaluation.classes import LabelComparisonBuilder
from toolkit.evaluation.comparison import Assumption, Comparison, ComparisonBuilder
from toolkit.evaluation.confidence import Candidates, CandidatesBuilder
from toolkit.evaluation.design import Design
from toolkit.evaluation.label_space import LabelSpace
from toolkit.evaluation.results import Metrics, Mistake
from toolkit.evaluation.values import NumberComparisonBuilder, WordComparisonBuilder
from toolkit.scoring.decisions import Prediction
from toolkit.tokens import Array

_MISTAKES_SHOWN = 25


@dataclass(frozen=True)
class Outcomes:
    """All that the figures need to know of the rows.

    Attributes:
        comparison: The gold and predicted answers.
        candidates: The scores.
        answered: [rows], whether the prediction has a label.
        groups: [rows], the number of each row's group.
        design: The rows' weights.
    """

    comparison: Comparison
    candidates: Candidates
    answered: Array
    groups: Array
    design: Design

    def among(self, rows: Array) -> Self:
        """Return the outcomes of the rows that a [rows] mask marks, with the weights that they have."""
        return replace(
            self,
            comparison=self.comparison.among(rows),
            candidates=self.candidates.among(rows),
            answered=self.answered[rows],
            groups=self.groups[rows],
            design=self.design.among(rows),
        )

    def group_metrics(self, group: int) -> Metrics:
        """Return the overall figures of one group's rows. A group without rows has none."""
        rows = self.groups == group
        if rows.all():
            return self.comparison.metrics(self.design)
        return self.comparison.among(rows).metrics(self.design.among(rows)) if rows.any() else {}


class OutcomesBuilder:
    """Takes rows one at a time, and holds some tens of bytes for each.

    Args:
        label_space: The kind of task and its labels.
        ignored: The labels that the F1 averages leave out.
        text_of: Gives the text that is shown with a mistake.

    Attributes:
        checked: The number of rows so far that have a gold answer.
        skipped: The number of those that do not.
    """

    def __init__(self, label_space: LabelSpace, ignored: Sequence[str], text_of: Callable[[Case], str]) -> None:
        answers = label_space.answers
        self._comparison: ComparisonBuilder
        if answers.task_kind == "regression":
            self._comparison = NumberComparisonBuilder()
        elif answers.task_kind == "fill":
            self._comparison = WordComparisonBuilder()
        else:
            self._comparison = LabelComparisonBuilder(answers, ignored, is_ranked=label_space.is_ranked)
        self._candidates = CandidatesBuilder(answers)
        self._text_of = text_of
        self._stratum_indices: dict[Stratum, int] = {}
        self._strata = array("i")
        self._groups = array("H")
        self._is_answered = bytearray()
        self._is_skipped = bytearray()
        self._mistakes: list[tuple[float, int, Mistake]] = []  # a heap, with the least confident and latest on top
        self.checked = 0
        self.skipped = 0

    @property
    def strata(self) -> list[Stratum]:
        """The strata that the rows are from, if `toolkit sample` drew them."""
        return list(self._stratum_indices)

    @property
    def mistakes(self) -> list[Mistake]:
        """The most confident mistakes, or for numbers the largest."""
        return [mistake for _, _, mistake in sorted(self._mistakes, reverse=True)]

    def add(self, case: Case, predicted: Any, prediction: Prediction, group: int = 0) -> None:
        """Add a row.

        Args:
            case: The row. Without an answer, it counts as skipped.
            predicted: The predicted answer in the task's terms.
            prediction: The prediction, with its scores.
            group: The number of the row's group.
        """
        size = self._comparison.add(case.answer, predicted, prediction)
        self._candidates.add(case.answer, predicted, prediction)
        indices = self._stratum_indices
        self._strata.append(indices.setdefault(case.stratum, len(indices)) if case.stratum else 0)
        self._groups.append(group)
        self._is_answered.append(prediction.label is not None)
        self._is_skipped.append(case.answer is None)
        if case.answer is None:
            self.skipped += 1
            return
        self.checked += 1
        is_full = len(self._mistakes) == _MISTAKES_SHOWN
        if size is not None and prediction.label is not None and not (is_full and size <= self._mistakes[0][0]):
            score = None if prediction.score is None else float(size)
            mistake = Mistake(case.line, self._text_of(case), case.answer, predicted, score)
            (heapq.heapreplace if is_full else heapq.heappush)(self._mistakes, (size, -self.checked, mistake))

    def build(self, present: float = 1.0) -> tuple[Outcomes, list[Outcomes]]:
        """Weight the rows added.

        Args:
            present: The share of the drawn rows that were not deleted from the file.

        Returns:
            The outcomes of the checked rows, which give the estimates. Then, if rows were skipped, the outcomes of all
            rows under each assumption about those, which widen the intervals.
        """
        strata = np.asarray(self._strata)
        every = Outcomes(
            self._comparison.build(),
            self._candidates.build(),
            np.frombuffer(self._is_answered, bool),
            np.asarray(self._groups),
            Design.of(strata, self.strata, present),
        )
        if not self.skipped:
            return every, []
        skipped = np.frombuffer(self._is_skipped, bool)
        checked = replace(every.among(~skipped), design=Design.of(strata[~skipped], self.strata, present))
        alternatives = [
            replace(
                every,
                comparison=every.comparison.assuming(skipped, assumption),
                candidates=every.candidates.assuming(skipped, assumption),
            )
            for assumption in Assumption
        ]
        return checked, alternatives
