"""The answer is the fp32 model's. A cheaper tier gives it where its margins are wide, and passes on the close calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import islice

import numpy as np

from toolkit.runtime.export import Precision
from toolkit.runtime.workers import Workers
from toolkit.scoring.decisions import Decision
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.scoring.scorer import ORDER_JUMP, Logits
from toolkit.scoring.windows import Windowed
from toolkit.task.fields import Values, row_key
from toolkit.tokens import Array

_AUDIT_BELOW = (2**16 // 100).to_bytes(2)  # one key in a hundred
_MEMO_BYTES = 4_000_000


class Outcome(IntEnum):
    FAST = 0
    EXACT = 1
    UNUSABLE = 2
    TOO_LONG = 3
    NOT_FINITE = 4


def close_calls(decision: Decision, logits: Array, order_margins: Array, threshold: float) -> Array:
    """Rows by labels: the logits whose error could change the answer."""
    margins, shaky = decision.margins(logits, logits), order_margins < threshold
    close = decision.involved(margins < threshold, logits)
    return close | shaky & decision.involved(margins < threshold + ORDER_JUMP, logits) if shaky.any() else close


class Evidence:
    """Distinct rows and their raw logits at each precision, each worked out only once."""

    def __init__(self, method: Method, rows: dict[bytes, Values], workers: Workers, rank: int = 0) -> None:
        self.keys, self._scorer = list(rows), method.scorer
        self._run = partial(workers.run, rank=rank)
        self._rows = Windowed(self._scorer, list(rows.values()), method.windows)
        self.rendered = self._rows.rendered
        self.everything = np.repeat(~self.rendered.unfit[:, None], len(self._scorer.names), axis=1)
        self.order_margins = np.full(self.everything.shape, np.inf)  # in the fast tier
        work = np.mean([*map(self._scorer.prompts.tokens, islice(rows.values(), 128))]) * self._scorer.cost
        self._rows_at_once = int(4 * workers.engine.device.window_tokens / work) + 1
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
            logits[chunk] = found.values[chunk]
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

    def __init__(self, method: Method, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.method = replace(method, windows=False) if plan.truncates else method
        prompts = method.scorer.prompts
        slots = prompts.demonstrator.slots if prompts.demonstrator and method.shows_demonstrations else 0
        self.record = np.dtype(
            [
                ("logits", np.float64, (len(method.scorer.names),)),
                ("outcome", np.uint8),
                ("shortened", bool),
                ("audit", np.float64),  # the answer's difference from fp32's, or NaN where the row is not audited
                ("demonstrations", np.int32, (prompts.passes, slots)),
            ]
        )
        self._unusable = np.array([(0, Outcome.UNUSABLE, False, np.nan, -1)], self.record).tobytes()
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._reported: set[bytes] = set()

    def adopt(self, evidence: Evidence) -> None:
        """Finish the rows that fitting began, whose progress is already reported."""
        self._remember(self._settle(evidence, None))
        self._reported.update(evidence.keys)

    def score(self, rows: Sequence[Values | str], rank: int, advance: Callable[[float], object]) -> Array:
        """A record for each row. A plain string stands for a row that cannot be scored."""
        keys = [b"" if isinstance(row, str) else row_key(row) for row in rows]
        recent, older = self._recent, self._older
        records = {key: recent.get(key) or older.get(key) for key in keys} | {b"": self._unusable}
        fresh = {key: row for key, row in zip(keys, rows, strict=True) if not records[key] and isinstance(row, tuple)}
        reported = self._reported.intersection(records)
        self._reported -= reported
        if fresh:
            evidence = Evidence(self.method, fresh, self.workers, rank)
            records.update(settled := self._settle(evidence, lambda share: advance(share * len(fresh))))
            self._remember(settled)
        advance(len(rows) - len(fresh) - len(reported))
        return np.frombuffer(b"".join([records[key] or b"" for key in keys]), self.record)

    def _remember(self, records: dict[bytes, bytes]) -> None:
        if len(self._recent) * (self.record.itemsize + 200) > _MEMO_BYTES:
            self._older, self._recent = self._recent, {}
        self._recent.update(records)

    def _settle(self, evidence: Evidence, on_batch: Callable[[float], object] | None) -> dict[bytes, bytes]:
        records = np.zeros(len(evidence.keys), self.record)
        records["audit"], records["outcome"] = np.nan, Outcome.EXACT
        if self.method.shows_demonstrations:
            records["demonstrations"] = evidence.rendered.demonstrations
        logits = evidence.logits(self.plan.precision, evidence.everything, on_batch) + evidence.offsets(
            self.plan.offsets
        )
        if self.plan.precision != "fp32":
            self._rerun_close_calls(evidence, logits, records)
        records["shortened"] = evidence.rendered.shortened
        broken = np.isnan(logits.sum(axis=1))
        records["outcome"][broken], records["audit"][broken] = Outcome.NOT_FINITE, np.nan
        records["outcome"][evidence.rendered.unfit] = Outcome.TOO_LONG
        records["logits"] = np.where(broken[:, None], 0, logits)
        return dict(zip(evidence.keys, records.view(f"V{self.record.itemsize}").tolist(), strict=True))

    def _rerun_close_calls(self, evidence: Evidence, logits: Array, records: Array) -> None:
        decision, threshold, offsets = self.method.decision, self.plan.threshold, evidence.offsets(self.plan.offsets)
        audited = np.array([key < _AUDIT_BELOW for key in evidence.keys])
        exact, done = np.empty_like(logits), np.zeros(logits.shape, bool)
        # Only the labels in contention are rerun, which can bring another into contention.
        while True:
            sound = np.nan_to_num(logits)
            close = close_calls(decision, sound, evidence.order_margins, threshold)
            wanted = evidence.widen(close | np.isnan(logits)) & ~done
            exact = evidence.logits("fp32", evidence.widen(wanted | audited[:, None])) + offsets
            if not wanted.any():
                break
            logits[wanted] = exact[wanted]
            done |= wanted
        records["audit"][audited] = decision.difference(sound[audited], np.nan_to_num(exact[audited]))
        logits[audited] = exact[audited]
        records["outcome"][~(audited | done.any(axis=1))] = Outcome.FAST
