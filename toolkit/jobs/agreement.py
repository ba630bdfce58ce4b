"""Put a certified student before the model: where the rows for that come from, and where it is kept."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, TypeVar

from toolkit.errors import ToolkitError
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.plan import Plan
from toolkit.scoring.tiers import Cascade
from toolkit.students import store
from toolkit.students.agreement import Certifier, why_exact
from toolkit.students.cascade import StudentCascade
from toolkit.students.certify import Population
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
    ) -> tuple[Cascade, Certificate]:
        """Follow the shortcut in `folder` if it was made for this run, or else make one there.

        `fit` gives the model's own cascade: under a plan, or else fitted, and in fp32 if it is given a reason.
        """
        started, index = time.perf_counter(), None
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
            shutil.rmtree(folder, ignore_errors=True)
            (folder / store.EXPORT).mkdir(parents=True)
            certifier = Certifier(
                model, self.subject, population, sample, self.target, advance, self.tutor, folder / store.EXPORT
            )
            store.save(folder, certified := certifier.run(time.perf_counter() - started), made_for, population.finished)
        return StudentCascade(model.under(certified.plan), certified.shortcut), certified.certificate

    def following(self, folder: Path, model: Cascade) -> Cascade:
        """The model's cascade behind the shortcut in a folder."""
        certified = store.load(folder, store.read_index(folder), self.subject, model.workers.engine)
        return StudentCascade(model, certified.shortcut)
