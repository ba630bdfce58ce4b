"""Contrastive tuning of a sentence encoder against examples and label names, after SetFit and FastFit.

Each text is drawn towards the other texts of its label, and pushed from those of all other labels. The other texts
come from a memory bank of their latest vectors, so a step costs the same for any number of labels.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from toolkit.reporting import Progress
from toolkit.tokens import Array, Sequences
from toolkit.train import loop, losses
from toolkit.train.network import Network
from toolkit.train.options import Recipe
from toolkit.train.top_layers import TopLayers

_SMOOTHING = 0.1


def prototype_loss(vectors: Tensor, indices: Tensor, bank: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Return the summed cross-entropy of some texts' cosines with each label's mean vector, which leaves them out.

    Args:
        vectors: The texts' unit vectors: [texts, width].
        indices: Their rows in the bank: [texts].
        bank: The latest unit vectors of all texts: [all texts, width].
        targets: 1 for each label that a text has, and 0 for the others: [all texts, labels].
        scale: Turns cosines into logits.
    """
    own_targets = targets[indices]
    sums = targets.T @ bank - own_targets[:, :, None] * bank[indices, None]
    has_others = targets.sum(dim=0) > own_targets
    cosines = torch.einsum("tlw,tw->tl", functional.normalize(sums, dim=2), vectors)
    logits = (scale * cosines).masked_fill(~has_others, -torch.inf)
    shares = functional.normalize(own_targets * has_others, p=1)
    is_taught = shares.any(dim=1)
    return losses.kl_divergence(logits[is_taught], shares[is_taught], smoothing=_SMOOTHING)


def tune(
    network: Network, sequences: Sequences, marks: Array, scale: float, recipe: Recipe, seed: int, show_progress: bool
) -> Array:
    """Tune the top layers of a sentence encoder in place.

    Args:
        network: The encoder.
        sequences: The examples and the labels' own texts.
        marks: The labels of each: [sequences, labels]. Those that have none count as one more class.
        scale: Turns the encoder's cosines into logits.
        recipe: The schedule.
        seed: The seed of the batches and of dropout.
        show_progress: Whether to draw a progress bar.

    Returns:
        The direction of the mean of each label's vectors under the tuned encoder: [labels, width].

    Raises:
        ToolkitError: Training diverged.
    """
    targets = network.tensor(np.column_stack([marks, ~marks.any(axis=1)]).astype(float))
    with Progress(len(marks) + recipe.steps * recipe.batch, 0, show_progress) as progress:
        layers = TopLayers(network, sequences, recipe.frozen, progress.advance)
        bank = layers.first_vectors.clone()
        summed_loss = partial(prototype_loss, bank=bank, targets=targets, scale=scale)

        def loss(batch: Array, _: np.random.Generator) -> Iterator[Tensor]:
            for group in layers.groups(batch):
                indices = network.tensor(group)
                vectors = layers.vectors(group)
                yield summed_loss(vectors, indices) / len(batch)
                bank[indices] = vectors.detach()

        loop.fit(network, recipe, loss, len(marks), seed, progress.advance)
    with torch.no_grad():
        for group in layers.groups(np.arange(len(marks))):
            bank[network.tensor(group)] = layers.vectors(group)
    return functional.normalize(targets[:, :-1].T @ bank).cpu().numpy()
