"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.errors import ToolkitError
from toolkit.tokens import Array
from toolkit.train.network import Network
from toolkit.train.options import Recipe

# Takes the indices of a batch's examples, and yields terms that add up to its loss, so only one is in memory at a time.
Loss = Callable[[Array, np.random.Generator], Iterator[Tensor]]
_BETAS = (0.9, 0.999)


def _batches(count: int, size: int, random: np.random.Generator) -> Iterator[Array]:
    waiting = np.zeros(0, int)
    while True:
        if len(waiting) < size:
            waiting = np.concatenate([waiting, random.permutation(count)])
        yield waiting[:size]
        waiting = waiting[size:]


def _optimiser(network: Network, recipe: Recipe) -> torch.optim.AdamW:
    weights = [weight for weight in network.model.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1]},
        {"params": [network.vectors] if len(network.vectors) else [], "lr": recipe.vector_rate},
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, recipe.rate, _BETAS, weight_decay=0, fused=True)


def _schedule(recipe: Recipe, step: int) -> float:
    """Return the share of the learning rate at a step: a linear warm-up, and then a linear decay."""
    warmup = recipe.warmup * recipe.steps
    share = min((step + 1) / max(warmup, 1), (recipe.steps - step) / (recipe.steps - warmup), 1)
    if recipe.bias_correction:
        return share
    first, second = (1 - beta ** (step + 1) for beta in _BETAS)
    return share * first / math.sqrt(second)  # This undoes the correction, which torch's Adam always makes.


def fit(
    network: Network,
    recipe: Recipe,
    loss: Loss,
    count: int,
    seed: int,
    advance: Callable[[float], object],
    evaluate: Callable[[], float] | None = None,
) -> float | None:
    """Train a network in place, with AdamW and gradients clipped to a norm of 1.

    Args:
        network: The model.
        recipe: The schedule.
        loss: The loss on a batch.
        count: The number of examples.
        seed: The seed of the batches and of dropout.
        advance: Hears of the rows that are trained on.
        evaluate: Scores the network on dev examples. The best weights are kept. Of equal scores the later wins, since a
            few dev examples tell little apart, and the rate has had longer to fall.

    Returns:
        The best score, or None without `evaluate`.

    Raises:
        ToolkitError: Training diverged.
    """
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    network.set_trainable(recipe.rate > 0, recipe.frozen)
    optimiser = _optimiser(network, recipe)
    batches = _batches(count, recipe.batch, random)
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _schedule(recipe, step))
    evaluation_steps = {round(share * recipe.steps) for share in recipe.checks}
    best_score = None
    best_weights = None
    for step in range(recipe.steps + 1):
        if step:
            network.train()
            for term in loss(next(batches), random):
                term.backward()
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
            if not norm.isfinite():
                raise ToolkitError(f"Training diverged at step {step}. Lower the learning rate with --rate.")
            # The fused step divides the gradients by this, which clips them without another pass over memory.
            optimiser.grad_scale = norm.clamp(min=1)  # type: ignore[attr-defined]
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)  # Fresh memory for them would cost more than the update.
            schedule.step()
            advance(recipe.batch)
        if evaluate and step in evaluation_steps:
            score = evaluate()
            if best_score is None or score >= best_score:
                best_score = score
                best_weights = network.snapshot() if step < recipe.steps else None
    if best_weights:
        network.restore(best_weights)
    network.eval().zero_grad()
    return best_score
