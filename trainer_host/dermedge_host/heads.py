"""Fitting and calibrating the host's heads. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from dermedge.arrays import Array
from dermedge.learning.fitting import Points, Space, fit
from dermedge.learning.head import Calibration, Head
from dermedge.learning.whitening import SHRINKAGE, Whitening

FOLDS = 4
MAX_RANK = 256
PATIENTS_AN_AXIS = 3  # with fewer, the axes of the covariance would start to span single patients


def folds(labels: Array, families: Array) -> Iterator[Array]:
    """Masks of the images to test on. Families stay whole, and each class is dealt out as evenly as they allow."""
    _, first, family = np.unique(families, return_index=True, return_inverse=True)
    order = np.random.default_rng(0).permutation(len(first))
    order = order[np.argsort(labels[first][order], kind="stable")]
    fold = np.argsort(order)[family] % FOLDS
    return (fold == number for number in np.unique(fold))


def estimate_whitening(points: Points) -> Whitening:
    merged = points.merged()
    residuals = points.features - merged.features[np.searchsorted(merged.labels, points.labels)]
    residuals *= np.sqrt(points.counts / points.counts.sum(), dtype=np.float32)[:, None]
    deviations = np.linalg.norm(residuals, axis=0)
    scale = deviations + 0.1 * deviations.mean() + 1e-4  # the floor keeps near-constant features from being amplified
    residuals /= scale
    width = len(scale)
    rank = int(np.clip(points.counts.sum() // PATIENTS_AN_AXIS, 1, min(MAX_RANK, width // 2)))
    _, lengths, axes = randomized_svd(residuals, rank, n_iter=3, random_state=0)
    rest = (((deviations / scale) ** 2).sum() - (lengths**2).sum()) / (width - rank)
    variances = np.maximum(np.append(lengths**2, rest), 1e-4).astype(np.float32)
    # Rounded as a bundle stores them, so that the head is fitted in the very coordinates that devices get.
    return Whitening(merged.features.mean(axis=0), scale, axes.astype(np.float16).astype(np.float32), variances)


def fit_head(
    points: Points,
    widths: Sequence[int],
    classes: Sequence[str],
    benign: Sequence[str] = (),
    shrinkage: float = SHRINKAGE,
) -> tuple[Space, Head]:
    """Each member's whitening, and a head that is not yet calibrated."""
    blocks = np.split(points.features, np.cumsum(widths)[:-1], axis=1)
    space = tuple(replace(estimate_whitening(replace(points, features=own)), shrinkage=shrinkage) for own in blocks)
    merged, weights, neutral = points.merged(), fit(space, points).astype(np.float32), Calibration()
    return space, Head(tuple(classes), merged.counts, merged.features, weights, tuple(benign), neutral, neutral)
