"""How a head does on images that took no part in it, which is what calibrates it. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.calibration import calibrated
from dermedge.learning.fitting import Points, Space
from dermedge.learning.head import Head, Voter
from dermedge.learning.screening import distance
from dermedge_host import heads
from dermedge_host.progress import progress


@dataclass(frozen=True)
class Results:
    logits: Sequence[Array]  # of the fast member, and of the ensemble
    labels: Array
    families: Array
    distances: Sequence[Array]  # the widest of these sets sets the limit

    def calibrate(self, head: Head) -> Head:
        lesions = [len(set(self.families[self.labels == label])) for label in range(len(head.classes))]
        return calibrated(head, self.logits, self.labels, np.array(lesions))


def held_back(space: Space, head: Head, features: Array, labels: Array, families: Array, taught: Array) -> Results:
    """If few are held back, the distances of the `taught` features keep the limit from being too tight."""
    logits = [Voter(space, head, fast).logits(features) for fast in (True, False)]
    return Results(logits, labels, families, [distance(space, head, own) for own in (features, taught) if len(own)])


def cross_validated(head: Head, points: Points, plain: Array, families: Array, widths: Sequence[int]) -> Results:
    """Out-of-fold results for the `plain` views: there are ten times as many as held-back images."""
    labels = points.labels[plain]
    logits, distances = np.full((2, len(labels), len(head.classes)), -30.0), np.zeros(len(labels))
    for fold in progress(heads.folds(points.labels, families), "Calibrating", heads.FOLDS, "fold"):
        others, unseen = points[~fold], points.features[plain[fold[plain]]]
        present, renumbered = np.unique(others.labels, return_inverse=True)
        space, trial = heads.fit_head(
            replace(others, labels=renumbered), widths, [head.classes[n] for n in present], ()
        )
        distances[fold[plain]] = distance(space, trial, unseen)
        for table, fast in zip(logits, (True, False), strict=True):
            table[np.ix_(fold[plain], present)] = Voter(space, trial, fast).logits(unseen)
    return Results(list(logits), labels, families[plain], [distances])
