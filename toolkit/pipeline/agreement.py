"""Put a certified student before a predictor's model, and keep it in a folder from which workers load it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count, islice
from pathlib import Path
from typing import Any

from toolkit.backends.replay import replaying
from toolkit.distillation import store
from toolkit.distillation.agreement import Certifier, why_exact
from toolkit.distillation.models import StudentTrainer
from toolkit.errors import ToolkitError
from toolkit.pipeline.predictor import Predictor, Texts
from toolkit.reporting import Advance
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tiers import Plan
from toolkit.task.template import Unusable


def items_at[Item](positions: Sequence[int], items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items at ascending positions, reading no further than the last of them."""
    chosen = set(map(int, positions))
    return islice(compress(items, map(chosen.__contains__, count())), len(chosen))


@dataclass(frozen=True)
class RowPopulation:
    """The rows that a certificate is about. See `distillation.certify.RowSource`."""

    size: int
    sample: Sequence[Texts]  # that the plan is fitted on
    rows: Callable[[Any], Iterable[Texts]]
    labels: Callable[[Any], Iterable[Any]] = lambda _: ()
    finished: int = 0
    guessed: bool = False

    @property
    def usable(self) -> float:
        """About what share of the rows has a text to label."""
        return (sum(not isinstance(texts, Unusable) for texts in self.sample) + 1) / (len(self.sample) + 1)


def certify(
    predictor: Predictor,
    population: RowPopulation,
    plan: Plan | None,
    folder: Path,
    job_digest: str | None,
    trainer: StudentTrainer | None,
    advance: Advance,
) -> tuple[Plan, Certificate]:
    """Have the predictor follow the student in `folder` if it was made for this job, or else make one there.

    Args:
        predictor: A running predictor, whose config has an agreement.
        population: The job's rows.
        plan: An earlier run's plan, or the user's.
        folder: Where the student is kept.
        job_digest: A digest of all that decides the job's rows, or None for a job that cannot be resumed.
        trainer: Trains a transformer, if one may be tried beside the linear student.
        advance: Hears of the rows that the model answers.

    Returns:
        The plan that was certified, and the certificate.
    """
    agreement = predictor.config.agreement
    assert agreement is not None
    index = None
    with suppress(ToolkitError):
        index = store.read_index(folder)
    if index and (index.made_for != job_digest or index.after > population.finished):
        index = None
    # A checkpoint from before the student has an earlier plan, and one from after it may have a stricter one.
    wanted = index.plan if index and (plan is None or index.after == population.finished) else plan
    exact_reason = "" if wanted else why_exact(population.size * population.usable, agreement)
    with replaying(predictor.backend, job_digest) as cache:
        teacher = predictor.on(cache)
        started = cache.clock()
        plan = teacher.fit(population.sample, population.size > len(population.sample), wanted, advance, exact_reason)
        if index and wanted and plan.precision in (wanted.precision, "fp32"):
            certificate = index.certificate
        else:
            store.clear(folder)
            certifier = Certifier(
                teacher=teacher.cascade(plan),
                student_task=predictor.student_task(),
                population=population,
                sample=predictor.fitting_rows(population.sample),
                agreement=agreement,
                advance=advance,
                trainer=trainer,
                scratch=folder / store.EXPORT,
                clock=cache.clock,
                device=predictor.device,
            )
            certified = certifier.run(cache.clock() - started)
            store.save(folder, certified, job_digest or "", population.finished)
            plan, _, certificate = certified
    predictor.follow_student(folder)
    return plan, certificate
