"""An evaluation and a diagnosis, each in two steps: read the rows, then run with a model.

Making a job reads the rows, so that a fault in them does not wait for a model to load. scipy is imported only when a
job runs, so sampling never loads it.
"""

import heapq
import logging
import random
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from toolkit.api.bundles import StrPath
from toolkit.api.evaluation_models import EvaluatedModel, TrainingRows
from toolkit.api.examples import Rows, opened
from toolkit.corpus.inputs import Row, numbered
from toolkit.corpus.scan import sample_rows
from toolkit.corpus.source import Source, find_text_field
from toolkit.corpus.writing import check_output
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.evaluation.cases import Case, GoldRows, error_at, excerpt, text_fields, value_in, without_errors
from toolkit.evaluation.cells import (
    cell,
    first_field_names,
    is_marked_trained_on,
    one_line,
    prediction_prefixes,
    prefix_and_label,
    stored_prediction,
)
from toolkit.evaluation.check_file import STRATUM_FIELDS
from toolkit.evaluation.diagnosis import Diagnosis
from toolkit.evaluation.recall_results import RecallEvaluation
from toolkit.evaluation.results import Evaluation, LeftOut
from toolkit.evaluation.score_strata import DEFAULT_RECALL, EarlierSheets, check_recall
from toolkit.evaluation.selection import GoldReader, Selection, WasTrainedOn, all_trained_on
from toolkit.evaluation.temporary import TemporaryList
from toolkit.evaluation.variants import FACTORS, Rewriter
from toolkit.examples.gold import LABEL_FIELD
from toolkit.reporting import Progress, shows_progress
from toolkit.scoring.decisions import Prediction
from toolkit.storage import as_path
from toolkit.task.answers import ClassNames, has_names, is_same_name
from toolkit.task.cell_values import as_boolean

if TYPE_CHECKING:
    from toolkit.evaluation.recall_evaluator import RecallEvaluator

log = logging.getLogger(__name__)

_DEFAULT_PRECISION = 0.9
Predicted = Iterable[tuple[Case, Prediction]]


@dataclass(kw_only=True)
class _Job:
    """The options that both jobs have, which `toolkit.evaluate` describes."""

    rows: Rows
    text_field: str | None = None
    class_names: ClassNames | None = None
    report: StrPath | None = None
    overwrite: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        given = opened(self.rows)
        self._given = () if given is None else given
        self._files = given if isinstance(given, Source) else None
        self.source = self._files.name if self._files else "the input"
        if self.report is not None:
            if str(self.report) == "-":
                raise UsageError("The figures go to standard output, so --report needs a file, such as report.html.")
            check_output(as_path(self.report), self._files, self.overwrite, "--report")

    def _read(self) -> Iterator[Row]:
        if isinstance(self._given, Source):
            return self._given.rows()
        return numbered(self._given, self.text_field or "text")

    def _refuse_chosen(self, rows: GoldRows, for_label: str | None = None) -> None:
        """Refuse rows that were picked for another purpose than this job's."""
        if (case := rows.drawn_for) and for_label is None:
            raise error_at(
                case,
                self.source,
                "`toolkit sample --for-label` drew this row to measure one label's recall. Evaluate it with "
                f"`toolkit evaluate --for-label {shlex.quote(one_line(cell(case.fields, LABEL_FIELD)))}`. For accuracy "
                "and the other labels, draw a sample without --for-label.",
            )
        if case and not case.stratum:
            raise error_at(
                case,
                self.source,
                f"the row was drawn by its score, so it cannot be weighted without {', '.join(STRATUM_FIELDS)}. Put "
                "those fields back.",
            )
        if rows.first_chosen:
            raise error_at(
                rows.first_chosen,
                self.source,
                "`toolkit sample --for learning` chose this row for being hard, so figures from it would say nothing "
                "about the corpus. Learn from it with `toolkit label --examples`, and draw a random sample with "
                "`toolkit sample --for measuring`.",
            )

    def _find_text(self, model: EvaluatedModel, rows: GoldRows, gold: str) -> Callable[[Case], str]:
        """Settle the text's field, and return what gives a case's text for showing."""
        if self._files:
            self.text_field = find_text_field(self._files, rows.first, model.task.fields, self.text_field, besides=gold)
        read = model.task.reader(self.text_field)
        return lambda case: excerpt(read(case.fields))

    def _write_report(self, result: Evaluation | RecallEvaluation | Diagnosis) -> None:
        if self.report is not None:
            from toolkit.evaluation.report import write_report

            write_report(result, as_path(self.report))
            log.info("Wrote %s.", self.report)


