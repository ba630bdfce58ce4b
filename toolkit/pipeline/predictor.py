"""The Predictor: a task and its loaded models. It fits a plan on a sample, and predicts any rows under the plan."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np
from msgspec import structs

from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.rows import SAMPLE_BYTES
from toolkit.errors import UsageError
from toolkit.reporting import Advance, no_progress
from toolkit.runtime.backend import ENCODER, MAIN, Backend
from toolkit.runtime.devices import Device
from toolkit.runtime.engine import Engine
from toolkit.runtime.export import LINEAR, Ending
from toolkit.runtime.workers import Workers
from toolkit.scoring import fitting
from toolkit.scoring.decisions import Best, Prediction, Several
from toolkit.scoring.method import Method
from toolkit.scoring.plan import AuditedRow, Plan
from toolkit.scoring.tiers import ERROR_CAUSES, Cascade, Outcome
from toolkit.storage import cached_copy, digest
from toolkit.task.fields import Unusable, Values, row_key
from toolkit.tokens import Array

if TYPE_CHECKING:
    from toolkit.students.models import Subject

log = logging.getLogger(__name__)

Texts = Values | Unusable  # what a task reads of one row, or why it cannot
AnyRow = TypeVar("AnyRow")

_LEAST_TOKENS = 16  # that a row counts for, however short it is
_WEIGHTS_PER_THREAD = 500_000  # One interpreter feeds a CPU thread for every so many weights of the model.
_SCORES_PER_TOKEN = 4  # A row's scores take about as much memory as one token for so many labels.


class Predicted(NamedTuple):
    """The answers for consecutive rows."""

    predictions: list[Prediction]
    tiers: dict[str, int]  # how many rows each tier answered
    shortened: int
    audited: list[AuditedRow]


class Predictor:
    """Holds a task's method and an engine for each of its models. `fit` and `predict` work inside `running`.

    Args:
        config: The run's options.
        assets: The task and its models.
        device: The processors to load the models on. By default, those that the config names.
    """

    backend: Backend

    def __init__(self, config: RunConfig, assets: ModelAssets, device: Device | None = None) -> None:
        self.config = config
        self.assets = assets
        self.identity = config.identity(assets)
        if config.fill:
            self.method = Method.filling(assets.task, assets.export, config.fill, config.min_score)
        else:
            offsets = assets.learned.offsets if assets.learned else None
            method = Method.of(assets.task, assets.export, config.min_score, assets.pool, offsets)
            self.method = replace(method, shows_demonstrations=config.show_demonstrations)
        self.engines = {MAIN: self._load(MAIN, self.method.scorer.ending, device)}
        self.engines[MAIN] = self.engines[MAIN].knowing(self.method.scorer.prompts.prefixes)
        self.device = self.engines[MAIN].device
        for role in assets.exports.keys() - {MAIN}:
            self.engines[role] = self._load(role, "words", self.device)
        if assets.pool:
            assets.pool.encoder_engine = self.engines.get(ENCODER)
        self._cascades: dict[str, Cascade] = {}  # by the digest of their plans
        self._student_folder: Path | None = None
        self._lock = threading.Lock()

    def _load(self, role: str, ending: Ending, device: Device | None) -> Engine:
        loaded = {} if self.assets.engines is None else self.assets.engines
        if (role, ending) not in loaded:
            export = self.assets.exports[role]
            name = self.config.device if self.config.ray is None else "cpu"  # A cluster's driver may have no GPU.
            engine = (
                Engine(export, device, ending) if device else Engine.open(export, name, self.config.threads, ending)
            )
            loaded[role, ending] = engine
        return loaded[role, ending]

    @property
    def could_use_student(self) -> bool:
        """Whether `--agreement` is possible for this task and model."""
        has_classes = isinstance(self.method.decision, Best | Several)
        return has_classes and not self.config.exact and self.device.kind != LINEAR

    @property
    def threads_per_interpreter(self) -> int:
        """How many of the model's CPU threads one interpreter can keep busy."""
        return max(self.assets.export.weights // _WEIGHTS_PER_THREAD, 1)

    def on(self, backend: Backend) -> Self:
        """Return a copy that runs its models through the backend, and remembers no rows yet."""
        predictor = copy(self)
        predictor.backend = backend
        predictor._cascades = {}
        predictor._student_folder = None
        return predictor

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Yield a copy for one job, with threads of its own on this machine's device."""
        with Workers(self.engines[MAIN], self.engines) as backend:
            yield self.on(backend)

    def row_tokens(self, texts: Texts) -> float:
        """Estimate the work on a row in tokens, over all its prompts."""
        scorer = self.method.scorer
        tokens = 0 if isinstance(texts, Unusable) else scorer.prompts.tokens(texts, self.method.windows)
        return max(tokens, _LEAST_TOKENS) * scorer.cost + len(scorer.names) / _SCORES_PER_TOKEN

    def take_sample(self, rows: Iterable[AnyRow], size_of: Callable[[AnyRow], int]) -> tuple[list[AnyRow], bool]:
        """Return as many of the first rows as fitting could use, and whether a limit ended them."""
        sample: list[AnyRow] = []
        most_rows = fitting.largest_sample(self.method)
        size = 0
        for row in rows:
            sample.append(row)
            size += size_of(row)
            if len(sample) >= most_rows or size >= SAMPLE_BYTES:
                return sample, True
        return sample, False

    def fit(
        self,
        sample: Sequence[Texts],
        has_more: bool,
        plan: Plan | None = None,
        advance: Advance = no_progress,
        exact_reason: str = "",
    ) -> Plan:
        """Fit a plan, or check that an earlier one can be followed here.

        Args:
            sample: Rows like those to come, in random order.
            has_more: Whether the corpus has rows beyond the sample.
            plan: An earlier plan. If this device cannot run its fast tier, only its calibration is kept.
            advance: Hears of the sample's rows as they are scored. `predict` does not score or report them again.
            exact_reason: Why the plan must use fp32 alone, if it must.

        Raises:
            UsageError: The earlier plan was fitted for another model or task.
        """
        made_for = digest(self.identity)
        if plan is not None:
            scorer = self.method.scorer
            if plan.made_for not in ("", made_for) or len(plan.offsets) != len(scorer.names) * len(
                scorer.prompts.patterns
            ):
                raise UsageError("The plan was fitted for another model, task or minimum score. Fit one here.")
            if self.config.exact:
                plan = plan.exact(fitting.EXACT)
            if plan.precision in ("fp32", self.backend.device.fast) and self.backend.supports(plan.precision):
                return structs.replace(plan, made_for=made_for)
            log.warning("The plan uses %s, which %s cannot run: fitting its tiers anew.", plan.precision, self.device)
        return self.refit(sample, has_more, plan, advance, exact_reason)

    def refit(
        self, sample: Sequence[Texts], has_more: bool, earlier: Plan | None, advance: Advance, exact_reason: str = ""
    ) -> Plan:
        """Fit new tiers, and keep the calibration of an earlier plan if there is one. See `fit`."""
        plan, evidence = fitting.fit(
            self.method,
            self.fitting_rows(sample),
            self.backend,
            advance,
            why_exact=fitting.EXACT if self.config.exact else exact_reason,
            large=has_more or len(sample) >= fitting.sample_size(self.method),
            known_offsets=earlier.offsets if earlier else None,
        )
        plan = structs.replace(plan, made_for=digest(self.identity))
        if evidence:
            cascade = Cascade(self.method, plan, self.backend)
            cascade.adopt(evidence)
            self._cascades = {digest(plan): cascade}
        return plan

    def fitting_rows(self, sample: Sequence[Texts]) -> list[Values]:
        """Return the rows of a sample that a plan is fitted on."""
        affordable = sample[: fitting.affordable(self.method, sample)]
        return [texts for texts in affordable if not isinstance(texts, Unusable)]

    def student_task(self) -> "Subject":
        """Return what a student of this predictor learns."""
        from toolkit.students.models import Subject

        return Subject(self.assets.task, self.method, self.assets.export)

    def follow_student(self, folder: Path) -> None:
        """From now on, let the certified student in this folder take the easy rows."""
        from toolkit.students import store
        from toolkit.students.cascade import StudentCascade

        with self._lock:
            if folder != self._student_folder:
                local = cached_copy(folder, store.INDEX, "To start again, add --restart.")
                plan, shortcut, _ = store.load(local, store.read_index(local), self.student_task(), self.device)
                self._cascades = {digest(plan): StudentCascade(Cascade(self.method, plan, self.backend), shortcut)}
                self._student_folder = folder

    def cascade(self, plan: Plan) -> Cascade:
        """Return the tiers that answer rows under a plan."""
        with self._lock:
            key = digest(plan)
            if key not in self._cascades:
                current = next(iter(self._cascades.values()), None)
                self._cascades[key] = current.under(plan) if current else Cascade(self.method, plan, self.backend)
            return self._cascades[key]

    def predict(self, rows: Sequence[Texts], plan: Plan, rank: int = 0, advance: Advance = no_progress) -> Predicted:
        """Answer rows. Under one plan, a row's answer depends on that row alone.

        Args:
            rows: The texts of each row. A row that cannot be scored gets an error in place of an answer.
            plan: From `fit`.
            rank: Where several threads predict at once, the lowest rank has the models first.
            advance: Hears of finished rows.
        """
        cascade = self.cascade(plan)
        records = cascade.score(rows, rank, advance)
        tier_names = {Outcome.STUDENT: "student", Outcome.FAST: cascade.fast, Outcome.EXACT: "fp32"}
        counts = np.bincount(records["outcome"], minlength=len(tier_names))
        audited = np.flatnonzero(~np.isnan(records["audit"])).tolist()
        return Predicted(
            self._predictions(rows, records, tier_names if cascade.names_tiers else None),
            {name: int(counts[outcome]) for outcome, name in tier_names.items() if counts[outcome]},
            int(records["shortened"].sum()),
            [AuditedRow(at, row_key(tuple(rows[at])).hex(), float(records["audit"][at])) for at in audited],
        )

    def _predictions(
        self, rows: Sequence[Texts], records: Array, tier_names: dict[Outcome, str] | None
    ) -> list[Prediction]:
        predictions = self.method.decision.predictions(np.ascontiguousarray(records["logits"]))
        demonstrator = self.method.scorer.prompts.demonstrator
        if demonstrator and self.method.shows_demonstrations:
            for at, shown in enumerate(records["demonstrations"]):
                predictions[at] = structs.replace(predictions[at], demonstrations=demonstrator.lines(shown))
        if tier_names:
            for at, outcome in enumerate(records["outcome"].tolist()):
                predictions[at] = structs.replace(predictions[at], by=tier_names.get(outcome))
        for at in np.flatnonzero(records["outcome"] > Outcome.EXACT).tolist():
            predictions[at] = Prediction(None, None, None, ERROR_CAUSES.get(records["outcome"][at]) or str(rows[at]))
        return predictions
