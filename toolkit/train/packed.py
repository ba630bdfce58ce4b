"""The BERT-shaped families without padding: a batch is one matrix of tokens, which only attention splits into rows."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit_export.checkpoint import Checkpoint
from toolkit_export.encoder import Embeddings
from toolkit_export.families import Family


def _setting(config: Any, *names: str) -> float:
    return next(getattr(config, name) for name in names if hasattr(config, name))


class PackedEncoder(nn.Module):
    """It runs the checkpoint's own layers. The last goes on from attention at the picked positions alone."""

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        super().__init__()
        config, self.family = checkpoint.model.config, family
        layers = list(checkpoint.model.base_model.get_submodule(family.layers))
        self.embeddings, self.heads = Embeddings(checkpoint, family), config.num_attention_heads
        self.layers = layers * (config.num_hidden_layers // len(layers))
        self.dropout = nn.Dropout(_setting(config, "hidden_dropout_prob", "dropout"))
        self.attention_dropout = _setting(config, "attention_probs_dropout_prob", "attention_dropout")

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """From a padded batch's graph inputs to the final states at its picks."""
        mask = inputs["mask"].bool()
        real = mask.flatten().nonzero()[:, 0]
        packed_at = mask.flatten().cumsum(0) - 1  # Padding repeats its row's last token, and is never attended to.
        hidden = self.embeddings(*(inputs[name].flatten()[real] for name in ("ids", "types", "places")))
        family = self.family
        for depth, layer in enumerate(self.layers, 1):
            query, key, value = (
                project(hidden).index_select(0, packed_at).view(*mask.shape, self.heads, -1).transpose(1, 2)
                for project in attrgetter(family.query, family.key, family.value)(layer)
            )
            context = functional.scaled_dot_product_attention(
                query, key, value, mask[:, None, None], self.attention_dropout * self.training
            )
            if depth == len(self.layers):
                real, hidden = inputs["picks"], hidden.index_select(0, packed_at[inputs["picks"]])
            context = torch.flatten(context.transpose(1, 2), 0, 1).flatten(1).index_select(0, real)
            out, attention_norm = attrgetter(family.attention_out, family.attention_norm)(layer)
            up, activation, down, norm = attrgetter(family.up, family.activation, family.down, family.norm)(layer)
            hidden = attention_norm(self.dropout(out(context)) + hidden)
            hidden = norm(self.dropout(down(activation(up(hidden)))) + hidden)
        return hidden
