"""Put a certified student before the model: where the rows for that come from, and where it is kept."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, TypeVar, cast

from toolkit.errors import ToolkitError
from toolkit.jobs.model import usable
from toolkit.jobs.parts import Crew, ThisMachine
from toolkit.jobs.stream import Item
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.plan import Plan
from toolkit.scoring.tiers import Cascade
from toolkit.students import store
from toolkit.students.agreement import Certifier, why_exact
from toolkit.students.cascade import StudentCascade
from toolkit.students.certify import Population
from toolkit.students.journal import Journal, Journalled
from toolkit.students.models import Subject, Tutor
from toolkit.task.fields import Unusable, Values
from toolkit.tokens import Array

Own = TypeVar("Own")


def _at(places: Array, items: Iterator[Own]) -> Iterator[Own]:
    chosen = set(places.tolist())
    return islice(compress(items, map(chosen.__contains__, count())), len(chosen))


@dataclass(frozen=True)
class Sequential:
    """Rows that can be read again, from the start."""

    size: int
    items: Callable[[], Iterator[Any]]
    read: Callable[[Any], Values | Unusable]
    usable: float = 1.0
    finished: int = 0
    guessed: bool = False
    lines: Callable[[], Iterator[bytes]] = lambda: iter(())  # of the output
    label_in: Callable[[bytes], Any] = bytes

    def rows(self, places: Array) -> Iterable[Values | Unusable]:
        return map(self.read, _at(places, self.items()))

    def labels(self, places: Array) -> Iterable[Any]:
        return map(self.label_in, _at(places, self.lines()))


@dataclass(frozen=True)
class Agreement:
    target: float
    subject: Subject
    student: str | None  # as the user named it
    tutor: Tutor | None

    def cascade(
        self,
        fit: Callable[[Plan | None, str], Cascade],
        plan: Plan | None,
        population: Population,
        sample: list[Values],
        folder: Path,
        made_for: str,
        advance: Callable[[float], object],
        clock: Callable[[], float] = time.perf_counter,
    ) -> tuple[Cascade, Certificate]:
        """Follow the shortcut in `folder` if it was made for this run, or else make one there.

        `fit` gives the model's own cascade: under a plan, or else fitted, and in fp32 if it is given a reason.
        """
        started, index = clock(), None
        with suppress(ToolkitError):
            index = store.read_index(folder)
        if index and (index.made_for != made_for or index.after > population.finished):
            index = None
        # A checkpoint from before the shortcut has an earlier plan, and one from after it may have a stricter one.
        wanted = index.plan if index and (plan is None or index.after == population.finished) else plan
        model = fit(wanted, "" if wanted else why_exact(population.size * population.usable, self.target))
        if index and wanted and model.plan.precision in (wanted.precision, "fp32"):
            certified = store.load(folder, index, self.subject, model.workers.engine)._replace(plan=model.plan)
        else:
            store.clear(folder)
            certifier = Certifier(
                model, self.subject, population, sample, self.target, advance, self.tutor, folder / store.EXPORT, clock
            )
            store.save(folder, certified := certifier.run(clock() - started), made_for, population.finished)
        return StudentCascade(model.under(certified.plan), certified.shortcut), certified.certificate

    def resumable(
        self,
        crew: Crew,
        plan: Plan | None,
        population: Population,
        sample: list[Item],
        folder: Path,
        made_for: str,
        advance: Callable[[float], object],
    ) -> tuple[Cascade, Certificate]:
        """`cascade`, with the model's answers in a journal until the shortcut is saved."""
        journal = Journal(folder / store.JOURNAL, made_for)

        def fit(plan: Plan | None, why_exact: str) -> Cascade:
            if isinstance(crew, ThisMachine):
                return replace(crew, workers=Journalled(crew.workers, journal)).cascade(
                    sample, advance, plan, why_exact
                )
            model = crew.cascade(sample, advance, plan, why_exact)  # A cluster fits it out of the journal's sight.
            model.workers = Journalled(model.workers, journal)
            return model

        cascade, own = self.cascade(fit, plan, population, usable(sample), folder, made_for, advance, journal.clock)
        cascade.workers = cast(Journalled, cascade.workers).behind
        (folder / store.JOURNAL).unlink(missing_ok=True)
        return cascade, own

    def following(self, folder: Path, model: Cascade) -> Cascade:
        """The model's cascade behind the shortcut in a folder."""
        certified = store.load(folder, store.read_index(folder), self.subject, model.workers.engine)
        return StudentCascade(model, certified.shortcut)
