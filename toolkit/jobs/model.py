"""A loaded model with its task, and labelling rows that come from Python."""

import logging
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from toolkit.corpus.rows import SAMPLE_BYTES
from toolkit.errors import UsageError
from toolkit.jobs.stream import Item, score_stream
from toolkit.jobs.summary import as_table
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import LINEAR
from toolkit.runtime.workers import Workers
from toolkit.scoring import fitting
from toolkit.scoring.decisions import Best, Prediction, Several
from toolkit.scoring.method import Method
from toolkit.scoring.plan import Audit, Plan
from toolkit.scoring.tiers import Cascade
from toolkit.storage import digest
from toolkit.task.fields import Values

if TYPE_CHECKING:
    from toolkit.jobs.agreement import Agreement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    method: Method
    engine: Engine
    exact: bool
    identity: dict[str, object]  # what decides the answers, under names that an error message can use
    agreement: "Agreement | None" = None

    @property
    def sample_size(self) -> int:
        return fitting.sample_size(self.method)

    @property
    def largest_sample(self) -> int:
        return fitting.largest_sample(self.method)

    @property
    def could_agree(self) -> bool:
        """Whether adding an agreement is possible, and might save time."""
        has_classes = isinstance(self.method.decision, Best | Several)
        return has_classes and not (self.agreement or self.exact or self.engine.device.kind == LINEAR)

    def take_sample(self, items: Iterator[Item]) -> list[Item]:
        sample: list[Item] = []
        size = 0
        while len(sample) < self.largest_sample and size < SAMPLE_BYTES and (item := next(items, None)):
            sample.append(item)
            size += item.size
        return sample

    def trimmed(self, sample: list[Item]) -> list[Item]:
        return sample[: fitting.affordable(self.method, [item.values for item in sample])]

    def cascade(
        self,
        workers: Workers,
        sample: Sequence[Item],
        plan: Plan | None,
        advance: Callable[[float], object],
        why_exact: str = "",
    ) -> Cascade:
        """Follow the plan, or else fit one on the sample: in fp32, if there is a reason for that."""
        made_for, device = digest(self.identity), self.engine.device
        if plan is not None:
            labels = len(self.method.scorer.names) * len(self.method.scorer.prompts.patterns)
            # An earlier export of the same model has the same calibration, and another fast tier.
            earlier = [digest(self.identity | {"model": own}) for own in self.engine.export.formerly]
            if plan.made_for not in ("", made_for, *earlier) or len(plan.offsets) != labels:
                raise UsageError("The plan was fitted for another model, task or minimum score. Fit one here.")
            if self.exact:
                plan = plan.exact(fitting.EXACT)
            stale = plan.made_for in earlier and plan.precision != "fp32"
            if not stale and plan.precision in ("fp32", device.fast) and self.engine.graph(plan.precision):
                return Cascade(self.method, structs.replace(plan, made_for=made_for), workers)
            cause = "an earlier export" if stale else f"{plan.precision}, which {device} cannot run"
            log.warning("The plan uses %s: fitting its tiers anew.", cause)
        large = len(sample) >= self.sample_size or sum(item.size for item in sample) >= SAMPLE_BYTES
        offsets, truncates = (plan.offsets, plan.truncates) if plan else (None, False)
        method = replace(self.method, windows=False) if truncates else self.method
        plan, evidence = fitting.fit(
            method,
            usable(sample),
            workers,
            advance,
            why_exact=fitting.EXACT if self.exact else why_exact,
            large=large,
            known_offsets=offsets,
        )
        cascade = Cascade(method, structs.replace(plan, made_for=made_for, truncates=truncates), workers)
        if evidence:
            cascade.adopt(evidence)
        return cascade

    def _items(self, rows: Any, text_field: str | None) -> tuple[list[Item], Iterator[Item]]:
        """A sample and all the rows. The sample is random where the rows can be indexed, and else their start."""
        read = self.method.scorer.prompts.reader(text_field)

        def item(row: object) -> Item:
            values = read(row)
            return Item(None, values, 0 if isinstance(values, str) else sum(map(len, values)))

        items: Iterator[Item] = map(item, rows)
        if (indexed := _indexed(rows)) is not None:
            chosen = random.Random(0).sample(range(len(rows)), min(self.largest_sample, len(rows)))
            return self.trimmed(self.take_sample(item(indexed[at]) for at in chosen)), items
        sample = self.take_sample(items)
        return self.trimmed(sample), chain(sample, items)

    def fit(self, rows: Iterable[object], text_field: str | None) -> Plan:
        with Workers(self.engine) as workers:
            return self.cascade(workers, self._items(rows, text_field)[0], None, no_progress).plan

    def label(self, rows: Any, text_field: str | None, plan: Plan | None) -> Iterator[Prediction]:
        if self.agreement and _indexed(rows) is None:
            raise UsageError(
                "An agreement is certified on a random sample, so it needs rows that can be indexed. "
                "Give a list, or use `distill` for a stream."
            )
        sample, items = self._items(rows, text_field)
        with Workers(self.engine) as workers, ExitStack() as stack:

            def fit(plan: Plan | None, why_exact: str = "") -> Cascade:
                return self.cascade(workers, sample, plan, no_progress, why_exact)

            if self.agreement:
                from toolkit.jobs.agreement import Sequential

                read = self.method.scorer.prompts.reader(text_field)
                population = Sequential(len(rows), rows.__iter__, read, usable_share(sample))
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "student")
                cascade, own = self.agreement.cascade(fit, plan, population, usable(sample), folder, "", no_progress)
                log.info("%s", as_table(own.lines()))
            else:
                cascade = fit(plan)
            for scored in score_stream(items, cascade, Audit(), no_progress):
                yield from scored.predictions


def _indexed(rows: Any) -> Any:
    """What gives the rows by position, if anything does. A pandas column's own indices are not positions."""
    indexed = getattr(rows, "iloc", rows)
    return indexed if hasattr(rows, "__len__") and hasattr(indexed, "__getitem__") else None


def usable(sample: Sequence[Item]) -> list[Values]:
    return [item.values for item in sample if isinstance(item.values, tuple)]


def usable_share(sample: Sequence[Item]) -> float:
    return (len(usable(sample)) + 1) / (len(sample) + 1)


def no_progress(rows: float) -> None:
    pass
