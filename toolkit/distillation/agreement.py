"""From a target for agreement to a certified shortcut, all before any output."""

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
from toolkit.distillation.active_learning import ActiveLearningPool, check_labels
from toolkit.distillation.cascade import CertifiedRouter, Router
from toolkit.distillation.certify import CertificationSample, RouterCandidate, RowSource, SampleResults
from toolkit.distillation.costs import EXACT_WORK, Costs
from toolkit.distillation.deferral import DeferralRule
from toolkit.distillation.forecast import (
    DEFAULT_FAST_RATE,
    FAST_ERRORS,
    LEVELS,
    Forecast,
    SampleDesign,
    design,
    fast_rate,
    passes,
    plain_sample,
    sample_for,
)
from toolkit.distillation.models import Student, StudentTask, StudentTrainer, TransformerStudent
from toolkit.errors import ToolkitError
from toolkit.scoring.certificate import RISK, Certificate, Share, by_class
from toolkit.scoring.tiers import Cascade
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_POOL_ROWS, _POOL_CHARACTERS, _POOL_LOGITS = 100_000, 32_000_000, 8_000_000
_FEWEST_ROWS = 48  # held out, and as many taught
_MOST_TAUGHT, _MOST_ROUNDS = 30_000, 7
_PATIENCE = 3  # Of so many rows that a student would pass on, one is taught: a better student may take the rest.
_SPARE_RISK = 0.005  # kept for a second test, in case every student fails the first
_STUDENT_ERRORS = 60  # allowed in testing rows that a lost student wrote, which may be near the allowance
_CLOSE = 1.15  # A student is tested only if its forecast is within this of the best.
_HOPED_GAIN = 0.3  # from a transformer, as a share of the work that a student can save


def why_exact(rows: float, agreement: float) -> str:
    """Even the fast tier needs a certificate, which so few rows may not repay."""
    repays = plain_sample(1 - agreement) * EXACT_WORK < rows * (EXACT_WORK - 1)
    return "" if repays else "too few rows to repay a certificate"


class _Entry(NamedTuple):
    student: Student
    rule: DeferralRule
    forecast: Forecast
    row_work: float
    guesses: Array  # for the held-out rows

    def candidate(self, known: dict[bytes, bytes], first: int) -> RouterCandidate:
        return RouterCandidate(Router(known, self.student, self.rule), LEVELS[first:].tolist())


