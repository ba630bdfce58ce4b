"""Answer rows under a plan: a run's frozen choices, which only its audit changes.

The answer is the fp32 model's. A cheaper tier gives it where its margins are wide, and passes on the close calls.
Under one plan, a row's answer depends on the row alone.

A margin is the distance in logits to a different answer: the runner-up, the minimum score, "none", a multi-label cut,
or another order of filling masks. Only the labels in contention are rerun, where labels have passes of their own.
Scores that are not finite are rerun too, and if they still are not, the row gets an error.

At least 99.5% of answers are expected to equal fp32's: for multi-label the whole set, and for filling the top answer.
For regression, the mean error stays within 1% of the range. To audit that, 1% of rows, picked by a hash of their text,
are also run in fp32. Each time that 2,000 of those have kept the promise, the share falls to a quarter, down to one row
in 1,600. A run that is clearly falling short goes on with three times the threshold and audits 1% again, and the third
time it goes on in fp32. Behind a student only the hard rows are compared, with an allowance to match.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec import structs

from toolkit.backends.base import Backend
from toolkit.backends.export import Precision
from toolkit.scoring.decisions import ABSENT, Decision
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.method import Method
from toolkit.scoring.scorer import ORDER_JUMP, Logits, Windowed
from toolkit.storage import digest
from toolkit.task.template import Values, row_key
from toolkit.tokens import Array

_TIGHTENINGS = 2
_FALSE_ALARM = 1e-3
_FIRST_AUDIT_SHARE = 0.01
_AUDIT_SHARE_STEP = 4  # The share is divided by this after each test that the plan passes, down to the least.
_LEAST_AUDIT_SHARE = _FIRST_AUDIT_SHARE / _AUDIT_SHARE_STEP**2
_ROWS_TO_PASS = 2000
_REMEMBERED_TEXTS = 2000

_MEMO_BYTES = 4_000_000


class Plan(msgspec.Struct, frozen=True):
    """What was fitted to a corpus before any row was labelled. `Labeler.fit` gives one.

    It holds the calibration, the fast tier (`precision`), the margin below which a row is run again in fp32
    (`threshold`), and what the adaptive method learned (`head`). With examples, `head.checked.validation.accuracy` is
    the accuracy in cross-validation.
    """

    offsets: list[float]  # added to the labels' logits: calibration and prior (for each template of `template_by`)
    precision: Precision = "fp32"  # of the first tier
    threshold: float = 0.0  # A row with a margin below this is run again in fp32.
    reason: str = ""  # why there is no fast tier
    tightened: int = 0  # how often the audit has failed
    made_for: str = ""  # a digest of the model, task and minimum score
    audit_share: float = _FIRST_AUDIT_SHARE  # of the texts, which are run in fp32 too
    head: AdaptiveHead | None = None  # what the adaptive method learned from the corpus
    models: tuple[str, ...] = ()  # the names of the NLI model and of any encoder, where the task left them open

    @property
    def key(self) -> str:
        """A digest of the plan, which is quick to work out however large its head is."""
        return digest([structs.replace(self, head=None), self.head and self.head.digest])

    def exact(self, reason: str) -> "Plan":
        """Return the plan with fp32 as its only tier."""
        return structs.replace(self, precision="fp32", threshold=0.0, reason=reason)

    def stricter(self) -> "Plan":
        """Return the plan that follows a failed audit: with a higher threshold, and at last in fp32."""
        plan = structs.replace(
            self, threshold=3 * self.threshold, tightened=self.tightened + 1, audit_share=_FIRST_AUDIT_SHARE
        )
        hopeless = self.tightened >= _TIGHTENINGS or not self.threshold
        return plan.exact(f"{self.precision} fell short in the audit") if hopeless else plan


class Audit(msgspec.Struct, frozen=True):
    """How the texts that were run both by the plan and in fp32 compare."""

    rows: int = 0
    difference: float = 0.0  # summed over those rows

    def add(self, difference: float) -> "Audit":
        """Return the audit with one more row."""
        return Audit(self.rows + 1, self.difference + difference)

    def falls_short(self, error_budget: float) -> bool:
        """Whether a mean this far above the allowance is no longer bad luck, by the Chernoff bound."""
        mean = min(self.difference / max(self.rows, 1), 1 - 1e-9)
        if mean <= error_budget:
            return False
        divergence = mean * math.log(mean / error_budget) + (1 - mean) * math.log((1 - mean) / (1 - error_budget))
        return self.rows * divergence > -math.log(_FALSE_ALARM)


class AuditedRow(NamedTuple):
    """A row that was run both by the plan and in fp32."""

    position: int  # among the rows that were predicted together
    key: str  # a hash of its texts
    difference: float


class AuditState(msgspec.Struct, frozen=True):
    """The plan in force, and the evidence about it. It depends on the rows' order, and not on how they are grouped."""

    plan: Plan
    test: Audit = Audit()  # since the plan last passed or failed
    total: Audit = Audit()
    seen: tuple[str, ...] = ()  # the keys of the latest audited texts, whose repeats are no new evidence

    def review(self, audited: Iterable[AuditedRow], error_budget: float) -> tuple["AuditState", int | None]:
        """Take audited rows into account in order, up to the first one that changes the plan.

        A plan that fails becomes stricter. One that passes is audited on fewer rows, and a new test begins.

        Args:
            audited: Rows that were predicted together under `plan`.
            error_budget: The mean difference from fp32 that is promised.

        Returns:
            The new state, and after how many of the rows its plan applies. That is None if the plan is the same.
        """
        plan, test, total = self.plan, self.test, self.total
        seen = dict.fromkeys(self.seen)
        changed_after = None
        for position, key, difference in audited:
            if key in seen:
                continue
            seen[key] = None
            if len(seen) > _REMEMBERED_TEXTS:
                del seen[next(iter(seen))]
            test = test.add(difference)
            total = total.add(difference)
            if difference and test.falls_short(error_budget):
                plan = plan.stricter()
                test = Audit()
                seen = {}
            elif test.rows >= _ROWS_TO_PASS and test.difference <= error_budget * test.rows:
                plan = structs.replace(plan, audit_share=max(plan.audit_share / _AUDIT_SHARE_STEP, _LEAST_AUDIT_SHARE))
                test = Audit()
            if plan is not self.plan and plan != self.plan:
                changed_after = position + 1
                break
        return AuditState(plan, test, total, tuple(seen)), changed_after


