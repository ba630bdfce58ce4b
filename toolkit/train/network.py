"""A checkpoint in training. It reads what labelling renders, and computes its head only at the picks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import AddedToken
from torch import Tensor, nn

from toolkit.backends.export import OutputHead
from toolkit.tokens import Array, Sequences, batches, concatenated_ranges, graph_inputs, plain_tokenizer
from toolkit.train.hardware import has_bf16
from toolkit.train.packed import PackedEncoder
from toolkit.train.vectors import Vector
from toolkit_export.checkpoint import Checkpoint
from toolkit_export.encoder import as_base_output
from toolkit_export.families import family_of
from toolkit_export.pretrained import save_pretrained

_NEVER = -1e4  # the output bias of a vector that is only ever an input


class Network(nn.Module):
    rows: Tensor  # for each token, its row in `vectors`, or -1

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__()
        self.checkpoint, self.model, self.device = checkpoint, checkpoint.model, device
        self.width: int = self.model.config.hidden_size
        self.bf16 = has_bf16(device)
        self.batch_tokens = 8192 if device.type == "cuda" else 1536
        family = family_of(self.model.config)
        packs = family is not None and self.model.config.model_type != "deberta-v2"
        self.packed = PackedEncoder(checkpoint, family) if family and packs else None
        self.vectors = nn.Parameter(torch.zeros(0, 0), requires_grad=False)
        self._describe()
        self.to(device).eval()

    def _describe(self) -> None:
        self.manifest, self.tokenizer = (
            self.checkpoint.model_config,
            plain_tokenizer(self.checkpoint.tokenizer_definition()),
        )

    @torch.no_grad()
    def add_vectors(self, vectors: Sequence[Vector]) -> None:
        """Give the model a token for each of the vectors' names. They are held apart until the model is saved."""
        if not vectors:
            return
        table, tokenizer = self.model.get_input_embeddings(), self.checkpoint.tokenizer
        known = tokenizer.get_vocab()  # A model that was trained before goes on from the vectors that it has.
        sources = [[known[v.names[0]]] if v.names[0] in known else v.start for v in vectors]
        starts = [table.weight[ids].mean(0) if ids else 0.02 * torch.randn_like(table.weight[0]) for ids in sources]
        names = [name for vector in vectors for name in vector.names]
        tokenizer.add_tokens(
            [AddedToken(name, lstrip=True, special=True, normalized=False) for name in names], special_tokens=True
        )
        if len(tokenizer) > table.num_embeddings:
            self.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        table, decoder = self.model.get_input_embeddings(), self._decoder()
        self.register_buffer("rows", torch.full((table.num_embeddings,), -1, device=self.device))
        for row, vector in enumerate(vectors):
            ids = tokenizer.convert_tokens_to_ids(list(vector.names))
            self.rows[ids] = row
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
        rows = self.rows[ids]
        return torch.where(rows[..., None] >= 0, nn.functional.embedding(rows.clamp(min=0), self.vectors), looked_up)

    @torch.no_grad()
    def _store_vectors(self) -> None:
        for table in filter(None, (self.model.get_input_embeddings(), self._decoder())) if len(self.vectors) else ():
            table.weight[self.rows >= 0] = self.vectors[self.rows[self.rows >= 0]]

    def tensor(self, values: Any) -> Tensor:
        found = torch.as_tensor(np.ascontiguousarray(values), device=self.device)
        return found.float() if found.is_floating_point() else found if found.dtype == torch.bool else found.long()

    def _inputs(self, batch: Sequences) -> dict[str, Tensor]:
        names = ("ids", "types", "places", "mask", "picks")
        inputs = graph_inputs(batch, "equal", self.manifest.max_tokens, names)  # This pads to the longest, no further.
        return {name: self.tensor(value) for name, value in inputs.items()}

    def _stock(self, module: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        ids = inputs["ids"].masked_fill(inputs["mask"] == 0, self.model.config.pad_token_id or 0)
        types = {"token_type_ids": inputs["types"]} if self.manifest.special_tokens.typed else {}
        return module(input_ids=ids, attention_mask=inputs["mask"], **types)[0]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16)

    def states(self, batch: Sequences) -> Tensor:
        """The final state at each pick."""
        inputs = self._inputs(batch)
        with self._autocast():
            if self.packed is not None:
                return self.packed(inputs).float()
            return self._stock(self.model.base_model, inputs).flatten(0, 1)[inputs["picks"]].float()

    def word_vectors(self, words: Tensor) -> Tensor:
        return self._with_vectors(words, self._decoder().weight[words])

    def head(self, states: Tensor, words: Array | None = None) -> Tensor:
        """In fp32: the logits of the classes, of the given words, or of the whole vocabulary."""
        output, decoder = as_base_output(self.model, self.manifest.head, states[:, None]), self._decoder()

        def chosen(x: Tensor) -> Tensor:
            ids = self.tensor(words)
            return nn.functional.linear(x, self.word_vectors(ids), None if decoder.bias is None else decoder.bias[ids])

        with ExitStack() as changes:
            changes.enter_context(patch.object(self.model.base_model, "forward", lambda *_, **__: output))
            if words is not None:
                changes.enter_context(patch.object(decoder, "forward", chosen))
            unused = torch.ones(len(states), 1, dtype=torch.long, device=self.device)
            return self.model(input_ids=unused, attention_mask=unused)[0].flatten(1)

    def forward(self, batch: Sequences, words: Array | None = None) -> Tensor:
        if self.packed is None and self.manifest.head == "classifier":  # It may pool in a way of its own.
            with self._autocast():
                return self._stock(self.model, self._inputs(batch)).float()
        return self.head(self.states(batch), words)

    @torch.no_grad()
    def run(
        self, sequences: Sequences, words: Array | None = None, top: int = 1, *, output_head: OutputHead = "words"
    ) -> Array:
        """What an export's graph of this ending would give, so that a scorer can run the model as it stands."""
        self.eval()
        counts = (sequences.output_positions >= 0).sum(axis=1)
        firsts, places, lines = np.cumsum(counts) - counts, [], []
        with torch.autocast(self.device.type, enabled=False):  # The weights' casts are kept until this ends.
            for rows in batches(sequences.input_ids.lengths, "packed", self.batch_tokens):
                batch = sequences.take(rows)
                places.append(concatenated_ranges(firsts[rows], counts[rows]))
                lines.append(self(batch, words) if output_head == "words" else self._over_vocabulary(batch, words, top))
        return torch.cat(lines).cpu().numpy()[np.argsort(np.concatenate(places))]

    def _over_vocabulary(self, batch: Sequences, words: Array | None, top: int) -> Tensor:
        logs, picked = self(batch).log_softmax(-1), batch.output_positions >= 0
        targets = np.zeros((picked.sum(), 1), int) if batch.targets is None else batch.targets[picked]
        best = logs[:, self.tensor([0] if words is None else words)].topk(top)
        return torch.cat([logs.gather(1, self.tensor(targets)), best.values, best.indices.float()], dim=1)

    def tunable(self, model: bool, frozen: float) -> None:
        """Freeze the model, or else its embeddings and that share of its lower layers."""
        self.model.requires_grad_(model)
        if frozen:
            base, depth = self.model.base_model, self.model.config.num_hidden_layers
            layers = next(
                (m for m in base.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), nn.ModuleList()
            )
            tables = [
                getattr(base, "embeddings", None),
                self.model.get_input_embeddings(),
                *layers[: int(frozen * depth)],
            ]
            for module in filter(None, tables):
                module.requires_grad_(False)

    def snapshot(self, everything: bool = False) -> dict[str, Tensor]:
        """The weights that training changes, for `restore`."""
        chosen = {name: weight for name, weight in self.named_parameters() if everything or weight.requires_grad}
        return {name: weight.detach().to("cpu", copy=True) for name, weight in chosen.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.load_state_dict(snapshot, strict=False)

    def save(self, folder: Path) -> None:
        """As a checkpoint that transformers loads."""
        self._store_vectors()
        save_pretrained(folder, self.model, self.checkpoint.tokenizer)
