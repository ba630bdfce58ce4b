"""From a task and a few examples to a trained bundle."""

import logging
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import structs

from toolkit.api import examples as reading
from toolkit.api.bundles import StrPath, demonstration_examples, examples_path, pool_of
from toolkit.api.examples import Rows
from toolkit.api.labeler import with_keywords
from toolkit.backends.devices import check_device_name
from toolkit.backends.export import CHECKPOINT, LEARNED, LINEAR, Export, check_replaceable, write_bundle
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.examples.labelled import as_demonstrations
from toolkit.reporting import Printed, format_summary, shows_progress
from toolkit.scoring.adaptive import why_not_default
from toolkit.scoring.learned import Learned, fingerprints
from toolkit.scoring.pool import INDEX, ExamplePool
from toolkit.storage import as_path, digest, local_stand_in, read_record, sole_writer, write_record
from toolkit.task.answers import Answers, ClassNames
from toolkit.task.spec import Demonstrations, Task, given_task, model_of
from toolkit.task.template import Values
from toolkit.train.data import TrainingData, split, with_swapped_choices
from toolkit.train.measure import NAMES
from toolkit.train.options import ENCODER_METHODS, Options

if TYPE_CHECKING:
    from toolkit.api.held_out import HeldOut
    from toolkit.api.selection import Selection
    from toolkit.train.job import TrainingJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training(Printed):
    """What a training run did. It prints as the command's closing summary.

    Attributes:
        bundle: The bundle's folder.
        examples: The number of examples.
        steps: The number of updates, or 0 where only a head was fitted.
        seconds: The time of training, without loading and export.
        dev_examples: The number of dev rows.
        dev_score: The score on those. The weights were chosen by it, so it flatters.
        measure: The name of the metric that `dev_score` is.
        held_out: For the method "linear", what cross-validation showed: `accuracy`, `micro_f1`, each label's `recall`,
            and `suspects`, the rows likeliest to be mislabelled, each with its `line`, `given`, `predicted` and `text`.
        selection: For a sentence encoder, the accuracies that were measured, and the `method` that was chosen.
    """

    bundle: Path
    examples: int
    steps: int
    seconds: float  # of training, without loading and export
    dev_examples: int
    dev_score: float | None  # The checkpoint was chosen by it, so it flatters.
    measure: str
    held_out: "HeldOut | None" = None  # what cross-validation showed, for the method "linear"
    selection: "Selection | None" = None  # what was measured and chosen, for a sentence encoder

    def __str__(self) -> str:
        lines = {"bundle": str(self.bundle)}
        work = f"{self.steps:,} steps" if self.steps else "a head"
        lines["trained"] = f"{work} on {self.examples:,} examples in {self.seconds:,.0f} s"
        if self.selection:
            return format_summary(lines | self.selection.lines())
        if self.dev_score is not None:
            lines["dev"] = f"{self.measure} {self.dev_score:.3f} on {self.dev_examples:,} examples"
        if self.held_out is None:
            return format_summary(lines)
        return f"{format_summary(lines | self.held_out.lines())}\n\n{self.held_out.suspects_table()}".rstrip()


class _Trained(msgspec.Struct):
    """Marks trained weights as whole, so that a run which is interrupted while exporting need not train again."""

    format: int
    key: str
    task: Task
    steps: int
    seconds: float
    dev_score: float | None


def _unlabelled_rows(options: Options, labels: int) -> int:
    return options.unlabeled_rows or (10_000 * labels if options.published else max(2000, 100 * labels))


def _pool(task: Task, task_file: Path | None, examples: object, data: TrainingData, device: str) -> ExamplePool | None:
    """Demonstrations that come from the examples' own file are the drawn ones alone, so that none leaks in."""
    if task.demonstrations is None:
        return None
    path = examples_path(task.demonstrations, task_file)
    same = isinstance(examples, Source) and examples.path and path.resolve() == examples.path.resolve()
    if same or not task.demonstrations.examples:
        return pool_of(task, task_file, as_demonstrations(data.train, task, "The training split"), device)
    return pool_of(task, task_file, demonstration_examples(task, task_file), device)


