"""A head as a pure function of the base and each device's latest update.

Class sums add exactly, and give the statistics head. On top of it goes the count-weighted mean of what each party's
weights know beyond its own sums; the host's base is one such party.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.fleet.update import Update
from dermedge.learning.fitting import Points, fit
from dermedge.learning.head import Head

CLOUDS_A_CLASS = 16  # each device's mean is a cloud of its own, which shows how clinics differ; more devices share


class Aggregator:
    def __init__(self, base: Bundle) -> None:
        self.base = base

    @cached_property
    def _base_correction(self) -> Array:
        return self.base.head.correction(self.base.space) * self.base.head.counts.sum()

    def aggregate(self, updates: Iterable[Update], approved: Sequence[str], weights_from: int) -> Head:
        """Classes outside the base count only if `approved`, weights only if they started from `weights_from` on."""
        base = self.base.head
        classes = names.distinct([*base.classes, *map(base.resolve, approved)])[: names.MAX_CLASSES]
        correction = np.pad(self._base_correction, ((0, len(classes) - len(base.classes)), (0, 0)))
        counts: Counter[tuple[int, int]] = Counter()  # by class and cloud
        sums: dict[tuple[int, int], Array] = {}
        for number, update in enumerate(update for update in updates if update.trunks == self.base.trunks):
            tuned_on = 0
            for position, label in _known(update.sums, classes, base):
                (count, mean), key = update.sums[label], (position, number % CLOUDS_A_CLASS)
                counts[key] += count
                sums[key] = sums.get(key, 0) + count * mean.astype(np.float64)
                tuned_on += count if names.among(classes[position], update.weights) else 0
            if update.started_from >= weights_from:
                for position, label in _known(update.weights, classes, base):
                    correction[position] += tuned_on * update.weights[label].astype(np.float64)
        if not counts:
            return base
        means = np.array([sums[key] / count for key, count in counts.items()], np.float32)
        points = base.clouds + Points.clouds(means, np.array([key[0] for key in counts]), np.array([*counts.values()]))
        present, labels = np.unique(points.labels, return_inverse=True)
        points = replace(points, labels=labels)
        weights = fit(self.base.space, points) + correction[present] / points.counts.sum()
        return base.refitted(tuple(classes[position] for position in present), points, weights)


def _known(labels: Collection[str], classes: Sequence[str], base: Head) -> list[tuple[int, str]]:
    return [
        pair for pair in zip(names.positions(map(base.resolve, labels), classes), labels, strict=True) if pair[0] >= 0
    ]
