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

# From a batch's positions among the examples to terms that add up to its loss. Each is freed before the next is made.
Loss = Callable[[Array, np.random.Generator], Iterator[Tensor]]
_BETAS = (0.9, 0.999)


def _batches(count: int, size: int, random: np.random.Generator) -> Iterator[Array]:
    waiting = np.zeros(0, int)
    while True:
        if len(waiting) < size:
            waiting = np.concatenate([waiting, random.permutation(count)])
        batch, waiting = waiting[:size], waiting[size:]
        yield batch


def _optimiser(network: Network, recipe: Recipe) -> torch.optim.AdamW:
    weights = [weight for weight in network.model.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1]},
        {"params": [network.vectors] * bool(len(network.vectors)), "lr": recipe.vector_rate},
    ]
    return torch.optim.AdamW([g for g in groups if g["params"]], recipe.rate, _BETAS, weight_decay=0, fused=True)


def _schedule(recipe: Recipe, step: int) -> float:
    warmup = recipe.warmup * recipe.steps
    share = min((step + 1) / max(warmup, 1), (recipe.steps - step) / (recipe.steps - warmup), 1)
    first, second = (1 - beta ** (step + 1) for beta in _BETAS)
    return share if recipe.bias_correction else share * first / math.sqrt(second)


def fit(
    network: Network,
    recipe: Recipe,
    loss: Loss,
    count: int,
    seed: int,
    advance: Callable[[float], object],
    judge: Callable[[], float] | None = None,
) -> float | None:
    """Train on `count` examples. With a judge, keep the weights that it scores best, and return that score.

    Of equal scores the later wins: a few dev examples tell little apart, and the rate has had longer to fall.
    """
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    network.tunable(recipe.rate > 0, recipe.frozen)
    optimiser, batches = _optimiser(network, recipe), _batches(count, recipe.batch, random)
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _schedule(recipe, step))
    checks, best, kept = {round(share * recipe.steps) for share in recipe.checks}, None, None
    for step in range(recipe.steps + 1):
        if step:
            network.train()
            for term in loss(next(batches), random):
                term.backward()
            norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
            if not norm.isfinite():
                raise ToolkitError(f"Training diverged at step {step}. Lower the learning rate with --rate.")
            # The fused step divides the gradients by this, which clips them without another pass over memory.
            optimiser.grad_scale = norm.clamp(min=1)  # type: ignore[attr-defined]
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)  # Fresh memory for them would cost more than the update.
            schedule.step()
            advance(recipe.batch)
        if judge and step in checks and (score := judge()) >= (-math.inf if best is None else best):
            best, kept = score, network.snapshot() if step < recipe.steps else None
    if kept:
        network.restore(kept)
    network.eval().zero_grad()
    return best
