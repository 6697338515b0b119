"""What a device can tell from its own cases: drift, which labels would teach most, and which look wrong."""

from collections.abc import Sequence

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.examples import Examples
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head, Voter

RECENT, EARLIER = 40, 200  # cases
INPUT_SHIFT = 0.12  # HAM10000's clinics and case mixes differ by under 0.03; a smartphone from a dermoscope by 0.3
ERROR_SHIFT = 3  # standard errors
SUSPECT_ODDS = 20  # of the head's class against the label


def inputs_shifted(space: Space, head: Head, features: Array) -> bool:
    """Whether the newest rows, which come first, lie apart from the earlier ones by more than the case mix explains."""
    if len(features) < 2 * RECENT:
        return False
    width = len(space[0].centre)
    rows, means = (space[0].apply(own[:, :width]) for own in (features[: RECENT + EARLIER], head.means))
    between_classes = np.linalg.svd(means, full_matrices=False)[2]
    recent, earlier = np.split(rows - rows @ between_classes.T @ between_classes, [RECENT])
    chance = sum(own.var(axis=0, ddof=1).sum() / len(own) for own in (recent, earlier))
    gap = ((recent.mean(axis=0) - earlier.mean(axis=0)) ** 2).sum() - chance
    return bool(gap > INPUT_SHIFT * earlier.var(axis=0).sum())


def errors_rose(wrong: Sequence[bool]) -> bool:
    """Whether the newest verdicts, which come first, were corrected more often than the earlier ones."""
    if len(wrong) < 2 * RECENT:
        return False
    flags = np.array(wrong[: RECENT + EARLIER], float)
    recent, earlier = np.split(flags, [RECENT])
    return bool(recent.mean() - earlier.mean() > ERROR_SHIFT * flags.std() * np.sqrt(1 / RECENT + 1 / len(earlier)))


def teaching_value(voter: Voter, features: Array) -> Array:
    """The expected length of the gradient that a label would give, with rare classes weighted as the fit does."""
    probabilities = voter.probabilities(features)
    lengths = np.sqrt((probabilities**2).sum(axis=1, keepdims=True) - 2 * probabilities + 1 + 1e-12)
    return (probabilities * lengths) @ voter.head.counts**-0.5


def suspicion(voter: Voter, examples: Examples) -> Array:
    """The odds of the head's class against each label, or 0 where they are not long enough to mention."""
    probabilities = voter.probabilities(examples.features)
    labels = np.array(names.positions(examples.labels, voter.head.classes), int)
    odds = probabilities.max(axis=1) / (probabilities[np.arange(len(labels)), labels] + 1e-12)
    return np.where((labels >= 0) & (odds >= SUSPECT_ODDS), odds, 0)
