"""The weights that a device shares.

They are tuned on the means of sealed groups, never on cases. So whatever is computed from any number of updates,
it can tell no more about a patient than the mean of that patient's group does.
"""

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.fitting import PENALTY, Points, Space, fit
from dermedge.learning.head import Head

TRUST = 0.8  # the share of a class's scatter that is taken from this device's groups instead of the host's covariance
FLEET_PENALTY = PENALTY / 2  # the host's, once the fleet has as many patients as the base


def shared_weights(space: Space, released: Head, groups: Points) -> Array:
    """What the scatter between this device's groups adds to the statistics head, were the whole fleet like it.

    The host averages these by count. `groups` has a point for each sealed group, of the release's classes only.
    """
    spread = 1 - TRUST * (1 - 1 / np.bincount(groups.labels)[groups.labels])
    points = released.clouds + Points(
        groups.features.astype(np.float32, copy=False), groups.labels, groups.counts, spread
    )
    rows = points.features[len(released.classes) :]  # changed in place: each copy would take up to 14 MB
    own = Points.clouds(rows, groups.labels, groups.counts).merged()
    for row, at, count in zip(rows, np.searchsorted(own.labels, groups.labels), groups.counts, strict=True):
        # The mean of n patients scatters 1/sqrt(n) as far as one patient does: stretch it back.
        row[:] = own.features[at] + np.sqrt(TRUST * count) * (row - own.features[at])
    plain = fit(space, released.clouds + own, penalty=FLEET_PENALTY)
    tuned = fit(space, points, plain, FLEET_PENALTY)
    return (tuned - plain) * (1 + released.counts.sum() / own.counts.sum())
