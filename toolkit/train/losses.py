"""The losses, each summed over a batch's rows. A logit of minus infinity takes no part."""

import torch
from torch import Tensor
from torch.nn import functional


def divergence(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(targets, softmax(logits / temperature)) times the temperature squared: cross-entropy, for hard targets."""
    logs = (logits / temperature).log_softmax(-1).masked_fill(targets == 0, 0)
    return temperature**2 * functional.kl_div(logs, targets, reduction="sum")


def hinge(scores: Tensor, targets: Tensor) -> Tensor:
    """Every wrong label should score at least 1 below the right one."""
    right = scores.gather(1, targets.argmax(dim=1, keepdim=True))
    return (1 - right + scores).clamp(min=0).masked_fill(targets > 0, 0).sum()


def yes_or_no(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    present = logits.isfinite()
    return temperature**2 * functional.binary_cross_entropy_with_logits(
        logits[present] / temperature, targets[present], reduction="sum"
    )


def structure(true: Tensor, false: Tensor, margin: float = 0.3) -> Tensor:
    """KnowPrompt's: subject + relation - object should be short for a true triple, and long for a made-up one."""
    lengths = torch.linalg.vector_norm(torch.stack([true, false]), dim=-1)
    return -(functional.logsigmoid(margin - lengths[0]) + functional.logsigmoid(lengths[1] - margin)).sum()
