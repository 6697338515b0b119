"""Calibration from logits of images that a head was not fitted on.

The referral threshold is an order statistic: a further lesion falls below the r-th lowest of n with probability
r / (n + 1), whatever the distribution. So it takes 19 lesions to show a sensitivity of 95%.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.examples import Examples
from dermedge.learning.fitting import Space, softmax
from dermedge.learning.head import Calibration, Head, Voter

MISS_RATE = 0.05
MIN_LESIONS = 19
MAX_THRESHOLD = 0.5
CAUTIOUS_THRESHOLD = 0.05  # when all classes that need referral have too few lesions together
PRIOR_STRENGTH = 10  # on the squared log of the change in sharpness, against the summed loss


def calibrated(head: Head, logits: Sequence[Array], labels: Array, lesions: Array, afresh: bool = True) -> Head:
    """`logits` are the fast member's and the ensemble's; `lesions` counts, by class, those that the images show.

    Unless `afresh`, the head's own calibration gives way only as far as the images speak against it.
    """
    few = (lesions < MIN_LESIONS) & (head.unproven_classes | afresh)
    head = replace(head, unproven=tuple(name for name, own in zip(head.classes, few, strict=True) if own))
    shown = int(lesions @ head.referred) >= MIN_LESIONS
    found = []
    for table, before in zip(logits, (None, None) if afresh else (head.fast, head.ensemble), strict=True):
        sharpness = _sharpness(table, labels, before)
        risks = np.sort((softmax(table * sharpness) @ head.referred)[head.referred[labels]])
        found.append(Calibration(sharpness, _threshold(risks, shown, before)))
    return replace(head, fast=found[0], ensemble=found[1])


def recalibrated(space: Space, head: Head, validation: Examples) -> Head:
    features, labels = validation.of(head.classes)
    if not len(labels):
        return head
    logits = [Voter(space, head, fast).logits(features) for fast in (True, False)]
    return calibrated(head, logits, labels, validation.lesions_of(head.classes), afresh=False)


def _sharpness(logits: Array, labels: Array, before: Calibration | None) -> float:
    """The one with the least log loss, over all classes and over whether the leading one is right.

    As in fitting, weights undo half of the imbalance between classes in the first.
    """
    start = before.sharpness if before else 1.0
    if not len(labels):
        return start
    present, columns = np.unique(labels, return_inverse=True)  # a class with no images must not count as never right
    shares = np.bincount(labels)[labels] ** -0.5
    shares /= shares.mean()

    def cost(step: float) -> float:
        probabilities = softmax(logits[:, present] * start * np.exp(step))
        truth, lead = probabilities[np.arange(len(labels)), columns], probabilities.max(axis=1)
        loss = -shares @ np.log(truth + 1e-12) - np.log(np.where(truth == lead, lead, 1 - lead) + 1e-12).sum()
        return float(loss / 2 + (PRIOR_STRENGTH if before else 1) * step**2)

    return float(np.clip(start * np.exp(min(np.linspace(-2.5, 2.5, 101), key=cost)), 1e-3, 1000))


def _threshold(risks: Array, shown: bool, before: Calibration | None) -> float:
    """`risks` are sorted. `shown`: they are of enough lesions to set a threshold by themselves."""
    estimate = float(min([MAX_THRESHOLD, *risks[max(int(MISS_RATE * (len(risks) + 1)) - 1, 0) :][:1]]))
    if not before:
        return estimate if shown else min(estimate, CAUTIOUS_THRESHOLD)
    expected = MISS_RATE * len(risks)
    if (risks < before.refer_from).sum() > expected + expected**0.5:
        return estimate
    return max(estimate, before.refer_from) if shown else before.refer_from
