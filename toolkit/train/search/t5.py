"""T5's decoder for one beam search shared by many inputs.

transformers would copy each input's keys and values for every beam. Here the beams are one input's queries.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence


class SharedDecoder:
    """Encodes some inputs' token ids once, and decodes the same beams for all of them."""

    def __init__(self, model: Any, inputs: Sequence[Sequence[int]]) -> None:
        self.model = model
        self.blocks = model.decoder.block
        self.heads = model.config.num_heads
        rows = [torch.tensor(row, device=model.device) for row in inputs]
        self.mask = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True)
        encoded = model.encoder(input_ids=pad_sequence(rows, batch_first=True), attention_mask=self.mask)[0]
        crossing = [block.layer[1].EncDecAttention for block in self.blocks]
        self.encoded = [(self._split(cross.k(encoded)), self._split(cross.v(encoded))) for cross in crossing]
        self.past: list[Tensor] = []  # for each layer: [2, inputs, heads, beams, steps, size], keys and then values

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Extend each parent beam by a token. Returns the next token's log-probabilities, summed over the inputs."""
        decoder = self.model.decoder
        config = self.model.config
        hidden = decoder.embed_tokens(tokens).expand(len(self.mask), -1, -1)
        length = self.past[0].shape[4] + 1 if self.past else 1
        bias = self.blocks[0].layer[0].SelfAttention.compute_bias(length, length)[:, :, -1:]
        for depth, block in enumerate(self.blocks):
            attention = block.layer[0].SelfAttention
            cross = block.layer[1].EncDecAttention
            normal = block.layer[0].layer_norm(hidden)
            pairs = torch.stack([self._split(attention.k(normal)), self._split(attention.v(normal))]).unsqueeze(4)
            if length > 1:
                self.past[depth] = torch.cat([self.past[depth].index_select(3, parents), pairs], dim=4)
            else:
                self.past.append(pairs)
            keys, values = self.past[depth]
            weights = ((self._split(attention.q(normal)).unsqueeze(3) * keys).sum(-1) + bias).softmax(-1)
            context = (weights.unsqueeze(-1).to(values.dtype) * values).sum(3)
            hidden = hidden + attention.o(context.transpose(1, 2).flatten(2))
            query = self._split(cross.q(block.layer[1].layer_norm(hidden)))
            context = scaled_dot_product_attention(query, *self.encoded[depth], self.mask[:, None, None], scale=1.0)
            hidden = block.layer[2](hidden + cross.o(context.transpose(1, 2).flatten(2)))
        hidden = decoder.final_layer_norm(hidden)
        # transformers 4 has no such setting, and scales the outputs exactly if the embeddings are tied.
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
            hidden = hidden * config.d_model**-0.5
        return self.model.lm_head(hidden).float().log_softmax(-1).sum(0)
