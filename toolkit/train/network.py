"""A checkpoint in training. It reads what labelling renders, and computes its head only at the output positions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken
from torch import Tensor, nn

from toolkit.backends.export import OutputHead
from toolkit.tokens import Array, Sequences, batches, concatenated_ranges, graph_inputs, plain_tokenizer
from toolkit.train.hardware import has_bf16
from toolkit.train.vectors import SoftEmbedding
from toolkit_export.checkpoint import Checkpoint
from toolkit_export.families import family_of
from toolkit_export.families.base import Batch
from toolkit_export.families.stock import Stock
from toolkit_export.pretrained import save_pretrained
from toolkit_export.sentence import write_sentence_settings

_NEVER = -1e4  # the output bias of a vector that is only ever an input


class Network(nn.Module):
    """A transformers model with learned vectors. To a scorer, it describes itself as an export does.

    Args:
        checkpoint: The model and its tokenizer.
        device: Where it computes.

    Attributes:
        vectors: The embeddings of the learned tokens: [vectors, width].
        vector_indices: For each token id, its row in `vectors`, or -1.
    """

    vector_indices: Tensor

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.model = checkpoint.model
        self.device = device
        self.width: int = self.model.config.hidden_size
        self.bf16 = has_bf16(device)
        self.batch_tokens = 8192 if device.type == "cuda" else 1536
        self.family = family_of(checkpoint)
        self.vectors = nn.Parameter(torch.zeros(0, 0), requires_grad=False)
        self._describe()
        self.to(device).eval()

    def _describe(self) -> None:
        self.manifest = self.checkpoint.model_config
        self.tokenizer = plain_tokenizer(self.checkpoint.tokenizer_definition())

    @torch.no_grad()
    def add_vectors(self, vectors: Sequence[SoftEmbedding]) -> None:
        """Give the model a token for each of the vectors' names. They are held apart until the model is saved."""
        if not vectors:
            return
        table = self.model.get_input_embeddings()
        tokenizer = self.checkpoint.tokenizer
        known = tokenizer.get_vocab()  # A model that was trained before goes on from the vectors that it has.
        sources = [[known[vector.names[0]]] if vector.names[0] in known else vector.start for vector in vectors]
        starts = [table.weight[ids].mean(0) if ids else 0.02 * torch.randn_like(table.weight[0]) for ids in sources]
        names = [name for vector in vectors for name in vector.names]
        tokenizer.add_tokens(
            [AddedToken(name, lstrip=True, special=True, normalized=False) for name in names], special_tokens=True
        )
        if len(tokenizer) > table.num_embeddings:
            self.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        table = self.model.get_input_embeddings()
        decoder = self._decoder()
        self.register_buffer("vector_indices", torch.full((table.num_embeddings,), -1, device=self.device))
        for row, vector in enumerate(vectors):
            ids = tokenizer.convert_tokens_to_ids(list(vector.names))
            self.vector_indices[ids] = row
            if decoder is not None and decoder.bias is not None and vector.names[0] not in known:
                decoder.bias[ids] = 0 if vector.is_answer else _NEVER
        self.vectors = nn.Parameter(torch.stack(starts))
        table.register_forward_hook(lambda _, inputs, looked_up: self._with_vectors(inputs[0], looked_up))
        self._store_vectors()
        self._describe()

    def _decoder(self) -> Any:
        return self.model.get_output_embeddings() if self.manifest.head == "masked-lm" else None

    def _with_vectors(self, ids: Tensor, looked_up: Tensor) -> Tensor:
        if not len(self.vectors):
            return looked_up
        rows = self.vector_indices[ids]
        return torch.where(rows[..., None] >= 0, nn.functional.embedding(rows.clamp(min=0), self.vectors), looked_up)

    @torch.no_grad()
    def _store_vectors(self) -> None:
        if not len(self.vectors):
            return
        is_learned = self.vector_indices >= 0
        for table in filter(None, (self.model.get_input_embeddings(), self._decoder())):
            table.weight[is_learned] = self.vectors[self.vector_indices[is_learned]]

    def tensor(self, values: Any) -> Tensor:
        """Return an array on the model's device, as float32, bool or int64."""
        tensor = torch.as_tensor(np.ascontiguousarray(values), device=self.device)
        if tensor.is_floating_point():
            return tensor.float()
        return tensor if tensor.dtype == torch.bool else tensor.long()

    def _inputs(self, batch: Sequences) -> Batch:
        names = ("ids", "types", "places", "picks", "pooled", "mask")
        inputs = graph_inputs(batch, self.family.layout, self.manifest.max_tokens, names)
        return Batch(**{name: self.tensor(value) for name, value in inputs.items()}, present=[])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16)

    def hidden_states(self, batch: Sequences) -> Tensor:
        """Return the final hidden state at each output position: [positions, width]."""
        with self._autocast():
            return self.family.states(self._inputs(batch))[:, 0].float()

    def sentence_vectors(self, batch: Sequences) -> Tensor:
        """Return a sentence encoder's pooled states, not normalised: [sequences, width]."""
        ids = self.tensor(batch.input_ids.padded(self.manifest.max_tokens))
        is_token = ids >= 0
        ids = ids.masked_fill(~is_token, self.model.config.pad_token_id or 0)
        with self._autocast():
            states = self.model.base_model(input_ids=ids, attention_mask=is_token.long())[0].float()
        if self.manifest.pooling == "first":
            return states[:, 0]
        mask = is_token[..., None]
        return (states * mask).sum(dim=1) / mask.sum(dim=1)

    def word_vectors(self, words: Tensor) -> Tensor:
        """Return the output embeddings of token ids, learned ones included."""
        return self._with_vectors(words, self._decoder().weight[words])

    def head(self, states: Tensor, words: Array | None = None) -> Tensor:
        """Return the logits of the classes, of the given words, or of the whole vocabulary, in fp32."""
        outputs = self.family.head(states[:, None]).flatten(1)
        decoder = self._decoder()
        if decoder is None:
            return outputs
        if words is None:
            return decoder(outputs)
        ids = self.tensor(words)
        return nn.functional.linear(
            outputs, self.word_vectors(ids), None if decoder.bias is None else decoder.bias[ids]
        )

    def forward(self, batch: Sequences, words: Array | None = None) -> Tensor:
        """Return the logits at each output position, with gradients: [positions, outputs]."""
        if isinstance(self.family, Stock) and self.manifest.head == "classifier":  # It may pool in a way of its own.
            with self._autocast():
                return self.family(self._inputs(batch)).flatten(1).float()
        return self.head(self.hidden_states(batch), words)

    @torch.no_grad()
    def run(
        self, sequences: Sequences, words: Array | None = None, top: int = 1, *, output_head: OutputHead = "words"
    ) -> Array:
        """Return what an export's graph with this output head would give, so that a scorer can run the model."""
        self.eval()
        counts = (sequences.output_positions >= 0).sum(axis=1)
        starts = np.cumsum(counts) - counts
        indices = []
        outputs = []
        with torch.autocast(self.device.type, enabled=False):  # The weights' casts are kept until this ends.
            for rows in batches(sequences.input_ids.lengths, "packed", self.batch_tokens):
                batch = sequences.take(rows)
                indices.append(concatenated_ranges(starts[rows], counts[rows]))
                if output_head == "words":
                    outputs.append(self(batch, words))
                else:
                    outputs.append(self._over_vocabulary(batch, words, top))
        return torch.cat(outputs).cpu().numpy()[np.argsort(np.concatenate(indices))]

    def _over_vocabulary(self, batch: Sequences, words: Array | None, top: int) -> Tensor:
        logs = self(batch).log_softmax(-1)
        picked = batch.output_positions >= 0
        targets = np.zeros((picked.sum(), 1), int) if batch.targets is None else batch.targets[picked]
        best = logs[:, self.tensor([0] if words is None else words)].topk(top)
        return torch.cat([logs.gather(1, self.tensor(targets)), best.values, best.indices.float()], dim=1)

    def layers(self) -> list[nn.Module]:
        """Return the model's layers from the bottom up, or none if they share their weights."""
        depth = self.model.config.num_hidden_layers
        stacks = (module for module in self.model.base_model.modules() if isinstance(module, nn.ModuleList))
        return next((list(stack) for stack in stacks if len(stack) == depth), [])

    def set_trainable(self, tune_model: bool, frozen_share: float) -> None:
        """Choose the weights to train. With a `frozen_share`, the embeddings and that share of layers stay fixed."""
        self.model.requires_grad_(tune_model)
        if not frozen_share:
            return
        layers = self.layers()
        count = int(frozen_share * len(layers))
        if self.manifest.head == "sentence-encoder" and count:
            # The lower layers' outputs are reused, so what all layers share, such as a position bias, stays fixed too.
            self.model.requires_grad_(False)
            nn.ModuleList(layers[count:]).requires_grad_(tune_model)
        embeddings = [getattr(self.model.base_model, "embeddings", None), self.model.get_input_embeddings()]
        for module in filter(None, [*embeddings, *layers[:count]]):
            module.requires_grad_(False)

    def snapshot(self, everything: bool = False) -> dict[str, Tensor]:
        """Copy the trainable weights, or all of them, to the CPU."""
        chosen = {name: weight for name, weight in self.named_parameters() if everything or weight.requires_grad}
        return {name: weight.detach().to("cpu", copy=True) for name, weight in chosen.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Put back the weights of a snapshot."""
        self.load_state_dict(snapshot, strict=False)

    def save(self, folder: Path) -> None:
        """Write a checkpoint that transformers loads."""
        self._store_vectors()
        save_pretrained(folder, self.model, self.checkpoint.tokenizer)
        if self.manifest.head == "sentence-encoder":
            write_sentence_settings(folder, self.checkpoint.sentence, self.width)