@dataclass
class Certifier:
    model: Cascade
    student_task: StudentTask
    population: RowSource
    sample: Sequence[Values]  # uniform, in random order; the plan was fitted on it
    agreement: float
    advance: Callable[[float], object]
    trainer: StudentTrainer | None = None
    scratch: Path = Path()  # for a transformer's export
    clock: Callable[[], float] = time.perf_counter  # for the estimate of the time saved, and for no choice
    seed: int = 0
    device: Device | None = None  # for a transformer; by default the model's

    def __post_init__(self) -> None:
        self._allowance, share = 1 - self.agreement, self.population.usable
        self._rows, self._finished = (round(own * share) for own in (self.population.size, self.population.finished))
        self._costs = Costs.of(self.model, self.student_task.export, self.sample)
        # Rows that an earlier certificate drew are exact in the output, so a later one must draw others.
        self._for_teaching, self._for_testing = np.random.default_rng([self.seed, self.population.finished]).spawn(2)
        self._certificate = Certificate(self.agreement, None)

    def run(self, fitting_seconds: float = 0.0) -> CertifiedRouter:
        """`fitting_seconds` went into the plan's sample. They count only in the estimate of the time saved."""
        if fast_rate(self._allowance) < DEFAULT_FAST_RATE:
            self.model.plan = structs.replace(self.model.plan, threshold=2 * self.model.plan.threshold)
        left = self._rows - self._finished
        held, first = (int(np.clip(left // 64, _FEWEST_ROWS, most)) for most in (4000, 2000))
        least = held + first + self._costs.linear_fit + self._costs.exact * sample_for(0, self._allowance, RISK)
        sampled = self.model.remembered(map(row_key, self.sample))
        too_few = left * (1 - self._costs.linear_row) < 1.5 * least or not self.sample
        if reason := check_labels(self.student_task) or "too few rows to repay teaching one" * bool(too_few):
            return self._plain(sampled, reason)
        lessons = ActiveLearningPool(self.model, self.student_task, self._pool(), self.advance)
        started = self.clock()
        lessons.begin(held, max(first, len(self.sample) - held))
        seconds, answered = self.clock() - started, int(lessons.answered.sum())
        fresh = answered - len(sampled)
        self._note(row_seconds=seconds / fresh if fresh >= _FEWEST_ROWS else (fitting_seconds + seconds) / answered)
        if min(len(lessons.held), len(lessons.taught)) < _FEWEST_ROWS // 2:
            return self._plain(lessons.known(), "too few different rows to teach one")
        entries = [self._teach(lessons)]
        entries += self._transformer(lessons, self._design(entries[0]))
        self._note(taught=int(lessons.answered.sum()))
        best = min(self._design(entry).work for entry in entries)
        if best >= self._rows * entries[0].forecast.unanswered + plain_sample(self._allowance) * self._costs.exact:
            return self._plain(lessons.known(shortlisted=False), "none would save work on this corpus")
        return self._test(lessons, [entry for entry in entries if self._design(entry).work <= _CLOSE * best])

    def _note(self, **model_config: object) -> None:
        self._certificate = structs.replace(self._certificate, **model_config)

    def _pool(self) -> list[Values]:
        """The plan's sample goes first, since it is answered already."""
        characters, everything = np.mean([sum(map(len, row)) for row in self.sample]), self.population.size
        most = min(_POOL_ROWS, _POOL_CHARACTERS / characters, _POOL_LOGITS / len(self.student_task.classes))
        places = np.sort(self._for_teaching.choice(everything, min(int(most), everything), replace=False))
        rows, sampled, pool = list(self.population.rows(places)), set(self.sample), list(self.sample)
        for row in map(rows.__getitem__, self._for_teaching.permutation(len(rows)).tolist()):
            if row in sampled:
                sampled.discard(row)
            elif isinstance(row, tuple):
                pool.append(row)
        return pool

    def _entry(self, lessons: ActiveLearningPool, student: Student, guesses: Array, row_work: float) -> _Entry:
        rule = lessons.rule(student, guesses)
        forecast = Forecast.of(lessons, rule, guesses, self._rows, row_work, fast_rate(self._allowance))
        return _Entry(student, rule, forecast, row_work, guesses)

    def _design(self, entry: _Entry, among: int = 1) -> SampleDesign:
        return design(entry.forecast, self._allowance, (RISK - _SPARE_RISK) / among, self._rows, self._costs.exact)

    def _teach(self, lessons: ActiveLearningPool) -> _Entry:
        """Rows that the student would pass on cost the same now as later, and now it can learn from them."""
        for number in range(1, _MOST_ROUNDS + 1):
            lessons.learn()
            entry = self._entry(lessons, lessons.student, lessons.guesses[lessons.held], self._costs.linear_row)
            rule, taught = entry.rule.at(LEVELS[self._design(entry).likely]), len(lessons.taught)
            deferred = rule.defers(self.model.method.decision, lessons.guesses) & ~lessons.answered
            count = min(taught, int(deferred.sum()) // _PATIENCE, _MOST_TAUGHT - taught)
            if number == _MOST_ROUNDS or count < max(taught / 4, self._costs.linear_fit):
                break
            if lessons.long_lists:
                # The hardest rows need the longest lists, so they wait for a better student. And a weak one's forecast,
                # which is for all rows, would have these few scored almost whole.
                lessons.ask(lessons.hardest(rule, count, ceiling=1), rule.at(self._allowance / 10))
            else:
                lessons.ask(lessons.hardest(rule, count), rule.at(min(rule.level / 2, self._allowance)))
        return entry

    def _transformer(self, lessons: ActiveLearningPool, linear: SampleDesign) -> list[_Entry]:
        trainer, taught, costs = self.trainer, lessons.taught, self._costs
        cost = costs.transformer_fit(len(taught)) + self._rows * costs.transformer_row()
        if trainer is None or not (trainer.insists or cost < _HOPED_GAIN * (linear.work - linear.size * costs.exact)):
            return []
        log.info("Teaching %s on %s rows.", trainer.model, f"{len(taught):,}")
        try:
            export = trainer.teach(self.student_task, lessons.values(taught), lessons.logits(taught), self.scratch)
        except ToolkitError as error:
            if trainer.insists:
                raise
            log.info("Going on with the linear student alone. %s", error)
            return []
        student = TransformerStudent(
            self.student_task, trainer.model, Engine(export, self.device or self.model.backend.device)
        )
        guesses = np.nan_to_num(student.logits(lessons.values(lessons.held)))
        return [self._entry(lessons, student, guesses, costs.transformer_row(export))]

    def _test(self, lessons: ActiveLearningPool, entries: list[_Entry]) -> CertifiedRouter:
        """Each student's levels are tested strictest first, up to the first that fails, which spends its risk once."""
        trials, risk = [self._design(entry, len(entries)) for entry in entries], (RISK - _SPARE_RISK) / len(entries)
        known = lessons.known()
        candidates = [entry.candidate(known, trial.first) for entry, trial in zip(entries, trials, strict=True)]
        sample = CertificationSample(self.model, self.population, min(trials).size, self._for_testing)
        found = sample.compare(candidates, self.advance)
        passed = [
            (found.work[at][level] + entry.row_work, at, level)
            for at, entry in enumerate(entries)
            if (level := self._boldest(found.wrong[at], risk)) >= 0
        ]
        if passed:
            _, at, level = min(passed)
            return self._with_student(entries[at], candidates[at], found, at, level)
        # No level mends the answers that teaching took from too short a list, so the second test does without them.
        known, size = lessons.known(shortlisted=False), self._plain_size(_SPARE_RISK)
        if size * self._costs.exact > (self._rows - self._finished - len(known)) / 2:
            return self._plain(known, "none passed its test", sample)
        sample.grow(size)
        entry = entries[trials.index(min(trials))]
        found = sample.compare([RouterCandidate(Router(known)), candidate := entry.candidate(known, 0)], self.advance)
        # The run without a student counts as the strictest level.
        if (level := self._boldest(np.vstack(found.wrong), _SPARE_RISK) - 1) >= 0:
            return self._with_student(entry, candidate, found, 1, level)
        return self._plain(known, "none passed its test", sample, found)

    def _boldest(self, wrong: Array, risk: float) -> int:
        """The last of the levels that pass before one fails, or -1."""
        return int(np.cumprod(passes(wrong.sum(axis=1), wrong.shape[1], self._allowance, risk)).sum()) - 1

    def _with_student(
        self, entry: _Entry, candidate: RouterCandidate, found: SampleResults, at: int, level: int
    ) -> CertifiedRouter:
        self._note(student=entry.student.name)
        deferred = entry.rule.at(candidate.levels[level]).defers(self.model.method.decision, entry.guesses)
        work, deferral_rate = (
            float(found.work[at][level] + entry.row_work),
            (int(deferred.sum()) + 1) / (len(deferred) + 1),
        )
        return self._certified(
            replace(candidate.at(level), work=work, deferral_rate=deferral_rate), found, found.wrong[at][level]
        )

    def _certified(self, router: Router, found: SampleResults, wrong: Array) -> CertifiedRouter:
        self._note(measured=Share.of(~wrong), classes=by_class(~wrong, found.classes, self.model.method.decision.names))
        return CertifiedRouter(self.model.plan, replace(router, known=router.known | found.known), self._certificate)

    def _holds(self, wrong: Array, sample: CertificationSample, risk: float) -> bool:
        errors, rows = int(wrong.sum()), len(wrong)
        return (
            errors <= self._allowance * rows if sample.is_whole else bool(passes(errors, rows, self._allowance, risk))
        )

    def _plain_size(self, risk: float) -> int:
        return int(sample_for(_STUDENT_ERRORS if self.population.guessed else FAST_ERRORS, self._allowance, risk))

    def _plain(
        self,
        known: dict[bytes, bytes],
        reason: str,
        sample: CertificationSample | None = None,
        found: SampleResults | None = None,
    ) -> CertifiedRouter:
        """No student. The fast tier needs a certificate too, and where that costs more than it saves, fp32 is used.

        `sample` is one on which students have spent their part of the risk, and `found` its test, if that is done.
        """
        log.info("Using no student: %s.", reason)
        self._note(reason=reason)
        plan, exact, risk = self.model.plan, self._costs.exact, _SPARE_RISK if sample else RISK
        size, left = self._plain_size(risk), self._rows - self._finished - len(known)
        repays = found or (size - (sample.size if sample else 0)) * exact < left * (exact - 1)
        must_test = self._finished > self._allowance * self._rows
        if must_test or (plan.precision != "fp32" and repays):
            sample = sample or CertificationSample(self.model, self.population, size, self._for_testing)
            sample.grow(size)
            found = found or sample.compare([RouterCandidate(Router(known))], self.advance)
            wrong = found.wrong[0][0]
            if self._holds(wrong, sample, risk):
                return self._certified(Router(known), found, wrong)
            # With the rest in fp32, only finished rows can be wrong. That is the stricter level, so it adds no risk.
            if must_test and self._holds(wrong := wrong & (np.arange(len(wrong)) < found.finished), sample, risk):
                self.model.plan = plan.exact(f"{plan.precision} did not pass its test")
                return self._certified(Router(), found, wrong)
        if must_test:
            otherwise = "" if self.population.guessed else " Or go on without --agreement."
            raise ToolkitError(
                f"The {self.population.finished:,} finished rows could not be shown to reach an agreement of "
                f"{self.agreement:g}. To start again, add --restart.{otherwise}"
            )
        if plan.precision == "fp32":
            return CertifiedRouter(plan, Router(known), self._certificate)
        why = f"{plan.precision} did not pass its test" if found else f"too few rows to repay testing {plan.precision}"
        return CertifiedRouter(plan.exact(why), Router(found.known if found else {}), self._certificate)
