"""Calibration from logits of images that a head was not fitted on."""

from dataclasses import replace

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.examples import Examples, balanced_shares
from dermedge.learning.fitting import Space, softmax
from dermedge.learning.head import CAUTIOUS_THRESHOLD, Calibration, Head, Voter

SENSITIVITY = 0.95
PRIOR_STRENGTH = 10  # on the squared log of the change in sharpness, against the summed loss


def calibrate(logits: Array, labels: Array, referred: Array, before: Calibration | None = None) -> Calibration:
    """The sharpness with the least class-balanced log loss, and the referral threshold that goes with it.

    With `before`, few images move the sharpness only a little, and the threshold can only fall.
    """
    start = before.sharpness if before else 1.0
    present, columns = np.unique(labels, return_inverse=True)  # a class with no images must not count as never right
    shares = balanced_shares(labels) * len(labels)

    def cost(step: float) -> float:
        truth = softmax(logits[:, present] * start * np.exp(step))[np.arange(len(labels)), columns]
        return float(-shares @ np.log(truth + 1e-12) + (PRIOR_STRENGTH if before else 1) * step**2)

    sharpness = float(start * np.exp(min(np.linspace(-2.5, 2.5, 101), key=cost)))
    risks = np.sort((softmax(logits * sharpness) @ referred)[referred[labels]])
    # A further such image falls below the r-th lowest of n with probability r / (n + 1).
    missed = int((1 - SENSITIVITY) * (len(risks) + 1))
    ceiling = before.refer_from if before else 0.5 if missed else CAUTIOUS_THRESHOLD
    return Calibration(sharpness, float(min([ceiling, *risks[max(missed - 1, 0) :][:1]])))


def recalibrated(space: Space, head: Head, validation: Examples) -> Head:
    features, labels = validation.of(head.classes)
    if not len(labels):
        return head
    fast, ensemble = (
        calibrate(voter.logits(features), labels, head.referred, voter.calibration)
        for voter in (Voter(space, head, fast=True), Voter(space, head))
    )
    return replace(head, fast=fast, ensemble=ensemble)
