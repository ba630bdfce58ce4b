"""The layers that families are built from. They hold a checkpoint's own modules, so training changes its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit_export.families.base import Batch, gather_positions
from toolkit_export.families.relative import RelativePositions
from toolkit_export.graph import CONTRIB
from toolkit_export.tags import DOMAIN, Tag


class _Operator(torch.autograd.Function):
    """One node of an exported graph. Tracing needs only its output's shape, which is that of its first input."""

    @staticmethod
    def forward(ctx: Any, name: str, settings: dict[str, float], *inputs: Tensor) -> Tensor:
        return inputs[0].clone()

    @staticmethod
    def symbolic(graph: Any, name: str, settings: dict[str, float], *inputs: Any) -> Any:
        typed = {f"{key}_{'f' if isinstance(value, float) else 'i'}": value for key, value in settings.items()}
        return graph.op(name, *inputs, **typed).setType(inputs[0].type())


def tag(kind: Tag, value: Tensor, *others: Tensor, **settings: float) -> Tensor:
    """Return `value`, which in a traced graph passes through a tag with these further inputs and attributes."""
    return _Operator.apply(f"{DOMAIN}::{kind}", settings, value, *others) if torch.jit.is_tracing() else value


def fixed_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Make a layer that is not trained, from weights of shape [outputs, inputs]."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class LinearPart(nn.Module):
    """One of `count` equal parts of a linear layer's outputs. Each is exported as a product of its own."""

    def __init__(self, linear: nn.Linear, index: int, count: int) -> None:
        super().__init__()
        self.linear = linear
        self.out_features = linear.out_features // count
        self.outputs = slice(index * self.out_features, (index + 1) * self.out_features)

    @property
    def weight(self) -> Tensor:
        return self.linear.weight[self.outputs]

    @property
    def bias(self) -> Tensor | None:
        return None if self.linear.bias is None else self.linear.bias[self.outputs]

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight, self.bias)


class Rotary(nn.Module):
    """Rotary positions.

    Args:
        angles: A rotary embedding of transformers, which gives the cosines and sines of position ids.
        limit: The most tokens in a sequence.
    """

    cosines: Tensor
    sines: Tensor

    def __init__(self, angles: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], limit: int) -> None:
        super().__init__()
        for name, table in zip(("cosines", "sines"), angles(torch.zeros(1), torch.arange(limit)[None]), strict=True):
            self.register_buffer(name, table[0].chunk(2, dim=-1)[0].contiguous())  # The second half repeats the first.

    def forward(self, states: Tensor, position_ids: Tensor) -> Tensor:
        """Rotate each head's part of `states`, [rows, tokens, channels], by `position_ids`, [rows, tokens]."""
        if torch.jit.is_tracing():
            settings = {"is_packed_batching": 1}  # This allows a row of more tokens than the tables have positions.
            inputs = states, position_ids.long(), self.cosines, self.sines
            return _Operator.apply(f"{CONTRIB}::RotaryEmbedding", settings, *inputs)
        cosines, sines = (table[position_ids].unsqueeze(2) for table in (self.cosines, self.sines))
        first, second = states.unflatten(2, (-1, 2, self.cosines.shape[1])).unbind(3)
        rotated = torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=3)
        return rotated.flatten(2).to(states.dtype)


