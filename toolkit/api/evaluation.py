"""Sample, evaluate and diagnose. scikit-learn and scipy are imported on first use, so sampling never loads them."""

import heapq
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from toolkit.api.bundles import StrPath
from toolkit.api.evaluation_models import Loaded, scheme_of, seen_by, seen_in, text_by, unseen
from toolkit.api.examples import Rows, opened
from toolkit.api.runner import Runner, RunOptions
from toolkit.corpus.formats import Name
from toolkit.corpus.rows import Row, numbered
from toolkit.corpus.source import Source
from toolkit.corpus.writing import check_output
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.evaluation.cells import cell, stored_prediction
from toolkit.evaluation.diagnosis import Diagnosis
from toolkit.evaluation.results import Evaluation, LeftOut
from toolkit.evaluation.rows import Case, excerpt, no_gold, read_cases, scored, text_fields
from toolkit.evaluation.sampling import Sample, write_sample
from toolkit.evaluation.scheme import Scheme
from toolkit.evaluation.variants import FACTORS, Rewriter
from toolkit.jobs.progress import Progress
from toolkit.jobs.text_field import find_text_field
from toolkit.scoring.decisions import Prediction
from toolkit.task.spec import Task

log = logging.getLogger(__name__)


def sample(
    labelled: StrPath | Source,
    n: int = 200,
    output: StrPath | None = None,
    *,
    seed: int = 0,
    gold: str = "label",
    prefix: str = "pred",
    overwrite: bool = False,
    progress: bool = False,
) -> Sample:
    """Draw rows of a labelled file for a person to check. `evaluate` reads the output back."""
    source = labelled if isinstance(labelled, Source) else Source(labelled)
    path = source.root or source.files[0].path
    target = path.with_name(f"{Name.of(path).stem}.sample.jsonl") if output is None else Path(output)
    return write_sample(source, target, n, seed=seed, gold=gold, prefix=prefix, overwrite=overwrite, progress=progress)


@dataclass(kw_only=True)
class _Job:
    """Making one reads the rows, so that a fault in them does not wait for a model to load."""

    rows: Rows
    text_field: str | None = None
    report: StrPath | None = None
    overwrite: bool = False
    progress: bool = False

    def _open(self, limit: int | None = None) -> Iterable[Row]:
        given = opened(self.rows)
        source = self._file = given if isinstance(given, Source) else None
        self.source, self.left_out = source.name if source else "the input", LeftOut()
        if self.report is not None:
            if str(self.report) == "-":
                raise UsageError("The figures go to standard output, so --report needs a file, such as report.html.")
            check_output(Path(self.report), source, self.overwrite, "--report")
        if isinstance(given, Source):
            return sorted(given.sample(limit), key=lambda row: row.line) if limit else given.rows()
        rows = numbered(() if given is None else given, self.text_field or "text")
        if not limit:
            return rows
        # The rows with the lowest random numbers are a uniform sample.
        chance = random.Random(0)
        return sorted(heapq.nsmallest(limit, rows, key=lambda _: chance.random()), key=lambda row: row.line)

    def _find_text(self, task: Task, cases: Sequence[Case], gold: str) -> None:
        if self._file:
            rows = [Row(case.line, b"", dict(case.fields)) for case in cases[:500]]
            self.text_field = find_text_field(self._file, rows, task.fields, self.text_field, besides=gold)

    def _write_report(self, result: Evaluation | Diagnosis) -> None:
        if self.report is not None:
            from toolkit.evaluation.report import write_report

            write_report(result, Path(self.report))
            log.info("Wrote %s.", self.report)


@dataclass(kw_only=True)
class EvaluationJob(_Job):
    gold: str = "label"
    prefix: str = "pred"
    group_by: str | None = None
    ignore: Sequence[str] = ()
    precision: float = 0.9
    trained_on: StrPath | None = None

    def __post_init__(self) -> None:
        if not 0 < self.precision <= 1:
            raise UsageError(f"The precision is {self.precision:g}. Give a fraction above 0, such as 0.95.")
        self.ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        self.cases = read_cases(self._open(), self.source, self.gold, self.left_out, need_gold=True)

    @property
    def is_labelled(self) -> bool:
        names = f"{self.prefix}_label", f"{self.prefix}_score"
        return any(name in case.fields for case in self.cases for name in names)

    def run(self, runner: Runner | None) -> Evaluation:
        """Judge the model's answers, or without one those that the rows hold."""
        from toolkit.evaluation.judging import Judge

        if runner:
            self._find_text(runner.task, self.cases, self.gold)
        tests = [seen_by(runner, self.text_field)] if runner else []
        if self.trained_on is not None:
            tests.append(seen_in(Path(self.trained_on), self.cases, self.text_field, self.gold, self.prefix))
        cases = unseen(self.cases, tests, self.left_out, self.source)
        settings = self.ignore, self.group_by, self.precision
        if runner:
            judge = Judge(self.source, scheme_of(runner), text_by(runner, self.text_field), *settings)
            judge.check(cases)
            cases, predictions = scored(cases, self._answers(runner, cases), self.left_out, self.source)
        else:
            stored = (stored_prediction(case.fields, self.prefix) for case in cases)
            cases, predictions = scored(cases, stored, self.left_out, self.source)
            judge = Judge(self.source, Scheme.of_file(cases, predictions), self._text, *settings)
        result = judge.evaluate(cases, predictions, self.left_out)
        self._write_report(result)
        return result

    def _answers(self, runner: Runner, cases: list[Case]) -> Iterator[Prediction]:
        with Progress(len(cases), 0, self.progress) as bar:
            for prediction in runner._answer([case.fields for case in cases], text_field=self.text_field):
                bar.advance(1)
                yield prediction

    def _text(self, case: Case) -> str:
        names = text_fields(case.fields, self.text_field, self.gold, self.prefix)
        return excerpt(cell(case.fields, name) for name in names)


