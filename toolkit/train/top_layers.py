"""Embed the same texts many times with a sentence encoder of which only the top layers change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from toolkit.reporting import Advance
from toolkit.tokens import Array, Sequences
from toolkit.train.network import Network

_LEAST_LENGTH_SHARE = 0.6  # of the longest in its group. Rows that are shorter still would be mostly padding.


class TopLayers:
    """Runs the frozen layers once for each sequence, and from then on only the layers above them.

    Args:
        network: A sentence encoder.
        sequences: The texts.
        frozen_share: The share of the layers, from the bottom, that will not change.
        advance: Hears of the sequences that have been run.

    Attributes:
        first_vectors: The unit vectors that the encoder gave before any change: [sequences, width].
    """

    def __init__(self, network: Network, sequences: Sequences, frozen_share: float, advance: Advance) -> None:
        self._network = network
        self._sequences = sequences
        self._lengths = sequences.input_ids.lengths
        self._frozen_layers = network.layers()[: int(frozen_share * len(network.layers()))]
        self._states: dict[int, Tensor] = {}  # what the last frozen layer gave for each sequence: [tokens, width]
        self._other_outputs: tuple[Any, ...] | None = None  # what follows the states, where a layer gives a tuple
        self.first_vectors = torch.zeros(len(self._lengths), network.width, device=network.device)
        network.eval()
        for group in self.groups(np.arange(len(self._lengths))):
            with torch.no_grad(), self._recording(group):
                self.first_vectors[network.tensor(group)] = self._embed(group)
            advance(len(group))

    def groups(self, indices: Array) -> Iterator[Array]:
        """Split the indices of sequences into groups of similar lengths that fit in memory."""
        waiting = indices[np.argsort(-self._lengths[indices], kind="stable")]
        while len(waiting):
            longest = self._lengths[waiting[0]]
            similar = int((self._lengths[waiting] >= _LEAST_LENGTH_SHARE * longest).sum())
            count = max(min(similar, self._network.batch_tokens // longest), 1)
            yield waiting[:count]
            waiting = waiting[count:]

    def vectors(self, group: Array) -> Tensor:
        """Return the unit vectors of some sequences under the present weights, with gradients: [sequences, width]."""

        def recorded_output(hidden: Tensor, *_: object, **__: object) -> Any:
            states = torch.zeros_like(hidden)
            for row, index in enumerate(group):
                states[row, : self._lengths[index]] = self._states[index]
            return states if self._other_outputs is None else (states, *self._other_outputs)

        def unchanged(hidden: Tensor, *_: object, **__: object) -> Any:
            return hidden if self._other_outputs is None else (hidden, *self._other_outputs)

        with ExitStack() as changes:
            for layer in self._frozen_layers:
                forward = recorded_output if layer is self._frozen_layers[-1] else unchanged
                changes.enter_context(patch.object(layer, "forward", forward))
            return self._embed(group)

    def _embed(self, group: Array) -> Tensor:
        return functional.normalize(self._network.sentence_vectors(self._sequences.take(group)))

    @contextmanager
    def _recording(self, group: Array) -> Iterator[None]:
        def record(_: object, __: object, output: Any) -> None:
            is_tuple = isinstance(output, tuple)
            self._other_outputs = (None,) * (len(output) - 1) if is_tuple else None
            for index, states in zip(group, output[0] if is_tuple else output, strict=True):
                self._states[index] = states[: self._lengths[index]].clone()

        with ExitStack() as hooks:
            if self._frozen_layers:
                hooks.enter_context(self._frozen_layers[-1].register_forward_hook(record))
            yield
