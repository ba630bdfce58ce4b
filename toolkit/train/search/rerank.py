"""Rank prompts by how well the model does on dev once it is fine-tuned with them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

from toolkit.reporting import Progress
from toolkit.train import loop, measure
from toolkit.train.data import TrainingData
from toolkit.train.job import as_trained
from toolkit.train.learner import Learner
from toolkit.train.network import Network
from toolkit.train.options import Options
from toolkit.train.search.candidates import Candidate

log = logging.getLogger(__name__)

_KEPT = 3  # One in so many goes on to a run that is twice as long.


def rounds(candidates: int, steps: int, halving: bool) -> list[tuple[int, int]]:
    """Return how many candidates each round trains, and for how many steps. The last round takes all `steps`."""
    counts = [candidates]
    while halving and counts[-1] > 2 and len(counts) < 3:
        counts.append(max(counts[-1] // _KEPT, 2))
    return [(count, max(steps >> (len(counts) - 1 - at), 1)) for at, count in enumerate(counts)]


def rerank(
    network: Network, candidates: Sequence[Candidate], data: TrainingData, options: Options, show_progress: bool
) -> list[Candidate]:
    """Fine-tune with each prompt, by successive halving unless the paper's settings are wanted.

    Returns:
        The candidates with their dev scores, best first. One that was dropped early ranks below all that went on.
    """
    recipe = options.recipes("finetune", len(data.train), network.width, bool(candidates[0].task.range))[0]
    ranked = list(candidates)
    plan = rounds(len(ranked), recipe.steps, halving=not options.published)
    pretrained = network.snapshot(everything=True)

    def trial(candidate: Candidate, steps: int) -> tuple[tuple[float, float], Candidate]:
        network.restore(pretrained)
        learner = Learner(network, as_trained(candidate.task, network.manifest, options), published=options.published)
        learner.fit_offsets([example.values for example in data.train], data.train)
        loss = learner.loss(data.train)
        loop.fit(network, replace(recipe, steps=steps), loss, len(data.train), options.seed, progress.advance)
        logits = learner.logits([example.values for example in data.dev])
        score = measure.score(learner.answers, learner.method.decision, logits, data.dev)
        likelihood = measure.likelihood(learner.answers, logits, data.dev)
        return (score, likelihood), replace(candidate, dev=score, steps=steps)

    log.info("Fine-tuning: %s.", ", then ".join(f"{count} prompts for {steps} steps" for count, steps in plan))
    with Progress(sum(count * steps for count, steps in plan) * recipe.batch, 0, show_progress) as progress:
        for count, steps in plan:
            trials = sorted((trial(candidate, steps) for candidate in ranked[:count]), key=itemgetter(0), reverse=True)
            ranked[:count] = [candidate for _, candidate in trials]
    return ranked