@dataclass(kw_only=True)
class DiagnosisJob(_Job):
    gold: str | None = None
    limit: int = 200
    vary: Sequence[str] = FACTORS
    try_templates: Sequence[str] = ()
    try_words: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        if self.limit < 1:
            raise UsageError(f"The limit is {self.limit}; it must be at least 1.")
        self.vary, self.try_templates = (
            [own] if isinstance(own, str) else own for own in (self.vary, self.try_templates)
        )
        for factor in self.vary:
            if factor not in FACTORS:
                raise UsageError(f"--vary names {factor!r}, which is no factor. {suggest(factor, FACTORS)}")
        for given, factor in ((self.try_templates, "template"), (self.try_words, "words")):
            if given and factor not in self.vary:
                raise UsageError(f"--try-{factor} needs {factor!r} among the factors. Add it to --vary.")
        rows = self._open(self.limit)
        self.cases = read_cases(rows, self.source, self.gold or "label", self.left_out, need_gold=False)
        if self.gold and all(case.gold is None for case in self.cases):
            raise no_gold(self.source, self.gold, self.cases[0].fields)

    def run(self, loaded: Loaded) -> Diagnosis:
        from toolkit.evaluation.diagnosing import Diagnoser
        from toolkit.evaluation.judging import Judge

        runner = loaded.runner
        self._find_text(runner.task, self.cases, self.gold or "label")
        rewriter = Rewriter(loaded.task, runner._model.method.scorer, self.try_templates, self.try_words)
        judge = Judge(self.source, scheme_of(runner), text_by(runner, self.text_field))
        cases = unseen(self.cases, [seen_by(runner, self.text_field)], self.left_out, self.source)
        try:
            judge.check([case for case in cases if case.gold is not None])
        except ToolkitError as error:
            if self.gold:
                raise
            log.warning("Going on without gold labels. %s", error)
            cases = [replace(case, gold=None) for case in cases]
        diagnoser = Diagnoser(
            loaded.task, runner._model, lambda task: loaded.reworded(task)._model, judge, self.text_field
        )
        factors = [factor for factor in FACTORS if factor in self.vary]
        result = diagnoser.diagnose(cases, self.left_out, rewriter, factors, self.progress)
        self._write_report(result)
        return result


class _SharedOptions(TypedDict, total=False):
    text_field: str | None
    report: StrPath | None  # an HTML page to write
    overwrite: bool
    progress: bool


class EvaluateOptions(_SharedOptions, total=False):
    gold: str  # the field with the right answers
    prefix: str  # of the fields that hold the predictions
    group_by: str | None
    ignore: Sequence[str]  # classes that the F1 averages leave out
    precision: float  # that a minimum score should reach
    trained_on: StrPath | None  # a trained bundle or a file of examples, whose rows are left out


class DiagnoseOptions(_SharedOptions, RunOptions, total=False):
    gold: str | None  # By default `label`, if the rows have labels there.
    limit: int  # the size of the random sample
    vary: Sequence[str]
    try_templates: Sequence[str]
    try_words: Sequence[Sequence[str]]  # each with one word for each label
    max_length: int  # for filling
    words: Sequence[str] | None


def evaluate(
    rows: Rows, model: Runner | Task | StrPath | None = None, **options: Unpack[EvaluateOptions]
) -> Evaluation:
    """Compare a model's answers with the gold labels in a file or in mappings.

    `model` is a Labeler, a Filler, a task, a task file or a bundle. Without one, the rows must be labelled already.
    """
    job = EvaluationJob(rows=rows, **options)
    if model is None and not job.is_labelled:
        raise UsageError(f"No row of {job.source} has '{job.prefix}_label'. Give a model, or rows that are labelled.")
    return job.run(model if model is None or isinstance(model, Runner) else Loaded.of(model).runner)


def diagnose(rows: Rows, task: Task | StrPath, **options: Unpack[DiagnoseOptions]) -> Diagnosis:
    """Measure how much the wording of a task, a task file or a bundle decides its answers."""
    own: dict[str, Any] = dict(options)
    running = {key: own.pop(key) for key in (*RunOptions.__annotations__, "max_length", "words") if key in own}
    return DiagnosisJob(rows=rows, **own).run(Loaded.of(task, **running))
