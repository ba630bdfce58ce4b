"""Prompt fine-tuning (LM-BFF) and continuous prompts (OptiPrompt).

With several templates, each step draws one, and labelling averages them. The loss is cross-entropy over the labels, or
a yes-or-no for each under `multi_label` and `none_label`. With `range` it is the KL divergence between the two poles,
or squared error for a model that gives a number. An NLI model sees the right labels and three others drawn at random.
Words of several tokens have a hinge loss on one pass with the longest word's masks, and the bundle decodes in one pass
too, unless the task chooses otherwise or the words come from the row. Where two labels are two fields of the row, as in
COPA, each example is also shown with them exchanged.

`--demonstrations` draws the examples afresh at each use, and puts them in the bundle. Labelling then costs 16 longer
passes a row, unless a `[demonstrations]` table gives fewer `sets`. If that table names the examples' file, only the
drawn examples are shown.

Under `soft`, each token of the template's own words becomes a vector that starts from its embedding, and each value of
`template_by` has its own. `--random-vectors N` lays out the fields, N random vectors, `{label}` and a full stop. The
vectors become special tokens of the saved model, named `<soft:...>`, which no row's text can spell.
"""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.scoring.method import default_template
from toolkit.scoring.scorer import rows_by_choice
from toolkit.train.data import TrainingData
from toolkit.train.job import TrainedModel, TrainingJob, as_trained
from toolkit.train.learner import Learner
from toolkit.train.options import Stage
from toolkit.train.vectors import has_vectors, softened, vectors_of

log = logging.getLogger(__name__)

_MANY_LABELS = 10


def _independent_runs(learner: Learner, data: TrainingData, choices: Sequence[str]) -> list[TrainingData]:
    """Split the examples by their template, for prompts that share no weights and so are trained one at a time."""

    def by_template(examples: Sequence[Labelled]) -> dict[int, list[Labelled]]:
        groups = rows_by_choice(learner.scorer.prompts.choices([example.values for example in examples]))
        return {choice: [examples[index] for index in indices] for choice, indices in groups.items()}

    train = by_template(data.train)
    dev = by_template(data.dev)
    if untrained := [name for choice, name in enumerate(choices) if choice not in train]:
        log.warning("There is no example for the template of %s, which stays as it began.", ", ".join(untrained))
    return [TrainingData(examples, dev.get(choice, [])) for choice, examples in train.items()]


def train_learner(job: TrainingJob, learner: Learner, stage: Stage) -> TrainedModel:
    """Train a learner on the job's examples, by the recipes of a stage.

    Raises:
        ToolkitError: An example cannot be put to the model, or training diverges.
    """
    options = job.options
    data = job.data.rearranged(job.task, learner.task)
    learner.check_fit([*data.train, *data.dev])
    learner.fit_offsets([example.values for example in data.train], data.train)
    runs = [data]
    has_soft_answers = any(vector.is_answer for vector in vectors_of(learner.task, job.network.tokenizer))
    if stage == "soft" and not options.tune_model and not has_soft_answers:
        runs = _independent_runs(learner, data, job.task.choices)

    recipes_by_run = []
    for run in runs:
        recipes = options.recipes(stage, len(run.train), job.network.width, bool(job.task.range))
        recipes_by_run.append(recipes if run.dev else recipes[:1])  # Without dev examples there is no way to choose.
    every_recipe = [recipe for recipes in recipes_by_run for recipe in recipes]
    with job.progress(sum(recipe.steps * recipe.batch for recipe in every_recipe)) as progress:
        scores = [
            learner.fit(run.train, run.dev, recipes, options.seed, progress.advance)
            for run, recipes in zip(runs, recipes_by_run, strict=True)
        ]
    dev_scores = [score for score in scores if score is not None]
    return TrainedModel(
        network=job.network,
        task=learner.task,
        steps=sum(recipe.steps for recipe in every_recipe),
        dev_score=float(np.mean(dev_scores)) if dev_scores else None,
        offsets=learner.offsets.tolist() if learner.has_offsets else None,
    )


def finetune(job: TrainingJob) -> TrainedModel:
    """Tune the model through its prompt, or with the method "soft" learn vectors in place of the prompt's words.

    Raises:
        ToolkitError: The task does not suit the method, or training fails.
    """
    task = job.task
    network = job.network
    options = job.options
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
    if job.pool:  # Each step draws one new set of demonstrations.
        job.pool.settings = structs.replace(job.pool.settings, sets=1)
    return train_learner(job, Learner(network, task, job.pool, options.published), "soft" if soft else "finetune")
