"""GPT-2 and the Llama-shaped causal models.

All rows of a batch attend to one shared prefix, whose keys and values come in as `past`. Its first slot is a masked
dummy, so that it is never empty. A row may end in numbered branches: a token sees the trunk (branch 0) and its own
branch, which lets one pass score every label's continuation. Padding on the right is never seen.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit_export.families.base import Batch, Family, gather_positions
from toolkit_export.families.layers import Layer, Layers, Rotary, fixed_linear, tag
from toolkit_export.graph import MASKED
from toolkit_export.tags import Tag

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint

MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")


def past_shape(config: Any) -> list[int]:
    """Return the shape of one token's keys and values under a configuration: [layers, 2, key heads, 1, head size]."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return [config.num_hidden_layers, 2, key_heads, 1, size]


def _head_counts(config: Any) -> dict[str, int]:
    _, _, key_heads, _, head_size = past_shape(config)
    return {"heads": config.num_attention_heads, "key_heads": key_heads, "head_size": head_size}


class _MaskedBatch(NamedTuple):
    """A batch, with what every layer's attention needs."""

    batch: Batch
    position_ids: Tensor  # [rows, tokens]
    prefix_mask: Tensor  # [prefix slots]
    row_mask: Tensor  # [rows, query, key]


class _CausalAttention(nn.Module):
    """The attention of the layer at `depth`, in the form that suits a CPU."""

    def __init__(self, projections: list[Any], own: Any, config: Any, depth: int, rotary: Rotary | None) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = projections
        self.query_norm = getattr(own, "q_norm", None)
        self.key_norm = getattr(own, "k_norm", None)
        self.counts = _head_counts(config)
        self.heads, self.key_heads, self.size = self.counts.values()
        self.depth = depth
        self.rotary = rotary

    def _by_head(self, states: Tensor, count: int) -> Tensor:
        return states.reshape(states.shape[0], -1, count, self.size)

    def _positioned(self, states: Tensor, count: int, norm: nn.Module | None, position_ids: Tensor) -> Tensor:
        """Apply any norm of each head, and any rotary positions, to [rows, tokens, channels]."""
        if norm:
            states = norm(self._by_head(states, count)).flatten(2)
        return self.rotary(states, position_ids) if self.rotary else states

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, past: Tensor, masked: _MaskedBatch) -> Tensor:
        rows = query.shape[0]
        length = query.shape[1]
        query = self._by_head(query, self.heads).permute(2, 0, 1, 3) * self.size**-0.5
        key, value = (self._by_head(states, self.key_heads).permute(2, 0, 1, 3) for states in (key, value))
        masked.batch.present.append(torch.stack([key[:, 0], value[:, 0]]))

        # All the batch's tokens meet the prefix in one product for each head, so the prefix is not copied for each row.
        by_key_head = (self.key_heads, -1, rows, length)
        prefix_scores = query.reshape(self.key_heads, -1, self.size) @ past[0].transpose(1, 2)
        row_scores = query.reshape(*by_key_head, self.size) @ key[:, None].transpose(3, 4) + masked.row_mask
        row_scores = row_scores.reshape(self.key_heads, -1, length)
        weights = torch.cat([prefix_scores + masked.prefix_mask, row_scores], dim=-1).softmax(-1)
        prefix_length = past.shape[2]
        from_prefix = (weights[..., :prefix_length] @ past[1]).reshape(*by_key_head, self.size)
        context = from_prefix + weights[..., prefix_length:].reshape(*by_key_head, length) @ value[:, None]
        return context.reshape(self.heads, rows, length, self.size).permute(1, 2, 0, 3).flatten(2)

    def forward(self, hidden: Tensor, masked: _MaskedBatch, output_positions: Tensor | None) -> Tensor:
        query = self._positioned(self.query(hidden), self.heads, self.query_norm, masked.position_ids)
        key = self._positioned(self.key(hidden), self.key_heads, self.key_norm, masked.position_ids)
        inputs = query, key, self.value(hidden), masked.batch.past[self.depth]
        context = tag(Tag.CAUSAL_ATTENTION, self._attend(*inputs, masked), *inputs, **self.counts)
        return self.out(gather_positions(context, output_positions))


def _gpt2_layer(layer: Any, config: Any, depth: int) -> Layer:
    """GPT-2 keeps its matrices transposed, in a module that exports as a product we do not quantise."""
    merged = layer.attn.c_attn
    parts = zip(merged.weight.T.chunk(3), merged.bias.chunk(3), strict=True)
    others = layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj
    out, up, down = (fixed_linear(module.weight.T, module.bias) for module in others)
    attention = _CausalAttention([*(fixed_linear(*part) for part in parts), out], layer.attn, config, depth, None)
    activation = nn.GELU("tanh") if config.activation_function == "gelu_new" else layer.mlp.act
    return Layer(attention, nn.Sequential(up, activation, down), (layer.ln_1, layer.ln_2), norm_first=True)


def _llama_layer(layer: Any, config: Any, depth: int, rotary: Rotary) -> Layer:
    own = layer.self_attn
    attention = _CausalAttention([own.q_proj, own.k_proj, own.v_proj, own.o_proj], own, config, depth, rotary)
    return Layer(attention, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm), norm_first=True)


class Decoder(Family):
    """A causal model of one of `MODEL_TYPES`."""

    layout = "equal"

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__(checkpoint)
        base = self.model.base_model
        config = self.model.config
        self.limit = checkpoint.max_tokens  # The prefix counts towards it.
        self.positions = getattr(base, "wpe", None)  # GPT-2 has learned positions, and the others rotary ones.
        if self.positions:
            self.layers = Layers(_gpt2_layer(layer, config, depth) for depth, layer in enumerate(base.h))
            self.norm = base.ln_f
        else:
            rotary = Rotary(base.rotary_emb, self.limit)
            self.layers = Layers(_llama_layer(layer, config, depth, rotary) for depth, layer in enumerate(base.layers))
            self.norm = base.norm

    def encode(self, batch: Batch, output_positions: Tensor | None) -> Tensor:
        branches = batch.types
        on_path = (branches[:, None] == 0) | (branches[:, None] == branches[:, :, None])
        visible = (on_path & (batch.places[:, None] <= batch.places[:, :, None])).float()  # [rows, query, key]
        slot_numbers = torch.ones_like(batch.past[0, 0, 0, :, 0]).cumsum(0)  # They count from 1, which is the dummy's.
        # A token's position is the count of those before it that it sees. Padding may count past the limit.
        position_ids = (visible.sum(-1) + slot_numbers[-1] - 2).clamp(max=self.limit - 1).long()
        position_ids = tag(Tag.CAUSAL_POSITIONS, position_ids, **_head_counts(self.model.config))
        hidden = self.model.get_input_embeddings()(batch.ids)
        if self.positions:
            hidden = hidden + self.positions(position_ids)
        masked = _MaskedBatch(batch, position_ids, (slot_numbers < 1.5).float() * MASKED, (1 - visible) * MASKED)
        return self.norm(self.layers(hidden, masked, output_positions))
