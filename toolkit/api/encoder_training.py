"""From examples to a bundle on a sentence encoder, which is tuned only where held-out examples show that it pays.

1. The adaptive method's head is fitted to the examples and to a sample of the unlabelled rows, and cross-validated.
2. Every fifth example of each label is set aside, up to 1,000. Dev examples take their place if there are any.
3. With under ten examples a label, or under six mistakes on those, a comparison could hardly show a gain, and the head
   is the bundle.
4. Otherwise the encoder is tuned on the other examples, and gets a head of its own. It is kept if it leads by more than
   a standard error, so the winner's figure flatters a little. The last head learns from the examples that were set
   aside too, but never from dev.

Tuning changes only the top quarter of the layers, so the others run once. It reads 128 tokens of a text, and 250,000 in
all.
"""

import logging
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import structs

from toolkit.api import bundles
from toolkit.api import examples as reading
from toolkit.api.checked import with_labels_in
from toolkit.api.selection import Selection, could_show_gain, is_better
from toolkit.backends.base import ENCODER, MAIN
from toolkit.backends.export import CHECKPOINT, LEARNED, Export, write_bundle
from toolkit.config import ModelAssets, RunConfig
from toolkit.corpus.source import Source
from toolkit.errors import UsageError
from toolkit.examples.gold import GoldColumn
from toolkit.examples.labelled import Labelled, read_examples
from toolkit.pipeline.predictor import Predictor
from toolkit.reporting import Progress
from toolkit.scoring import similarity
from toolkit.scoring.adaptive import why_not_default, why_unsuited
from toolkit.scoring.certificate import Share
from toolkit.scoring.embedding import Embedder
from toolkit.scoring.learned import CheckedRows, Learned, fingerprint, fingerprints
from toolkit.storage import digest, local_stand_in, write_record
from toolkit.task.answers import Answers, ClassNames
from toolkit.task.spec import Task, model_of
from toolkit.task.template import Values
from toolkit.tokens import Array
from toolkit.train import measure, splits
from toolkit.train.data import TrainingData, split
from toolkit.train.options import Options

log = logging.getLogger(__name__)

_HELD_OUT_EVERY, _MOST_HELD_OUT = 5, 1000
_TUNED_TOKENS = 128  # of each text
_MOST_TUNED_TOKENS = 250_000  # For a base model, their states take 750 MB.

OpenedRows = Source | Iterable[Any]


class TaughtTask(NamedTuple):
    """A task with all its labels, and the examples that were drawn for it."""

    task: Task
    added: list[str]  # the labels that came from the examples
    data: TrainingData
    out_of_scope: list[Values]  # the examples that no label fits, where the task has no way to learn that


class EncoderTraining(NamedTuple):
    """What `train_encoder` did."""

    selection: Selection
    steps: int
    seconds: float


def read_taught_task(
    task: Task,
    examples: OpenedRows,
    dev: OpenedRows | None,
    options: Options,
    *,
    gold: str,
    class_names: ClassNames | None,
    text_field: str | None,
) -> TaughtTask:
    """Read and draw the examples. A task with no labels gets theirs. The arguments are those of `train_bundle`.

    Raises:
        ToolkitError: A row has no usable text or answer, or the examples have fewer than two labels.
    """
    source = examples if isinstance(examples, Source) else None
    name, every_row, read = reading.rows_to_read(examples, task, text_field, gold)
    rows = list(every_row)
    added = []
    if not task.labels:
        task = with_labels_in([(source, rows)], task, gold, class_names)
        added = list(task.labels)
    answers = Answers("multi-label" if task.multi_label else "single-label", list(task.labels), task.none_label)
    known = read_examples(rows, name, read, GoldColumn(gold, answers, source, class_names))
    held_out = None if dev is None else reading.labelled(dev, task, answers, text_field, gold, class_names)
    data = split(known.labelled, held_out, task, answers, options)
    return TaughtTask(task, added, data, [] if options.shots or options.total else known.out_of_scope)


