"""Grouping doubtful cases into proposals. Distance finds new diseases poorly, so a person has the last word."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.fitting import Space, whiten
from dermedge.learning.head import Head

MIN_CASES = 4  # in a proposal
MAX_CLUSTERS = 10
COMPONENTS = 10  # k-means on all features would cluster their noise
NEW_BEYOND = 0.55  # of the usual distance between neighbouring class means


class Cluster(NamedTuple):
    rows: list[int]  # the most typical first
    known_as: str | None  # the class whose look has changed; None for a likely new class


def partition(rows: Array) -> Array:
    """A group for each row, by k-means with the k that has the best silhouette."""
    from sklearn.cluster import KMeans  # heavy, and only ever loaded in a child process on a device
    from sklearn.metrics import silhouette_score

    distinct = len(np.unique(rows.round(3), axis=0))
    if not (sizes := range(2, min(MAX_CLUSTERS, distinct // MIN_CASES) + 1)):
        return np.zeros(len(rows), int)
    tries = (KMeans(size, n_init=4, random_state=0).fit_predict(rows) for size in sizes)
    return max(tries, key=lambda groups: silhouette_score(rows, groups))


def _directions(rows: Array) -> Array:
    """The rows' principal components, at unit length. Not scikit-learn's PCA, so that its child gets only these."""
    products = rows @ rows.T
    products -= products.mean(axis=0)
    products -= products.mean(axis=1, keepdims=True)
    variances, components = np.linalg.eigh(products)
    reduced = components[:, -COMPONENTS:] * np.sqrt(variances[-COMPONENTS:].clip(0))
    return reduced / (np.linalg.norm(reduced, axis=1, keepdims=True) + 1e-3)


def cluster(
    space: Space, head: Head, features: Array, labels: Sequence[str | None], split: Callable[[Array], Array] = partition
) -> list[Cluster]:
    """`labels` are those that people have given."""
    groups = split(_directions(rows := whiten(space, features)))
    means, found = whiten(space, head.means), []
    for group, size in Counter(groups.tolist()).most_common():
        if size >= MIN_CASES:
            own = np.flatnonzero(groups == group)
            order = np.argsort(np.linalg.norm(rows[own] - rows[own].mean(axis=0), axis=1))
            found.append(
                Cluster(own[order].tolist(), _known_as(head, means, rows[own], [labels[row] for row in own.tolist()]))
            )
    return found


def _known_as(head: Head, means: Array, rows: Array, labels: Sequence[str | None]) -> str | None:
    for label, count in Counter(filter(None, labels)).most_common(1):
        if count > len(labels) / 2:  # people have already said what this is
            return label if names.among(label, head.classes) else None
    squares = ((rows.mean(axis=0) - means) ** 2).sum(axis=1) - rows.var(axis=0, ddof=1).sum() / len(rows)
    neighbours = [np.sort(((means - mean) ** 2).sum(axis=1))[1] for mean in means]
    return head.classes[squares.argmin()] if squares.min() <= NEW_BEYOND**2 * np.median(neighbours) else None