@dataclass(kw_only=True)
class EvaluationJob(_Job):
    """An evaluation. Its options are those of `toolkit.evaluate`."""

    gold: str = "label"
    prefix: str = "pred"
    group_by: str | None = None
    ignore: Sequence[str] = ()
    precision: float | None = None
    trained_on: StrPath | None = None
    for_label: str | None = None
    recall: float | None = None

    def __post_init__(self) -> None:
        self._recall = check_recall(self.for_label, self.recall)
        others = {"--group-by": self.group_by, "--ignore": self.ignore or None, "--precision": self.precision}
        if self.for_label is not None and (given := [name for name, value in others.items() if value is not None]):
            raise UsageError(f"{given[0]} does not go with --for-label, which is about one label's recall. Give one.")
        if self.precision is not None and not 0 < self.precision <= 1:
            raise UsageError(f"The precision is {self.precision:g}. Give a fraction above 0, such as 0.95.")
        self.ignore = _as_sequence(self.ignore)
        super().__post_init__()
        read = self._rereadable()
        if self.for_label is not None:
            self.prefix, self.for_label = prefix_and_label(self.for_label, self.prefix, first_field_names(read()))
        self._rows = GoldRows(read, self.source, self.gold, self.prefix)
        self._refuse_chosen(self._rows, self.for_label)

    @property
    def is_labelled(self) -> bool:
        """Whether the rows hold predictions under the prefix."""
        return self._rows.is_labelled

    @property
    def stored_prefixes(self) -> list[str]:
        """The prefixes of all the predictions that the rows hold."""
        return prediction_prefixes(self._rows.field_names)

    def run(self, model: EvaluatedModel | None) -> Evaluation | RecallEvaluation:
        """Evaluate the model's answers, or without a model those that the rows hold.

        Raises:
            ToolkitError: A gold label cannot be read, or no row is left to evaluate.
        """
        from toolkit.evaluation.evaluator import Evaluator

        text_of = self._find_text(model, self._rows, self.gold) if model else self._stored_text
        reader, selection = self._select(model)
        checked: Iterable[Case] = selection.cases()
        evaluator: Evaluator | RecallEvaluator
        if self.for_label is None:
            evaluator = Evaluator(
                self.source,
                reader.label_space,
                text_of,
                ignored=reader.ignored,
                group_by=self.group_by,
                precision=self.precision or _DEFAULT_PRECISION,
                deleted=selection.deleted,
                present=selection.present,
            )
            checked = evaluator.checking_groups(checked)
        else:
            evaluator = self._recall_evaluator(model, selection, text_of)
        left_out = LeftOut()
        cases = selection.cases(left_out)
        if model:
            # This pass finds every fault in the gold labels and the groups before the model answers a row.
            texts = TemporaryList(case.fields for case in checked)
            predicted: Predicted = zip(cases, self._predict(model, texts), strict=True)
        else:
            predicted = self._with_stored(cases)
        result = evaluator.evaluate(without_errors(predicted, left_out, self.source), left_out)
        self._write_report(result)
        return result

    def earlier_sheets(self) -> EarlierSheets:
        """Return what a further sample for the label needs to know of these rows.

        Raises:
            ToolkitError: A gold label cannot be read, or the rows were not drawn for the label.
        """
        _, selection = self._select(None)
        left_out = LeftOut()
        predicted = without_errors(self._with_stored(selection.cases()), left_out, self.source)
        return self._recall_evaluator(None, selection, self._stored_text).earlier_sheets(predicted, left_out)

    def _select(self, model: EvaluatedModel | None) -> tuple[GoldReader, Selection]:
        names_a_class = bool(self.for_label is not None or self.ignore or has_names(self.class_names))
        label_space = model.label_space if model else self._rows.predictions.label_space(has_classes=names_a_class)
        reader = GoldReader(self._rows, label_space, self.gold, self._files, self.class_names, self.ignore)
        return reader, Selection(self._rows, reader, self._training_tests(model))

    def _with_stored(self, cases: Iterable[Case]) -> Predicted:
        return ((case, stored_prediction(case.fields, self.prefix)) for case in cases)

    def _recall_evaluator(
        self, model: EvaluatedModel | None, selection: Selection, text_of: Callable[[Case], str]
    ) -> "RecallEvaluator":
        from toolkit.evaluation.recall_evaluator import RecallEvaluator

        if model:
            find = model.label_space.find
        else:
            find = partial(self._rows.predictions.scored_label, source=self.source, prefix=self.prefix)
        label = find(self.for_label)
        task = self.prefix if model is None and len(self.stored_prefixes) > 1 else None
        if (case := self._rows.drawn_for) and not _is_drawn_for(drawn := cell(case.fields, LABEL_FIELD), label, task):
            wanted = label if task is None else f"{task}={label}"
            raise error_at(
                case, self.source, f"the row was drawn for {str(drawn)!r}. Draw another sample for {wanted!r}."
            )
        settings = (
            ("--recall", self._recall, DEFAULT_RECALL),
            ("--gold", self.gold, "label"),
            ("--prefix", self.prefix, "pred"),
        )
        options = [word for name, value, default in settings if value != default for word in (name, str(value))]
        return RecallEvaluator(
            self._rows, label, self._recall, text_of, selection.deleted, model is None, options, task
        )

    def _rereadable(self) -> Callable[[], Iterable[Row]]:
        """Return what gives the rows from the start. Those of a pipe or an iterator are kept in a temporary file."""
        can_reread = self._files.is_file if self._files else isinstance(self._given, Sequence)
        if can_reread:
            return self._read
        kept = TemporaryList([row.line, row.fields, row.problem] for row in self._read())
        return lambda: (Row(line, b"", fields, problem) for line, fields, problem in kept)

    def _training_tests(self, model: EvaluatedModel | None) -> list[WasTrainedOn]:
        """A stored mark speaks of the stored predictions' model, so it does not count where another is run."""
        tests: list[WasTrainedOn] = [
            model.training_rows(self.text_field).holds if model else partial(is_marked_trained_on, prefix=self.prefix)
        ]
        if self.trained_on is not None:
            named = TrainingRows.named(
                as_path(self.trained_on), self._rows.first, self.text_field, self.gold, self.prefix
            )
            tests.append(named.holds)
        return tests

    def _predict(self, model: EvaluatedModel, rows: TemporaryList) -> Iterator[Prediction]:
        with Progress(len(rows), 0, shows_progress(self.progress)) as bar:
            for prediction in model.predict(rows, self.text_field):
                bar.advance(1)
                yield prediction

    def _stored_text(self, case: Case) -> str:
        names = text_fields(case.fields, self.text_field, self.gold, self.prefix)
        return excerpt(value_in(case.fields, name) for name in names)


