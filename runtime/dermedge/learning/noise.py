"""Class means with differential privacy, and the budget for them. No I/O.

Each patient adds to one table of integers, a row a class, a change no longer than UNIT: the mean over their cases of a
clipped offset from the class's released mean, and of a constant that counts them. Every cell gets discrete Gaussian
noise. OpenDP draws it and does the accounting; all that follows the noise is post-processing.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head

UNIT = 2**24
COUNT_PART = 0.2  # of a patient's length; the rest is for the features
SCALES = 0.01, 100.0  # of the noise, in units; with more, no sum would be worth sending


class Patient(NamedTuple):
    features: Array  # a row for each case that may be shared
    labels: Array  # their class positions
    cases: int  # all that the patient has, shared or not


def next_scale(spent: Sequence[float], left: int, epsilon: float, delta: float) -> float | None:
    """The least noise that `left` more tables can have after those with the `spent` scales, or None."""
    from opendp import combinators
    from opendp.mod import binary_search

    def affordable(scale: float) -> bool:
        whole = combinators.make_composition([_gaussian(own) for own in [*spent, *[scale] * left]])
        accountant: Any = combinators.make_fix_delta(combinators.make_zCDP_to_approxDP(whole), delta)
        return accountant.map(float(UNIT))[0] <= epsilon

    return binary_search(affordable, SCALES) if left > 0 and affordable(SCALES[1]) else None


def table(space: Space, head: Head, patients: Iterable[Patient]) -> Array:
    reach, total = _reach(space), np.zeros((len(head.classes), head.means.shape[1] + 1), np.int64)
    for features, labels, cases in patients:
        offsets = (features.astype(np.float64) - head.means[labels]) / reach
        offsets *= np.sqrt(1 - COUNT_PART**2) / np.linalg.norm(offsets, axis=1, keepdims=True).clip(1)
        rows = np.pad(offsets, ((0, 0), (0, 1)), constant_values=COUNT_PART)
        np.add.at(total, labels, (rows * ((UNIT - 1) / cases)).astype(np.int64))  # toward zero, so never longer
    return total


def noisy_sums(space: Space, head: Head, exact: Array, scale: float) -> dict[str, tuple[int, Array]]:
    """Each class's mean, and the count of patients whose exact mean would be as sure. Under two, it is left out."""
    noisy = np.reshape(_gaussian(scale)(exact.ravel().tolist()), exact.shape) / UNIT
    counts, offsets = noisy[:, -1].clip(COUNT_PART) / COUNT_PART, noisy[:, :-1] / np.sqrt(1 - COUNT_PART**2)
    means = head.means + offsets * _reach(space) / counts[:, None]
    worth = counts / (1 + scale**2 * offsets.shape[1] / (1 - COUNT_PART**2) / counts)
    return {
        name: (int(count), mean) for name, count, mean in zip(head.classes, worth, means, strict=True) if count >= 2
    }


def _reach(space: Space) -> Array:
    """Offsets in these units have a length of about 1 for a usual case."""
    scale = np.concatenate([whitening.scale for whitening in space])
    return scale * np.sqrt(len(scale))


def _gaussian(scale: float) -> Any:
    # Not through opendp.prelude, which loads scikit-learn: 110 MB instead of 30.
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    domain = domains.vector_domain(domains.atom_domain(T="i64"))
    return measurements.make_gaussian(domain, metrics.l2_distance(T="f64"), scale * UNIT)