@dataclass
class _Trainer:
    """Fits heads and tunes the encoder, for one task and one sample of a corpus."""

    assets: ModelAssets  # with the frozen encoder, and no head
    taught: TaughtTask
    task_file: Path | None
    options: Options
    sample: list[Values]
    is_random: bool
    device: str
    threads: int | None
    progress: bool
    scratch: Path
    steps: int = 0  # of tuning

    def predictor(self, assets: ModelAssets) -> Predictor:
        """Return a predictor for the assets, on the device that was asked for."""
        return Predictor(RunConfig.of(assets, device=self.device, threads=self.threads), assets)

    def with_head(self, assets: ModelAssets, examples: Sequence[Labelled]) -> ModelAssets:
        """Return the assets with a head that is fitted to the examples, unless they are an encoder alone."""
        if assets.encoder is None:
            return assets
        checked = _checked_rows(examples, self.taught)
        predictor = self.predictor(assets._replace(examples=checked))
        log.info("Fitting a head to %s examples.", f"{len(examples):,}")
        with Progress(None, 0, self.progress) as bar:
            fitted = bundles.with_fitted_head(predictor, self.sample, self.is_random, bar.show_step)
        return fitted._replace(examples=None)

    def right_answers(self, assets: ModelAssets, examples: Sequence[Labelled]) -> Array:
        """Mark the examples that get their own answer from a bundle of these assets: [examples]."""
        rows = [example.values for example in examples]
        with self.predictor(assets).running() as running, Progress(len(rows), 0, self.progress) as bar:
            plan = running.fit(rows, has_more=False, advance=bar.advance)
            predictions = running.predict(rows, plan, advance=bar.advance).predictions
        pairs = zip(predictions, examples, strict=True)
        return np.array([_as_set(prediction.label) == _as_set(example.answer) for prediction, example in pairs])

    def tuned(self, examples: Sequence[Labelled]) -> ModelAssets:
        """Tune the encoder, save it in the scratch folder, and return the assets with its export."""
        from toolkit_export import cache

        name = self.assets.task.encoder or self.assets.task.model
        checkpoint = self.scratch / "training" / CHECKPOINT
        prototypes = self._tune(name, examples, checkpoint)
        log.info("Exporting the tuned encoder.")
        (exported := self.scratch / "export").mkdir()
        cache.run_exporter(name, checkpoint, exported, True)
        if self.assets.encoder:
            return self.assets._replace(encoder=Export.open(exported))
        export = replace(Export.open(exported), revision=self.assets.export.revision)
        label_vectors = dict(zip(self.assets.task.labels, prototypes.astype(float).round(7).tolist(), strict=True))
        learned = Learned(method="contrastive", settings={}, source_task="", label_vectors=label_vectors)
        return self.assets._replace(export=export, learned=learned)

    def _tune(self, name: str, examples: Sequence[Labelled], checkpoint: Path) -> Array:
        """Write the tuned encoder as a checkpoint, and return each label's mean vector under it."""
        from toolkit.train import contrastive, hardware
        from toolkit.train.job import load_network
        from toolkit_export import source

        task = self.assets.task
        answers = Answers.of(task)
        role = ENCODER if self.assets.encoder else MAIN
        most_tokens = min(task.max_tokens or _TUNED_TOKENS, _TUNED_TOKENS)
        embedder = Embedder(self.assets.exports[role], role, windows=False, max_tokens=most_tokens)
        with self.predictor(self.assets).running() as running:
            scale = similarity.logit_scale(embedder, partial(running.backend.run, precision="fp32", model=role))

        # The examples take turns by class, so that the limit on tokens cuts the largest classes.
        classes = [answers.classes(example.answer) or [""] for example in examples]
        order = splits.in_all([example.line for example in examples], classes, len(examples), self.options.seed)
        examples = [examples[index] for index in order]
        by_label = similarity.default_label_texts(task)
        label_marks = np.eye(len(by_label), dtype=bool).repeat([len(texts) for texts in by_label], axis=0)
        marks = np.concatenate([label_marks, measure.targets(answers, examples) > 0])
        texts = [text for texts in by_label for text in texts] + [" ".join(example.values) for example in examples]
        sequences = embedder.render(texts).sequences
        kept = np.flatnonzero(np.cumsum(sequences.input_ids.lengths) <= _MOST_TUNED_TOKENS)

        processor = hardware.torch_device(self.device)
        with hardware.session(processor, self.threads, self.options.seed):
            folder = source.locate(model_of(name, self.task_file), encoder=True)
            network = load_network(name, folder, processor, encoder=True)
            (recipe,) = self.options.recipes("contrastive", len(kept), network.width)
            log.info("Tuning %s on %s examples, on %s.", name, f"{len(kept) - len(label_marks):,}", processor)
            prototypes = contrastive.tune(
                network, sequences.take(kept), marks[kept], scale, recipe, self.options.seed, self.progress
            )
            network.save(checkpoint)
        self.steps = recipe.steps
        return prototypes