class Outcome(IntEnum):
    """Which tier answered a row, or why none did. Stored files hold the numbers, and errors follow EXACT."""

    STUDENT = 0
    FAST = 1
    EXACT = 2
    UNUSABLE = 3
    TOO_LONG = 4
    NOT_FINITE = 5
    UNREADABLE = 6


# The error that a row with each outcome gets. An UNUSABLE row brings its own, from the field reader.
ERROR_CAUSES: dict[Outcome, str] = {
    Outcome.TOO_LONG: "the prompt is too long for the model even without the row's text, or a label's word is empty",
    Outcome.NOT_FINITE: "the model's scores are not finite, even in fp32",
    Outcome.UNREADABLE: (
        "the model's tokenizer can read nothing of the row's text, or of a label's word; "
        "use a model that knows its language or symbols"
    ),
}


def close_calls(decision: Decision, logits: Array, order_margins: Array, threshold: float) -> Array:
    """Rows by labels: the logits whose error could change the answer."""
    margins, shaky = decision.margins(logits, logits), order_margins < threshold
    close = decision.involved(margins < threshold, logits)
    return close | shaky & decision.involved(margins < threshold + ORDER_JUMP, logits) if shaky.any() else close


class LogitCache:
    """Distinct rows and their raw logits at each precision, each worked out only once."""

    def __init__(self, method: Method, rows: dict[bytes, Values], backend: Backend, rank: int = 0) -> None:
        self.keys, self._scorer = list(rows), method.scorer
        self._run = partial(backend.run, rank=rank)
        self._scorer.prepare(partial(self._run, precision="fp32"))
        self._rows = Windowed(self._scorer, list(rows.values()), method.windows)
        self.rendered = self._rows.rendered
        self._calibration_shift = method.calibration_shift(self.rendered, partial(self._run, precision="fp32"))
        self.everything = np.repeat(self.rendered.scorable[:, None], len(self._scorer.names), axis=1)
        self.order_margins = np.full(self.everything.shape, np.inf)  # in the fast tier
        work = np.mean([*map(self._scorer.prompts.tokens, islice(rows.values(), 128))]) * self._scorer.cost
        self._rows_at_once = int(4 * backend.window_tokens / work) + 1
        self._known: dict[Precision, tuple[Array, Array]] = {}

    def offsets(self, flat: Sequence[float] | Array) -> Array:
        """A plan's offsets for each row."""
        return np.reshape(flat, (-1, self.everything.shape[1]))[self.rendered.choice]

    def widen(self, wanted: Array) -> Array:
        """The labels that come with the wanted ones at no extra cost."""
        return self.everything & (wanted if self._scorer.separable else wanted.any(axis=1, keepdims=True))

    def logits(self, precision: Precision, wanted: Array, on_batch: Callable[[float], object] | None = None) -> Array:
        """Rows by labels, with NaN where they are not wanted or not finite."""
        logits, known = self._known.setdefault(precision, (np.zeros(wanted.shape), np.zeros(wanted.shape, bool)))
        missing = wanted & ~known
        # A sample for fitting can be far more work than a window, and is then taken a few windows' worth at a time.
        parts = np.cumsum(missing.any(axis=1)) // self._rows_at_once
        for part in np.unique(parts[missing.any(axis=1)]):
            chunk = missing & (parts == part)[:, None]
            found = self._score(precision, chunk, on_batch, chunk.sum() / missing.sum())
            logits[chunk] = (found.values + self._calibration_shift)[chunk]
            if precision != "fp32":
                np.copyto(self.order_margins, found.order_margins, where=chunk)
        known |= missing
        return np.where(wanted & np.isfinite(logits), logits, np.nan)

    def _score(
        self, precision: Precision, wanted: Array, on_batch: Callable[[float], object] | None, worth: float
    ) -> Logits:
        """Reports progress that adds up to `worth`, however many steps the scorer takes."""
        left = worth

        def report(share: float) -> None:
            nonlocal left
            if on_batch:
                on_batch(step := min(share * worth / self._scorer.steps, left))
                left -= step

        with np.errstate(invalid="ignore"):
            found = self._rows.logits(wanted, partial(self._run, precision=precision, on_batch=report))
        report(np.inf)
        return found


