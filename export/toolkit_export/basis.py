"""An exact change of basis for a product, after which both its sides fit 8 bits well.

A few channels of a transformer's activations are far larger than the rest, and would take most of the range. So each
channel is scaled, and each block of channels is rotated by a Hadamard matrix. The weights get the inverse.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import hadamard

from toolkit.tokens import Array

EPSILON = 1e-12
_COLUMNS_AT_ONCE = 4096
_SMOOTHING = 0.15  # A channel's scale is the ratio of its two fourth moments to this power.


def column_blocks(matrix: Array) -> list[Array]:
    """Split a matrix into a few thousand columns at a time, since a whole vocabulary's copies would take gigabytes."""
    return np.array_split(matrix, matrix.shape[1] // _COLUMNS_AT_ONCE + 1, axis=1)


def _random_signs(count: int) -> Array:
    """Flipping channels at random keeps a mean that they share from gathering in one rotated channel."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


def _rotation(width: int, block: int) -> Array:
    size = math.gcd(width, block)
    return hadamard(size, np.float32) / np.float32(math.sqrt(size))


class Basis(NamedTuple):
    """A scaling and a block rotation of a product's channels.

    Attributes:
        scales: What the activations are divided by and the weights multiplied by: [channels]. None stands for ones.
        rotation: The orthogonal matrix that is applied to each block of channels: [block, block].
    """

    scales: Array | None
    rotation: Array

    @classmethod
    def balanced(cls, fourth_moment: Array, weights: Array, block: int) -> Self:
        """Make a basis whose scales share each channel's magnitude between the activations and the weights.

        The fourth moment heeds outliers without resting on one token. The median is a floor for channels that the
        sample never excited.

        Args:
            fourth_moment: The activations' fourth moment: [channels].
            weights: [channels, columns].
            block: The most channels that are rotated together.
        """
        blocks = column_blocks(weights)
        fourth_powers = sum(np.square(np.square(columns, dtype=np.float64)).sum(axis=1) for columns in blocks)
        moments = [fourth_moment, fourth_powers / weights.shape[1]]
        activation, weight = (moment + np.median(moment) + EPSILON**2 for moment in moments)
        scales = _random_signs(len(weight)) * (activation / weight) ** _SMOOTHING
        return cls(scales.astype(np.float32), _rotation(len(weight), block))

    @classmethod
    def unscaled(cls, width: int, block: int) -> Self:
        """Make a basis that only rotates `width` channels, at most `block` of them together."""
        rotation = _rotation(width, block)
        return cls(None, _random_signs(len(rotation))[:, None] * rotation)

    def transform_activations(self, activations: Array) -> Array:
        """Return activations of shape [..., channels] in this basis."""
        scaled = activations if self.scales is None else activations / self.scales
        return (scaled.reshape(-1, len(self.rotation)) @ self.rotation).reshape(activations.shape)

    def transform_weights(self, matrix: Array) -> Array:
        """Return weights of shape [channels, columns] in this basis."""
        scaled = matrix if self.scales is None else matrix * self.scales[:, None]
        return (self.rotation.T @ scaled.reshape(-1, len(self.rotation), matrix.shape[1])).reshape(matrix.shape)
