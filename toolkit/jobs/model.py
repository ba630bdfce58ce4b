"""A loaded model with its task, and labelling rows that come from Python."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from toolkit.errors import ToolkitError
from toolkit.jobs.stream import Item, score_stream
from toolkit.runtime.engine import Engine, Workers
from toolkit.scoring import fitting
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.task.fields import FieldReader


@dataclass(frozen=True)
class Model:
    method: Method
    engine: Engine
    exact: bool
    identity: dict[str, object]  # what decides the answers, under names that an error message can use

    @property
    def sample_size(self) -> int:
        return fitting.sample_size(self.method)

    def cascade(
        self, workers: Workers, sample: Sequence[Item], plan: Plan | None, advance: Callable[[float], object]
    ) -> Cascade:
        """Follow the plan, or else fit one on the sample."""
        if plan is None:
            usable = [item.values for item in sample if isinstance(item.values, tuple)]
            return fitting.fit(self.method, usable, workers, self.exact, advance)
        if len(plan.offsets) != len(self.method.scorer.names):
            raise ToolkitError("The plan was fitted for other labels. Fit one with this labeler.")
        if plan.precision not in ("fp32", self.engine.device.fast) or not self.engine.sessions(plan.precision):
            raise ToolkitError(
                f"The run's plan uses {plan.precision}, which {self.engine.device} cannot run. "
                "Go on with the kind of device that it began on, or start again with --overwrite."
            )
        return Cascade(self.method, plan, workers)

    def _items(self, rows: Iterable[object], text_field: str | None) -> tuple[list[Item], Iterator[Item]]:
        """A sample and all the rows. The sample is random where the rows can be indexed, and else their start."""
        read = FieldReader(self.method.scorer.fields, text_field)

        def item(row: object) -> Item:
            values = read(row)
            return Item(None, values, 0 if isinstance(values, str) else sum(map(len, values)))

        items: Iterator[Item] = map(item, rows)
        if isinstance(rows, Sequence):
            chosen = random.Random(0).sample(range(len(rows)), min(self.sample_size, len(rows)))
            return [item(rows[at]) for at in chosen], items
        sample = list(islice(items, self.sample_size))
        return sample, chain(sample, items)

    def fit(self, rows: Iterable[object], text_field: str | None) -> Plan:
        with Workers(self.engine) as workers:
            return self.cascade(workers, self._items(rows, text_field)[0], None, _ignore).plan

    def label(self, rows: Iterable[object], text_field: str | None, plan: Plan | None) -> Iterator[Prediction]:
        sample, items = self._items(rows, text_field)
        with Workers(self.engine) as workers:
            for scored in score_stream(items, self.cascade(workers, sample, plan, _ignore), Audit(), _ignore):
                yield from scored.predictions


def _ignore(rows: float) -> None:
    pass
