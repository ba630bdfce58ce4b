"""Teach a linear student in rounds: random rows first, and then those that it is least sure of."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from toolkit.backends.engine import token_vectors
from toolkit.distillation.cascade import deferral_rate
from toolkit.distillation.deferral import Compared, DeferralRule, can_shortlist, fit_deferral_rule
from toolkit.distillation.models import LinearStudent, Student, StudentTask
from toolkit.distillation.regression import Features, sharpened
from toolkit.distillation.targets import as_teachers, soft_targets
from toolkit.scoring.decisions import ABSENT
from toolkit.scoring.tiers import Cascade, Outcome
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array, Ragged

_MOST_LABELS = 1000
_TEMPERATURE = 1.5
_NAME_WEIGHT = 4  # A label's own words count for so many rows.
_MANY_LABELS = 16
_LISTED_ROWS = 300
PASSES_AT_ONCE = 40_000


def check_labels(student_task: StudentTask) -> str:
    """Why no student can take these labels, if none can."""
    return f"a student takes at most {_MOST_LABELS:,} labels" * (len(student_task.classes) > _MOST_LABELS)


def _in_chunks(rows: Array, teacher: Cascade) -> list[Array]:
    """Few enough rows for all their prompts to be held at once."""
    return np.array_split(rows, -(-int(len(rows) * teacher.method.scorer.cost) // PASSES_AT_ONCE) or 1)


class ActiveLearningPool:
    """A pool of rows, and the teacher's answers for some. The first are held out, to judge students by."""

    student: LinearStudent
    guesses: Array  # the student's logits for the whole pool

    def __init__(
        self, teacher: Cascade, student_task: StudentTask, pool: Sequence[Values], advance: Callable[[float], object]
    ) -> None:
        """`pool` is a uniform sample of the corpus, in random order."""
        self.teacher, self.student_task, self._advance = teacher, student_task, advance
        copies = Counter(pool)
        self.rows, self.copies = list(copies), np.array(list(copies.values()))
        self.records, self.answered = np.zeros(len(self.rows), teacher.record), np.zeros(len(self.rows), bool)
        self.doubt = np.zeros(len(self.rows))  # that a row's shortlist missed its answer
        self.held = self.random = np.zeros(0, int)
        self._ngrams, self._labels = student_task.ngrams(self.rows), len(teacher.method.scorer.names)
        self.long_lists = can_shortlist(teacher.method) and self._labels >= _MANY_LABELS
        self._listed: Compared | None = None
        names = student_task.label_ngrams(self._labels * (student_task.problem != "regression"))
        vocabulary, vectors = student_task.linear_config.vocabulary_size, token_vectors(student_task.export)
        self._features = Features(Ragged.concatenate([self._ngrams, names]), vocabulary, vectors)

    def _sound(self, rows: Array) -> Array:
        return rows[self.records["outcome"][rows] <= Outcome.EXACT]

    def values(self, rows: Array) -> list[Values]:
        return [self.rows[at] for at in rows.tolist()]

    def logits(self, rows: Array) -> Array:
        return self.records["logits"][rows]

    @property
    def taught(self) -> Array:
        return self._sound(np.setdiff1d(np.flatnonzero(self.answered), self.held))

    def begin(self, held: int, taught: int) -> None:
        """Have the model answer the pool's first rows, with all their labels."""
        count = min(held + taught, len(self.rows))
        self.ask(np.arange(count))
        self.random = self._sound(np.arange(count))
        self.held = self.random[: len(self.random) * held // (held + taught)]

    def ask(self, rows: Array, rule: DeferralRule | None = None) -> None:
        """With a gate, the model scores only each row's shortlist."""
        for chunk in _in_chunks(rows, self.teacher):
            own = self.values(chunk)
            if rule is None or rule.upsets is None:
                self.records[chunk] = self.teacher.score(own, 0, self._advance)
            else:
                logit_cache = self.teacher.logit_cache({row_key(values): values for values in own})
                self.records[chunk], self.doubt[chunk] = deferral_rate(
                    self.teacher, logit_cache, rule, self.guesses[chunk], logit_cache.everything
                )
                self._advance(len(chunk))
        self.answered[rows] = True
        if rule and self.long_lists:  # The held-out rows alone are too few to tell how far down a list the answer lies.
            own_rows = self._sound(rows[:_LISTED_ROWS])
            self._listed = Compared(self.guesses[own_rows], self.logits(own_rows))

    def hardest(self, rule: DeferralRule, count: int, ceiling: float = np.inf) -> Array:
        """Unanswered rows with the most doubt. Those whose alarm reaches `ceiling` come in random order."""
        alarm = np.minimum(rule.alarm(self.teacher.method.decision, self.guesses), ceiling)
        order = np.argsort(-alarm, kind="stable")
        return np.sort(order[~self.answered[order]][:count])

    def learn(self) -> None:
        """Fit the student to all that is answered and not held out."""
        task, problem, taught = self.student_task.task, self.student_task.problem, self.taught
        names = np.arange(len(self.rows), len(self._features.ngrams.lengths))
        certain = np.where(np.eye(self._labels, dtype=bool)[: len(names)], -ABSENT, ABSENT)
        targets = soft_targets(task, np.vstack([self.logits(taught), certain]), _TEMPERATURE)
        weights = np.concatenate([np.ones(len(taught)), np.full(len(names), _NAME_WEIGHT)])
        table = self._features.fit(np.concatenate([taught, names]), targets, weights, problem)
        table = sharpened(table, self._ngrams.take(self.held), soft_targets(task, self.logits(self.held), 1), problem)
        self.student, self.guesses = (
            LinearStudent(self.student_task, table),
            as_teachers(task, table.logits(self._ngrams)),
        )

    def rule(self, student: Student, guesses: Array) -> DeferralRule:
        """For a student that gives these logits for the held-out rows."""
        method = self.teacher.method
        random, taught = (method.decision.classes(self.logits(rows)).sum(axis=0) for rows in (self.random, self.taught))
        held, listed = Compared(guesses, self.logits(self.held)), self._listed if student is self.student else None
        return fit_deferral_rule(method, held, listed, (random + 0.5) / (len(self.random) + 1), taught)

    def known(self, shortlisted: bool = True) -> dict[bytes, bytes]:
        """The answers, for a cascade to give again."""
        rows = np.flatnonzero(self.answered & (shortlisted | (self.records["logits"] != ABSENT).all(axis=1)))
        return self.teacher.by_key(list(map(row_key, self.values(rows))), self.records[rows])
