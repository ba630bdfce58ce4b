"""From rows to output lines: the part of a job that is the same on one machine and on a cluster's worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from toolkit.corpus import jsonl
from toolkit.corpus.rows import Row
from toolkit.jobs.columns import Columns, describe
from toolkit.jobs.model import Model
from toolkit.jobs.stream import Item, Scored, score_stream
from toolkit.jobs.summary import Tally
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.task.fields import FieldReader, Unusable

Advance = Callable[[float], object]


class Part(NamedTuple):
    """Consecutive rows, labelled, with the plan and its audit as they stand after them."""

    rows: list[Row]
    lines: bytes
    tally: Tally
    plan: Plan
    audit: Audit


@dataclass(frozen=True)
class Layout:
    """Where a row's texts are, and where its answers go."""

    read: FieldReader
    columns: Columns

    def item(self, row: Row) -> Item:
        self.columns.check(jsonl.parse(row))
        return Item(row, Unusable(row.problem) if row.fields is None else self.read(row.fields), len(row.raw))

    def part(self, scored: Scored) -> Part:
        rows, tally = [item.source for item in scored.items], Tally.of(scored)
        if tally.errors:
            pairs = zip(rows, scored.predictions, strict=True)
            tally.first_error = next(describe(row, answer.error) for row, answer in pairs if answer.error)
        return Part(rows, b"".join(map(self.columns.line, rows, scored.predictions)), tally, scored.plan, scored.audit)


class Work(NamedTuple):
    rows: Iterator[Row]
    total: int | None
    sample: list[Item]
    layout: Layout


class Crew(Protocol):
    """Whatever labels a job's rows."""

    @property
    def device(self) -> str: ...

    def label(self, work: Work, plan: Plan | None, audit: Audit, advance: Advance) -> tuple[Plan, Iterator[Part]]:
        """Follow the plan, or else fit one."""


@dataclass(frozen=True)
class ThisMachine:
    model: Model
    workers: Workers

    @property
    def device(self) -> str:
        return str(self.model.engine.device)

    def label(self, work: Work, plan: Plan | None, audit: Audit, advance: Advance) -> tuple[Plan, Iterator[Part]]:
        cascade = self.model.cascade(self.workers, work.sample, plan, advance)
        stream = score_stream(map(work.layout.item, work.rows), cascade, audit, advance)
        return cascade.plan, map(work.layout.part, stream)


@contextmanager
def this_machine(model: Model) -> Iterator[Crew]:
    with Workers(model.engine) as workers:
        yield ThisMachine(model, workers)