class SelfAttention(nn.Module):
    """An encoder's attention, with its four linear layers.

    Args:
        projections: The layers for the queries, the keys, the values and the result.
        heads: The number of heads.
        dropout: The share of attention weights that training drops.
        limit: The most tokens in a sequence.
        rotary: Any rotary positions.
        relative: Any relative positions.
        window: How many tokens a token sees on each side, or 0 for its whole sequence.
    """

    def __init__(
        self,
        projections: list[Any],
        heads: int,
        dropout: float,
        limit: int,
        *,
        rotary: Rotary | None = None,
        relative: RelativePositions | None = None,
        window: int = 0,
    ) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = projections
        self.heads = heads
        self.dropout = dropout
        self.limit = limit
        self.head_size = self.query.out_features // heads
        self.rotary = rotary
        self.relative = relative
        self.window = window
        self.scale = relative.scale if relative else self.head_size**-0.5

    def precompute(self) -> None:
        """Leave out two of the biases, with the same result."""
        if self.value.bias is not None:  # Attention weights sum to one, so the values' bias passes straight through.
            self.out = fixed_linear(self.out.weight, self.out(self.value.bias))
            self.value = fixed_linear(self.value.weight, None)
        # Without such positions, the keys' bias shifts all of a query's scores alike, which softmax ignores.
        if not (self.rotary or self.relative):
            self.key = fixed_linear(self.key.weight, None)

    def forward(self, hidden: Tensor, batch: Batch, output_positions: Tensor | None) -> Tensor:
        query = self.query(hidden)
        key = self.key(hidden)
        value = self.value(hidden)
        if self.rotary:
            query = self.rotary(query, batch.places)
            key = self.rotary(key, batch.places)
        if not torch.jit.is_tracing():
            return self.out(gather_positions(self._attend_packed(query, key, value, batch.pooled), output_positions))

        settings = {name: getattr(self, name) for name in ("heads", "head_size", "scale", "window", "limit")}
        tables = [self.relative.keys, self.relative.queries] if self.relative else []
        scores = [self.relative(query, key)] if self.relative else []
        context = gather_positions(
            tag(Tag.ATTENTION, query, key, value, *scores, *tables, **settings), output_positions
        )
        if output_positions is not None and not self.rotary:
            weights = [self.query.weight.T, self.query.bias, self.key.weight.T, self.value.weight.T]
            weights += [self.key.bias, *tables] if self.relative else []
            context = tag(Tag.LAST_ATTENTION, context, hidden, *weights, **settings)
        return self.out(context)

    def _attend_packed(self, query: Tensor, key: Tensor, value: Tensor, flat_positions: Tensor) -> Tensor:
        """Attend within each sequence of a packed batch. Only this step is padded."""
        is_real = flat_positions >= 0
        padded = [functional.embedding(flat_positions.clamp(min=0), states[0]) for states in (query, key, value)]
        mask = is_real[:, None, None]
        if self.window:
            columns = torch.arange(is_real.shape[1], device=is_real.device)
            # A padding token may have no real key nearby, so it is allowed any.
            mask = mask & (((columns - columns[:, None]).abs() <= self.window) | ~is_real[:, None, :, None])
        if self.relative:
            mask = self.relative(*padded[:2]).masked_fill(~mask, -torch.inf)
        query, key, value = (states.unflatten(2, (self.heads, -1)).transpose(1, 2) for states in padded)
        dropout = self.dropout * self.training
        context = functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=self.scale)
        return context.transpose(1, 2).flatten(2)[is_real][None]


class Layer(nn.Module):
    """A transformer layer. After its attention, it runs at any given output positions alone.

    Args:
        attention: A module that is called as `SelfAttention` is.
        feed_forward: The network that each token passes through.
        norms: The norm of the attention, and that of the network.
        norm_first: Whether those normalise their block's input, or else the sum of its input and its result.
        dropouts: The shares of the two blocks' results that training drops.
    """

    def __init__(
        self,
        attention: nn.Module,
        feed_forward: nn.Module,
        norms: tuple[nn.Module, nn.Module],
        *,
        norm_first: bool,
        dropouts: tuple[float, float] = (0, 0),
    ) -> None:
        super().__init__()
        self.attention = attention
        self.feed_forward = feed_forward
        self.attention_norm, self.norm = norms
        self.norm_first = norm_first
        self.attention_dropout, self.dropout = map(nn.Dropout, dropouts)

    def forward(self, hidden: Tensor, batch: Any, output_positions: Tensor | None) -> Tensor:
        inputs = self.attention_norm(hidden) if self.norm_first else hidden
        attended = self.attention_dropout(self.attention(inputs, batch, output_positions))
        hidden = gather_positions(hidden, output_positions)
        if self.norm_first:
            hidden = hidden + attended
            return hidden + self.dropout(self.feed_forward(self.norm(hidden)))
        hidden = self.attention_norm(attended + hidden)
        return self.norm(self.dropout(self.feed_forward(hidden)) + hidden)


class Layers(nn.ModuleList):
    """A model's layers, of which the last runs at the output positions alone."""

    def forward(self, hidden: Tensor, batch: Any, output_positions: Tensor | None) -> Tensor:
        for depth, layer in enumerate(self, 1):
            hidden = layer(hidden, batch, output_positions if depth == len(self) else None)
        return hidden
