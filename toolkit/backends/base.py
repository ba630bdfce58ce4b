"""The interface between scoring and whatever runs a model."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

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


class OutputMemo:
    """A backend that keeps each sequence's output, so that rows which a plan was fitted on are not run again.

    It suits models that give one output for each sequence, and take no words.

    Args:
        backend: Runs the sequences that are not known.
        outputs: Where the outputs are kept.
        load: While recording, gives the outputs that an earlier run has left for any of some keys.
        names: The roles whose outputs are kept, each with a name to stand for it in the keys. By default, all roles.

    Attributes:
        outputs: The outputs, under keys that begin with the model's role and a space.
        is_recording: Whether further outputs are kept.
    """

    def __init__(
        self,
        backend: Backend,
        outputs: "MutableMapping[bytes, Array] | None" = None,
        load: "Callable[[list[bytes]], dict[bytes, Array]] | None" = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self.device = backend.device
        self.window_tokens = backend.window_tokens
        self.supports = backend.supports
        self.outputs = {} if outputs is None else outputs
        self.is_recording = True
        self._backend = backend
        self._load = load
        self._names = names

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
        """See `Backend.run`."""
        name = model if self._names is None else self._names.get(model)
        if name is None:
            return self._backend.run(
                sequences, words, top, precision=precision, model=model, rank=rank, on_batch=on_batch
            )
        ids = sequences.input_ids
        graph = f"{name} {precision} ".encode()
        spans = zip(ids.starts.tolist(), ids.lengths.tolist(), strict=True)
        keys = [graph + ids.values[start : start + length].tobytes() for start, length in spans]
        if self._load and self.is_recording:
            self.outputs.update(self._load([key for key in keys if key not in self.outputs]))
        outputs: list[Any] = list(map(self.outputs.get, keys))
        missing = [index for index, output in enumerate(outputs) if output is None]
        if missing:
            unknown = sequences.take(np.array(missing))
            found = self._backend.run(unknown, precision=precision, model=model, rank=rank, on_batch=on_batch)
            for index, output in zip(missing, found, strict=True):
                outputs[index] = output
                if self.is_recording:
                    self.outputs[keys[index]] = output
        return np.array(outputs)
