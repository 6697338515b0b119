"""The coordinates that heads are fitted in: a member's features, with the scatter inside classes evened out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dermedge.arrays import Array

SHRINKAGE = 0.45
BLOCK = 256  # rows that are whitened at a time, so that temporaries stay small
BIAS_INPUT = 4.0  # a constant last coordinate; a large one lets the bias escape most of the weight penalty


@dataclass(frozen=True)
class Whitening:
    """A within-class covariance: `variances[:-1]` along `axes`, and `variances[-1]` in every other direction."""

    centre: Array  # (features,)
    scale: Array  # (features,), applied before the axes
    axes: Array  # (rank, features), orthonormal
    variances: Array  # (rank + 1,)
    shrinkage: float = SHRINKAGE  # how far the covariance is pulled toward the identity

    @cached_property
    def _gains(self) -> Array:
        return ((1 - self.shrinkage) * self.variances + self.shrinkage) ** -0.5

    @cached_property
    def whitened_variances(self) -> Array:
        return self.variances * self._gains**2

    def _stretch(self, rows: Array, factors: Array) -> Array:
        return rows * factors[-1] + (rows @ self.axes.T * (factors[:-1] - factors[-1])) @ self.axes

    def apply(self, features: Array) -> Array:
        """Whitened rows, with the bias coordinate appended."""
        rows = np.full((len(features), len(self.centre) + 1), BIAS_INPUT, np.result_type(features, self.centre))
        for start in range(0, len(features), BLOCK):
            block = slice(start, start + BLOCK)
            rows[block, :-1] = self._stretch((features[block] - self.centre) / self.scale, self._gains)
        return rows

    def split(self, features: Array) -> tuple[Array, Array]:
        """Whitened rows in two: their coordinates along the axes, and what the axes leave of them."""
        along = (rows := (features - self.centre) / self.scale) @ self.axes.T
        return along * self._gains[:-1], (rows - along @ self.axes) * self._gains[-1]

    def fold(self, weights: Array) -> tuple[Array, Array]:
        """The matrix and bias that give the same logits straight from centred features."""
        return (self._stretch(weights[:, :-1], self._gains) / self.scale).T, weights[:, -1] * BIAS_INPUT

    def times_covariance(self, weights: Array) -> Array:
        """Rows of weights times the within-class covariance of whitened features."""
        return np.pad(self._stretch(weights[:, :-1], self.whitened_variances), ((0, 0), (0, 1)))

    def scatter(self, count: int, rng: np.random.Generator) -> Array:
        """Random offsets from a class mean, in features, as real cases have them."""
        noise = rng.standard_normal((count, len(self.centre)), dtype=np.float32)
        return self._stretch(noise, np.sqrt(self.variances)) * self.scale
