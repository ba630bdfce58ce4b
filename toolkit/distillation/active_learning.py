"""Train a linear student in rounds: on random rows first, and then on those that it is least sure of."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from toolkit.backends.engine import token_vectors
from toolkit.distillation.cascade import score_shortlists
from toolkit.distillation.deferral import DeferralRule, PairedLogits, can_shortlist, fit_deferral_rule
from toolkit.distillation.models import LinearStudent, Student, StudentTask
from toolkit.distillation.regression import Batch, Features, temperature_scaled
from toolkit.distillation.targets import as_teacher_logits, soft_targets
from toolkit.reporting import Advance
from toolkit.scoring.decisions import ABSENT
from toolkit.scoring.tiers import Cascade, Outcome
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array, Ragged

PASSES_AT_ONCE = 40_000  # the most prompts that are held in memory together
MOST_LABELS = 1000
_TEMPERATURE = 1.5
LABEL_WORDS_WEIGHT = 4  # A label's words count for this many rows.
_MANY_LABELS = 16
_SHORTLISTED_ROWS = 300  # of each round, for fitting the deferral rule


def why_no_student(student_task: StudentTask) -> str:
    """Return why no student can learn the task, or an empty string if one can."""
    if len(student_task.classes) > MOST_LABELS:
        return f"a student takes at most {MOST_LABELS:,} labels"
    return ""


class ActiveLearningPool:
    """Distinct rows, the teacher's answers for some of them, and a linear student trained on those answers.

    Methods take and return rows as their indices in the pool.

    Args:
        teacher: The teacher's tiers.
        student_task: What the student learns.
        sample: A uniform sample of the corpus, in random order.
        advance: Hears of the rows that the teacher answers.

    Attributes:
        rows: The sample's distinct rows.
        copies: How often the sample holds each of them.
        answered: Marks the rows that the teacher has answered.
        records: The teacher's records for those rows.
        miss_probabilities: For each row, the chance that its shortlist missed the answer.
        random: The rows of the first round, which were drawn uniformly.
        held_out: The first of those, on which students are judged and never trained.
        has_long_shortlists: Whether there are so many labels that the length of shortlists decides the cost.
        student: The latest student.
        student_logits: Its logits for the whole pool: [rows, labels].
    """

    student: LinearStudent
    student_logits: Array

    def __init__(self, teacher: Cascade, student_task: StudentTask, sample: Sequence[Values], advance: Advance) -> None:
        self.teacher = teacher
        self.student_task = student_task
        self._advance = advance
        self._label_count = len(teacher.method.scorer.names)
        self.has_long_shortlists = can_shortlist(teacher.method) and self._label_count >= _MANY_LABELS

        copies = Counter(sample)
        self.rows = list(copies)
        self.copies = np.array(list(copies.values()))
        self.answered = np.zeros(len(self.rows), bool)
        self.records = np.zeros(len(self.rows), teacher.record)
        self.miss_probabilities = np.zeros(len(self.rows))
        self.random = np.zeros(0, int)
        self.held_out = np.zeros(0, int)
        self._shortlisted: PairedLogits | None = None

        self._ngrams = student_task.ngrams(self.rows)
        label_ngrams = student_task.label_ngrams(0 if student_task.problem == "regression" else self._label_count)
        self._with_labels = Ragged.concatenate([self._ngrams, label_ngrams])
        vocabulary_size = student_task.linear_config.vocabulary_size
        self._features = Features([self._with_labels], vocabulary_size, token_vectors(student_task.export))

    def _without_errors(self, rows: Array) -> Array:
        return rows[self.records["outcome"][rows] <= Outcome.EXACT]

    def values(self, rows: Array) -> list[Values]:
        """Return the rows' texts."""
        return [self.rows[row] for row in rows.tolist()]

    def teacher_logits(self, rows: Array) -> Array:
        """Return the teacher's logits for answered rows: [rows, labels]."""
        return self.records["logits"][rows]

    @property
    def training(self) -> Array:
        """The rows that have an answer and are not held out."""
        return self._without_errors(np.setdiff1d(np.flatnonzero(self.answered), self.held_out))

    def query_random(self, held_out: int, training: int) -> None:
        """Have the teacher score every label of the first rows: so many to hold out, and so many to train on."""
        rows = np.arange(min(held_out + training, len(self.rows)))
        self.query(rows)
        self.random = self._without_errors(rows)
        self.held_out = self.random[: len(self.random) * held_out // (held_out + training)]

    def query(self, rows: Array, rule: DeferralRule | None = None) -> None:
        """Have the teacher answer the rows. With a rule, it scores only each row's shortlist."""
        passes = int(len(rows) * self.teacher.method.scorer.cost)
        for chunk in np.array_split(rows, max(math.ceil(passes / PASSES_AT_ONCE), 1)):
            texts = self.values(chunk)
            if rule is None or rule.coefficients is None:
                self.records[chunk] = self.teacher.score(texts, 0, self._advance)
            else:
                logit_cache = self.teacher.logit_cache({row_key(values): values for values in texts})
                self.records[chunk], self.miss_probabilities[chunk] = score_shortlists(
                    self.teacher, logit_cache, rule, self.student_logits[chunk], logit_cache.everything
                )
                self._advance(len(chunk))
        self.answered[rows] = True
        if rule and self.has_long_shortlists:
            # The held-out rows alone are too few to tell how far down a list the answer lies.
            kept = self._without_errors(rows[:_SHORTLISTED_ROWS])
            self._shortlisted = PairedLogits(self.student_logits[kept], self.teacher_logits(kept))

    def least_certain(self, rule: DeferralRule, count: int, ceiling: float = np.inf) -> Array:
        """Return the unanswered rows with the highest deferral scores. Scores above `ceiling` count as equal."""
        scores = np.minimum(rule.deferral_scores(self.teacher.method.decision, self.student_logits), ceiling)
        order = np.argsort(-scores, kind="stable")
        return np.sort(order[~self.answered[order]][:count])

    def fit_student(self) -> None:
        """Fit a new student to the training rows and the labels' words."""
        task = self.student_task.task
        problem = self.student_task.problem
        training = self.training
        label_rows = np.arange(len(self.rows), len(self._with_labels.lengths))
        label_logits = np.where(np.eye(self._label_count, dtype=bool)[: len(label_rows)], -ABSENT, ABSENT)
        targets = soft_targets(task, np.vstack([self.teacher_logits(training), label_logits]), _TEMPERATURE)
        weights = np.concatenate([np.ones(len(training)), np.full(len(label_rows), LABEL_WORDS_WEIGHT)])
        ngrams = self._with_labels.take(np.concatenate([training, label_rows]))
        batch = Batch(ngrams, targets.astype(np.float32), weights.astype(np.float32))
        table = self._features.fit(lambda: [batch], problem)

        held_out_targets = soft_targets(task, self.teacher_logits(self.held_out), 1)
        table = temperature_scaled(table, self._ngrams.take(self.held_out), held_out_targets, problem)
        self.student = LinearStudent(self.student_task, table)
        self.student_logits = as_teacher_logits(task, table.logits(self._ngrams))

    def held_out_logits(self, student: Student) -> Array:
        """Return a student's logits for the held-out rows: [rows, labels]."""
        if student is self.student:
            return self.student_logits[self.held_out]
        return np.nan_to_num(student.logits(self.values(self.held_out)))

    def fit_rule(self, student: Student, held_out_logits: Array) -> DeferralRule:
        """Fit a deferral rule for a student that gives these logits for the held-out rows."""
        method = self.teacher.method

        def class_counts(rows: Array) -> Array:
            return method.decision.classes(self.teacher_logits(rows)).sum(axis=0)

        held_out = PairedLogits(held_out_logits, self.teacher_logits(self.held_out))
        shortlisted = self._shortlisted if student is self.student else None
        shares = (class_counts(self.random) + 0.5) / (len(self.random) + 1)
        return fit_deferral_rule(method, held_out, shortlisted, shares, class_counts(self.training))

    def known(self, shortlisted: bool = True) -> dict[bytes, bytes]:
        """Return the teacher's records by their rows' keys, with or without those that come from a shortlist."""
        is_complete = (self.records["logits"] != ABSENT).all(axis=1)
        rows = np.flatnonzero(self.answered & (is_complete | shortlisted))
        return self.teacher.by_key(list(map(row_key, self.values(rows))), self.records[rows])
