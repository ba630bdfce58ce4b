"""From a target for agreement to a certified router, all before any output.

1. The model labels a seeded random sample, part of which is held out. In further rounds it labels the rows that the
   student is least sure of, which it would have had to label anyway. With shortlists among 16 labels or more, any rows
   in doubt are taken, and the hardest wait for a better student. All these answers go into the output.
2. The held-out rows show what each threshold would save. That picks the student and the size of the certificate's
   sample, since a larger one costs more and lets a bolder threshold pass.
3. A fresh uniform sample of the whole corpus is run in fp32, and through the whole cascade at each threshold.
   Thresholds are tested strictest first by the exact binomial test, up to the first that fails. 4.5% of risk is split
   among the students tested.
4. Only if every student failed, a second test has the last 0.5%. The sample is enlarged, the taught rows that had a
   shortlist are opened again, and the strictest level is the run without a student.

The target lies from 0.5 to 0.9999. It is about the rows that have a text, counting repeats. For multi-label the whole
set must be equal, and abstaining counts as a label. The test is one-sided and the summary's interval two-sided, so the
interval can begin just below the target. Where no student would save work, the fast tier gets a certificate of its own,
or in a small corpus every row is run in fp32.

A student takes at most 1,000 labels. The linear one has tokens, pairs of tokens and the model's own token vectors under
a linear head. all-MiniLM-L6-v2 is tried too where torch is installed and enough work remains; with a bundle, only if it
is downloaded already. `--student linear` forbids that, and `--student NAME` tries that model whatever it costs.

Until the student is certified, the model's answers are kept in the cache, so an interrupted run gives the output and
certificate of an unbroken one. If an unfinished run goes on with a target, its finished rows are kept without
`pred_by`, and the certificate covers them too; the run stops if that cannot be shown. Once rows are written under a
target, it cannot be changed or removed without `--restart`.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from toolkit.backends.devices import Device
from toolkit.backends.engine import Engine
from toolkit.distillation.active_learning import ActiveLearningPool, why_no_student
from toolkit.distillation.cascade import CertifiedRouter, Router
from toolkit.distillation.certify import CertificationSample, RouterCandidate, RowSource, SampleResults
from toolkit.distillation.costs import EXACT_WORK, Costs
from toolkit.distillation.deferral import DeferralRule
from toolkit.distillation.forecast import (
    DEFAULT_FAST_RATE,
    FAST_ERRORS,
    THRESHOLDS,
    Forecast,
    SampleDesign,
    design_sample,
    fast_rate,
    fast_tier_sample,
    passes,
    sample_for,
)
from toolkit.distillation.models import Student, StudentTask, StudentTrainer, TransformerStudent
from toolkit.errors import ToolkitError
from toolkit.reporting import Advance
from toolkit.scoring.certificate import RISK, Certificate, Share, by_class
from toolkit.scoring.tiers import Cascade
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_POOL_ROWS = 100_000
_POOL_CHARACTERS = 32_000_000
_POOL_LOGITS = 8_000_000
_FEWEST_ROWS = 48  # At least this many rows are held out, and as many trained on.
_MOST_HELD_OUT = 4000
_MOST_FIRST_ROUND = 2000
_MOST_TRAINING_ROWS = 30_000
_MOST_ROUNDS = 7
_DEFERRED_PER_QUERY = 3  # A round queries one in this many deferred rows, since a better student may take the rest.
_SPARE_RISK = 0.005  # kept for a second test, in case every student fails the first
_STUDENT_ERRORS = 60  # the errors allowed in a test of rows that a lost student wrote, which may be near the budget
_CLOSE = 1.15  # A student is tested only if its forecast work is within this factor of the best.
_TRANSFORMER_GAIN = 0.3  # the share of the linear student's remaining work that a transformer is expected to save


def why_exact(rows: float, agreement: float) -> str:
    """Return why so many rows should all run in fp32, or an empty string. Even the fast tier needs a certificate."""
    if fast_tier_sample(1 - agreement) * EXACT_WORK < rows * (EXACT_WORK - 1):
        return ""
    return "too few rows to repay a certificate"


class _TrainedStudent(NamedTuple):
    student: Student
    rule: DeferralRule
    forecast: Forecast
    row_work: float  # what a row costs the student
    held_out_logits: Array

    def candidate(self, known: dict[bytes, bytes], first_threshold: int) -> RouterCandidate:
        return RouterCandidate(Router(known, self.student, self.rule), THRESHOLDS[first_threshold:].tolist())


@dataclass
class Certifier:
    """Trains students, and certifies the one that saves the most work. The module's docstring gives the method.

    Attributes:
        teacher: The teacher's tiers. Its plan may be made stricter.
        student_task: What a student learns.
        population: The corpus.
        sample: The uniform sample that the plan was fitted on, in random order.
        agreement: The share of labels that must equal fp32's.
        advance: Hears of the rows that the teacher answers.
        trainer: Trains a transformer, if one may be tried beside the linear student.
        scratch: An empty folder for a transformer's export.
        clock: Gives the time, which counts only in the estimate of the time saved.
        seed: The seed of the samples.
        device: Where a transformer runs, by default on the teacher's device.
    """

    teacher: Cascade
    student_task: StudentTask
    population: RowSource
    sample: Sequence[Values]
    agreement: float
    advance: Advance
    trainer: StudentTrainer | None = None
    scratch: Path = Path()
    clock: Callable[[], float] = time.perf_counter
    seed: int = 0
    device: Device | None = None

    def __post_init__(self) -> None:
        self._error_budget = 1 - self.agreement
        self._rows = round(self.population.size * self.population.usable)
        self._finished = round(self.population.finished * self.population.usable)
        self._costs = Costs.of(self.teacher, self.student_task.export, self.sample)
        # Rows that an earlier certificate drew are exact in the output, so a later one must draw others.
        self._pool_random, self._test_random = np.random.default_rng([self.seed, self.population.finished]).spawn(2)
        self._certificate = Certificate(self.agreement, None)

    def run(self, fitting_seconds: float = 0.0) -> CertifiedRouter:
        """Train and test the students.

        Args:
            fitting_seconds: The time that the teacher took for the plan's sample.

        Returns:
            A router that keeps the promise. It has no student if none saves work or passes its test.

        Raises:
            ToolkitError: The finished rows fall short of the agreement, or a student that the user named cannot be
                trained.
        """
        budget = self._error_budget
        costs = self._costs
        if fast_rate(budget) < DEFAULT_FAST_RATE:
            self.teacher.plan = structs.replace(self.teacher.plan, threshold=2 * self.teacher.plan.threshold)
        remaining = self._rows - self._finished
        held_out = int(np.clip(remaining // 64, _FEWEST_ROWS, _MOST_HELD_OUT))
        first_round = int(np.clip(remaining // 64, _FEWEST_ROWS, _MOST_FIRST_ROUND))
        least_work = held_out + first_round + costs.linear_fit + costs.exact * sample_for(0, budget, RISK)
        sampled = self.teacher.remembered(map(row_key, self.sample))
        if reason := why_no_student(self.student_task):
            return self._without_student(sampled, reason)
        if remaining * (1 - costs.linear_row) < 1.5 * least_work or not self.sample:
            return self._without_student(sampled, "too few rows to repay teaching one")

        pool = ActiveLearningPool(self.teacher, self.student_task, self._draw_pool(), self.advance)
        started = self.clock()
        pool.query_random(held_out, max(first_round, len(self.sample) - held_out))
        seconds = self.clock() - started
        answered = int(pool.answered.sum())
        if answered - len(sampled) >= _FEWEST_ROWS:
            self._record(row_seconds=seconds / (answered - len(sampled)))
        else:
            self._record(row_seconds=(fitting_seconds + seconds) / answered)
        if min(len(pool.held_out), len(pool.training)) < _FEWEST_ROWS // 2:
            return self._without_student(pool.known(), "too few different rows to teach one")

        linear = self._train_linear(pool)
        transformer = self._train_transformer(pool, self._design(linear))
        students = [linear, transformer] if transformer else [linear]
        self._record(taught=int(pool.answered.sum()))
        best_work = min(self._design(student).work for student in students)
        if best_work >= self._rows * linear.forecast.unanswered + fast_tier_sample(budget) * costs.exact:
            return self._without_student(pool.known(shortlisted=False), "none would save work on this corpus")
        return self._test(pool, [student for student in students if self._design(student).work <= _CLOSE * best_work])

    def _record(self, **fields: object) -> None:
        self._certificate = structs.replace(self._certificate, **fields)

    def _draw_pool(self) -> list[Values]:
        """Draw a uniform sample in random order. The plan's sample goes first, since it is answered already."""
        mean_characters = np.mean([sum(map(len, row)) for row in self.sample])
        most = min(_POOL_ROWS, _POOL_CHARACTERS / mean_characters, _POOL_LOGITS / len(self.student_task.classes))
        size = self.population.size
        positions = np.sort(self._pool_random.choice(size, min(int(most), size), replace=False))
        rows = list(self.population.rows(positions))
        pool = list(self.sample)
        unmatched = set(self.sample)
        for index in self._pool_random.permutation(len(rows)).tolist():
            row = rows[index]
            if row in unmatched:
                unmatched.discard(row)
            elif isinstance(row, tuple):
                pool.append(row)
        return pool

    def _assess(self, pool: ActiveLearningPool, student: Student, row_work: float) -> _TrainedStudent:
        logits = pool.held_out_logits(student)
        rule = pool.fit_rule(student, logits)
        forecast = Forecast.of(pool, rule, logits, self._rows, row_work, fast_rate(self._error_budget))
        return _TrainedStudent(student, rule, forecast, row_work, logits)

    def _design(self, trained: _TrainedStudent, students_tested: int = 1) -> SampleDesign:
        risk = (RISK - _SPARE_RISK) / students_tested
        return design_sample(trained.forecast, self._error_budget, risk, self._rows, self._costs.exact)

    def _train_linear(self, pool: ActiveLearningPool) -> _TrainedStudent:
        """Query rows that the student would defer. They cost the same now as later, and now it can learn from them."""
        for round_number in range(1, _MOST_ROUNDS + 1):
            pool.fit_student()
            trained = self._assess(pool, pool.student, self._costs.linear_row)
            rule = trained.rule.with_threshold(THRESHOLDS[self._design(trained).likely])
            deferred = rule.defers(self.teacher.method.decision, pool.student_logits) & ~pool.answered
            training = len(pool.training)
            count = min(training, int(deferred.sum()) // _DEFERRED_PER_QUERY, _MOST_TRAINING_ROWS - training)
            if round_number == _MOST_ROUNDS or count < max(training / 4, self._costs.linear_fit):
                break
            if pool.has_long_shortlists:
                # The hardest rows need the longest shortlists, so they wait for a better student. A weak student's
                # threshold is meant for all rows, and would have these few scored almost whole.
                rows = pool.least_certain(rule, count, ceiling=1)
                threshold = self._error_budget / 10
            else:
                rows = pool.least_certain(rule, count)
                threshold = min(rule.threshold / 2, self._error_budget)
            pool.query(rows, rule.with_threshold(threshold))
        return trained

    def _train_transformer(self, pool: ActiveLearningPool, linear: SampleDesign) -> _TrainedStudent | None:
        """Train a transformer on the pool's answers, if the user named one or it is expected to repay its cost."""
        trainer = self.trainer
        costs = self._costs
        rows = pool.training
        cost = costs.transformer_fit(len(rows)) + self._rows * costs.transformer_row()
        gain = _TRANSFORMER_GAIN * (linear.work - linear.size * costs.exact)
        if trainer is None or not (trainer.required or cost < gain):
            return None
        log.info("Teaching %s on %s rows.", trainer.model, f"{len(rows):,}")
        try:
            export = trainer.train(self.student_task, pool.values(rows), pool.teacher_logits(rows), self.scratch)
        except ToolkitError as error:
            if trainer.required:
                raise
            log.info("Going on with the linear student alone. %s", error)
            return None
        engine = Engine(export, self.device or self.teacher.backend.device)
        student = TransformerStudent(self.student_task, trainer.model, engine)
        return self._assess(pool, student, costs.transformer_row(export))

    def _test(self, pool: ActiveLearningPool, students: list[_TrainedStudent]) -> CertifiedRouter:
        """Test each student's thresholds in a fixed sequence, which spends that student's share of the risk once."""
        designs = [self._design(student, len(students)) for student in students]
        risk = (RISK - _SPARE_RISK) / len(students)
        known = pool.known()
        candidates = [student.candidate(known, design.first) for student, design in zip(students, designs, strict=True)]
        sample = CertificationSample(self.teacher, self.population, min(designs).size, self._test_random)
        results = sample.compare(candidates, self.advance)
        passed = []
        for index, student in enumerate(students):
            threshold = self._loosest_passing(results.wrong[index], risk)
            if threshold >= 0:
                passed.append((results.work[index][threshold] + student.row_work, index, threshold))
        if not passed:
            return self._test_again(pool, students[designs.index(min(designs))], sample)
        _, index, threshold = min(passed)
        return self._with_student(students[index], candidates[index], results, index, threshold)

    def _test_again(
        self, pool: ActiveLearningPool, student: _TrainedStudent, sample: CertificationSample
    ) -> CertifiedRouter:
        """Test on a larger sample, without the answers that came from shortlists, since no threshold mends those."""
        known = pool.known(shortlisted=False)
        size = self._size_without_student(_SPARE_RISK)
        if size * self._costs.exact > (self._rows - self._finished - len(known)) / 2:
            return self._without_student(known, "none passed its test", sample)
        sample.grow(size)
        candidate = student.candidate(known, 0)
        results = sample.compare([RouterCandidate(Router(known)), candidate], self.advance)
        # The run without a student counts as the strictest threshold.
        threshold = self._loosest_passing(np.vstack(results.wrong), _SPARE_RISK) - 1
        if threshold >= 0:
            return self._with_student(student, candidate, results, 1, threshold)
        return self._without_student(known, "none passed its test", sample, results)

    def _loosest_passing(self, wrong: Array, risk: float) -> int:
        """From [thresholds, rows], return the index of the last threshold before the first that fails, or -1."""
        has_passed = passes(wrong.sum(axis=1), wrong.shape[1], self._error_budget, risk)
        return int(np.cumprod(has_passed).sum()) - 1

    def _with_student(
        self, trained: _TrainedStudent, candidate: RouterCandidate, results: SampleResults, index: int, threshold: int
    ) -> CertifiedRouter:
        """Certify the candidate that has this index in the results, at the threshold with that index."""
        self._record(student=trained.student.name)
        rule = trained.rule.with_threshold(candidate.thresholds[threshold])
        deferred = rule.defers(self.teacher.method.decision, trained.held_out_logits)
        router = replace(
            candidate.at(threshold),
            work=float(results.work[index][threshold] + trained.row_work),
            deferral_rate=(int(deferred.sum()) + 1) / (len(deferred) + 1),
        )
        return self._certified(router, results, results.wrong[index][threshold])

    def _certified(self, router: Router, results: SampleResults, wrong: Array) -> CertifiedRouter:
        classes = by_class(~wrong, results.classes, self.teacher.method.decision.names)
        self._record(measured=Share.of(~wrong), classes=classes)
        router = replace(router, known=router.known | results.known)
        return CertifiedRouter(self.teacher.plan, router, self._certificate)

    def _is_within_budget(self, wrong: Array, sample: CertificationSample, risk: float) -> bool:
        errors = int(wrong.sum())
        if sample.is_whole:
            return errors <= self._error_budget * len(wrong)
        return bool(passes(errors, len(wrong), self._error_budget, risk))

    def _size_without_student(self, risk: float) -> int:
        errors = _STUDENT_ERRORS if self.population.guessed else FAST_ERRORS
        return int(sample_for(errors, self._error_budget, risk))

    def _without_student(
        self,
        known: dict[bytes, bytes],
        reason: str,
        sample: CertificationSample | None = None,
        results: SampleResults | None = None,
    ) -> CertifiedRouter:
        """Certify the fast tier alone, or use fp32 where that test would cost more than it saves.

        Args:
            known: The teacher's answers so far.
            reason: Why no student is used.
            sample: A sample on which students have spent their share of the risk.
            results: The fast tier's results on that sample, if it has been run.
        """
        log.info("Using no student: %s.", reason)
        self._record(reason=reason)
        plan = self.teacher.plan
        failure = f"{plan.precision} did not pass its test"
        risk = _SPARE_RISK if sample else RISK
        size = self._size_without_student(risk)
        test_work = (size - (sample.size if sample else 0)) * self._costs.exact
        saved_work = (self._rows - self._finished - len(known)) * (self._costs.exact - 1)
        repays = results is not None or test_work < saved_work
        must_test = self._finished > self._error_budget * self._rows
        if must_test or (plan.precision != "fp32" and repays):
            sample = sample or CertificationSample(self.teacher, self.population, size, self._test_random)
            sample.grow(size)
            results = results or sample.compare([RouterCandidate(Router(known))], self.advance)
            wrong = results.wrong[0][0]
            if self._is_within_budget(wrong, sample, risk):
                return self._certified(Router(known), results, wrong)
            # With the rest in fp32, only finished rows can be wrong. That is a stricter setting, so it adds no risk.
            wrong = wrong & (np.arange(len(wrong)) < results.finished)
            if must_test and self._is_within_budget(wrong, sample, risk):
                self.teacher.plan = plan.exact(failure)
                return self._certified(Router(), results, wrong)
        if must_test:
            otherwise = "" if self.population.guessed else " Or go on without --agreement."
            raise ToolkitError(
                f"The {self.population.finished:,} finished rows could not be shown to reach an agreement of "
                f"{self.agreement:g}. To start again, add --restart.{otherwise}"
            )
        if plan.precision == "fp32":
            return CertifiedRouter(plan, Router(known), self._certificate)
        if results:
            return CertifiedRouter(plan.exact(failure), Router(results.known), self._certificate)
        exact_plan = plan.exact(f"too few rows to repay testing {plan.precision}")
        return CertifiedRouter(exact_plan, Router(), self._certificate)
