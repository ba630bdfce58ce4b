"""PET and iPET: a model for each template labels the corpus, and a plain classifier learns from them all.

A finished model leaves only its scores, in the cache, under a digest of all that decides them. So an interrupted run
goes on from there, and one model's weights are held at a time.

1. Each template gets a model, tuned on the examples. A masked LM also has an auxiliary loss on the corpus, of weight
   0.0001.
2. The models score a sample of 2,000 rows, or 100 for each label if that is more. Their logits are averaged, weighted
   by each template's accuracy on the examples before training. On a CPU, a sample of over 500,000 tokens (150,000
   without bf16) is scored through an int8 export.
3. iPET repeats that for three generations, with five times the examples in each. A model's new examples are labelled by
   a quarter of the other models. With no examples, the first generation is untrained and the next gets 10.
4. A plain classifier, by default on the task's model, learns the averaged logits at temperature 2 from the rows' fields
   with no prompt. It is the bundle. A run with another `--student` reuses the scores.

A task's `calibration` applies to the templates' models, as do `--steps`, `--batch-size` and `--rate`. `multi_label`,
`none_label` and `range` need `pet` and some examples.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, cycle
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.reporting import Advance
from toolkit.scoring.method import default_template
from toolkit.storage import cached, digest, read_record, write_record
from toolkit.task.spec import Task
from toolkit.tokens import Array
from toolkit.train import ensemble, loop, routes
from toolkit.train.auxiliary import with_language_modelling
from toolkit.train.data import TrainingData
from toolkit.train.distill import distill, load_student
from toolkit.train.job import TrainedModel, TrainingJob, as_trained
from toolkit.train.learner import Learner
from toolkit.train.options import Recipe

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it whenever a change gives different scores for the same stage.
_LARGEST_PUBLISHED_SET = 1000


class _Scores(msgspec.Struct):
    format: int
    logits: list[list[float]]


def _each_template(job: TrainingJob) -> list[Task]:
    task = as_trained(job.task, job.network.manifest, job.options)
    if task.template_by:
        return [task]
    listed = task.templates(default_template(task, job.network.manifest))
    return [structs.replace(task, template=[template]) for template in listed]


class _Ensemble:
    """The ensemble of one PET or iPET run. All its models share the job's network, which is reset for each."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        options = job.options
        self.learners = [Learner(job.network, task, published=options.published) for task in _each_template(job)]
        self.repeats = options.repeats or (3 if options.published else 1)
        if options.method == "ipet" and len(self.learners) * self.repeats < 2:
            raise ToolkitError("In iPET, models label data for each other. Give several templates, or --repeats 2.")
        self.models = [learner for learner in self.learners for _ in range(self.repeats)]
        fits = np.ones(len(job.data.unlabelled), bool)
        for learner in self.learners:
            data = job.data.rearranged(job.task, learner.task)
            learner.check_fit(data.train)
            fits &= ~learner.too_long(data.unlabelled)
        self.rows = list(compress(job.data.unlabelled, fits))
        self.counts = np.array([sum(example.answer == name for example in job.data.train) for name in job.task.labels])
        self.generations = self._generations() if options.method == "ipet" else 1
        self.pretrained = job.network.snapshot(everything=True)
        self.key = digest([_VERSION, job.model_key, self.rows, job.network.device.type, job.network.bf16])
        self.steps = 0

    def _begin(self, learner: Learner, examples: list[Labelled]) -> TrainingData:
        """Go back to the pretrained model, and give the data as the learner's template reads it."""
        self.job.network.restore(self.pretrained)
        data = TrainingData(examples, [], self.rows).rearranged(self.job.task, learner.task)
        learner.fit_offsets(data.unlabelled[:64], examples)
        return data

    def _generations(self) -> int:
        options = self.job.options
        count = 3
        while options.published and self.size(count - 1) < _LARGEST_PUBLISHED_SET:
            count += 1
        return options.generations or count

    def size(self, generation: int) -> int:
        """Return the number of examples that a model of this generation trains on."""
        added = int(ensemble.additions(self.counts, generation).sum()) if generation else 0
        return len(self.job.data.train) + added

    def recipe(self, examples: int) -> Recipe:
        return self.job.options.recipes("pattern", examples, self.job.network.width, bool(self.job.task.range))[0]

    def _train(self, learner: Learner, data: TrainingData, recipe: Recipe, seed: int, advance: Advance) -> None:
        loss = with_language_modelling(learner.loss(data.train), learner, data.unlabelled, recipe.unlabelled)
        loop.fit(self.job.network, recipe, loss, len(data.train), seed, advance)

    def log_estimate(self, student: Learner) -> None:
        """Time a few steps, and scale that to the whole run."""
        job = self.job
        learner = self.learners[0]
        made_up = [Labelled(0, row, name) for row, name in zip(self.rows[:32], cycle(job.task.labels))]
        data = self._begin(learner, job.data.train or made_up)
        started = time.perf_counter()
        timed_rows = len(learner.logits(data.unlabelled[:32]))
        scoring_seconds = (time.perf_counter() - started) * len(self.rows) / timed_rows

        step_ends: list[float] = []
        probe = replace(self.recipe(1), steps=4)
        self._train(learner, data, probe, 0, lambda _: step_ends.append(time.perf_counter()))
        row_seconds = min(np.diff(step_ends)) / (probe.batch + probe.unlabelled)

        recipes = [self.recipe(size) for size in map(self.size, range(self.generations)) if size]
        ensemble_rows = len(self.models) * sum(recipe.steps * (recipe.batch + recipe.unlabelled) for recipe in recipes)
        (distilling,) = job.options.recipes("distill", len(self.rows), student.network.width)
        student_rows = distilling.steps * distilling.batch * _layer_work(student) / _layer_work(learner)
        seconds = row_seconds * (ensemble_rows + student_rows) + scoring_seconds * len(self.models) * self.generations
        log.info(
            "Training %d models, the final classifier included, on %s unlabelled rows: about %s minutes. "
            "Those that an earlier run finished are not trained again.",
            len(self.models) * len(recipes) + 1,
            f"{len(self.rows):,}",
            f"{math.ceil(seconds / 60):,}",
        )

    def weights(self) -> list[float]:
        """Return each model's weight: its template's accuracy on the examples, before any training."""
        examples = self.job.data.train
        if not examples:
            return [1.0] * len(self.models)
        scores = [max(learner.score(self._begin(learner, examples).train), 0) for learner in self.learners]
        return np.repeat(scores, self.repeats).tolist()

    def scores(self, generation: int, model: int, examples: list[Labelled]) -> Array:
        """Train a model from the pretrained weights, and return its logits for the unlabelled rows."""
        job = self.job
        learner = self.models[model]
        recipe = self.recipe(len(examples)) if examples else None
        seed = job.options.seed + generation * len(self.models) + model if examples else 0
        self.steps += recipe.steps if recipe else 0

        def make(folder: Path) -> None:
            log.info(
                "Generation %d, model %d of %d: %s examples.", generation, model + 1, len(self.models), len(examples)
            )
            data = self._begin(learner, examples)
            # Scoring a row is about a quarter of the work of training on one.
            with job.progress(len(self.rows) / 4 + (recipe.steps * recipe.batch if recipe else 0)) as progress:
                if recipe:
                    self._train(learner, data, recipe, seed, progress.advance)
                logits = routes.score_rows(
                    learner, data.unlabelled, job.scratch, lambda rows: progress.advance(rows / 4)
                )
            write_record(folder / "scores.json", _Scores(1, learner.calibrated(data.unlabelled, logits).tolist()))

        def read(folder: Path) -> Array:
            return np.array(read_record(folder / "scores.json", _Scores, 1, "").logits)

        return cached("stages", digest([self.key, learner.task, examples, recipe, seed]), make, read)

    def labelled_for(self, generation: int, model: int, last: Sequence[Array], weights: list[float]) -> list[Labelled]:
        """Return a model's examples, with those that other models of the `last` generation have labelled."""
        random = np.random.default_rng([self.job.options.seed, generation, model])
        others = ensemble.teachers(model, len(self.models), random)
        logits = ensemble.merge([last[other] for other in others], [weights[other] for other in others])
        by_rank = generation == 1 and not self.counts.any()
        names = list(self.job.task.labels)
        drawn = ensemble.draw(logits, ensemble.additions(self.counts, generation), by_rank, random)
        return [*self.job.data.train, *(Labelled(0, self.rows[row], names[label]) for row, label in drawn)]