@dataclass(kw_only=True)
class DiagnosisJob(_Job):
    """A diagnosis. Its options are those of `toolkit.diagnose`."""

    gold: str | None = None
    limit: int = 200
    vary: Sequence[str] = FACTORS
    try_templates: Sequence[str] = ()
    try_words: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        if self.limit < 1:
            raise UsageError(f"The limit is {self.limit}; it must be at least 1.")
        self.vary = _as_sequence(self.vary)
        self.try_templates = _as_sequence(self.try_templates)
        for factor in self.vary:
            if factor not in FACTORS:
                raise UsageError(f"--vary names {factor!r}, which is no factor. {suggest(factor, FACTORS)}")
        for given, factor in ((self.try_templates, "template"), (self.try_words, "words")):
            if given and factor not in self.vary:
                raise UsageError(f"--try-{factor} needs {factor!r} among the factors. Add it to --vary.")
        super().__post_init__()
        self._gold_field = self.gold or "label"
        self._needs_gold = bool(self.gold or has_names(self.class_names))
        sample = sorted(self._sample(), key=lambda row: row.line)
        self._rows = GoldRows(lambda: sample, self.source, self._gold_field, "pred", keep_unlabelled=True)
        self._refuse_chosen(self._rows)
        if self._needs_gold and not self._rows.has_gold:
            raise self._rows.no_gold_error()

    def run(self, model: EvaluatedModel) -> Diagnosis:
        """Answer the sample under each rewording of the model's task.

        Raises:
            ToolkitError: The task has no wording to vary, no row can be scored, or named gold labels cannot be read.
        """
        from toolkit.evaluation.diagnosing import Diagnoser
        from toolkit.evaluation.evaluator import Evaluator

        text_of = self._find_text(model, self._rows, self._gold_field)
        rewriter = Rewriter(model.task, model.scorer, self.try_templates, self.try_words)
        left_out = LeftOut()
        training_rows = model.training_rows(self.text_field)
        every = list(self._rows.cases(left_out))
        cases = [case for case in every if not training_rows.holds(case.fields)]
        left_out.trained_on = len(every) - len(cases)
        if not cases:
            raise all_trained_on(self.source, left_out)
        selection = self._read_gold(model, cases)

        diagnoser = Diagnoser(model, Evaluator(self.source, model.label_space, text_of), self.text_field)
        factors = [factor for factor in FACTORS if factor in self.vary]
        result = diagnoser.diagnose(cases, selection, left_out, rewriter, factors, shows_progress(self.progress))
        self._write_report(result)
        return result

    def _sample(self) -> list[Row]:
        if self._files:
            return sample_rows(self._files, self.limit)
        # The rows with the lowest random numbers are a uniform sample.
        chance = random.Random(0)
        return heapq.nsmallest(self.limit, self._read(), key=lambda _: chance.random())

    def _read_gold(self, model: EvaluatedModel, cases: list[Case]) -> Selection | None:
        """Give each case its answer. A field that the user did not name is passed over if it holds something else."""
        try:
            reader = GoldReader(self._rows, model.label_space, self._gold_field, self._files, self.class_names)
            selection = Selection(self._rows, reader)
            answers = list(map(reader.read, cases))
        except ToolkitError as error:
            if self._needs_gold:
                raise
            log.warning("Going on without gold labels. %s", error)
            return None
        for case, answer in zip(cases, answers, strict=True):
            case.answer = answer
        return selection


def _is_drawn_for(drawn: object, label: str, task: str | None) -> bool:
    """Return whether a sheet that records a label, or `TASK=LABEL`, was checked for this label.

    Two tasks may share a label's meaning, but "true" means something else in each.
    """
    drawn_task, _, drawn_label = str(drawn).partition("=")
    is_other_question = task is not None and as_boolean(label) is not None and not is_same_name(drawn_task, task)
    return is_same_name(drawn, label) or (is_same_name(drawn_label, label) and not is_other_question)


def _as_sequence(given: Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