def _train(job: "TrainingJob", source_task: str, out_of_scope: list[Values]) -> _Trained:
    from toolkit.train import finetune, knowprompt, pet
    from toolkit_export import source

    options = job.options
    data = job.data
    folder = job.scratch / "training"
    student = options.student and source.fingerprint(job.student)
    key = digest([job.model_key, job.task, options, data, job.pool and job.pool.identity, source_task, student])
    with suppress(ToolkitError):
        if (earlier := read_record(job.scratch / "trained.json", _Trained, 1, "")).key == key:
            log.info("Using the weights that an interrupted run had finished.")
            return earlier
    shutil.rmtree(job.scratch, ignore_errors=True)
    folder.mkdir(parents=True)
    trainers = {"pet": pet.pet, "ipet": pet.pet, "knowprompt": knowprompt.knowprompt}
    started = time.perf_counter()
    result = trainers.get(options.method, finetune.finetune)(job)
    seconds = time.perf_counter() - started
    result.network.save(folder / CHECKPOINT)
    seen = TrainingData([*data.train, *data.dev], [], out_of_scope).rearranged(job.task, result.task)
    learned = Learned(
        method=options.method,
        settings={"model": job.task.model, "examples": len(data.train), **asdict(options), "steps": result.steps},
        source_task=source_task,
        offsets=result.offsets,
        seen=fingerprints([*(example.values for example in seen.train), *seen.unlabelled]),
    )
    write_record(folder / LEARNED, msgspec.to_builtins(learned, order="deterministic"))
    trained = _Trained(1, key, result.task, result.steps, seconds, result.dev_score)
    write_record(job.scratch / "trained.json", trained)
    return trained


def _with_method(options: Options, task: Task, task_file: Path | None) -> Options:
    """Replace the method "auto" where the task or the options leave no choice."""
    from toolkit_export import cache, source

    if options.method != "auto":
        return options
    if task.model and not task.encoder:
        cache.require_libraries("Training")
        is_encoder = source.is_sentence_encoder(model_of(task.model, task_file))
        return replace(options, method="contrastive" if is_encoder else "finetune")
    flags = options.schedule_flags + ["--demonstrations"] * options.demonstrations
    if task.encoder:
        return replace(options, method="contrastive") if flags else options
    # A task with no labels will get the examples' labels, for which two names stand in here.
    reason = why_not_default(task if task.labels else task.with_labels(["one", "other"]), has_examples=True)
    if not reason and not flags:
        return options
    cause = f"{flags[0]} is given" if flags else reason
    if not task.labels and not task.template:
        raise UsageError(f"A model is to be tuned on the task, since {cause}. Give it --labels or a task file.")
    log.info("The task is learned by --method finetune, since %s.", cause)
    return replace(options, method="finetune")


