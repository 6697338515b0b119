"""Coordinates in which a fit to few points is cheap.

The best weights lie in the span of the whitening's axes and of the points. In an orthonormal basis of that span the
rows are short and the covariance is diagonal, so no step of the fit has to go through the axes.
"""

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.whitening import BIAS_INPUT, Whitening

JITTER = 1e-9  # points may repeat, or be means of one another


class Span:
    def __init__(self, whitening: Whitening, features: Array) -> None:
        along, across = whitening.split(features)
        self._axes, self._across = whitening.axes, across.astype(np.float64)
        products = self._across @ self._across.T
        self._factor = np.linalg.cholesky(products + JITTER * np.diag(np.diag(products) + 1))
        self.rows = np.hstack([along, self._factor, np.full((len(features), 1), BIAS_INPUT)])
        variances = whitening.whitened_variances
        self._variances = np.concatenate([variances[:-1], np.full(len(features), variances[-1]), [0]])

    def times_covariance(self, weights: Array) -> Array:
        return weights * self._variances

    def project(self, weights: Array) -> Array:
        """From whitened coordinates to these."""
        across = np.linalg.solve(self._factor, self._across @ weights[:, :-1].T).T
        return np.hstack([weights[:, :-1].astype(np.float32) @ self._axes.T, across, weights[:, -1:]])

    def expand(self, weights: Array) -> Array:
        along, across, bias = np.split(weights, [len(self._axes), -1], axis=1)
        mixture = np.linalg.solve(self._factor.T, across.T).T
        return np.hstack([along.astype(np.float32) @ self._axes + mixture @ self._across, bias])
