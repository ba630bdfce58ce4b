"""One encoder for the BERT-shaped families and DeBERTa, built from a loaded checkpoint's own layers.

It has no attention mask: a CPU runs rows of equal length, and `cuda` rewrites the attention nodes for ragged batches.
"""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from toolkit.backends.export import Head
from toolkit_export.families import Family

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint


class _Attention(torch.autograd.Function):
    """Exported as ONNX Runtime's MultiHeadAttention."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int, scale: float
    ) -> Tensor:
        query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
        context = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return context.transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, bias: Any, heads: int, scale: float) -> Any:
        inputs = [query, key, value]
        if bias is not None:
            absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            inputs += [absent, absent, bias]
        node = graph.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads, scale_f=scale)
        return node.setType(query.type())


def gather_positions(hidden: Tensor, output_positions: Tensor) -> Tensor:
    """Take the states at flat positions from [rows, tokens, channels]. The result is [positions, 1, channels]."""
    return hidden.flatten(0, 1).index_select(0, output_positions).unsqueeze(1)


def mean_pool(hidden: Tensor, output_positions: Tensor, pooled: Tensor) -> Tensor:
    """Average each row's states. The rows may be padded or packed, since tokens are found by their flat positions.

    Args:
        hidden: The final states: [rows, tokens, channels], or [1, tokens, channels] for a packed batch.
        output_positions: The flat position of each row's first token: [rows].
        pooled: The flat positions of each row's tokens, with -1 after its end: [rows, width].

    Returns:
        The means, each as a sequence of one token: [rows, 1, channels].
    """
    weights = (pooled >= 0).float().unsqueeze(1)
    # After its end a row reads its own first token, because another row's NaN would survive a weight of 0.
    states = nn.functional.embedding(torch.maximum(pooled, output_positions.unsqueeze(1)), hidden.flatten(0, 1))
    return weights @ states / weights.sum(dim=2, keepdim=True)


def as_base_output(model: Any, head: Head, states: Tensor) -> Any:
    """Wrap gathered states in the form in which a model's own head expects its base model's output.

    Args:
        model: The transformers model.
        head: Its kind of head. A classifier's pooler is applied here.
        states: The final states at the output positions: [positions, 1, channels].
    """
    base = model.base_model
    pooled = None
    if head == "classifier" and (pooler := getattr(base, "pooler", None)) is not None:
        pooled = base.pooler_activation(pooler(states[:, 0])) if isinstance(pooler, nn.Linear) else pooler(states)
    return BaseModelOutputWithPooling(states, pooled)


class _RelativeScores(nn.Module):
    """DeBERTa's attention from content to position and back, with the positions' projections as constants.

    This form suits a CPU. `relative_scores` finds the two tables in the traced graph, and uses them otherwise on a GPU.
    """

    keys: Tensor
    queries: Tensor

    def __init__(self, attention: Any, embeddings: Tensor, limit: int, scale: float) -> None:
        super().__init__()
        self.limit = limit
        self.heads = attention.num_attention_heads
        self.size = attention.attention_head_size
        distances = torch.arange(-limit, limit + 1)
        span = attention.pos_ebd_size
        if attention.position_buckets > 0:
            from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

            distances = make_log_bucket_position(
                distances, attention.position_buckets, attention.max_relative_positions
            )
        by_distance = embeddings[distances.long().clamp(-span, span - 1) + span]
        prefix = "" if attention.share_att_key else "pos_"
        # Both tables run along the other token's position, and a distance is the query's less the key's.
        for name, projection, rows in (("keys", "key", by_distance.flip(0)), ("queries", "query", by_distance)):
            table = getattr(attention, f"{prefix}{projection}_proj")(rows) * scale
            self.register_buffer(name, table.unflatten(1, (self.heads, self.size)).transpose(0, 1).contiguous())

    def _scores(self, states: Tensor, table: Tensor) -> Tensor:
        """Score each token with the table's entry for each other token's offset: [heads, rows, token, other token]."""
        rows = states.shape[0]
        length = states.shape[1]
        reachable = table[:, self.limit - length : self.limit + length + 1]
        by_offset = states.reshape(-1, self.heads, self.size).transpose(0, 1) @ reachable.transpose(1, 2)
        # Token i needs n of its 2n + 1 offsets, from n - i on. When a row's scores are cut into lines of n, those are
        # line 2i + 1, so a strided slice does the work of a gather.
        return by_offset.reshape(self.heads, rows, -1, length)[:, :, 1::2]

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        scores = self._scores(query, self.keys) + self._scores(key, self.queries).transpose(2, 3)
        return scores.transpose(0, 1)


class _Layer(nn.Module):
    """One transformer layer, made of the checkpoint's own modules. `relative` holds DeBERTa's position embeddings."""

    out_bias: Tensor

    def __init__(self, layer: Any, family: Family, heads: int, relative: Tensor | None, limit: int) -> None:
        super().__init__()
        self.query, self.key, self.value = attrgetter(family.query, family.key, family.value)(layer)
        self.out, self.attention_norm = attrgetter(family.attention_out, family.attention_norm)(layer)
        self.up, self.activation = attrgetter(family.up, family.activation)(layer)
        self.down, self.norm = attrgetter(family.down, family.norm)(layer)
        self.heads = heads
        score_terms = 1 if relative is None else 3  # DeBERTa adds content-to-position and position-to-content scores.
        self.scale = (self.query.out_features // heads * score_terms) ** -0.5
        # Attention weights sum to one, so the value's bias passes straight through them.
        self.register_buffer("out_bias", self.out(self.value.bias))
        self.relative = None if relative is None else _RelativeScores(layer.attention.self, relative, limit, self.scale)

    def forward(self, hidden: Tensor, output_positions: Tensor | None) -> Tensor:
        query = self.query(hidden)
        value = nn.functional.linear(hidden, self.value.weight)
        if self.relative is None:
            # The key's bias shifts all of a query's scores alike, which softmax ignores.
            key = nn.functional.linear(hidden, self.key.weight)
            bias = None
        else:
            key = self.key(hidden)
            bias = self.relative(query, key)
        context = _Attention.apply(query, key, value, bias, self.heads, self.scale)
        if output_positions is not None:
            context = gather_positions(context, output_positions)
            hidden = gather_positions(hidden, output_positions)
        hidden = self.attention_norm(nn.functional.linear(context, self.out.weight, self.out_bias) + hidden)
        return self.norm(self.down(self.activation(self.up(hidden))) + hidden)


class Embeddings(nn.Module):
    """Turns input ids, token type ids and position ids, each [rows, tokens], into what the first layer reads.

    Args:
        checkpoint: The loaded model.
        family: Where it keeps its modules.
    """

    def __init__(self, checkpoint: "Checkpoint", family: Family) -> None:
        super().__init__()
        base = checkpoint.model.base_model
        self.tables = base.embeddings
        self.first_position = checkpoint.first_position
        self.typed = checkpoint.special_tokens.typed
        self.projection = dict(base.named_modules()).get(family.projection, nn.Identity())

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, position_ids: Tensor) -> Tensor:
        tables = self.tables
        hidden = tables.word_embeddings(input_ids)
        if (by_type := getattr(tables, "token_type_embeddings", None)) is not None:
            hidden = hidden + (by_type(token_type_ids) if self.typed else by_type.weight[0])
        if tables.position_embeddings is not None:
            hidden = hidden + tables.position_embeddings(position_ids + self.first_position)
        return self.projection(tables.dropout(tables.LayerNorm(hidden)))


class Encoder(nn.Module):
    """Computes the final states at the output positions, or at every position if none are given.

    After its attention, the last layer runs at the output positions alone.

    Args:
        checkpoint: The loaded model.
        family: Where it keeps its modules.
    """

    def __init__(self, checkpoint: "Checkpoint", family: Family) -> None:
        super().__init__()
        base = checkpoint.model.base_model
        config = checkpoint.model.config
        self.embeddings = Embeddings(checkpoint, family)
        layers = list(base.get_submodule(family.layers))
        relative = base.encoder.get_rel_embedding() if config.model_type == "deberta-v2" else None
        heads = config.num_attention_heads
        distinct = [_Layer(layer, family, heads, relative, checkpoint.max_tokens) for layer in layers]
        self.layers = nn.ModuleList(distinct * (config.num_hidden_layers // len(distinct)))  # ALBERT repeats one layer.

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, position_ids: Tensor, output_positions: Tensor | None
    ) -> Tensor:
        hidden = self.embeddings(input_ids, token_type_ids, position_ids)
        for depth, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, output_positions if depth == len(self.layers) else None)
        return hidden