def _as_set(answer: str | float | list[str] | None) -> set[object]:
    return {*answer} if isinstance(answer, list) else {answer}


def _checked_rows(examples: Sequence[Labelled], taught: TaughtTask) -> CheckedRows:
    """Where a text has several answers, the last one holds."""
    pairs = [(values, None) for values in taught.out_of_scope] + [example[1:] for example in examples]
    by_key = dict(sorted({fingerprint(pair[0]): pair for pair in pairs}.items()))
    answers = {key: answer for key, (_, answer) in by_key.items()}
    return CheckedRows([values for values, _ in by_key.values()], answers, taught.added, 0)


def _cross_validated(assets: ModelAssets) -> Share | None:
    validation = assets.head and assets.head.checked and assets.head.checked.validation
    if not validation:
        return None
    return Share.of(np.arange(validation.rows) < round(validation.accuracy * validation.rows))


def _without_validation(assets: ModelAssets) -> ModelAssets:
    """A tuned encoder has seen the examples, so cross-validating its head on them says nothing."""
    if not assets.head or not assets.head.checked:
        return assets
    checked = structs.replace(assets.head.checked, validation=None, tuned_encoder=True)
    return assets._replace(head=structs.replace(assets.head, checked=checked))


def _held_out_split(taught: TaughtTask, seed: int) -> TrainingData:
    """Return the dev examples if there are any, and else set some of the training examples aside."""
    if taught.data.dev:
        return taught.data
    examples = taught.data.train
    classes = [Answers.of(taught.task).classes(example.answer) for example in examples]
    drawn = splits.every_nth([example.line for example in examples], classes, _HELD_OUT_EVERY, seed)
    held_out = {fingerprint(examples[index].values): examples[index] for index in drawn[:_MOST_HELD_OUT]}
    rest = [example for example in examples if fingerprint(example.values) not in held_out]
    return TrainingData(rest, list(held_out.values()))


def _as_named(trainer: _Trainer) -> tuple[ModelAssets, Selection]:
    """Train by the method that the user asked for."""
    method = trainer.options.method
    data = trainer.taught.data
    if method == "contrastive":
        assets = _without_validation(trainer.with_head(trainer.tuned(data.train), data.train))
    else:
        assets = trainer.with_head(trainer.assets, data.train)
    if data.dev:
        accuracy = Share.of(trainer.right_answers(assets, data.dev))
        return assets, Selection(method, "as asked", {method: accuracy}, "on the dev examples")
    if estimate := _cross_validated(assets):
        return assets, Selection(method, "as asked", {method: estimate}, "by cross-validation")
    return assets, Selection(method, "as asked")


def _by_measurement(trainer: _Trainer) -> tuple[ModelAssets, Selection]:
    """Fit a head on the frozen encoder, and replace it if a tuned encoder does better on held-out examples."""
    data = trainer.taught.data
    trial = _held_out_split(trainer.taught, trainer.options.seed)
    frozen = trainer.with_head(trainer.assets, data.train)
    per_label = len(data.train) / len(trainer.taught.task.labels)
    untried = "tuning was not tried, since there are too few examples or mistakes to show a gain"
    if not data.dev:
        estimate = _cross_validated(frozen)
        if estimate is None:
            return frozen, Selection("adaptive", untried)
        if not could_show_gain((1 - estimate.value) * len(trial.dev), per_label):
            return frozen, Selection("adaptive", untried, {"adaptive": estimate}, "by cross-validation")

    measured_by = "on the dev examples" if data.dev else "on examples that were set aside for the comparison"
    baseline = frozen if data.dev else trainer.with_head(trainer.assets, trial.train)
    frozen_right = trainer.right_answers(baseline, trial.dev)
    accuracy = {"adaptive": Share.of(frozen_right)}
    if not could_show_gain((~frozen_right).sum(), per_label):
        return frozen, Selection("adaptive", untried, accuracy, measured_by)

    log.info("With the frozen encoder, the held-out accuracy is %s. Trying to tune it.", accuracy["adaptive"])
    tuned = trainer.tuned(trial.train)
    candidate = trainer.with_head(tuned, trial.train)
    tuned_right = trainer.right_answers(candidate, trial.dev)
    accuracy["contrastive"] = Share.of(tuned_right)
    if not is_better(tuned_right, frozen_right):
        return frozen, Selection("adaptive", "tuning gained no more than chance could", accuracy, measured_by)
    final = candidate if data.dev else trainer.with_head(tuned, data.train)
    return _without_validation(final), Selection("contrastive", "tuning did better", accuracy, measured_by)


