"""How much say one update gets, and when it is an outlier. No I/O.

- Counts are capped by the base and by the median device, which no minority of devices can move far.
- Means and weights are shortened to a length that the base sets.
- An update is an outlier if it is many times that length, or if two of its classes differ the wrong way round. That
  compares a clinic only with itself and the base, so neither its camera, nor its mix of classes, nor what other
  devices send can make it one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.learning.fitting import Points, members
from dermedge.learning.head import Voter

MEDIANS = 3  # a device may count for so many median devices
LEAST_CAP = 25  # patients of a class; so many count even if nobody else has any
MEAN_REACH = 2  # times as far from the centre as a case of the base's farthest class
WEIGHT_REACH = 1  # times the length of the base's weights
ABSURD = 15  # times either reach
STEADY_FROM = 100  # patients behind weights
STANDARD_ERRORS = 3
SURE_FROM = 20  # patients; beyond that, clinics differ by more than chance does


@dataclass(frozen=True)
class Claim:
    """An update in the terms of a head: labels are class positions."""

    sums: Points
    weights: Array | None = None  # a row for each class of the head


class Limits:
    def __init__(self, base: Bundle) -> None:
        self._base, space, head = base, base.space, base.head
        self._centre = np.concatenate([whitening.centre for whitening in space])
        self._scale = np.concatenate([whitening.scale for whitening in space])
        self._mean_reach = MEAN_REACH * float(np.hypot(1, self._distances(head.means).max()))
        self._weight_reach = WEIGHT_REACH * float(np.linalg.norm(head.weights))
        self._voter = Voter(space, head)
        # Members err together, so their deviations are averaged and not their variances.
        deviations = []
        for whitening, _, columns in members(space):
            products = whitening.times_covariance(head.weights[:, columns]) @ head.weights[:, columns].T
            deviations.append(np.sqrt((np.diag(products) + np.diag(products)[:, None] - 2 * products).clip(0)))
        self._margin_deviations = np.mean(deviations, axis=0)

    def caps(self, claims: Iterable[Claim], classes: int) -> tuple[float, Array]:
        """The most patients that one device counts for: in all, and of each class."""
        own = self._base.head.counts
        own_or_new = np.pad(own, (0, classes - len(own)), constant_values=own.max())
        rows = (np.bincount(claim.sums.labels, claim.sums.counts, classes) for claim in claims)
        counts = np.array([np.zeros(classes), *rows])  # with an empty one, a lone device is not its own median
        in_all, of_each = (np.quantile(own, 0.5, axis=0, method="lower") for own in (counts.sum(axis=1), counts))
        return max(own.sum(), MEDIANS * in_all, LEAST_CAP), np.maximum(own_or_new, MEDIANS * of_each).clip(LEAST_CAP)

    def bounded(self, claim: Claim, in_all: float, of_each: Array) -> Claim:
        sums, weights = claim.sums, claim.weights
        counts = sums.counts * min(1, in_all / sums.counts.sum())
        counts *= (of_each / np.bincount(sums.labels, counts, len(of_each)).clip(of_each))[sums.labels]
        excess = 1 - self._mean_reach / self._distances(sums.features).clip(self._mean_reach)
        means = sums.features - excess[:, None] * (sums.features - self._centre)
        if weights is not None:
            weights = weights * (self._weight_reach / max(self._weight_reach, float(np.linalg.norm(weights))))
        return Claim(replace(sums, features=means, counts=counts), weights)

    def objection(self, claim: Claim) -> str | None:
        if (times := self._distances(claim.sums.features).max() / self._mean_reach) > ABSURD:
            return f"a class mean is {times:.0f} times as far out as allowed"
        if (weights := claim.weights) is not None:
            # Noise lengthens honest weights that are sparse, or come from few patients.
            steadiness = weights.any(axis=0).mean() * min(1, claim.sums.counts.sum() / STEADY_FROM)
            length = np.linalg.norm(weights) * np.sqrt(steadiness)
            if (times := length / self._weight_reach) > ABSURD:
                return f"its weights are {times:.0f} times as large as allowed"
        return self._confusion(claim.sums[claim.sums.labels < len(self._base.head.classes)])

    def _confusion(self, sums: Points) -> str | None:
        logits = self._voter.logits(sums.features)[:, sums.labels]
        leads = np.diag(logits)[:, None] - logits
        chance = 1 / sums.counts.clip(max=SURE_FROM)
        errors = self._margin_deviations[np.ix_(sums.labels, sums.labels)] * np.sqrt(chance + chance[:, None])
        scores = (leads + leads.T) / errors.clip(1e-6)
        if scores.min(initial=0) >= -STANDARD_ERRORS:
            return None
        first, second = (self._base.head.classes[sums.labels[at]] for at in divmod(scores.argmin(), len(scores)))
        return f"its labels look mixed up: its {first} and {second} cases differ the wrong way round"

    def _distances(self, means: Array) -> Array:
        """From the centre, in deviations of a feature within a class."""
        return np.sqrt((((means - self._centre) / self._scale) ** 2).mean(axis=1))
