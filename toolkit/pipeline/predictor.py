"""The Predictor: a task and its loaded models. It fits a plan on a sample, and predicts any rows under the plan."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from msgspec import structs

from toolkit.backends.base import ENCODER, MAIN, Backend, OutputMemo
from toolkit.backends.devices import Device
from toolkit.backends.engine import Engine, OnnxBackend, prefix_cache
from toolkit.backends.export import LINEAR, OutputHead
from toolkit.backends.replay import SampleCache
from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.inputs import SAMPLE_BYTES
from toolkit.errors import UsageError
from toolkit.reporting import Advance, ShowStep, no_progress
from toolkit.scoring.decisions import MultiLabel, Prediction, SingleLabel
from toolkit.scoring.head import AdaptiveHead, Checked
from toolkit.scoring.learned import fingerprint
from toolkit.scoring.method import Method
from toolkit.scoring.tier_fitting import USUAL_ROWS, affordable, fit_plan, largest_sample, sample_size, supports
from toolkit.scoring.tiers import ERROR_CAUSES, AuditedRow, Cascade, Outcome, Plan
from toolkit.storage import cached_copy, digest
from toolkit.task.spec import DEFAULT_MODEL, Task
from toolkit.task.template import Unusable, Values, row_key
from toolkit.tokens import Array

if TYPE_CHECKING:
    from toolkit.distillation.models import StudentTask

log = logging.getLogger(__name__)

Texts = Values | Unusable  # what a task reads of one row, or why it cannot

_LEAST_TOKENS = 16  # that a row counts for, however short it is
_WEIGHTS_PER_THREAD = 500_000  # One interpreter feeds a CPU thread for every so many weights of the model.
_SCORES_PER_TOKEN = 4  # A row's scores take about as much memory as one token for so many labels.

_FEWEST_FOREIGN_CHARACTERS = 100  # A few words in another language may be names, and do not change the models.
EXACT = "exact scores were asked for"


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
            method = Method.of(assets.task, assets.export, config.min_score, assets.pool, offsets, assets.encoder)
            if assets.learned and assets.learned.label_vectors:
                method.scorer.use_label_vectors(assets.learned.label_vectors)
            if assets.precomputed and assets.precomputed.made_for == assets.prompts_digest:
                method.scorer.use_precomputed(assets.precomputed)
            self.method = replace(method, shows_demonstrations=config.show_demonstrations)
        pasts = prefix_cache(assets.export.folder, assets.export.manifest, self.method.scorer.prompts.prefixes)
        self.engines = {MAIN: self._load(MAIN, self.method.scorer.output_head, device).with_prefix_cache(pasts)}
        self.device = self.engines[MAIN].device
        for role in assets.exports.keys() - {MAIN}:
            self.engines[role] = self._load(role, "words", self.device)
        if assets.pool:
            assets.pool.encoder_engine = self.engines.get(ENCODER)
        self._cascades: dict[str, Cascade] = {}  # by the digest of their plans
        self._student_folder: Path | None = None
        self._lock = threading.Lock()
        self._alternatives: dict[str, Predictor] = {}  # with other models, by the digest of their tasks

    def _load(self, role: str, output_head: OutputHead, device: Device | None) -> Engine:
        loaded = {} if self.assets.engines is None else self.assets.engines
        export = self.assets.exports[role]
        if device and (device.kind == LINEAR) != (export.manifest.model_type == LINEAR):
            device = None  # A linear student runs on the CPU, whatever the run's other tasks run on.
        if (export.digest, output_head) not in loaded:
            name = self.config.device if self.config.ray is None else "cpu"  # A cluster's driver may have no GPU.
            engine = (
                Engine(export, device, output_head)
                if device
                else Engine.open(export, name, self.config.threads, output_head)
            )
            loaded[export.digest, output_head] = engine
        return loaded[export.digest, output_head]

    def for_sample(self, sample: Sequence[Texts], *, more_calls: bool = False) -> "Predictor":
        """Return the predictor whose models suit a corpus's languages. That is this one, if the task names its own.

        Args:
            sample: Rows of the corpus.
            more_calls: Whether to keep the language identifier loaded.
        """
        if self.assets.open_models is None:
            return self
        from toolkit.scoring.languages import ENGLISH, detect_languages

        if not sample and self.assets.examples:
            sample = self.assets.examples.rows
        texts = [" ".join(values) for values in sample if not isinstance(values, Unusable)]
        languages = detect_languages(texts, keep_loaded=more_calls)
        foreign_characters = (1 - languages.shares.get(ENGLISH, 0)) * sum(map(len, texts))
        if not languages.multilingual or foreign_characters < _FEWEST_FOREIGN_CHARACTERS:
            return self
        task = self._task_with(languages.nli_model, languages.encoder)
        if task != self.assets.task:
            log.info("The corpus's languages are %s: using %s.", languages.describe(), " and ".join(task.models))
        return self._for_task(task)

    def for_plan(self, plan: Plan) -> "Predictor":
        """Return the predictor with the models that a plan was fitted with, where the task leaves them open."""
        return self._for_task(self._task_with(*plan.models)) if self.assets.open_models and plan.models else self

    def for_unfinished_run(self, task_digest: object) -> "Predictor":
        """Return the predictor with the models that a run began with, and with the plain prompts of release 0.3."""
        plain = structs.replace(self.assets.task, chat=None)
        if plain != self.assets.task and digest(plain) == task_digest:
            log.info("The unfinished run began without the chat template, and goes on without it.")
            loaded = {(self.assets.export.digest, self.method.scorer.output_head): self.engines[MAIN]}
            assets = self.assets._replace(task=plain, engines=loaded)
            return Predictor(self.config.with_assets(assets), assets, self.device)
        if self.assets.open_models is None:
            return self
        from toolkit.scoring.languages import MULTILINGUAL_ENCODER, MULTILINGUAL_NLI

        multilingual = self._task_with(MULTILINGUAL_NLI, MULTILINGUAL_ENCODER)
        if digest(multilingual) == task_digest:
            return self._for_task(multilingual)
        entailment = self._task_with(DEFAULT_MODEL, None)
        if not self.assets.examples and entailment != self.assets.task and task_digest in entailment.released_digests():
            log.info("The unfinished run began with entailment alone, and goes on with that.")
            return self._for_task(entailment)
        return self

    def _task_with(self, model: str, encoder: str | None = None) -> Task:
        """Return the task with these models in the places that it leaves open."""
        assert self.assets.open_models is not None
        names = {"model": model, "encoder": encoder}
        return structs.replace(self.assets.task, **{key: names[key] for key in self.assets.open_models.keys})

    def _for_task(self, task: Task) -> "Predictor":
        open_models = self.assets.open_models
        if open_models is None or task == self.assets.task:
            return self
        if digest(task) not in self._alternatives:
            assets = self.assets._replace(task=task, export=open_models.export(task.model, False))
            if "encoder" in open_models.keys:
                assets = assets._replace(encoder=open_models.export(task.encoder, True) if task.encoder else None)
            self._alternatives[digest(task)] = Predictor(self.config.with_assets(assets), assets, self.device)
        return self._alternatives[digest(task)]

    @property
    def could_use_student(self) -> bool:
        """Whether `--agreement` is possible for this task and model."""
        has_classes = isinstance(self.method.decision, SingleLabel | MultiLabel)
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
        with OnnxBackend(self.engines[MAIN], self.engines) as backend:
            yield self.on(backend)

    def row_tokens(self, texts: Texts) -> float:
        """Estimate the work on a row in tokens, over all its prompts."""
        scorer = self.method.scorer
        tokens = 0 if isinstance(texts, Unusable) else scorer.prompts.tokens(texts, self.method.windows)
        return max(tokens, _LEAST_TOKENS) * scorer.cost + len(scorer.names) / _SCORES_PER_TOKEN

    def take_sample[AnyRow](
        self, rows: Iterable[AnyRow], size_of: Callable[[AnyRow], int]
    ) -> tuple[list[AnyRow], bool]:
        """Return as many of the first rows as fitting could use, and whether a limit ended them."""
        sample: list[AnyRow] = []
        most_rows = largest_sample(self.method)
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
        is_random: bool = True,
        show_step: ShowStep = no_progress,
    ) -> Plan:
        """Fit a plan, or check that an earlier one can be followed here.

        Args:
            sample: Rows like those to come, in random order.
            has_more: Whether the corpus has rows beyond the sample.
            plan: An earlier plan. If this device cannot run its fast tier, its head and calibration are kept.
            advance: Hears of the sample's rows as they are scored. `predict` does not score or report them again.
            exact_reason: Why the plan must use fp32 alone, if it must.
            is_random: Whether the sample is drawn from the whole corpus, and is not just its start.
            show_step: Hears how far the fitting of a head has come.

        Raises:
            UsageError: The earlier plan was fitted for another model or task.
        """
        made_for = digest(self.identity)
        if plan is not None:
            scorer = self.method.scorer
            has_offsets = len(plan.offsets) == len(scorer.names) * len(scorer.prompts.patterns)
            has_head = bool(plan.head) == bool(scorer.sample_rows)
            if plan.made_for not in ("", made_for) or not has_offsets or not has_head:
                raise UsageError("The plan was fitted for another model, task or minimum score. Fit one here.")
            if self.config.exact:
                plan = plan.exact(EXACT)
            if plan.precision in ("fp32", self.backend.device.fast) and supports(
                self.method, plan.precision, self.backend
            ):
                return structs.replace(plan, made_for=made_for)
            log.warning("The plan uses %s, which %s cannot run: fitting its tiers anew.", plan.precision, self.device)
        return self.refit(sample, has_more, plan, advance, exact_reason, is_random, show_step)

    def refit(
        self,
        sample: Sequence[Texts],
        has_more: bool,
        earlier: Plan | None,
        advance: Advance,
        exact_reason: str = "",
        is_random: bool = True,
        show_step: ShowStep = no_progress,
    ) -> Plan:
        """Fit new tiers, and keep the head and calibration of an earlier plan if there is one. See `fit`."""
        backend = self.backend
        head = earlier.head if earlier else self.assets.head
        with ExitStack() as stack:
            if head is None and self.method.scorer.sample_rows:
                backend = stack.enter_context(self.keeping_outputs(len(sample)))
                head = self.fit_head(sample, backend, is_random, show_step)
            plan, logit_cache = fit_plan(
                self.method.with_head(head),
                self.fitting_rows(sample),
                backend,
                advance,
                why_exact=EXACT if self.config.exact else exact_reason,
                large=has_more or len(sample) >= sample_size(self.method),
                known_offsets=earlier.offsets if earlier else None,
                is_only_job=self.assets.is_for_one_job,
            )
        models = self.assets.task.models if self.assets.open_models else ()
        plan = structs.replace(plan, made_for=digest(self.identity), head=head, models=models)
        if logit_cache or head:
            cascade = Cascade(self.method, plan, backend)
            if logit_cache:
                cascade.adopt(logit_cache)
            self._cascades = {plan.key: cascade}
        return plan

    @contextmanager
    def keeping_outputs(self, sample_rows: int) -> Iterator[Backend]:
        """Yield a backend that runs no sequence of this block twice, and save its outputs for rounds with examples.

        Only such a round reads what is saved. A run without examples saves only a sample that is slow to run again.
        """
        cache = SampleCache(self.backend, {role: export.digest for role, export in self.assets.exports.items()})
        memo = OutputMemo(self.backend, load=cache.load if self.assets.examples else None)
        yield memo
        memo.is_recording = False
        if self.assets.examples or sample_rows >= USUAL_ROWS:
            cache.save(memo)

    def fit_head(
        self, sample: Sequence[Texts], backend: Backend, is_random: bool = True, show_step: ShowStep = no_progress
    ) -> AdaptiveHead | None:
        """Return what the method learns from a sample, if it learns anything. See `fit`."""
        rows = [texts for texts in sample if not isinstance(texts, Unusable)]
        if len(rows) >= USUAL_ROWS:
            log.info("Adapting to %s rows of the corpus, before the first output.", f"{len(rows):,}")
        scorer = self.method.scorer
        return scorer.fit_head(rows, backend, is_random=is_random, examples=self.assets.examples, show_step=show_step)

    def fitting_rows(self, sample: Sequence[Texts]) -> list[Values]:
        """Return the rows of a sample that a plan is fitted on."""
        rows = sample[: affordable(self.method, sample)]
        return [texts for texts in rows if not isinstance(texts, Unusable)]

    def student_task(self) -> "StudentTask":
        """Return what a student of this predictor learns."""
        from toolkit.distillation.models import StudentTask

        return StudentTask(self.assets.task, self.method, self.assets.export)

    def follow_student(self, folder: Path) -> None:
        """From now on, let the certified student in this folder take the easy rows."""
        from toolkit.distillation import store
        from toolkit.distillation.cascade import StudentCascade

        with self._lock:
            if folder != self._student_folder:
                local = cached_copy(folder, store.INDEX, "To start again, add --restart.")
                plan, router, _ = store.load(local, store.read_index(local), self.student_task(), self.device)
                self._cascades = {plan.key: StudentCascade(Cascade(self.method, plan, self.backend), router)}
                self._student_folder = folder

    def cascade(self, plan: Plan) -> Cascade:
        """Return the tiers that answer rows under a plan."""
        with self._lock:
            key = plan.key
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
        predictions = self._predictions(rows, records, tier_names if cascade.names_tiers else None)
        if plan.head and plan.head.checked:
            predictions = list(map(partial(self._as_checked, plan.head.checked), rows, predictions))
        return Predicted(
            predictions,
            {name: int(counts[outcome]) for outcome, name in tier_names.items() if counts[outcome]},
            int(records["shortened"].sum()),
            [AuditedRow(at, row_key(tuple(rows[at])).hex(), float(records["audit"][at])) for at in audited],
        )

    def _as_checked(self, checked: Checked, texts: Texts, prediction: Prediction) -> Prediction:
        """Return a row's checked answer if it has one, with scores of 1 and 0, and else its prediction."""
        if isinstance(texts, Unusable) or (key := fingerprint(texts)) not in checked.answers:
            return prediction
        answer = checked.answers[key]
        given = answer if isinstance(answer, list) else [answer]
        scores = {name: float(name in given) for name in self.method.decision.names}
        return Prediction(copy(answer), max(scores.values()), scores, by=prediction.by and "examples")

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
