"""Trace a checkpoint to ONNX, computing only the positions and words that are asked about."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from toolkit_export import exporters
from toolkit_export.checkpoint import Checkpoint
from toolkit_export.families import family_of
from toolkit_export.families.base import Batch
from toolkit_export.families.layers import tag
from toolkit_export.graph import move_weights_out
from toolkit_export.tags import Tag

_TOKENS = {0: "rows", 1: "tokens"}
_AXES = {
    **dict.fromkeys(["ids", "types", "places", "mask"], _TOKENS),
    "picks": {0: "picked"},
    "pooled": {0: "picked", 1: "span"},
    "words": {0: "chosen"},
    "past": {3: "known"},
}


class Exportable(nn.Module):
    """A model's family, as a module from a graph's inputs to its outputs.

    Args:
        checkpoint: The loaded model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.config = checkpoint.model.config
        self.family = family_of(checkpoint)
        self.family.freeze()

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
        """Run a batch, whose fields are the arguments but for `words`: a language model's tokens to give logits for.

        Returns:
            `logits`, of shape [positions, columns], and for a causal model the keys and values as `present`.
        """
        batch = Batch(ids, types, places, picks, pooled, mask, past)
        model = self.family.model
        logits = self.family(batch)
        if self.family.kind in ("masked-lm", "causal-lm"):
            logits = _word_logits(model.get_output_embeddings(), logits, words)
        outputs = {"logits": tag(Tag.TOKEN_VECTORS, logits, model.get_input_embeddings().weight).flatten(1)}
        return outputs | ({"present": torch.stack(batch.present)} if batch.present else {})


def _word_logits(decoder: Any, states: Tensor, words: Tensor) -> Tensor:
    # Each position gets a product of its own, since a single product rounds differently when the batch has one row.
    logits = (decoder.weight.index_select(0, words) @ states.transpose(1, 2)).transpose(1, 2)
    if decoder.bias is None:
        return tag(Tag.WORD_LOGITS, logits, states, decoder.weight)
    return tag(Tag.WORD_LOGITS, logits + decoder.bias.index_select(0, words), states, decoder.weight, decoder.bias)


def trace(checkpoint: Checkpoint, example: dict[str, Any], weights_path: Path) -> onnx.ModelProto:
    """Trace a model to an fp32 graph.

    Args:
        checkpoint: The loaded model.
        example: A batch, with a value for every argument of `Exportable.forward`.
        weights_path: The file to write the weights to. Its folder needs room for a temporary second copy.

    Returns:
        The graph with its tags, which refers to that file. It lacks the inputs that the model does not read.
    """
    module = Exportable(checkpoint).eval()
    output_axes = {"logits": {0: "picked", 1: "columns"}}
    if checkpoint.head == "causal-lm":
        output_axes["present"] = {3: "tokens"}
    inputs = {name: torch.as_tensor(example[name]) for name in _AXES}
    export = exporters.export_with_optimum if exporters.has_optimum() else exporters.export_with_torch
    with tempfile.TemporaryDirectory(dir=weights_path.parent) as folder:
        path = Path(folder) / "model.onnx"
        export(module, inputs, _AXES, output_axes, path)
        # A large model's weights lie in files beside the graph, and pass through memory one at a time.
        return move_weights_out(onnx.load(path, load_external_data=False), path.parent, weights_path)
