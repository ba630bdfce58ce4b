"""A loaded model with its task, and labelling rows that come from Python."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from msgspec import structs

from toolkit.corpus.rows import SAMPLE_BYTES
from toolkit.errors import UsageError
from toolkit.jobs.stream import Item, score_stream
from toolkit.runtime.engine import Engine
from toolkit.runtime.workers import Workers
from toolkit.scoring import fitting
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.storage import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    method: Method
    engine: Engine
    exact: bool
    identity: dict[str, object]  # what decides the answers, under names that an error message can use

    @property
    def sample_size(self) -> int:
        return fitting.sample_size(self.method)

    def take_sample(self, items: Iterator[Item]) -> list[Item]:
        sample: list[Item] = []
        size = 0
        while len(sample) < self.sample_size and size < SAMPLE_BYTES and (item := next(items, None)):
            sample.append(item)
            size += item.size
        return sample

    def cascade(
        self, workers: Workers, sample: Sequence[Item], plan: Plan | None, advance: Callable[[float], object]
    ) -> Cascade:
        """Follow the plan, or else fit one on the sample."""
        made_for, device = digest(self.identity), self.engine.device
        if plan is not None:
            labels = len(self.method.scorer.names) * len(self.method.scorer.prompts.patterns)
            if plan.made_for not in ("", made_for) or len(plan.offsets) != labels:
                raise UsageError("The plan was fitted for another model, task or minimum score. Fit one here.")
            if self.exact:
                plan = plan.exact(fitting.EXACT)
            if plan.precision in ("fp32", device.fast) and self.engine.graph(plan.precision):
                return Cascade(self.method, plan, workers)
            log.warning("The plan uses %s, which %s cannot run: fitting its tiers anew.", plan.precision, device)
        usable = [item.values for item in sample if isinstance(item.values, tuple)]
        large = len(sample) == self.sample_size or sum(item.size for item in sample) >= SAMPLE_BYTES
        offsets, truncates = (plan.offsets, plan.truncates) if plan else (None, False)
        method = replace(self.method, windows=False) if truncates else self.method
        plan, evidence = fitting.fit(
            method, usable, workers, advance, exact=self.exact, large=large, known_offsets=offsets
        )
        cascade = Cascade(method, structs.replace(plan, made_for=made_for, truncates=truncates), workers)
        if evidence:
            cascade.adopt(evidence)
        return cascade

    def _items(self, rows: Iterable[object], text_field: str | None) -> tuple[list[Item], Iterator[Item]]:
        """A sample and all the rows. The sample is random where the rows can be indexed, and else their start."""
        read = self.method.scorer.prompts.reader(text_field)

        def item(row: object) -> Item:
            values = read(row)
            return Item(None, values, 0 if isinstance(values, str) else sum(map(len, values)))

        items: Iterator[Item] = map(item, rows)
        indexed: Any = getattr(rows, "iloc", rows)  # A pandas column's own indices are not positions.
        if hasattr(rows, "__len__") and hasattr(indexed, "__getitem__"):
            chosen = random.Random(0).sample(range(rows.__len__()), min(self.sample_size, rows.__len__()))
            return self.take_sample(item(indexed[at]) for at in chosen), items
        sample = self.take_sample(items)
        return sample, chain(sample, items)

    def fit(self, rows: Iterable[object], text_field: str | None) -> Plan:
        with Workers(self.engine) as workers:
            return self.cascade(workers, self._items(rows, text_field)[0], None, no_progress).plan

    def label(self, rows: Iterable[object], text_field: str | None, plan: Plan | None) -> Iterator[Prediction]:
        sample, items = self._items(rows, text_field)
        with Workers(self.engine) as workers:
            for scored in score_stream(items, self.cascade(workers, sample, plan, no_progress), Audit(), no_progress):
                yield from scored.predictions


def no_progress(rows: float) -> None:
    pass
