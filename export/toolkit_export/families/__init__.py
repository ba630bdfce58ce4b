"""One module for each family of models, which export traces and training runs. Each uses the checkpoint's weights."""

from typing import TYPE_CHECKING

from toolkit_export.families import bert
from toolkit_export.families.base import Family
from toolkit_export.families.decoder import Decoder
from toolkit_export.families.modernbert import ModernBert
from toolkit_export.families.stock import Stock

if TYPE_CHECKING:
    from toolkit_export.checkpoint import Checkpoint


def family_of(checkpoint: "Checkpoint") -> Family:
    """Return the module that runs a loaded model. A model of no known family runs as transformers wrote it."""
    config = checkpoint.model.config
    if checkpoint.head == "causal-lm":
        return Decoder(checkpoint)
    if config.model_type == "modernbert":
        return ModernBert(checkpoint)
    return bert.Bert(checkpoint) if bert.fits(config) else Stock(checkpoint)