def _layer_work(learner: Learner) -> float:
    return learner.network.model.config.num_hidden_layers * learner.network.width**2


def pet(job: TrainingJob) -> TrainedModel:
    """Train by PET or iPET, and return the final classifier.

    Raises:
        ToolkitError: The task does not suit the method, or training fails.
    """
    task = job.task
    if not task.labels or task.demonstrations:
        raise ToolkitError("PET needs a task with `labels`, and without [demonstrations].")
    if (task.multi_label or task.none_label or task.range) and (job.options.method == "ipet" or not job.data.train):
        raise ToolkitError(
            "With `multi_label`, `none_label` or `range`, use --method pet, and give it at least a few examples."
        )
    run = _Ensemble(job)
    name = job.options.student or task.model
    student = load_student(task, list(task.labels), name, job.student, job.network.device, job.options.seed)
    run.log_estimate(student)
    weights = run.weights()
    models = range(len(run.models))
    logits = [run.scores(0, model, job.data.train) for model in models]
    for generation in range(1, run.generations):
        logits = [
            run.scores(generation, model, run.labelled_for(generation, model, logits, weights)) for model in models
        ]
    log.info("Distilling into %s.", student.task.model)
    result = distill(task, student, run.rows, ensemble.merge(logits, weights), job.options, job.show_progress)
    return replace(result, steps=result.steps + run.steps)
