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
    groups = Points.clouds(groups.features.astype(np.float64), groups.labels, groups.counts)
    own = groups.merged()
    centres = own.features[np.searchsorted(own.labels, groups.labels)]
    # The mean of n patients scatters 1/sqrt(n) as far as one patient does: stretch it back.
    stretched = centres + np.sqrt(TRUST * groups.counts)[:, None] * (groups.features - centres)
    spread = 1 - TRUST * (1 - 1 / np.bincount(groups.labels)[groups.labels])
    plain = fit(space, released.clouds + own, penalty=FLEET_PENALTY)
    tuned = fit(space, released.clouds + Points(stretched, groups.labels, groups.counts, spread), plain, FLEET_PENALTY)
    return (tuned - plain) * (1 + released.counts.sum() / own.counts.sum())
