"""DeBERTa's attention from content to position and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_SCORE_TERMS = 3  # content to content, content to position, and position to content


class RelativePositions(nn.Module):
    """The scores that DeBERTa adds to a layer's attention. `relative_scores` computes them otherwise for a GPU.

    Args:
        attention: The layer's own attention module.
        embeddings: Returns the embeddings of relative positions.
        limit: The most tokens in a sequence.

    Attributes:
        keys: Once it is precomputed, the table that the queries are multiplied with.
        queries: Likewise for the keys.
    """

    keys: Tensor
    queries: Tensor

    def __init__(self, attention: Any, embeddings: Callable[[], Tensor], limit: int) -> None:
        super().__init__()
        self.attention = attention
        self.embeddings = embeddings
        self.limit = limit
        self.heads = attention.num_attention_heads
        self.head_size = attention.attention_head_size
        self.scale = (self.head_size * _SCORE_TERMS) ** -0.5

    def precompute(self) -> None:
        """Make the tables constants, which reach as far as any sequence."""
        for name, table in zip(("keys", "queries"), self._tables(self.limit), strict=True):
            self.register_buffer(name, table.contiguous())

    def _tables(self, length: int) -> list[Tensor]:
        """Project the offsets up to `length` as keys and as queries: each [heads, 2 * length + 1, head size]."""
        attention = self.attention
        embeddings = attention.pos_dropout(self.embeddings())
        distances = torch.arange(-length, length + 1, device=embeddings.device)
        if attention.position_buckets > 0:
            from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

            distances = make_log_bucket_position(
                distances, attention.position_buckets, attention.max_relative_positions
            )
        span = attention.pos_ebd_size
        by_distance = nn.functional.embedding(distances.long().clamp(-span, span - 1) + span, embeddings)
        prefix = "" if attention.share_att_key else "pos_"
        # Both tables run along the other token's position, and a distance is the query's less the key's.
        keys = getattr(attention, f"{prefix}key_proj")(by_distance.flip(0))
        queries = getattr(attention, f"{prefix}query_proj")(by_distance)
        return [(table * self.scale).unflatten(1, (self.heads, -1)).transpose(0, 1) for table in (keys, queries)]

    def _scores(self, states: Tensor, table: Tensor) -> Tensor:
        """Score each token with the table's entry for each other token's offset: [heads, rows, token, other token]."""
        rows = states.shape[0]
        length = states.shape[1]
        by_offset = states.reshape(-1, self.heads, self.head_size).transpose(0, 1) @ table.transpose(1, 2)
        # Token i needs n of its 2n + 1 offsets, from n - i on. When a row's scores are cut into lines of n, those are
        # line 2i + 1, so a strided slice does the work of a gather.
        return by_offset.reshape(self.heads, rows, -1, length)[:, :, 1::2]

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        """Turn queries and keys, [rows, tokens, channels], into scores: [rows, heads, query, key]."""
        length = query.shape[1]
        if torch.jit.is_tracing():
            reach = slice(self.limit - length, self.limit + length + 1)
            keys, queries = self.keys[:, reach], self.queries[:, reach]
        else:
            keys, queries = self._tables(length)
        scores = self._scores(query, keys) + self._scores(key, queries).transpose(2, 3)
        return scores.transpose(0, 1)
