"""A head as a pure function of the base and each device's latest update.

Class sums add exactly, and give the statistics head. On top of it goes the count-weighted mean of what each party's
weights know beyond its own sums; the host's base is one such party.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.fleet.update import Update
from dermedge.learning.fitting import Points, fit
from dermedge.learning.head import Head


class Aggregator:
    def __init__(self, base: Bundle) -> None:
        self.base = base

    @cached_property
    def _base_correction(self) -> Array:
        return self.base.head.correction(self.base.space) * self.base.head.counts.sum()

    def aggregate(self, updates: Iterable[Update], approved: Sequence[str], weights_from: int) -> Head:
        """Classes outside the base count only if `approved`, weights only if they started from `weights_from` on."""
        base = self.base.head
        classes = names.distinct([*base.classes, *approved])[: names.MAX_CLASSES]
        added = len(classes) - len(base.classes)
        counts = np.pad(base.counts, (0, added))
        sums = np.pad(base.means * base.counts[:, None], ((0, added), (0, 0)))
        correction = np.pad(self._base_correction, ((0, added), (0, 0)))
        contributed = False
        for update in updates:
            if update.trunks != self.base.trunks:
                continue
            tuned_on = 0
            for position, (label, (count, mean)) in zip(
                names.positions(update.sums, classes), update.sums.items(), strict=True
            ):
                if position >= 0:
                    contributed = True
                    counts[position] += count
                    sums[position] += count * mean.astype(np.float64)
                    tuned_on += count * (names.positions([label], update.weights) != [-1])
            if update.started_from >= weights_from:
                for position, row in zip(
                    names.positions(update.weights, classes), update.weights.values(), strict=True
                ):
                    if position >= 0:
                        correction[position] += tuned_on * row.astype(np.float64)
        if not contributed:
            return base
        present = np.flatnonzero(counts)
        means = (sums[present] / counts[present, None]).astype(np.float32)
        points = Points.clouds(means, np.arange(len(present)), counts[present])
        weights = fit(self.base.space, points) + correction[present] / counts.sum()
        return base.refitted(tuple(classes[position] for position in present), points, weights)
