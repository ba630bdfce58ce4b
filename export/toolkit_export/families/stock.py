"""Any other model, run as transformers wrote it."""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import masking_utils

from toolkit_export.families.base import Batch, Family, gather_positions

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint


class _FinalStates(nn.Module):
    """Stands in for a base model, and for its output, which has only these states."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.last_hidden_state = states
        self.hidden_states = self.attentions = self.global_attentions = self.cross_attentions = None

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def forward(self, *_: object, **__: object) -> nn.Module:
        return self


def _with_modules(module: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return a copy of a module that has other submodules in some places, and shares all its weights."""
    if module in replacements:
        return replacements[module]
    changed = copy(module)
    changed._modules = {name: _with_modules(child, replacements) for name, child in module.named_children()}
    return changed


def _padding_mask_function(mask: Tensor) -> Callable[..., Tensor]:
    """Stand in for transformers' own, whose lookup by row and key makes a GPU wait for the CPU to send the width."""

    def is_real(row: Tensor, _head: Tensor, _query: Tensor, key: Tensor) -> Tensor:
        if key.ndim == 0:  # Under vmap, the indices come one at a time.
            return mask[row, key]
        return mask.index_select(1, key.flatten())[:, None, None, :]

    return is_real


class Stock(Family):
    """It takes padded batches, and runs every layer for every token."""

    layout = "equal"  # This pads to the longest row, and no further.

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__(checkpoint)
        self.typed = checkpoint.special_tokens.typed

    def _run(self, module: Any, batch: Batch) -> Tensor:
        # Some models find a row's end by the padding id.
        ids = batch.ids.long().masked_fill(batch.mask == 0, self.model.config.pad_token_id or 0)
        types = {"token_type_ids": batch.types.long()} if self.typed else {}
        with patch.object(masking_utils, "padding_mask_function", _padding_mask_function):
            return module(input_ids=ids, attention_mask=batch.mask.long(), **types)[0]

    def encode(self, batch: Batch, output_positions: Tensor | None) -> Tensor:
        return gather_positions(self._run(self.model.base_model, batch), output_positions)

    def head(self, states: Tensor) -> Tensor:
        """Return what a masked LM's output embeddings multiply. A classifier's head runs only in `forward`."""
        if self.kind != "masked-lm":
            return states
        replacements = {self.model.base_model: _FinalStates(states), self.model.get_output_embeddings(): nn.Identity()}
        unused = torch.ones(1, 1, dtype=torch.long, device=states.device)
        return _with_modules(self.model, replacements)(input_ids=unused, attention_mask=unused)[0]

    def forward(self, batch: Batch) -> Tensor:
        if self.kind != "classifier":
            return super().forward(batch)
        if self.model.config.is_encoder_decoder and hasattr(self.model, "classification_head"):
            # BART reads the last token. Its own search for it needs every row to have as many separators.
            return self.model.classification_head(self.encode(batch, batch.picks + batch.mask.sum(1) - 1))
        return self._run(self.model, batch)  # It may pool in a way of its own.
