"""The answer is the fp32 model's. A cheaper tier gives it where its margins are wide, and passes on the close calls."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from toolkit.runtime.backend import Backend
from toolkit.runtime.export import Precision
from toolkit.scoring.decisions import ABSENT, Decision
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.scoring.scorer import ORDER_JUMP, Logits
from toolkit.scoring.windows import Windowed
from toolkit.task.fields import Values, row_key
from toolkit.tokens import Array

_MEMO_BYTES = 4_000_000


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


class Evidence:
    """Distinct rows and their raw logits at each precision, each worked out only once."""

    def __init__(self, method: Method, rows: dict[bytes, Values], backend: Backend, rank: int = 0) -> None:
        self.keys, self._scorer = list(rows), method.scorer
        self._run = partial(backend.run, rank=rank)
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
    thrift = 1.0  # how many rows it answers for the model's work on one
    referred = 1.0  # the share of rows that reach the model

    def __init__(self, method: Method, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend = plan, backend
        self.method = method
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
    def allowance(self) -> float:
        """For the audit, which sees only the rows that reach the model. Those hold all the corpus's close calls."""
        return self.method.decision.allowance / self.referred

    def under(self, plan: Plan) -> Self:
        """The same cascade with other tiers."""
        other = copy(self)
        other.plan, other._recent, other._older, other._reported = plan, {}, {}, set()
        return other

    def blank(self, rows: int, outcome: Outcome) -> Array:
        return np.repeat(np.array([(0, outcome, False, np.nan, -1)], self.record), rows)

    def by_key(self, keys: Sequence[bytes], records: Array) -> dict[bytes, bytes]:
        return dict(zip(keys, records.view(f"V{self.record.itemsize}").tolist(), strict=True))

    def share_scored(self, records: Array) -> Array:
        """Of each row's labels, by the model."""
        return (records["logits"] != ABSENT).mean(axis=1) * (records["outcome"] != Outcome.STUDENT)

    def evidence(self, rows: dict[bytes, Values], rank: int = 0) -> Evidence:
        return Evidence(self.method, rows, self.backend, rank)

    def remembered(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        return {key: record for key in keys if (record := self._recent.get(key) or self._older.get(key))}

    def adopt(self, evidence: Evidence) -> None:
        """Finish the rows that fitting began, whose progress is already reported."""
        self._remember(self.by_key(evidence.keys, self.settle(evidence, None)))
        self._reported.update(evidence.keys)

    def score(self, rows: Sequence[Values | str], rank: int, advance: Callable[[float], object]) -> Array:
        """A record for each row. A plain string stands for a row that cannot be scored."""
        keys = [b"" if isinstance(row, str) else row_key(row) for row in rows]
        known, recent, older = self._known, self._recent, self._older
        records = {key: known.get(key) or recent.get(key) or older.get(key) for key in keys} | {b"": self._unusable}
        fresh = {key: row for key, row in zip(keys, rows, strict=True) if not records[key] and isinstance(row, tuple)}
        reported = self._reported.intersection(records)
        self._reported -= reported
        if fresh:
            settled = self.by_key(list(fresh), self.answer(fresh, rank, lambda share: advance(share * len(fresh))))
            records.update(settled)
            self._remember(settled)
        advance(len(rows) - len(fresh) - len(reported))
        return np.frombuffer(b"".join([records[key] or b"" for key in keys]), self.record)

    def answer(self, rows: dict[bytes, Values], rank: int, on_batch: Callable[[float], object]) -> Array:
        return self.settle(self.evidence(rows, rank), on_batch)

    def _remember(self, records: dict[bytes, bytes]) -> None:
        if len(self._recent) * (self.record.itemsize + 200) > _MEMO_BYTES:
            self._older, self._recent = self._recent, {}
        self._recent.update(records)

    def settle(
        self, evidence: Evidence, on_batch: Callable[[float], object] | None, scored: Array | None = None
    ) -> Array:
        """The model's records, from all labels or from those that are to be `scored`."""
        scored = evidence.everything if scored is None else scored
        records, offsets = self.blank(len(evidence.keys), Outcome.EXACT), evidence.offsets(self.plan.offsets)
        if self.method.shows_demonstrations:
            records["demonstrations"] = evidence.rendered.demonstrations
        logits = evidence.logits(self.plan.precision, scored, on_batch) + offsets
        logits[evidence.everything & ~scored] = ABSENT
        if self.plan.precision != "fp32":
            self._rerun_close_calls(evidence, scored, logits, records)
        records["shortened"] = evidence.rendered.shortened
        broken = np.isnan(logits.sum(axis=1))
        records["outcome"][broken], records["audit"][broken] = Outcome.NOT_FINITE, np.nan
        records["outcome"][evidence.rendered.unreadable] = Outcome.UNREADABLE
        records["outcome"][evidence.rendered.unfit] = Outcome.TOO_LONG
        records["logits"] = np.where(broken[:, None], 0, logits)
        return records

    def _rerun_close_calls(self, evidence: Evidence, scored: Array, logits: Array, records: Array) -> None:
        decision, threshold, offsets = self.method.decision, self.plan.threshold, evidence.offsets(self.plan.offsets)
        audit_below = int(2**16 * self.plan.audit_share).to_bytes(2)  # A key is a uniform hash of the row's texts.
        audited = np.array([key < audit_below for key in evidence.keys])
        exact, done = np.empty_like(logits), np.zeros(logits.shape, bool)
        # Only the labels in contention are rerun, which can bring another into contention.
        while True:
            sound = np.nan_to_num(logits)
            close = close_calls(decision, sound, evidence.order_margins, threshold)
            wanted = evidence.widen(close | np.isnan(logits)) & scored & ~done
            exact = evidence.logits("fp32", evidence.widen(wanted | audited[:, None]) & scored) + offsets
            if not wanted.any():
                break
            logits[wanted] = exact[wanted]
            done |= wanted
        exact = np.where(scored, exact, logits)[audited]
        records["audit"][audited] = decision.difference(sound[audited], np.nan_to_num(exact))
        logits[audited] = exact
        records["outcome"][~(audited | done.any(axis=1))] = Outcome.FAST
