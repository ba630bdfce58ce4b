"""One decoder for GPT-2 and the Llama-shaped families, built from a loaded checkpoint's own layers.

All rows of a batch attend to one shared prefix, whose keys and values come in as `past`. Its first slot is a masked
dummy, so that it is never empty. A row may end in numbered branches: a token sees the trunk (branch 0) and its own
branch, which lets one pass score every label's continuation. Padding on the right is never seen.
"""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit_export.encoder import gather_positions

MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_MASKED = -3e4  # added to the attention score of a key that a query may not see; it fits in fp16


def past_shape(config: Any) -> list[int]:
    """Return the shape of one token's keys and values under a configuration: [layers, 2, key heads, 1, head size]."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return [config.num_hidden_layers, 2, key_heads, 1, size]


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """GPT-2 keeps its matrices transposed, in a module that exports as a product we do not quantise."""
    linear = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    linear.weight = nn.Parameter(weight.T, requires_grad=False)
    linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class _Layer(nn.Module):
    """One transformer layer, made of the checkpoint's own modules."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        _, _, self.key_heads, _, self.size = past_shape(config)
        self.heads = config.num_attention_heads
        if config.model_type == "gpt2":
            attention = layer.attn
            merged = attention.c_attn
            parts = zip(merged.weight.chunk(3, dim=1), merged.bias.chunk(3), strict=True)
            self.query, self.key, self.value = (_linear(*part) for part in parts)
            self.out = _linear(attention.c_proj.weight, attention.c_proj.bias)
            up = _linear(layer.mlp.c_fc.weight, layer.mlp.c_fc.bias)
            down = _linear(layer.mlp.c_proj.weight, layer.mlp.c_proj.bias)
            activation = nn.GELU("tanh") if config.activation_function == "gelu_new" else layer.mlp.act
            self.mlp: nn.Module = nn.Sequential(up, activation, down)
            self.attention_norm = layer.ln_1
            self.mlp_norm = layer.ln_2
        else:
            attention = layer.self_attn
            self.query = attention.q_proj
            self.key = attention.k_proj
            self.value = attention.v_proj
            self.out = attention.o_proj
            self.mlp = layer.mlp
            self.attention_norm = layer.input_layernorm
            self.mlp_norm = layer.post_attention_layernorm
        self.query_norm = getattr(attention, "q_norm", nn.Identity())
        self.key_norm = getattr(attention, "k_norm", nn.Identity())

    def _split_heads(self, states: Tensor, count: int, norm: nn.Module, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """Turn [rows, tokens, channels] into [heads, rows, tokens, head size], and apply any rotary embedding."""
        states = norm(states.reshape(states.shape[0], -1, count, self.size)).permute(2, 0, 1, 3)
        if rotary is None:
            return states
        cosines, sines = rotary
        first, second = states.split(self.size // 2, dim=-1)
        return states * cosines + torch.cat([second, first], dim=-1) * sines

    def forward(
        self,
        hidden: Tensor,
        past: Tensor,
        masks: tuple[Tensor, Tensor],
        rotary: tuple[Tensor, Tensor] | None,
        output_positions: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the new states, and the first row's keys and values. `masks` are for the prefix and for the row."""
        prefix_mask, row_mask = masks
        rows = hidden.shape[0]
        length = hidden.shape[1]
        normalised = self.attention_norm(hidden)
        query = self._split_heads(self.query(normalised), self.heads, self.query_norm, rotary) * self.size**-0.5
        key = self._split_heads(self.key(normalised), self.key_heads, self.key_norm, rotary)
        value = self._split_heads(self.value(normalised), self.key_heads, nn.Identity(), None)

        # All the batch's tokens meet the prefix in one product for each head, so the prefix is not copied for each row.
        by_key_head = (self.key_heads, -1, rows, length)
        prefix_scores = query.reshape(self.key_heads, -1, self.size) @ past[0].transpose(1, 2)
        row_scores = query.reshape(*by_key_head, self.size) @ key[:, None].transpose(3, 4) + row_mask
        row_scores = row_scores.reshape(self.key_heads, -1, length)
        weights = torch.cat([prefix_scores + prefix_mask, row_scores], dim=-1).softmax(-1)
        prefix_length = past.shape[2]
        from_prefix = (weights[..., :prefix_length] @ past[1]).reshape(*by_key_head, self.size)
        context = from_prefix + weights[..., prefix_length:].reshape(*by_key_head, length) @ value[:, None]
        context = context.reshape(self.heads, rows, length, self.size).permute(1, 2, 0, 3).flatten(2)

        if output_positions is not None:
            context = gather_positions(context, output_positions)
            hidden = gather_positions(hidden, output_positions)
        hidden = hidden + self.out(context)
        return hidden + self.mlp(self.mlp_norm(hidden)), torch.stack([key[:, 0], value[:, 0]])


class Decoder(nn.Module):
    """Computes the final states at the output positions, and the first row's keys and values.

    Args:
        model: A causal model of one of `MODEL_TYPES`.
        limit: The most tokens in a sequence, its prefix included.
    """

    cosines: Tensor
    sines: Tensor

    def __init__(self, model: Any, limit: int) -> None:
        super().__init__()
        base = model.base_model
        self.limit = limit
        self.words = base.get_input_embeddings()
        self.positions = getattr(base, "wpe", None)  # GPT-2 has learned positions, and the others rotary ones.
        self.norm = base.ln_f if self.positions else base.norm
        layers = base.h if self.positions else base.layers
        self.layers = nn.ModuleList(_Layer(layer, model.config) for layer in layers)
        if self.positions is None:
            cosines, sines = (table[0] for table in base.rotary_emb(torch.zeros(1), torch.arange(limit)[None]))
            first, second = sines.chunk(2, dim=-1)
            self.register_buffer("cosines", cosines)
            self.register_buffer("sines", torch.cat([-first, second], dim=-1))

    def forward(
        self, input_ids: Tensor, branches: Tensor, columns: Tensor, output_positions: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run a batch.

        Args:
            input_ids: [rows, tokens].
            branches: The branch that each token belongs to, or 0 for the trunk: [rows, tokens].
            columns: Each token's index in its row: [rows, tokens].
            output_positions: The flat positions whose states are wanted: [positions].
            past: The prefix's keys and values: [layers, 2, key heads, 1 + prefix tokens, head size].

        Returns:
            The states as [positions, 1, channels], and the first row's keys and values, laid out like `past`.
        """
        on_path = (branches[:, None] == 0) | (branches[:, None] == branches[:, :, None])
        visible = (on_path & (columns[:, None] <= columns[:, :, None])).float()  # [rows, query, key]
        slot_numbers = torch.ones_like(past[0, 0, 0, :, 0]).cumsum(0)  # They count from 1, which is the dummy's.
        prefix_mask = (slot_numbers < 1.5).float() * _MASKED
        row_mask = (1 - visible) * _MASKED
        # A token's position is the count of those before it that it sees. Padding may count past the limit.
        position_ids = (visible.sum(-1) + slot_numbers[-1] - 2).clamp(max=self.limit - 1).long()
        hidden = self.words(input_ids)
        rotary = None
        if self.positions is None:
            rotary = self.cosines[position_ids], self.sines[position_ids]
        else:
            hidden = hidden + self.positions(position_ids)
        present = []
        for depth, layer in enumerate(self.layers):
            wanted = output_positions if depth + 1 == len(self.layers) else None
            hidden, keys_and_values = layer(hidden, past[depth], (prefix_mask, row_mask), rotary, wanted)
            present.append(keys_and_values)
        return self.norm(hidden), torch.stack(present)