def _check_task(task: Task, task_file: Path | None, method: str, has_corpus: bool) -> None:
    from toolkit_export import source

    if reason := why_unsuited(task) if task.encoder else why_not_default(task, has_examples=True):
        raise UsageError(
            f"A sentence encoder cannot learn this task: {reason}. Change that, or tune an NLI model or a masked LM "
            "with --method finetune."
        )
    if task.encoder or not task.model:
        return
    if method == "adaptive" or not source.is_sentence_encoder(model_of(task.model, task_file)):
        raise UsageError(f"--method {method} needs a sentence encoder. Name one with --encoder, or leave out --model.")
    if task.multi_label or task.none_label or has_corpus:
        given = "--unlabeled" if has_corpus else "--multi-label" if task.multi_label else "--none-label"
        raise UsageError(
            f"{given} needs the adaptive method's head, and --model {task.model} trains the encoder alone. Name it "
            "with --encoder (`encoder` in a task)."
        )


def train_encoder(
    taught: TaughtTask,
    task_file: Path | None,
    unlabeled: OpenedRows | None,
    folder: Path,
    options: Options,
    *,
    text_field: str | None,
    device: str,
    threads: int | None,
    overwrite: bool,
    progress: bool,
) -> EncoderTraining:
    """Train by the method "auto", "adaptive" or "contrastive", and write the bundle.

    Args:
        taught: The task and its examples.
        task_file: The file that the task came from, if any.
        unlabeled: A corpus, to which the head is fitted too.
        folder: The bundle's folder.
        options: The method, the seed, and any changes to the schedule of tuning.
        text_field: The corpus's field that holds the text, if it has to be named.
        device: Where the models run.
        threads: The CPU's threads.
        overwrite: Whether an earlier bundle may be replaced.
        progress: Whether to draw progress bars.

    Raises:
        ToolkitError: The task does not suit the method or its models, training diverges, or the bundle cannot be
            written.
    """
    _check_task(taught.task, task_file, options.method, unlabeled is not None)
    assets = bundles.load_models(taught.task, task_file, device, has_examples=True)._replace(engines={})
    started = time.perf_counter()
    sample = bundles.sample_to_fit(unlabeled, text_field, assets, options.unlabeled_rows)
    if assets.open_models:
        predictor = Predictor(RunConfig.of(assets, device=device, threads=threads), assets)
        assets = predictor.for_sample(sample or [example.values for example in taught.data.train]).assets
    assets = assets._replace(open_models=None)

    beside_output = local_stand_in(folder).parent
    beside_output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.training-", dir=beside_output) as name:
        scratch = Path(name)
        is_random = bundles.can_be_sampled(unlabeled)
        trainer = _Trainer(assets, taught, task_file, options, sample, is_random, device, threads, progress, scratch)
        assets, selection = (_by_measurement if options.method == "auto" else _as_named)(trainer)
        seconds = time.perf_counter() - started
        is_tuned = selection.method == "contrastive"
        steps = trainer.steps if is_tuned else 0
        record = scratch / ("training" if is_tuned else "frozen") / LEARNED
        record.parent.mkdir(exist_ok=True)
        write_record(record, _record(taught, options, selection, steps, assets.learned))
        write_bundle(
            folder,
            assets.export,
            assets.task,
            task_file,
            None,
            record,
            overwrite=overwrite,
            encoder=assets.encoder,
            head=assets.head,
        )
    return EncoderTraining(selection, steps, seconds)


def _record(taught: TaughtTask, options: Options, selection: Selection, steps: int, tuned: Learned | None) -> object:
    data = taught.data
    learned = Learned(
        method=selection.method,
        settings={"examples": len(data.train), **asdict(options), "steps": steps, "selection": selection},
        source_task=digest(taught.task),
        label_vectors=tuned.label_vectors if tuned else None,
        seen=fingerprints([*(example.values for example in [*data.train, *data.dev]), *taught.out_of_scope]),
    )
    return msgspec.to_builtins(learned, order="deterministic")
