"""The losses, each summed over a batch's rows. A logit of minus infinity takes no part."""

import torch
from torch import Tensor
from torch.nn import functional


def kl_divergence(logits: Tensor, targets: Tensor, temperature: float = 1.0, smoothing: float = 0.0) -> Tensor:
    """Return KL(targets, softmax(logits / T)) times T squared. For hard targets, that is cross-entropy."""
    targets = (1 - smoothing) * targets + smoothing * functional.normalize(logits.isfinite().float(), p=1)
    logs = (logits / temperature).log_softmax(-1).masked_fill(targets == 0, 0)
    return temperature**2 * functional.kl_div(logs, targets, reduction="sum")


def hinge(scores: Tensor, targets: Tensor) -> Tensor:
    """Return by how much the wrong labels fall short of scoring 1 below the right one."""
    right = scores.gather(1, targets.argmax(dim=1, keepdim=True))
    return (1 - right + scores).clamp(min=0).masked_fill(targets > 0, 0).sum()


def binary_cross_entropy(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the loss for independent labels, times the temperature squared."""
    present = logits.isfinite()
    return temperature**2 * functional.binary_cross_entropy_with_logits(
        logits[present] / temperature, targets[present], reduction="sum"
    )


def structure(true: Tensor, false: Tensor, margin: float = 0.3) -> Tensor:
    """Return KnowPrompt's loss, by which subject + relation - object is short for true triples and long for false."""
    lengths = torch.linalg.vector_norm(torch.stack([true, false]), dim=-1)
    return -(functional.logsigmoid(margin - lengths[0]) + functional.logsigmoid(lengths[1] - margin)).sum()
