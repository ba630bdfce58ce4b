"""Turn texts into unit vectors with a sentence encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from toolkit.backends.base import ENCODER, Backend
from toolkit.backends.export import Export, Precision
from toolkit.task.render import Readability, Renderer, even_windows
from toolkit.task.template import Field
from toolkit.tokens import Array, Ragged, Sequences, concatenated_ranges

ENGLISH_ENCODER = "intfloat/e5-base-v2"
MULTILINGUAL_ENCODER = "intfloat/multilingual-e5-base"

_TOKENS_AT_ONCE = 200_000  # An export that does not pool gives a vector for each of them.
# Unit vectors on this grid have products that are multiples of 2**-50, whose sums float64 holds exactly.
_GRID = 2.0**25


def normalise(vectors: Array) -> Array:
    """Scale each vector along the last axis to unit length. A vector of zeros stays as it is."""
    with np.errstate(invalid="ignore"):
        lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=-1, keepdims=True))
        return (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)


def on_grid(vectors: Array) -> Array:
    """Round vectors of at most unit length so that their dot products are exact, in any order of summing."""
    return np.rint(np.multiply(vectors, _GRID, dtype=np.float64)) / _GRID


def diameter(vectors: Array) -> float:
    """Return about the greatest distance between two of these vectors: twice the farthest from their mean."""
    return 2 * float(np.linalg.norm(vectors - vectors.mean(axis=0), axis=1).max())


def cosines(vectors: Array, others: Array) -> Array:
    """Multiply vectors so that a product does not depend on the rest of the batch, as it does in plain BLAS.

    Args:
        vectors: Vectors of at most unit length: [vectors, dimensions].
        others: Likewise: [others, dimensions].

    Returns:
        Their dot products, to about seven decimals: [vectors, others].
    """
    return on_grid(vectors) @ on_grid(others).T


@dataclass(frozen=True)
class EncoderInputs:
    """Texts as token ids, with one sequence for each window of each text.

    Attributes:
        sequences: The windows.
        weights: Each window's share of its text's tokens: [sequences].
        windows: The indices of each text's sequences: [texts, windows].
        shortened: Marks the texts that lost their end: [texts].
        unreadable: Marks the texts of which the tokenizer reads nothing: [texts].
    """

    sequences: Sequences
    weights: Array
    windows: Ragged
    shortened: Array
    unreadable: Array

    def take(self, texts: Array) -> "EncoderInputs":
        """Select texts by their indices or by a mask, without copying the ids."""
        return replace(
            self, windows=self.windows.take(texts), shortened=self.shortened[texts], unreadable=self.unreadable[texts]
        )


class Embedder:
    """Embeds texts, each after the encoder's own prompt. A text's vector does not depend on its batch.

    Args:
        export: A sentence encoder.
        role: The name under which a backend holds the encoder.
        windows: Whether a text that is too long is read in windows, whose vectors are averaged, or else truncated.
        max_tokens: The most tokens in a window, if that is to be fewer than the encoder takes.

    Attributes:
        dimensions: The length of a vector.
        int8_error: The export's bound on int8's error in a vector's part along a unit direction, or infinity.
    """

    def __init__(
        self, export: Export, role: str = ENCODER, *, windows: bool = True, max_tokens: int | None = None
    ) -> None:
        self._manifest = export.manifest
        self._role = role
        self._reads_windows = windows
        self.dimensions = len(export.manifest.parity_cases.rows[0].logits)
        self.int8_error = export.manifest.int8_errors.get("words", np.inf)
        limit = min(export.manifest.max_tokens, max_tokens or export.manifest.max_tokens)
        special_tokens = export.manifest.special_tokens
        prompt = (export.manifest.prompt, Field("text")) if export.manifest.prompt else (Field("text"),)
        self._renderer = Renderer([prompt], ("text",), export.tokenizer, special_tokens, limit)
        self._readability = Readability(export.tokenizer, special_tokens.unknown)

    def embed(
        self,
        texts: Sequence[str],
        backend: Backend,
        precision: Precision,
        rank: int = 0,
        on_batch: Callable[[float], object] | None = None,
    ) -> Array:
        """Render texts and embed them.

        Args:
            texts: The texts, without the encoder's prompt.
            backend: Runs the encoder.
            precision: The graph to run.
            rank: Batches of a lower rank go first.
            on_batch: Called after each batch with the share of the work that it held.

        Returns:
            Unit vectors, with NaN where the model overflowed: [texts, dimensions].
        """
        if not len(texts):
            return np.empty((0, self.dimensions), np.float32)
        run = partial(backend.run, precision=precision, model=self._role, rank=rank, on_batch=on_batch)
        return self.vectors(self.render(texts), run)

    def render(self, texts: Sequence[str]) -> EncoderInputs:
        """Tokenise one or more texts, and split those that are too long into windows."""
        renderer = self._renderer
        rendered = renderer.render([(text,) for text in texts])
        unreadable = self._find_unreadable(texts, rendered.sequences)
        shortened = rendered.shortened.copy()
        sequences = [rendered.sequences]
        weights = [np.ones(len(texts))]
        first_windows = np.arange(len(texts))
        window_counts = np.ones(len(texts), int)
        sequence_count = len(texts)
        room = renderer.limit - renderer.template_tokens
        for index in np.flatnonzero(shortened & ~unreadable & self._reads_windows).tolist():
            windows, token_counts = zip(*even_windows(renderer.tokenizer, texts[index], room), strict=True)
            rendered = renderer.render([(window,) for window in windows])
            sequences.append(rendered.sequences)
            weights.append(np.divide(token_counts, sum(token_counts)))
            shortened[index] = rendered.shortened.any()
            first_windows[index] = sequence_count
            window_counts[index] = len(windows)
            sequence_count += len(windows)
        by_text = Ragged(np.arange(sequence_count), first_windows, window_counts)
        return EncoderInputs(Sequences.concatenate(sequences), np.concatenate(weights), by_text, shortened, unreadable)

    def _find_unreadable(self, texts: Sequence[str], sequences: Sequences) -> Array:
        """Only a text that adds an unknown token or no token to the bare prompt is tokenised again."""
        _, unknown = self._readability.count_tokens(sequences.input_ids)
        suspects = (unknown > 0) | (sequences.input_ids.lengths <= self._renderer.template_tokens)
        unreadable = np.zeros(len(texts), bool)
        for index in np.flatnonzero(suspects).tolist():
            unreadable[index] = bool(texts[index].strip()) and not self._readability.can_read([texts[index]])
        return unreadable

    def vectors(self, inputs: EncoderInputs, run: Callable[[Sequences], Array]) -> Array:
        """Embed rendered texts.

        Args:
            inputs: What `render` gave, or some of it.
            run: Runs sequences through the encoder, in one precision.

        Returns:
            Unit vectors, with NaN where the model overflowed: [texts, dimensions].
        """
        window_counts = inputs.windows.lengths
        if not len(window_counts):
            return np.empty((0, self.dimensions), np.float32)
        windows = inputs.windows.flat()
        sequences = inputs.sequences.take(windows)
        by_window = normalise(run(sequences) if self._manifest.pools else _sum_token_states(sequences, run))
        first_windows = np.cumsum(window_counts) - window_counts
        vectors = by_window[first_windows]
        for index in np.flatnonzero(window_counts > 1).tolist():
            span = slice(first_windows[index], first_windows[index] + window_counts[index])
            vectors[index] = normalise((by_window[span] * inputs.weights[windows[span], None]).sum(axis=0))
        return vectors


def _sum_token_states(sequences: Sequences, run: Callable[[Sequences], Array]) -> Array:
    """Pool outside the graph, for an export of release 0.3, whose graph gives the state at each output position."""
    lengths = sequences.input_ids.lengths
    order = np.argsort(lengths, kind="stable")
    group_count = min(int(np.ceil(lengths.sum() / _TOKENS_AT_ONCE)), len(order))
    sums = []
    for group in np.array_split(order, group_count):
        every_position = Ragged.from_flat(concatenated_ranges(np.zeros_like(group), lengths[group]), lengths[group])
        states = run(replace(sequences.take(group), output_positions=every_position.padded(lengths.max())))
        sums.append(np.add.reduceat(states, every_position.starts))
    return np.concatenate(sums)[np.argsort(order)]
