"""Score a stream of rows in order, in bounded windows.

The caller's thread reads and writes. A few windows are under way at once, each in a thread that tokenises it and then
waits for its batches, so the model's workers never run dry.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from toolkit.scoring.decisions import Prediction
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import ERROR_CAUSES, Cascade, Outcome
from toolkit.task.fields import Unusable, Values
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_WINDOWS_UNDER_WAY = 3
WINDOW_BYTES = 16_000_000
_LEAST_WORK = 16  # tokens that a row counts for, however short


class Item(msgspec.Struct, gc=False):
    source: Any  # the caller's own
    values: Values | Unusable
    size: int  # bytes held while the row waits


@dataclass(frozen=True)
class Scored:
    """Consecutive rows, with the plan and its audit as they stand after them."""

    items: list[Item]
    predictions: list[Prediction]
    records: Array
    fast: str  # the name of the fast tier
    plan: Plan
    audit: Audit


def work_of(item: Item, method: Method) -> int:
    """Roughly how many tokens one of the row's prompts costs."""
    if isinstance(item.values, str):
        return _LEAST_WORK
    return max(method.scorer.prompts.tokens(item.values, method.windows), _LEAST_WORK)


def _windows(items: Iterable[Item], cascade: Cascade) -> Iterator[list[Item]]:
    method = cascade.method
    most_work = cascade.workers.engine.device.window_tokens * cascade.thrift / method.scorer.cost
    window: list[Item] = []
    work = size = 0
    for item in items:
        window.append(item)
        work += work_of(item, method)
        size += item.size
        if work >= most_work or size >= WINDOW_BYTES:
            yield window
            window, work, size = [], 0, 0
    if window:
        yield window


def tier_names(fast: str) -> dict[int, str]:
    return {Outcome.STUDENT: "student", Outcome.FAST: fast, Outcome.EXACT: "fp32"}


def predictions_of(cascade: Cascade, items: list[Item], records: Array) -> list[Prediction]:
    predictions = cascade.method.decision.predictions(np.ascontiguousarray(records["logits"]))
    if cascade.method.shows_demonstrations and (demonstrator := cascade.method.scorer.prompts.demonstrator):
        shown = map(demonstrator.lines, records["demonstrations"])
        predictions = [msgspec.structs.replace(p, demonstrations=s) for p, s in zip(predictions, shown, strict=True)]
    if cascade.names_tiers:
        tiers = map(tier_names(cascade.fast).get, records["outcome"].tolist())
        predictions = [msgspec.structs.replace(p, by=tier) for p, tier in zip(predictions, tiers, strict=True)]
    for at in np.flatnonzero(records["outcome"] > Outcome.EXACT):
        predictions[at] = Prediction(
            None, None, None, ERROR_CAUSES.get(records["outcome"][at]) or str(items[at].values)
        )
    return predictions


def audit_rows(audit: Audit, differences: Array, allowance: float) -> tuple[Audit, int | None]:
    """Go through a window's audited rows in order. Also returns the row count after which the plan has failed."""
    for at in np.flatnonzero(~np.isnan(differences)):
        audit = audit.add(float(differences[at]))
        if differences[at] and audit.falls_short(allowance):
            return audit, int(at) + 1
    return audit, None


def stricter(plan: Plan) -> Plan:
    log.warning("%s differs from fp32 too often on this corpus: going on with a stricter plan.", plan.precision)
    return plan.stricter()


def score_stream(
    items: Iterable[Item], cascade: Cascade, audit: Audit, advance: Callable[[float], object]
) -> Iterator[Scored]:
    """A plan that fails its audit is replaced from the very next row, so the output does not depend on the windows."""
    windows, ranks = _windows(items, cascade), itertools.count()
    pending: deque[tuple[list[Item], Future[Array]]] = deque()

    def start(window: list[Item], report: Callable[[float], object]) -> tuple[list[Item], Future[Array]]:
        return window, pool.submit(cascade.score, [item.values for item in window], next(ranks), report)

    # The workers close first, which wakes the windows' threads if the job ends early.
    with ThreadPoolExecutor(_WINDOWS_UNDER_WAY, "window") as pool, cascade.workers:
        while True:
            while len(pending) < _WINDOWS_UNDER_WAY and not (len(pending) > 1 and pending[0][1].done()):
                if (window := next(windows, None)) is None:
                    break
                pending.append(start(window, advance))
            if not pending:
                return
            window, future = pending.popleft()
            records = future.result()
            audit, kept = audit_rows(audit, records["audit"], cascade.allowance)
            if kept is not None:
                cascade, audit = cascade.under(stricter(cascade.plan)), Audit()
                again = [window[kept:], *(later for later, _ in pending)]
                pending = deque(start(later, lambda _: None) for later in again if later)
                window, records = window[:kept], records[:kept]
            yield Scored(window, predictions_of(cascade, window, records), records, cascade.fast, cascade.plan, audit)
