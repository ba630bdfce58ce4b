"""The answer is the fp32 model's. A cheaper tier gives it where its margins are wide, and passes on the close calls."""

import hashlib
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from toolkit.runtime.engine import Workers
from toolkit.runtime.export import Precision
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Plan
from toolkit.task.fields import Values
from toolkit.tokens import Array

_AUDIT_BELOW = (2**16 // 100).to_bytes(2)  # one key in a hundred
_MEMO_BYTES = 4_000_000


class Outcome(IntEnum):
    FAST = 0
    EXACT = 1
    UNUSABLE = 2
    TOO_LONG = 3
    NOT_FINITE = 4


def row_key(values: Values) -> bytes:
    """A hash of the row's texts, joined by a lone surrogate, which no text holds."""
    return hashlib.blake2b("\udcff".join(values).encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Evidence:
    """Distinct rows and their raw logits at each precision, each worked out only once."""

    def __init__(self, method: Method, rows: dict[bytes, Values], workers: Workers, rank: int = 0) -> None:
        self.keys, self._scorer = list(rows), method.scorer
        self._run = partial(workers.run, rank=rank)
        self.rendered = self._scorer.render(list(rows.values()))
        self.everything = np.repeat(~self.rendered.unfit[:, None], len(self._scorer.names), axis=1)
        self._known: dict[Precision, tuple[Array, Array]] = {}

    def widen(self, wanted: Array) -> Array:
        """The labels that come with the wanted ones at no extra cost."""
        return self.everything & (wanted if self._scorer.separable else wanted.any(axis=1, keepdims=True))

    def logits(self, precision: Precision, wanted: Array, on_batch: Callable[[float], object] | None = None) -> Array:
        """Rows by labels, with NaN where they are not wanted or not finite."""
        logits, known = self._known.setdefault(precision, (np.zeros(wanted.shape), np.zeros(wanted.shape, bool)))
        if (missing := wanted & ~known).any():
            run = partial(self._run, precision=precision, on_batch=on_batch)
            with np.errstate(invalid="ignore"):
                logits[missing] = self._scorer.logits(self.rendered, missing, run)[missing]
            known |= missing
        return np.where(wanted & np.isfinite(logits), logits, np.nan)


class Cascade:
    """Scores rows under one plan, and remembers recent ones so that a repeated text is scored once."""

    def __init__(self, method: Method, plan: Plan, workers: Workers) -> None:
        self.method, self.plan, self.workers = method, plan, workers
        self.record = np.dtype(
            [
                ("logits", np.float64, (len(method.scorer.names),)),
                ("outcome", np.uint8),
                ("shortened", bool),
                ("audit", np.float64),  # the answer's difference from fp32's, or NaN where the row is not audited
            ]
        )
        self._unusable = np.array([(0, Outcome.UNUSABLE, False, np.nan)], self.record).tobytes()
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
        records["audit"], records["outcome"], records["shortened"] = np.nan, Outcome.EXACT, evidence.rendered.shortened
        logits = evidence.logits(self.plan.precision, evidence.everything, on_batch) + self.plan.offsets
        if self.plan.precision != "fp32":
            self._rerun_close_calls(evidence, logits, records)
        broken = np.isnan(logits.sum(axis=1))
        records["outcome"][broken], records["audit"][broken] = Outcome.NOT_FINITE, np.nan
        records["outcome"][evidence.rendered.unfit] = Outcome.TOO_LONG
        records["logits"] = np.where(broken[:, None], 0, logits)
        return dict(zip(evidence.keys, records.view(f"V{self.record.itemsize}").tolist(), strict=True))

    def _rerun_close_calls(self, evidence: Evidence, logits: Array, records: Array) -> None:
        decision = self.method.decision
        audited = np.array([key < _AUDIT_BELOW for key in evidence.keys])
        exact, done = np.empty_like(logits), np.zeros(logits.shape, bool)
        # Only the labels in contention are rerun, which can bring another into contention.
        while True:
            sound = np.nan_to_num(logits)
            close = decision.involved(decision.margins(sound, sound) < self.plan.threshold, sound)
            wanted = evidence.widen(close | np.isnan(logits)) & ~done
            exact = evidence.logits("fp32", evidence.widen(wanted | audited[:, None])) + self.plan.offsets
            if not wanted.any():
                break
            logits[wanted] = exact[wanted]
            done |= wanted
        records["audit"][audited] = decision.difference(sound[audited], np.nan_to_num(exact[audited]))
        logits[audited] = exact[audited]
        records["outcome"][~(audited | done.any(axis=1))] = Outcome.FAST
