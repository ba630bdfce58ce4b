"""From rows to output lines: the part of a job that is the same on one machine and on a cluster's worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from toolkit.corpus import jsonl
from toolkit.corpus.rows import Row
from toolkit.jobs.columns import Columns, describe
from toolkit.jobs.model import Model
from toolkit.jobs.stream import Item, Scored, score_stream
from toolkit.jobs.summary import Tally
from toolkit.runtime.workers import Workers
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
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
    shortcut: Path | None = None  # the folder of one that the cascade follows


class Crew(Protocol):
    """Whatever labels a job's rows."""

    @property
    def device(self) -> str: ...

    def cascade(self, sample: list[Item], advance: Advance, plan: Plan | None, why_exact: str = "") -> Cascade:
        """Follow the plan, or else fit one."""

    def label(self, work: Work, cascade: Cascade, audit: Audit, advance: Advance) -> Iterator[Part]: ...


@dataclass(frozen=True)
class ThisMachine:
    model: Model
    workers: Workers

    @property
    def device(self) -> str:
        return str(self.model.engine.device)

    def cascade(self, sample: list[Item], advance: Advance, plan: Plan | None, why_exact: str = "") -> Cascade:
        return self.model.cascade(self.workers, sample, plan, advance, why_exact)

    def label(self, work: Work, cascade: Cascade, audit: Audit, advance: Advance) -> Iterator[Part]:
        return map(work.layout.part, score_stream(map(work.layout.item, work.rows), cascade, audit, advance))


@contextmanager
def this_machine(model: Model) -> Iterator[Crew]:
    with Workers(model.engine) as workers:
        yield ThisMachine(model, workers)
