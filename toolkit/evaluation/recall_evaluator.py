"""From gold labels and predictions to an evaluation of one label's recall."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from toolkit.errors import UsageError
from toolkit.evaluation.cases import Case, GoldRows, nothing_scored
from toolkit.evaluation.check_file import ORDER_FIELD, row_number_of
from toolkit.evaluation.recall import RecallAnalysis, ScoredRows
from toolkit.evaluation.recall_results import RecallEvaluation
from toolkit.evaluation.results import LeftOut
from toolkit.evaluation.score_strata import EarlierSheets, rows_of_label_needed
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE


@dataclass(frozen=True)
class RecallEvaluator:
    """Finds one label's thresholds, in one pass over the rows.

    Attributes:
        rows: The rows, with how they were drawn.
        label: The label, as the label space spells it.
        recall: The recall to assure.
        text_of: Gives the text that is shown with a row.
        deleted: The number of rows that are missing from among a check file's checked ones.
        has_stored_scores: Whether the scores are those in the file, and not a model's that runs now.
        sample_options: The options that the advised `toolkit sample` needs besides the label and the size.
        task: The name of the label's task, where the rows hold the answers of several.
    """

    rows: GoldRows
    label: str
    recall: float
    text_of: Callable[[Case], str]
    deleted: int = 0
    has_stored_scores: bool = True
    sample_options: Sequence[str] = ()
    task: str | None = None

    def evaluate(self, predicted: Iterable[tuple[Case, Prediction]], left_out: LeftOut) -> RecallEvaluation:
        """Find the thresholds.

        Args:
            predicted: The cases with their predictions. A case without an answer counts as skipped.
            left_out: The rows that are not among them. It may be counted while `predicted` is read.

        Raises:
            ToolkitError: No row has both an answer and the label's score.
        """
        analysis = self._analysis(predicted, left_out)
        scored = analysis.rows
        skipped = int(scored.is_skipped.sum())
        result = RecallEvaluation(
            source=self.rows.source,
            label=self.label,
            task=self.task,
            wanted_recall=self.recall,
            rows=len(scored.scores) - skipped,
            label_rows=int(scored.has_label.sum()),
            left_out=left_out,
            skipped=skipped + self.deleted,
            corpus_rows=analysis.strata[0].corpus_rows if analysis.strata else None,
            share=analysis.share(),
            assured=analysis.assured(),
            estimated=analysis.estimated(),
            forecast=analysis.more_rows(),
            curve=analysis.curve(),
            strata=list(analysis.strata_counts()),
            lowest=list(scored.lowest),
            notes=list(self._notes(analysis, skipped)),
        )
        return replace(result, advice=list(self._advice(result, analysis.is_by_score)))

    def earlier_sheets(self, predicted: Iterable[tuple[Case, Prediction]], left_out: LeftOut) -> EarlierSheets:
        """Return what a further sample needs to know of these rows. The arguments are those of `evaluate`.

        Raises:
            ToolkitError: The rows were not drawn by this label's scores.
        """
        rows = list(predicted)
        analysis = self._analysis(rows, left_out)
        numbers = frozenset(row_number_of(case.fields) or 0 for case, _ in rows)
        if not analysis.is_by_score or 0 in numbers:
            raise UsageError(
                f"--after takes sheets that `toolkit sample --for-label {shlex.quote(self.label)}` wrote, with all "
                f"their fields, and {self.rows.source} is not one. Leave it out."
            )
        return EarlierSheets(frozenset(self.rows.strata.recorded), analysis.allocation, numbers)

    def _analysis(self, predicted: Iterable[tuple[Case, Prediction]], left_out: LeftOut) -> RecallAnalysis:
        scored = ScoredRows.collect(predicted, self.label, self.text_of)
        if scored.is_skipped.all():
            raise nothing_scored(self.rows.source, left_out)
        if scored.unscored == len(scored.scores):
            raise UsageError(
                f"No checked row of {self.rows.source} has a score for {self.label!r}. Label the corpus with that "
                "label and without --scores, and draw from that."
            )
        is_in_order = bool((np.diff(scored.strata) >= 0).all())
        is_by_score = self.rows.drawn_for is not None and self.has_stored_scores and is_in_order
        return RecallAnalysis(scored, self.rows.strata.by_number(), self.recall, is_by_score, self.deleted)

    def _notes(self, analysis: RecallAnalysis, skipped: int) -> Iterator[str]:
        if skipped:
            yield (
                f"{skipped:,} rows were skipped among the checked ones. The estimates leave them out, and the bounds "
                f"count those below a threshold as missed. Fill them in, with {NONE_OF_THESE} if no label fits."
            )
        if self.deleted:
            yield (
                f"{self.deleted:,} rows are missing from among the checked ones, and the bounds count them as missed. "
                f"If they were removed at random, remove the field {ORDER_FIELD!r} too."
            )
        if (uncovered := 1 - analysis.design.covered) > 1e-12:
            yield (
                f"No row is checked yet in the strata that make up {uncovered:.1%} of the corpus. The estimates leave "
                "those out, and no threshold that could drop them is assured. Give every sheet, and fill in more."
            )
        if analysis.rows.unscored:
            yield (
                f"{analysis.rows.unscored:,} rows have no score for the label, and count as scoring 0. If --scores cut "
                "their tables short, the recall still holds, but more rows may be kept, at a lower precision."
            )
        if not analysis.strata:
            yield "`toolkit sample` did not draw these rows, so they are taken as a simple random sample."

    def _advice(self, result: RecallEvaluation, is_by_score: bool) -> Iterator[str]:
        needed = rows_of_label_needed(self.recall)
        forecast = result.forecast
        if not result.label_rows:
            yield (
                f"No checked row has the label, so the sample is far too small or the scores miss it. This recall "
                f"takes a sample at a rate that finds {needed:,} of its rows."
            )
        elif not forecast and not result.assured:
            yield (
                "The label has rows among the very lowest scores, so no threshold is in sight. Improve the scores, as "
                "with `toolkit label --examples`, or ask for a lower --recall."
            )
        if not forecast:
            return
        goal = f"a threshold near {forecast.min_score:.10g}, which keeps {forecast.kept:.1%} of the rows"
        if forecast.rows is None:
            yield (
                f"Checking the rest of the labelled file would not assure {goal}. Fill in any skipped rows, label more "
                "of the corpus and draw again, or ask for a lower --recall."
            )
            return
        yield f"To assure {goal}, check about {forecast.rows:,} more rows. A lower --recall needs fewer."
        command = shlex.join(["--for-label", self.label, "-n", str(forecast.rows), *self.sample_options])
        if is_by_score:
            files = self.rows.files or [self.rows.source]
            after = shlex.join(word for file in files for word in ("--after", file))
            yield f"Draw them with `toolkit sample LABELLED {command} {after}`, and evaluate the sheets together."
        else:
            yield "That is for rows drawn as these were. A new sample with `toolkit sample --for-label` may need fewer."
