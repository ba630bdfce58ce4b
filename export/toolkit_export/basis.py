"""An exact change of basis for a product, after which both its sides fit 8 bits well.

A few channels of a transformer's activations are far larger than the rest, and would take most of the range. So each
channel is scaled, and each block of channels is rotated by a Hadamard matrix. The weights get the inverse.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import hadamard

from toolkit.tokens import Array

TINY = 1e-12


def in_parts(matrix: Array) -> list[Array]:
    """A few thousand columns at a time, since a whole vocabulary's copies would take gigabytes."""
    return np.array_split(matrix, matrix.shape[1] // 4096 + 1, axis=1)


def _signs(count: int) -> Array:
    """They keep a common mean from gathering in one rotated channel."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


def _rotation(width: int, block: int) -> Array:
    size = math.gcd(width, block)
    return hadamard(size, np.float32) / np.float32(math.sqrt(size))


class Basis(NamedTuple):
    scales: Array | None
    rotation: Array

    @classmethod
    def balanced(cls, fourth_moment: Array, weights: Array, block: int) -> Self:
        """With scales that share each channel's size evenly between activation and weights.

        The fourth moment heeds outliers without resting on one token. The median is a floor for channels that the
        sample never excited.
        """
        fourth_powers = sum(np.square(np.square(own, dtype=np.float64)).sum(axis=1) for own in in_parts(weights))
        sizes = [fourth_moment, fourth_powers / weights.shape[1]]
        activation, weight = (size + np.median(size) + TINY**2 for size in sizes)
        scales = _signs(len(weight)) * (activation / weight) ** 0.15
        return cls(scales.astype(np.float32), _rotation(len(weight), block))

    @classmethod
    def unscaled(cls, width: int, block: int) -> Self:
        rotation = _rotation(width, block)
        return cls(None, _signs(len(rotation))[:, None] * rotation)

    def of_values(self, values: Array) -> Array:
        """Channels run along the last axis."""
        scaled = values if self.scales is None else values / self.scales
        return (scaled.reshape(-1, len(self.rotation)) @ self.rotation).reshape(values.shape)

    def of_weights(self, matrix: Array) -> Array:
        """Channels run along the first axis."""
        scaled = matrix if self.scales is None else matrix * self.scales[:, None]
        return (self.rotation.T @ scaled.reshape(-1, len(self.rotation), matrix.shape[1])).reshape(matrix.shape)
