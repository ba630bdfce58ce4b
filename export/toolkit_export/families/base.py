"""What the modules of all families take and give."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from toolkit.tokens import Layout

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint


@dataclass(frozen=True)
class Batch:
    """A batch as `graph_inputs` lays it out. The fields have the names of a graph's inputs, which stored exports fix.

    A packed batch is one row that holds every token. A flat position is an index into all the batch's tokens.

    Attributes:
        ids: The input ids: [rows, tokens].
        types: The token type ids, or for a causal model each token's branch: [rows, tokens].
        places: Each token's index in its sequence: [rows, tokens].
        picks: The flat output positions: [positions].
        pooled: The flat positions of each sequence's tokens, with -1 after its end: [sequences, width].
        mask: The attention mask of a batch that is not packed: [rows, tokens].
        past: For a causal model, the prefix's keys and values: [layers, 2, key heads, 1 + prefix tokens, head size].
        present: A causal model's layers each add the first row's keys and values to this list.
    """

    ids: Tensor
    types: Tensor
    places: Tensor
    picks: Tensor
    pooled: Tensor
    mask: Tensor = field(default_factory=torch.Tensor)
    past: Tensor = field(default_factory=torch.Tensor)
    present: list[Tensor] = field(default_factory=list)


def gather_positions(hidden: Tensor, output_positions: Tensor | None) -> Tensor:
    """Take the states at flat positions, as [positions, 1, channels]. With None, all stay as they are."""
    if output_positions is None:
        return hidden
    return hidden.flatten(0, 1).index_select(0, output_positions).unsqueeze(1)


def mean_pool(hidden: Tensor, batch: Batch) -> Tensor:
    """Average each sequence's states, of which `batch.picks` names the first. Return [sequences, 1, channels]."""
    weights = (batch.pooled >= 0).float().unsqueeze(1)
    # After its end a row reads its own first token, because another row's NaN would survive a weight of 0.
    states = nn.functional.embedding(torch.maximum(batch.pooled, batch.picks.unsqueeze(1)), hidden.flatten(0, 1))
    return weights @ states / weights.sum(dim=2, keepdim=True)


class Family(nn.Module):
    """A model, which is computed only as far as the output positions need.

    Args:
        checkpoint: The loaded model.

    Attributes:
        layout: How it takes a batch in training.
        averages: Whether its head reads the mean of a sequence's states.
    """

    layout: ClassVar[Layout] = "packed"

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__()
        self.model = checkpoint.model
        self.kind = checkpoint.head
        self.averages = checkpoint.averages

    def encode(self, batch: Batch, output_positions: Tensor | None) -> Tensor:
        """Return the final states as `gather_positions` would take them."""
        raise NotImplementedError

    def states(self, batch: Batch) -> Tensor:
        """Return what the head reads at each output position: [positions, 1, channels]."""
        return mean_pool(self.encode(batch, None), batch) if self.averages else self.encode(batch, batch.picks)

    def head(self, states: Tensor) -> Tensor:
        """Turn `states` into a classifier's logits, a sentence's vector, or what the output embeddings multiply."""
        return states

    def forward(self, batch: Batch) -> Tensor:
        """Return the head's result for each output position."""
        return self.head(self.states(batch))

    def freeze(self) -> None:
        """Work out in advance what depends on the weights alone. The model cannot be trained afterwards."""
        for module in list(self.modules()):
            if precompute := getattr(module, "precompute", None):
                precompute()
