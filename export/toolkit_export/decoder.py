"""One decoder for GPT-2 and the Llama-shaped families, built from a loaded checkpoint's own layers.

All rows of a batch attend to one shared prefix, whose keys and values come in as `past`. Its first slot is a masked
dummy, so that it is never empty. A row may end in branches, numbered in `types`: a token sees the trunk (type 0) and
its own branch, which lets one pass score every label's continuation. Padding on the right is never seen.
"""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit_export.encoder import pick

MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_HIDDEN = -3e4


def past_shape(config: Any) -> list[int]:
    """Of one token's keys and values: layers, 2, key heads, 1, head size."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return [config.num_hidden_layers, 2, getattr(config, "num_key_value_heads", None) or heads, 1, size]


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """GPT-2 keeps its matrices transposed, in a module that exports as a product we do not quantise."""
    linear = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.T, False), nn.Parameter(bias, False)
    return linear


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        _, _, self.key_heads, _, self.size = past_shape(config)
        self.heads = config.num_attention_heads
        if config.model_type == "gpt2":
            merged, mlp = layer.attn.c_attn, layer.mlp
            parts = zip(merged.weight.chunk(3, dim=1), merged.bias.chunk(3), strict=True)
            self.query, self.key, self.value = (_linear(*part) for part in parts)
            self.out, up, down = (_linear(m.weight, m.bias) for m in (layer.attn.c_proj, mlp.c_fc, mlp.c_proj))
            activation = nn.GELU("tanh") if config.activation_function == "gelu_new" else mlp.act
            self.mlp: nn.Module = nn.Sequential(up, activation, down)
            self.attention_norm, self.mlp_norm, attention = layer.ln_1, layer.ln_2, layer.attn
        else:
            attention = layer.self_attn
            self.query, self.key, self.value = attention.q_proj, attention.k_proj, attention.v_proj
            self.out, self.mlp = attention.o_proj, layer.mlp
            self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.query_norm, self.key_norm = (getattr(attention, name, nn.Identity()) for name in ("q_norm", "k_norm"))

    def _heads(self, x: Tensor, count: int, norm: nn.Module, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        """(rows, tokens, width) to (heads, rows, tokens, size)."""
        x = norm(x.reshape(x.shape[0], -1, count, self.size)).permute(2, 0, 1, 3)
        if rotation is None:
            return x
        first, second = x.split(self.size // 2, dim=-1)
        return x * rotation[0] + torch.cat([second, first], dim=-1) * rotation[1]

    def forward(
        self,
        hidden: Tensor,
        past: Tensor,
        masks: tuple[Tensor, Tensor],
        rotation: tuple[Tensor, Tensor] | None,
        picks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        rows, length, normal = hidden.shape[0], hidden.shape[1], self.attention_norm(hidden)
        query = self._heads(self.query(normal), self.heads, self.query_norm, rotation) * self.size**-0.5
        key = self._heads(self.key(normal), self.key_heads, self.key_norm, rotation)
        value = self._heads(self.value(normal), self.key_heads, nn.Identity(), None)

        # Against the prefix, every token of the batch is a row of one product per head. Nothing is copied per row.
        by_key_head = (self.key_heads, -1, rows, length)
        to_past = query.reshape(self.key_heads, -1, self.size) @ past[0].transpose(1, 2)
        to_own = query.reshape(*by_key_head, self.size) @ key[:, None].transpose(3, 4) + masks[1]
        to_own = to_own.reshape(self.key_heads, -1, length)
        weights = torch.cat([to_past + masks[0], to_own], dim=-1).softmax(-1)
        known = past.shape[2]
        from_past = (weights[..., :known] @ past[1]).reshape(*by_key_head, self.size)
        context = from_past + weights[..., known:].reshape(*by_key_head, length) @ value[:, None]
        context = context.reshape(self.heads, rows, length, self.size).permute(1, 2, 0, 3).flatten(2)

        if picks is not None:
            context, hidden = pick(context, picks), pick(hidden, picks)
        hidden = hidden + self.out(context)
        return hidden + self.mlp(self.mlp_norm(hidden)), torch.stack([key[:, 0], value[:, 0]])


class Decoder(nn.Module):
    """Token ids to the final states at `picks`, and the first row's keys and values."""

    cosines: Tensor
    sines: Tensor

    def __init__(self, model: Any, limit: int) -> None:
        super().__init__()
        base, self.limit = model.base_model, limit
        self.words, self.positions = base.get_input_embeddings(), getattr(base, "wpe", None)
        layers, self.norm = (base.h, base.ln_f) if self.positions else (base.layers, base.norm)
        self.layers = nn.ModuleList(_Layer(layer, model.config) for layer in layers)
        if self.positions is None:
            cosines, sines = (table[0] for table in base.rotary_emb(torch.zeros(1), torch.arange(limit)[None]))
            first, second = sines.chunk(2, dim=-1)
            self.register_buffer("cosines", cosines)
            self.register_buffer("sines", torch.cat([-first, second], dim=-1))

    def forward(self, ids: Tensor, types: Tensor, places: Tensor, picks: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        related = (types[:, None] == 0) | (types[:, None] == types[:, :, None])
        seen = (related & (places[:, None] <= places[:, :, None])).float()
        slots = torch.ones_like(past[0, 0, 0, :, 0]).cumsum(0)
        masks = (slots < 1.5).float() * _HIDDEN, (1 - seen) * _HIDDEN
        # A token's position is the count of those before it that it sees. Padding may count past the limit.
        positions = (seen.sum(-1) + slots[-1] - 2).clamp(max=self.limit - 1).long()
        hidden, rotation = self.words(ids), None
        if self.positions is None:
            rotation = self.cosines[positions], self.sines[positions]
        else:
            hidden = hidden + self.positions(positions)
        present = []
        for depth, layer in enumerate(self.layers):
            hidden, own = layer(hidden, past[depth], masks, rotation, picks if depth + 1 == len(self.layers) else None)
            present.append(own)
        return self.norm(hidden), torch.stack(present)