@with_keywords(Options)
def train_bundle(
    task: Task | StrPath | None = None,
    examples: Rows | None = None,
    output: StrPath = "bundle",
    *,
    dev: Rows | None = None,
    unlabeled: Rows | None = None,
    gold: str = "label",
    class_names: ClassNames | None = None,
    text_field: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Training:
    """Learn from examples, and write a bundle.

    With no model and no method named, this fits a head to a sentence encoder's vectors, and tunes the encoder too if
    held-out examples show that it helps. A named model is tuned.

    The methods are these. `toolkit.train.options` has their schedules, and the reference of methods their details.

        auto         The default. It chooses between the next two. With a sentence encoder as the model it is
                     contrastive. With any other model, a template, `range`, `demonstrations` or the paper preset it is
                     finetune. `steps`, `batch_size` and `rate` also mean finetune, or with an encoder contrastive.
        adaptive     Fits the adaptive method's head to the examples and a sample of `unlabeled`.
        contrastive  Tunes the sentence encoder too. If the encoder is the task's model, the bundle is that encoder with
                     each label's mean vector, and takes no `unlabeled`, `multi_label` or `none_label`.
        finetune     Tunes a masked LM, an NLI model or a classifier through the task's prompt.
        soft         Learns vectors in place of the template's words, with the model frozen.
        pet, ipet    Tune a model for each template, and teach a plain classifier on `unlabeled`.
        knowprompt   Tunes a masked LM for the relation between two entities.
        linear       Fits a linear model to a file of any size, on the base install.

    Rows with an empty answer are passed over, and a repeated example counts once, except for "linear". `(none of
    these)` teaches the none label, or for multi-label that no label applies; any other task passes over such rows. A
    label with no example gets a notice. A sentence encoder learns it from its name, a yes-or-no label learns to say no,
    and otherwise it takes no part in the loss. Training reads only the start of a text that is too long.

    `shots` draws so many examples of each class and as many for dev, where a number counts for the nearer end of its
    range and filling draws for each template. `total` draws so many in all, evenly over the classes, and none for dev.
    Late in training the model is scored on up to 1,000 dev rows, and the best is kept.

    Training uses one GPU if torch has one, and bf16 where the processor has it. The same seed gives the same model on
    the same device, threads and library versions. If the tuning of a prompt is interrupted while it exports, the same
    call goes on without training again. A tuned model is not calibrated unless the task asks for it.

    Args:
        task: A task, or its file. The default is task.toml, and where there is none, the examples' own labels. The
            method "linear" reads no task unless one is given.
        examples: Labelled rows. PET and iPET can do without.
        output: The bundle's folder.
        dev: Labelled rows to choose the best weights by.
        unlabeled: A corpus, for the head on a sentence encoder, and for PET and iPET.
        gold: The field of the examples' labels.
        class_names: The labels of the gold values 0, 1 and so on.
        text_field: The field that holds the text, if it has to be named.
        device: "auto", "cpu" or "cuda".
        threads: The CPU's threads.
        overwrite: Whether an existing output may be replaced.
        progress: Whether to draw progress bars. By default, in a terminal or a notebook.
        **settings: The other options of `toolkit train`, such as `method` and `seed`.

    Returns:
        A summary of the run.

    Raises:
        ToolkitError: The task, the model and the examples do not go together, the output exists, or training fails.

    Example:
        >>> toolkit.train_bundle(examples="few.jsonl", unlabeled="corpus.jsonl").selection.method
        >>> toolkit.train_bundle("task.toml", "few.jsonl", "bundle").bundle
        >>> toolkit.train_bundle(examples="labelled.jsonl", output="fast", method="linear").held_out.accuracy
    """
    progress = shows_progress(progress)
    options = Options(**settings)
    folder = as_path(output).resolve()
    options.check(dev=dev, unlabeled=unlabeled)
    check_device_name(device)
    if (unlabeled if options.method in ("pet", "ipet") else examples) is None:
        needed = "--unlabeled" if options.method in ("pet", "ipet") else "--examples"
        learner = "Training" if options.method == "auto" else f"--method {options.method}"
        raise UsageError(f"{learner} learns from {needed} FILE. Give it one.")
    check_replaceable(as_path(output), overwrite)
    examples, dev, unlabeled = map(reading.opened, (examples, dev, unlabeled))
    if options.method == LINEAR:
        from toolkit.api.linear_training import train_linear
        from toolkit.distillation.cross_validation import steps_for

        if device.startswith("cuda") or threads is not None:
            option = "--threads" if threads is not None else f"--device {device}"
            raise UsageError(f"{option} does not apply to --method linear, which is fitted on one core. Remove it.")
        started = time.perf_counter()
        validation = train_linear(
            *given_task(Task() if task is None else task),
            reading.opened(examples) or [],
            folder,
            gold=gold,
            class_names=class_names,
            text_field=text_field,
            seed=options.seed,
            overwrite=overwrite,
            progress=progress,
        )
        seconds = time.perf_counter() - started
        count = validation.accuracy.rows
        return Training(as_path(output), count, steps_for(count), seconds, 0, None, "accuracy", validation)

    from toolkit_export import cache, source

    if task is None:
        task = "task.toml" if options.method not in ENCODER_METHODS or Path("task.toml").exists() else Task()
        if isinstance(task, str):
            log.info("Reading the task from ./%s.", task)
    given, task_file = given_task(task)
    options = _with_method(options, given, task_file)
    options.check(dev=dev, unlabeled=unlabeled)
    if options.method in ENCODER_METHODS:
        from toolkit.api.encoder_training import read_taught_task, train_encoder

        taught = read_taught_task(
            given,
            reading.opened(examples) or [],
            reading.opened(dev),
            options,
            gold=gold,
            class_names=class_names,
            text_field=text_field,
        )
        selection, steps, seconds = train_encoder(
            taught,
            task_file,
            reading.opened(unlabeled),
            folder,
            options,
            text_field=text_field,
            device=device,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
        )
        train_count, dev_count = len(taught.data.train), len(taught.data.dev)
        dev_score = selection.accuracy[selection.method].value if dev_count else None
        return Training(as_path(output), train_count, steps, seconds, dev_count, dev_score, "accuracy", None, selection)

    if given.encoder:
        raise UsageError(f"--method {options.method} tunes no `encoder`. Leave out one or the other.")
    run_task = given.with_default_model()
    if options.demonstrations and not given.demonstrations:
        run_task = structs.replace(run_task, demonstrations=Demonstrations(""))
    cache.require_libraries("Training")

    from toolkit.train import hardware
    from toolkit.train.job import TrainingJob, load_network

    model = model_of(run_task.model, task_file)
    checkpoint = source.locate(model)
    processor = hardware.torch_device(device)
    student = source.locate(model_of(options.student, None)) if options.student else checkpoint
    scratch = local_stand_in(folder).with_name(f".{folder.name}.training")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with sole_writer(scratch):
        with hardware.session(processor, threads, options.seed):
            network = load_network(run_task.model, checkpoint, processor)
            answers = Answers.of(run_task, network.manifest.classes, network.manifest.problem)
            known, held_out = (
                None if rows is None else reading.examples_in(rows, run_task, answers, text_field, gold, class_names)
                for rows in map(reading.opened, (examples, dev))
            )
            data = split(
                known.labelled if known else [], held_out.labelled if held_out else None, run_task, answers, options
            )
            # Where a file is used whole, evaluating must leave out its rows that no label fits too. They would
            # otherwise be all that remains of it, and each is a mistake.
            used_whole = [held_out] if options.shots or options.total else [known, held_out]
            out_of_scope = [values for file in used_whole if file for values in file.out_of_scope]
            if (corpus := reading.opened(unlabeled)) is not None:
                size = _unlabelled_rows(options, len(run_task.labels))
                data = TrainingData(data.train, [], reading.unlabelled(corpus, run_task, text_field, size))
            pool = _pool(run_task, task_file, examples, data, device)
            key = digest(source.fingerprint(checkpoint))
            log.info("Training %s on %s%s.", run_task.model, processor, " in bf16" if network.bf16 else "")
            job = TrainingJob(
                run_task, network, with_swapped_choices(data, run_task), options, pool, progress, key, student, scratch
            )
            try:
                trained = _train(job, digest(given), out_of_scope)
            except BaseException:
                shutil.rmtree(scratch, ignore_errors=True)
                raise
        del network, job
        log.info("Exporting the trained model.")
        exported = scratch / "export"
        shutil.rmtree(exported, ignore_errors=True)
        exported.mkdir()
        cache.run_exporter(run_task.model, scratch / "training" / CHECKPOINT, exported, False)
        index = pool.folder / INDEX if pool else None
        learned = scratch / "training" / LEARNED
        export = replace(Export.open(exported), revision=source.revision_of(model))
        write_bundle(folder, export, trained.task, task_file, index, learned, overwrite=overwrite)
        shutil.rmtree(scratch)
    measure = NAMES[answers.task_kind]
    return Training(
        as_path(output), len(data.train), trained.steps, trained.seconds, len(data.dev), trained.dev_score, measure
    )
