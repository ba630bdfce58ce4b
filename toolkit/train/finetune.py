"""Prompt fine-tuning (LM-BFF) and continuous prompts (OptiPrompt)."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.scoring.method import default_template
from toolkit.scoring.scorer import rows_by_choice
from toolkit.train.job import Job, Result, as_trained
from toolkit.train.learner import Learner
from toolkit.train.options import Stage
from toolkit.train.vectors import has_vectors, softened, vectors_of

log = logging.getLogger(__name__)

_MANY_LABELS = 10


def train_learner(job: Job, learner: Learner, stage: Stage) -> Result:
    data, options = job.data.rearranged(job.task, learner.task), job.options
    learner.check_fit([*data.train, *data.dev])
    learner.level([example.values for example in data.train], data.train)
    groups: list[tuple[Sequence[Labelled], Sequence[Labelled]]] = [(data.train, data.dev)]
    shared = options.tune_model or any(vector.is_answer for vector in vectors_of(learner.task, job.network.tokenizer))
    if stage == "soft" and not shared:  # The prompts have nothing in common, so each has its own run.
        train, dev = (rows_by_choice(learner.scorer.prompts.choices([e.values for e in own])) for own in groups[0])
        groups = [([data.train[at] for at in own], [data.dev[at] for at in dev.get(c, [])]) for c, own in train.items()]
        if untrained := [choice for at, choice in enumerate(job.task.choices) if at not in train]:
            log.warning("There is no example for the template of %s, which stays as it began.", ", ".join(untrained))
    # Without dev examples there is nothing to choose a recipe by.
    plans = [
        options.recipes(stage, len(own), job.network.width, bool(job.task.range))[: None if dev else 1]
        for own, dev in groups
    ]
    with job.progress(sum(recipe.steps * recipe.batch for recipes in plans for recipe in recipes)) as progress:
        scores = [
            learner.fit(*group, recipes, options.seed, progress.advance)
            for group, recipes in zip(groups, plans, strict=True)
        ]
    judged, steps = [s for s in scores if s is not None], sum(recipe.steps for recipes in plans for recipe in recipes)
    offsets = learner.offsets.tolist() if learner.has_offsets else None
    return Result(job.network, learner.task, steps, float(np.mean(judged)) if judged else None, offsets)


def finetune(job: Job) -> Result:
    task, network, options = job.task, job.network, job.options
    soft = options.method == "soft"
    if soft and options.random_vectors and has_vectors(task):
        raise ToolkitError("The task places its own {soft} vectors. Remove them, or leave out --random-vectors.")
    if soft and not has_vectors(task):
        task = softened(task, default_template(task, network.manifest), options.random_vectors)
        if not has_vectors(task):
            raise ToolkitError("The template has no words to learn vectors from. Add some, or use --random-vectors 5.")
    if network.manifest.head == "classifier" and len(task.labels) >= _MANY_LABELS:
        log.warning(
            "With an NLI model, labelling will take %d passes for each row. A masked LM takes one: for that, "
            "add `--model FacebookAI/roberta-base`.",
            len(task.labels),
        )
    network.add_vectors(vectors_of(task, network.tokenizer))
    task = as_trained(task, network.manifest, options)
    if job.pool:  # One set of demonstrations at a time, drawn afresh.
        job.pool.settings = structs.replace(job.pool.settings, sets=1)
    return train_learner(job, Learner(network, task, job.pool, options.published), "soft" if soft else "finetune")
