"""One encoder for the BERT-shaped families and DeBERTa, built from a loaded checkpoint's own layers.

It has no attention mask: a CPU runs rows of equal length, and `cuda` rewrites the attention nodes for ragged batches.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from toolkit_export.checkpoint import Checkpoint
from toolkit_export.families import Family


def _split_heads(x: Tensor, heads: int, size: int) -> Tensor:
    return x.reshape(x.shape[0], -1, heads, size).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Exported as ONNX Runtime's MultiHeadAttention."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, heads: int, scale: float) -> Tensor:
        split = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v)]
        return nn.functional.scaled_dot_product_attention(*split, bias, scale=scale).transpose(1, 2).flatten(2)  # type: ignore[call-arg]

    @staticmethod
    def symbolic(graph: Any, q: Any, k: Any, v: Any, bias: Any, heads: int, scale: float) -> Any:
        inputs = [q, k, v]
        if bias is not None:
            absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            inputs += [absent, absent, bias]
        node = graph.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads, scale_f=scale)
        return node.setType(q.type())


def pick(hidden: Tensor, picks: Tensor) -> Tensor:
    """The states at flat positions, each as a sequence of one token."""
    return hidden.flatten(0, 1).index_select(0, picks).unsqueeze(1)


class _Distances(nn.Module):
    """DeBERTa's relative positions, as indices that every layer shares."""

    table: Tensor

    def __init__(self, attention: Any, limit: int) -> None:
        super().__init__()
        self.limit, self.span, self.heads = limit, attention.pos_ebd_size, attention.num_attention_heads
        distances = torch.arange(1 - limit, limit)
        if attention.position_buckets > 0:
            distances = make_log_bucket_position(
                distances, attention.position_buckets, attention.max_relative_positions
            )
        self.register_buffer("table", distances.clamp(-self.span, self.span - 1).int())

    def forward(self, places: Tensor) -> tuple[slice, Tensor, Tensor]:
        """The buckets that rows of this length can reach, and where each (query, key) finds its two scores."""
        reach = torch.as_tensor(places.shape[1]).clamp(max=self.span)
        at, offset = places[0], reach.int()
        bucket = self.table[at[:, None] - at[None] + (self.limit - 1)] + offset
        row = at * (offset + offset)
        shape = (places.shape[0], self.heads, -1)
        by_query, by_key = ((bucket + start).reshape(1, 1, -1).expand(shape) for start in (row[:, None], row[None]))
        return slice(self.span - reach, self.span + reach), by_query, by_key


class _Layer(nn.Module):
    position_keys: Tensor
    position_queries: Tensor
    out_bias: Tensor

    def __init__(self, layer: Any, family: Family, heads: int, relative: Tensor | None) -> None:
        super().__init__()
        self.query, self.key, self.value = attrgetter(family.query, family.key, family.value)(layer)
        self.out, self.attention_norm = attrgetter(family.attention_out, family.attention_norm)(layer)
        self.up, self.activation = attrgetter(family.up, family.activation)(layer)
        self.down, self.norm = attrgetter(family.down, family.norm)(layer)
        self.heads, self.size = heads, self.query.out_features // heads
        self.scale = (self.size * (1 if relative is None else 3)) ** -0.5
        # Attention weights sum to one, so the value's bias passes straight through them.
        self.register_buffer("out_bias", self.out(self.value.bias))
        if relative is not None:
            own = layer.attention.self
            projections = (self.key, self.query) if own.share_att_key else (own.pos_key_proj, own.pos_query_proj)
            for name, projection in zip(("position_keys", "position_queries"), projections, strict=True):
                table = _split_heads(projection(relative[None]), heads, self.size)[0].transpose(1, 2)
                self.register_buffer(name, (table * self.scale).contiguous())

    def forward(self, hidden: Tensor, distances: tuple[slice, Tensor, Tensor] | None, picks: Tensor | None) -> Tensor:
        query, value = self.query(hidden), nn.functional.linear(hidden, self.value.weight)
        if distances is None:
            # The key's bias shifts all of a query's scores alike, which softmax ignores.
            key, bias = nn.functional.linear(hidden, self.key.weight), None
        else:
            key, (buckets, by_query, by_key) = self.key(hidden), distances
            to_position = _split_heads(query, self.heads, self.size) @ self.position_keys[:, :, buckets]
            from_position = _split_heads(key, self.heads, self.size) @ self.position_queries[:, :, buckets]
            bias = to_position.flatten(2).gather(2, by_query) + from_position.flatten(2).gather(2, by_key)
            bias = bias.reshape(-1, self.heads, hidden.shape[1], hidden.shape[1])
        context = _Attention.apply(query, key, value, bias, self.heads, self.scale)
        if picks is not None:
            context, hidden = pick(context, picks), pick(hidden, picks)
        hidden = self.attention_norm(nn.functional.linear(context, self.out.weight, self.out_bias) + hidden)
        return self.norm(self.down(self.activation(self.up(hidden))) + hidden)


class Encoder(nn.Module):
    """Token ids to the final states at `picks`. The last layer goes on from attention at those positions alone."""

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        super().__init__()
        base, config = checkpoint.model.base_model, checkpoint.model.config
        self.embeddings, self.first_position = base.embeddings, checkpoint.first_position
        self.typed = checkpoint.framing.typed
        self.projection = dict(base.named_modules()).get(family.projection, nn.Identity())
        layers = list(base.get_submodule(family.layers))
        relative, self.distances = None, None
        if config.model_type == "deberta-v2":
            relative = base.encoder.get_rel_embedding()
            self.distances = _Distances(layers[0].attention.self, checkpoint.max_tokens)
        own = [_Layer(layer, family, config.num_attention_heads, relative) for layer in layers]
        self.layers = nn.ModuleList(own * (config.num_hidden_layers // len(own)))  # ALBERT repeats one layer.

    def forward(self, ids: Tensor, types: Tensor, places: Tensor, picks: Tensor) -> Tensor:
        tables = self.embeddings
        hidden = tables.word_embeddings(ids)
        if (by_type := getattr(tables, "token_type_embeddings", None)) is not None:
            hidden = hidden + (by_type(types) if self.typed else by_type.weight[0])
        if tables.position_embeddings is not None:
            hidden = hidden + tables.position_embeddings(places + self.first_position)
        hidden = self.projection(tables.LayerNorm(hidden))
        distances = None if self.distances is None else self.distances(places)
        for depth, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, distances, picks if depth == len(self.layers) else None)
        return hidden
