"""The interface between scoring and whatever runs a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from toolkit.backends.devices import Device
    from toolkit.backends.export import Precision
    from toolkit.tokens import Array, Sequences

MAIN = "main"  # the role of the model that a task names
ENCODER = "encoder"  # the role of the sentence encoder that works beside it


class Backend(Protocol):
    """Runs token ids through a predictor's models: on this machine, on an executor's workers, or from a cache."""

    @property
    def device(self) -> "Device":
        """The kind of processor that does the work."""

    @property
    def window_tokens(self) -> int:
        """How many tokens one call should hold to keep that processor busy."""

    def supports(self, precision: "Precision", model: str = MAIN) -> bool:
        """Return whether the model with this role can be trusted in this precision here."""

    def run(
        self,
        sequences: "Sequences",
        words: "Array | None" = None,
        top: int = 1,
        *,
        precision: "Precision",
        model: str = MAIN,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> "Array":
        """Run sequences through a model.

        Args:
            sequences: The inputs, with the positions whose outputs are wanted.
            words: The token ids whose logits a language model is to give.
            top: How many of the likeliest words a graph over the whole vocabulary is to give.
            precision: The graph to run.
            model: The model's role.
            rank: Batches of a lower rank go first.
            on_batch: Called after each batch with the share of the sequences that it held.

        Returns:
            The outputs [output positions, columns], in the order of the sequences.
        """
