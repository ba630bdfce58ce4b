"""From gold labels and predictions to an evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError, suggest
from toolkit.evaluation.cases import Case, error_at, nothing_scored
from toolkit.evaluation.cells import cell, key_of, one_line
from toolkit.evaluation.check_file import ORDER_FIELD
from toolkit.evaluation.classes import LabelComparison
from toolkit.evaluation.confidence import ScoreAnalysis
from toolkit.evaluation.design import all_widened, mean_of_independent
from toolkit.evaluation.label_space import LabelSpace
from toolkit.evaluation.outcomes import Outcomes, OutcomesBuilder
from toolkit.evaluation.results import Breakdown, Evaluation, LeftOut, Metrics
from toolkit.evaluation.values import NumberComparison
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE
from toolkit.task.cell_values import as_number

_POINTS_SHOWN = 1500
_MOST_GROUPS = 1000


class Groups:
    """Numbers the values of the field that rows are grouped by.

    Args:
        field: The field, or None to put every row in one group.
        source: What messages call the rows.

    Attributes:
        numbers: The number of each value so far.
    """

    def __init__(self, field: str | None, source: str) -> None:
        self._field = field
        self._source = source
        self._has_field = False
        self._other_fields: list[str] = []
        self.numbers: dict[str, int] = {}

    def number_of(self, case: Case) -> int:
        """Return the number of a case's group.

        Raises:
            ToolkitError: There are too many groups.
        """
        if not self._field:
            return 0
        self._has_field = self._has_field or key_of(case.fields, self._field) is not None
        self._other_fields = self._other_fields or list(map(str, case.fields))
        value = cell(case.fields, self._field)
        number = self.numbers.setdefault("(empty)" if value is None else one_line(value), len(self.numbers))
        if number >= _MOST_GROUPS:
            raise ToolkitError(
                f"{self._field!r} has too many values in {self._source}: the limit is {_MOST_GROUPS:,} groups. Group "
                "by a field that many rows share."
            )
        return number

    def check_seen(self) -> None:
        """Raise a ToolkitError if no case so far had the field."""
        if self._field and not self._has_field:
            raise ToolkitError(
                f"--group-by names {self._field!r}, a field not seen in {self._source}. "
                f"{suggest(self._field, self._other_fields)}"
            )


@dataclass(frozen=True)
class Evaluator:
    """Computes the figures, in one pass over the rows.

    Attributes:
        source: What messages call the rows.
        label_space: The kind of task and its labels.
        text_of: Gives the text that is shown with a mistake.
        ignored: The labels that the F1 averages leave out.
        group_by: The field whose values each get figures too.
        precision: The precision that a suggested minimum score should reach.
        deleted: The number of rows that are missing from among a check file's checked ones.
        present: The share of the rows in that stretch that are not missing.
    """

    source: str
    label_space: LabelSpace
    text_of: Callable[[Case], str]
    ignored: Sequence[str] = ()
    group_by: str | None = None
    precision: float = 0.9
    deleted: int = 0
    present: float = 1.0

    def checking_groups(self, cases: Iterable[Case]) -> Iterator[Case]:
        """Pass the cases on, and raise the errors about groups, which need not wait for a model's answers."""
        groups = Groups(self.group_by, self.source)
        for case in cases:
            groups.number_of(case)
            yield case
        groups.check_seen()

    def overall_metrics(self, predicted: Iterable[tuple[Case, Prediction]], among: Callable[[Case], bool]) -> Metrics:
        """Return just the overall figures of the cases that pass a test, weighted as part of all the cases."""
        builder = self._collect(predicted, among)
        return _group_metrics(*builder.build(self.present), True) if builder.checked else {}

    def evaluate(self, predicted: Iterable[tuple[Case, Prediction]], left_out: LeftOut) -> Evaluation:
        """Compare predictions with gold answers.

        Args:
            predicted: The cases with their predictions. A case without an answer counts as skipped.
            left_out: The rows that are not among them. It may be counted while `predicted` is read.

        Raises:
            ToolkitError: A prediction cannot be read, or the rows cannot be grouped.
        """
        groups = Groups(self.group_by, self.source)
        builder = self._collect(predicted, groups.number_of)
        if not builder.checked:
            raise nothing_scored(self.source, left_out)
        groups.check_seen()
        checked, alternatives = builder.build(self.present)
        metrics = _overall(checked, alternatives)
        result = Evaluation(
            source=self.source,
            kind=self.label_space.answers.task_kind,
            rows=builder.checked,
            left_out=left_out,
            skipped=builder.skipped + self.deleted,
            corpus_rows=builder.strata[0].corpus_rows if builder.strata else None,
            figures=metrics,
            mistakes=builder.mistakes,
            notes=list(self._notes(checked, metrics, builder.skipped)),
        )
        if self.group_by:
            result = self._with_groups(result, groups, checked, alternatives)
        if isinstance(numbers := checked.comparison, NumberComparison):
            shown = np.random.default_rng(0).permutation(builder.checked)[:_POINTS_SHOWN]
            points = zip(numbers.gold[shown].tolist(), numbers.predicted[shown].tolist(), strict=True)
            return replace(result, points=list(points))
        result = self._with_classes(result, checked, alternatives)
        return self._with_scores(result, checked, alternatives)

    def _collect(
        self, predicted: Iterable[tuple[Case, Prediction]], group_of: Callable[[Case], int]
    ) -> OutcomesBuilder:
        builder = OutcomesBuilder(self.label_space, self.ignored, self.text_of)
        for case, prediction in predicted:
            builder.add(case, self._predicted_answer(case, prediction), prediction, group_of(case))
        return builder

    def _predicted_answer(self, case: Case, prediction: Prediction) -> Any:
        """Return a prediction's number, its word, or its list of labels."""
        answers = self.label_space.answers
        if answers.task_kind == "fill":
            return prediction.label
        if answers.task_kind == "regression":
            if (number := as_number(prediction.label)) is None:
                raise error_at(case, self.source, "the predicted number is missing. Label the row again, or remove it.")
            return number
        try:
            return answers.labels(prediction.label) or []
        except ValueError:
            cause = f"the prediction {str(prediction.label)[:80]!r} does not match its scores. Put it back as it was."
            raise error_at(case, self.source, cause) from None

    def _with_groups(
        self, result: Evaluation, groups: Groups, checked: Outcomes, alternatives: list[Outcomes]
    ) -> Evaluation:
        found = {}
        for name, number in sorted(groups.numbers.items()):
            if metrics := _group_metrics(checked, alternatives, number):
                found[name] = Breakdown(int(np.count_nonzero(checked.groups == number)), metrics)
        means = {}
        for metric in result.figures:
            if estimates := [group.figures[metric] for group in found.values() if metric in group.figures]:
                means[metric] = mean_of_independent(estimates)
        return replace(result, group_by=self.group_by, groups=found, group_mean=means)

    def _with_classes(self, result: Evaluation, checked: Outcomes, alternatives: list[Outcomes]) -> Evaluation:
        labels = checked.comparison
        if not isinstance(labels, LabelComparison) or not labels.names:
            return result
        others = [
            outcomes.comparison.classes(outcomes.design)
            for outcomes in alternatives
            if isinstance(outcomes.comparison, LabelComparison)
        ]
        classes = {
            name: Breakdown(found.rows, all_widened(found.figures, [other[name].figures for other in others]))
            for name, found in labels.classes(checked.design).items()
        }
        confusion = labels.confusion(checked.design, result.kind == "multi-label")
        return replace(result, classes=classes, confusion=confusion)

    def _with_scores(self, result: Evaluation, checked: Outcomes, alternatives: list[Outcomes]) -> Evaluation:
        metrics = dict(result.figures)
        if not checked.answered.all():
            metrics |= all_widened(_abstention_metrics(checked), list(map(_abstention_metrics, alternatives)))
        if not len(checked.candidates.entries.values):
            return replace(result, figures=metrics)
        if result.kind == "single-label" and not checked.candidates.entries.lengths[~checked.answered].all():
            note = "Rows without a label have no scores here, so what another --min-score would give is unknown."
            return replace(result, figures=metrics, notes=[*result.notes, note])
        others = [(outcomes.candidates, outcomes.design) for outcomes in alternatives]
        scores = ScoreAnalysis(checked.candidates, checked.design, others, self.ignored)
        metrics["calibration_error"] = scores.calibration_error()
        return replace(result, figures=metrics, confidence=scores.confidence(self.precision))

    def _notes(self, checked: Outcomes, metrics: Metrics, skipped: int) -> Iterator[str]:
        kind = self.label_space.answers.task_kind
        if skipped:
            remedy = "Fill them in" if kind == "regression" else f"Fill them in, with {NONE_OF_THESE} if no label fits"
            yield (
                f"{skipped:,} rows were skipped among the checked ones. The estimates leave them out, and may flatter; "
                f"the intervals allow for all of them being wrong, or right. {remedy}."
            )
        if self.deleted:
            yield (
                f"{self.deleted:,} rows are missing from among the checked ones, and the intervals allow for any "
                f"result there. If they were removed at random, remove the field {ORDER_FIELD!r} too."
            )
        if (uncovered := 1 - checked.design.covered) > 1e-12:
            yield (
                f"No row is checked yet in the predicted classes that make up {uncovered:.1%} of the corpus. "
                "The estimates leave those out, and the intervals allow for any result there."
            )
        if kind == "multi-label":
            yield "Accuracy is the share of rows whose whole set of labels is right."
        if kind == "single-label" and isinstance(labels := checked.comparison, LabelComparison):
            gold_counts = labels.gold_counts
            if (gold_counts == 0).any():
                yield f"No label fits {np.count_nonzero(gold_counts == 0):,} of the rows, so any label is wrong there."
            if (gold_counts > 1).any():
                yield "Some rows have several gold labels, so no single label is right for them."
        if kind == "regression" and "pearson" not in metrics:
            yield "There is no correlation, as the gold or the predicted values are all the same."
        if self.label_space.is_open:
            yield "The file may not have every label's score, so a mistyped gold label counts as a class."
        if self.ignored:
            yield f"The F1 averages ignore {one_line(', '.join(self.ignored))}."


def _overall(checked: Outcomes, alternatives: list[Outcomes]) -> Metrics:
    others = [outcomes.comparison.metrics(outcomes.design) for outcomes in alternatives]
    return all_widened(checked.comparison.metrics(checked.design), others)


def _group_metrics(checked: Outcomes, alternatives: list[Outcomes], group: int) -> Metrics:
    return all_widened(checked.group_metrics(group), [outcomes.group_metrics(group) for outcomes in alternatives])


def _abstention_metrics(outcomes: Outcomes) -> Metrics:
    design, answered = outcomes.design, outcomes.answered
    shares = {
        "answered": design.share(answered),
        "accuracy_where_answered": design.share(outcomes.comparison.right & answered, answered),
    }
    return {name: share for name, share in shares.items() if share}
