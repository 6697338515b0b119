"""k-means, with the k that has the best silhouette. scikit-learn has it, but would double the daemon's memory."""

import numpy as np

from dermedge.arrays import Array

MAX_CLUSTERS = 10
COMPONENTS = 10  # k-means on all features would cluster their noise
STARTS, MAX_STEPS = 8, 100


def partition(rows: Array, least: int) -> Array:
    """A group for each row. There are few enough groups for `least` distinct rows in each."""
    distinct = len({hash(row.tobytes()) for row in rows})
    if not (sizes := range(2, min(MAX_CLUSTERS, distinct // least) + 1)):
        return np.zeros(len(rows), int)
    points, rng = _components(rows, min(COMPONENTS, distinct - 1)), np.random.default_rng(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-9
    tries = (min((_k_means(points, size, rng) for _ in range(STARTS)), key=lambda own: own[0])[1] for size in sizes)
    distances = np.sqrt(_squares(points, points))
    return max(tries, key=lambda groups: silhouette(distances, groups))


def silhouette(distances: Array, groups: Array) -> float:
    """Rousseeuw's mean, from -1 to 1. A row that is alone in its group counts 0."""
    belongs = groups[:, None] == np.unique(groups)
    if belongs.shape[1] < 2:
        return -1
    sums, sizes = distances @ belongs, belongs.sum(axis=0)
    fellows = belongs @ sizes - 1
    within, nearest = sums[belongs] / fellows.clip(1), np.where(belongs, np.inf, sums / sizes).min(axis=1)
    return float(np.mean((fellows > 0) * (nearest - within) / np.maximum(within, nearest).clip(1e-12)))


def _components(rows: Array, count: int) -> Array:
    """The leading principal components, from the rows' products with each other: features outnumber rows."""
    centred = rows - rows.mean(axis=0)
    variances, axes = np.linalg.eigh(centred @ centred.T)
    return axes[:, -count:].astype(np.float64) * np.sqrt(variances[-count:].clip(0))


def _k_means(points: Array, size: int, rng: np.random.Generator) -> tuple[float, Array]:
    """The sum of squares and the groups, by Lloyd's steps from a k-means++ start."""
    centres = points[[rng.integers(len(points))]]
    for _ in range(size - 1):
        odds = _squares(points, centres).min(axis=1) + 1e-12
        centres = np.vstack([centres, points[rng.choice(len(points), p=odds / odds.sum())]])
    for _ in range(MAX_STEPS):
        groups = (squares := _squares(points, centres)).argmin(axis=1)
        belongs = np.unique(groups)[:, None] == groups
        if np.array_equal(centres, centres := belongs @ points / belongs.sum(axis=1, keepdims=True)):
            break
    return float(squares.min(axis=1).sum()), groups


def _squares(rows: Array, others: Array) -> Array:
    return ((rows**2).sum(axis=1)[:, None] - 2 * rows @ others.T + (others**2).sum(axis=1)).clip(0)
