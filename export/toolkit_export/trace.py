"""Trace a checkpoint to ONNX, computing only the positions and words that are asked about."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn
from transformers import masking_utils

from toolkit_export import exporters
from toolkit_export.checkpoint import Checkpoint
from toolkit_export.decoder import Decoder
from toolkit_export.encoder import Encoder, as_base_output, gather_positions, mean_pool
from toolkit_export.families import family_of

_TOKENS = {0: "rows", 1: "tokens"}
_AXES = {
    **dict.fromkeys(["ids", "types", "places", "mask"], _TOKENS),
    "picks": {0: "picked"},
    "pooled": {0: "picked", 1: "span"},
    "words": {0: "chosen"},
    "past": {3: "known"},
}


class Exportable(nn.Module):
    """The checkpoint's own head, on our encoder or decoder where the family has one and else on the original.

    Args:
        checkpoint: The loaded model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model = checkpoint.model
        self.config = checkpoint.model.config
        self.head = checkpoint.head
        self.typed = checkpoint.special_tokens.typed
        self.decoder = Decoder(self.model, checkpoint.max_tokens) if self.head == "causal-lm" else None
        self.averages = checkpoint.averages
        family = family_of(self.config)
        self.encoder = None if family is None else Encoder(checkpoint, family)

    def forward(
        self,
        ids: Tensor,
        types: Tensor,
        places: Tensor,
        mask: Tensor,
        picks: Tensor,
        pooled: Tensor,
        words: Tensor,
        past: Tensor,
    ) -> dict[str, Tensor]:
        """Run a batch. The arguments have the names of the graph's inputs, which stored exports fix.

        Args:
            ids: The input ids: [rows, tokens].
            types: The token type ids, or for a causal model each token's branch: [rows, tokens].
            places: The position ids, from 0: [rows, tokens].
            mask: The attention mask: [rows, tokens].
            picks: The output positions, as indices into the flattened batch: [positions].
            pooled: For a sentence encoder, the flat positions to average over: [positions, span].
            words: For a language model, the tokens whose logits are wanted: [words].
            past: For a causal model, the prefix's keys and values.

        Returns:
            `logits`, of shape [positions, columns], and for a causal model the keys and values as `present`.
        """
        if self.decoder is not None:
            final, present = self.decoder(ids, types, places, picks, past)
            return {"logits": _word_logits(self.model.lm_head, final, words).flatten(1), "present": present}
        base = self.model.base_model

        def gather(hidden: Tensor) -> Tensor:
            return mean_pool(hidden, picks, pooled) if self.averages else gather_positions(hidden, picks)

        if self.encoder is not None and self.averages:
            return {"logits": gather(self.encoder(ids, types, places, None)).flatten(1)}
        with ExitStack() as changes:
            if self.encoder is not None:
                states = as_base_output(self.model, self.head, self.encoder(ids, types, places, picks))
                changes.enter_context(patch.object(base, "forward", lambda *_, **__: states))
            elif self.head != "classifier":
                hook = base.register_forward_hook(lambda _, __, out: type(out)(gather(out[0])))
                changes.callback(hook.remove)
            if self.head == "masked-lm":
                decoder = self.model.get_output_embeddings()
                changes.enter_context(patch.object(decoder, "forward", lambda x: _word_logits(decoder, x, words)))
            inputs = {"input_ids": ids.long(), "attention_mask": mask.long()}
            if self.typed:
                inputs["token_type_ids"] = types.long()
            if self.encoder is None:
                changes.enter_context(patch.object(masking_utils, "padding_mask_function", _padding_mask_function))
                # Some models find a row's end by the padding id.
                inputs["input_ids"] = ids.long().masked_fill(mask == 0, self.config.pad_token_id or 0)
            if self.config.is_encoder_decoder and hasattr(self.model, "classification_head"):
                # BART reads the last token. Its own search for it needs every row to have as many separators.
                logits = self.model.classification_head(gather_positions(base(**inputs)[0], picks + mask.sum(1) - 1))
            else:
                logits = self.model(**inputs)[0]
        return {"logits": logits.flatten(1)}


def _padding_mask_function(mask: Tensor) -> Callable[..., Tensor]:
    """Stand in for transformers' own, whose lookup by row and key makes a GPU wait for the CPU to send the width."""

    def is_real(row: Tensor, _head: Tensor, _query: Tensor, key: Tensor) -> Tensor:
        if key.ndim == 0:  # Under vmap, the indices come one at a time.
            return mask[row, key]
        return mask.index_select(1, key.flatten())[:, None, None, :]

    return is_real


def _word_logits(decoder: Any, states: Tensor, words: Tensor) -> Tensor:
    # Each position gets a product of its own, since a single product rounds differently when the batch has one row.
    logits = (decoder.weight.index_select(0, words) @ states.transpose(1, 2)).transpose(1, 2)
    return logits if decoder.bias is None else logits + decoder.bias.index_select(0, words)


def trace(checkpoint: Checkpoint, example: dict[str, Any], scratch: Path) -> onnx.ModelProto:
    """Trace a model to an fp32 graph.

    Args:
        checkpoint: The loaded model.
        example: A batch, with a value for every argument of `Exportable.forward`.
        scratch: A folder with room for a temporary copy of the weights.

    Returns:
        The graph with its weights. It lacks the inputs that the model does not read.
    """
    module = Exportable(checkpoint).eval()
    output_axes = {"logits": {0: "picked", 1: "columns"}}
    if module.decoder is not None:
        output_axes["present"] = {3: "tokens"}
    inputs = {name: torch.as_tensor(example[name]) for name in _AXES}
    export = exporters.export_with_optimum if exporters.has_optimum() else exporters.export_with_torch
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder) / "model.onnx"
        export(module, inputs, _AXES, output_axes, path)
        return onnx.load(path)