class Cascade:
    """Scores rows under one plan, and remembers recent ones so that a repeated text is scored once."""

    names_tiers = False  # in the output
    speedup = 1.0  # how many rows it answers for the model's work on one
    deferral_rate = 1.0  # the share of rows that reach the model

    def __init__(self, method: Method, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend = plan, backend
        self.method = method.with_head(plan.head)
        self.fast = backend.device.fast if plan.precision == "fp32" else plan.precision
        prompts = method.scorer.prompts
        slots = prompts.demonstrator.slots if prompts.demonstrator and method.shows_demonstrations else 0
        self.record = np.dtype(
            [
                ("logits", "<f8", (len(method.scorer.names),)),
                ("outcome", np.uint8),
                ("shortened", bool),
                ("audit", "<f8"),  # the answer's difference from fp32's, or NaN where the row is not audited
                ("demonstrations", "<i4", (prompts.passes, slots)),
            ]
        )
        self._unusable = self.blank(1, Outcome.UNUSABLE).tobytes()
        self._known: dict[bytes, bytes] = {}  # for the whole run
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._reported: set[bytes] = set()

    @property
    def error_budget(self) -> float:
        """For the audit, which sees only the rows that reach the model. Those hold all the corpus's close calls."""
        return self.method.decision.error_budget / self.deferral_rate

    def under(self, plan: Plan) -> Self:
        """The same cascade with other tiers."""
        other = copy(self)
        other.method = self.method.with_head(plan.head)
        other.plan, other._recent, other._older, other._reported = plan, {}, {}, set()
        return other

    def blank(self, rows: int, outcome: Outcome) -> Array:
        return np.repeat(np.array([(0, outcome, False, np.nan, -1)], self.record), rows)

    def by_key(self, keys: Sequence[bytes], records: Array) -> dict[bytes, bytes]:
        return dict(zip(keys, records.view(f"V{self.record.itemsize}").tolist(), strict=True))

    def share_scored(self, records: Array) -> Array:
        """Of each row's labels, by the model."""
        return (records["logits"] != ABSENT).mean(axis=1) * (records["outcome"] != Outcome.STUDENT)

    def logit_cache(self, rows: dict[bytes, Values], rank: int = 0) -> LogitCache:
        return LogitCache(self.method, rows, self.backend, rank)

    def remembered(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        return {key: record for key in keys if (record := self._recent.get(key) or self._older.get(key))}

    def adopt(self, logit_cache: LogitCache) -> None:
        """Finish the rows that fitting began, whose progress is already reported."""
        self._remember(self.by_key(logit_cache.keys, self.resolve(logit_cache, None)))
        self._reported.update(logit_cache.keys)

    def score(self, rows: Sequence[Values | str], rank: int, advance: Callable[[float], object]) -> Array:
        """Return a record for each row, with its logits and its `Outcome`. A row that is a string cannot be scored."""
        keys = [b"" if isinstance(row, str) else row_key(row) for row in rows]
        known, recent, older = self._known, self._recent, self._older
        records = {key: known.get(key) or recent.get(key) or older.get(key) for key in keys} | {b"": self._unusable}
        fresh = {key: row for key, row in zip(keys, rows, strict=True) if not records[key] and isinstance(row, tuple)}
        reported = self._reported.intersection(records)
        self._reported -= reported
        if fresh:
            resolved = self.by_key(list(fresh), self.answer(fresh, rank, lambda share: advance(share * len(fresh))))
            records.update(resolved)
            self._remember(resolved)
        advance(len(rows) - len(fresh) - len(reported))
        return np.frombuffer(b"".join([records[key] or b"" for key in keys]), self.record)

    def answer(self, rows: dict[bytes, Values], rank: int, on_batch: Callable[[float], object]) -> Array:
        """Run the model on distinct rows that are not remembered, and return their records."""
        return self.resolve(self.logit_cache(rows, rank), on_batch)

    def _remember(self, records: dict[bytes, bytes]) -> None:
        if len(self._recent) * (self.record.itemsize + 200) > _MEMO_BYTES:
            self._older, self._recent = self._recent, {}
        self._recent.update(records)

    def resolve(
        self, logit_cache: LogitCache, on_batch: Callable[[float], object] | None, scored: Array | None = None
    ) -> Array:
        """The model's records, from all labels or from those that are to be `scored`."""
        scored = logit_cache.everything if scored is None else scored
        records, offsets = self.blank(len(logit_cache.keys), Outcome.EXACT), logit_cache.offsets(self.plan.offsets)
        if self.method.shows_demonstrations:
            records["demonstrations"] = logit_cache.rendered.demonstrations
        logits = logit_cache.logits(self.plan.precision, scored, on_batch) + offsets
        logits[logit_cache.everything & ~scored] = ABSENT
        if self.plan.precision != "fp32":
            self._rerun_close_calls(logit_cache, scored, logits, records)
        records["shortened"] = logit_cache.rendered.shortened
        broken = np.isnan(logits.sum(axis=1))
        records["outcome"][broken], records["audit"][broken] = Outcome.NOT_FINITE, np.nan
        records["outcome"][logit_cache.rendered.unreadable] = Outcome.UNREADABLE
        records["outcome"][logit_cache.rendered.too_long] = Outcome.TOO_LONG
        records["logits"] = np.where(broken[:, None], 0, logits)
        return records

    def _rerun_close_calls(self, logit_cache: LogitCache, scored: Array, logits: Array, records: Array) -> None:
        decision, threshold, offsets = self.method.decision, self.plan.threshold, logit_cache.offsets(self.plan.offsets)
        audit_below = int(2**16 * self.plan.audit_share).to_bytes(2)  # A key is a uniform hash of the row's texts.
        audited = np.array([key < audit_below for key in logit_cache.keys])
        exact, done = np.empty_like(logits), np.zeros(logits.shape, bool)
        # Only the labels in contention are rerun, which can bring another into contention.
        while True:
            sound = np.nan_to_num(logits)
            close = close_calls(decision, sound, logit_cache.order_margins, threshold)
            wanted = logit_cache.widen(close | np.isnan(logits)) & scored & ~done
            exact = logit_cache.logits("fp32", logit_cache.widen(wanted | audited[:, None]) & scored) + offsets
            if not wanted.any():
                break
            logits[wanted] = exact[wanted]
            done |= wanted
        exact = np.where(scored, exact, logits)[audited]
        records["audit"][audited] = decision.difference(sound[audited], np.nan_to_num(exact))
        logits[audited] = exact
        records["outcome"][~(audited | done.any(axis=1))] = Outcome.FAST
