"""ModernBERT: rotary positions, a gated network, and attention that is local in most layers."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from toolkit_export.families.base import Batch, Family
from toolkit_export.families.layers import Layer, Layers, LinearPart, Rotary, SelfAttention

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint


class _GatedNetwork(nn.Module):
    """The checkpoint's own network, with two products in place of one that is then split."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.up = LinearPart(network.Wi, 0, 2)
        self.gate = LinearPart(network.Wi, 1, 2)

    def forward(self, hidden: Tensor) -> Tensor:
        network = self.network
        return network.Wo(network.drop(network.act(self.up(hidden)) * self.gate(hidden)))


class ModernBert(Family):
    """A model of type `modernbert`."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__(checkpoint)
        base = self.model.base_model
        config = self.model.config
        self.layers = Layers()
        rotaries: dict[bool, Rotary] = {}  # for the local layers and for the others
        for layer in base.layers:
            if hasattr(base, "rotary_emb"):  # as in transformers 5
                is_local = layer.attention_type == "sliding_attention"
                angles = partial(base.rotary_emb, layer_type=layer.attention_type)
            else:
                is_local = layer.attn.local_attention != (-1, -1)
                angles = layer.attn.rotary_emb
            if is_local not in rotaries:
                rotaries[is_local] = Rotary(angles, checkpoint.max_tokens)
            attention = SelfAttention(
                [*(LinearPart(layer.attn.Wqkv, index, 3) for index in range(3)), layer.attn.Wo],
                config.num_attention_heads,
                config.attention_dropout,
                checkpoint.max_tokens,
                rotary=rotaries[is_local],
                window=config.local_attention // 2 if is_local else 0,
            )
            norms = layer.attn_norm, layer.mlp_norm
            dropouts = config.attention_dropout, 0
            self.layers.append(Layer(attention, _GatedNetwork(layer.mlp), norms, norm_first=True, dropouts=dropouts))

    def encode(self, batch: Batch, output_positions: Tensor | None) -> Tensor:
        base = self.model.base_model
        tables = base.embeddings
        hidden = tables.drop(tables.norm(tables.tok_embeddings(batch.ids)))
        return base.final_norm(self.layers(hidden, batch, output_positions))

    def head(self, states: Tensor) -> Tensor:
        if self.kind == "sentence-encoder":
            return states
        states = self.model.head(states)
        return self.model.classifier(self.model.drop(states)) if self.kind == "classifier" else states
