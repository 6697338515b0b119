"""The host's check of a candidate head on the validation data. No I/O."""

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.examples import Examples, balanced_shares, lost_recall
from dermedge.learning.fitting import Space, softmax
from dermedge.learning.head import Head, Voter

SLACK = 0.01
STANDARD_ERRORS = 2
ANCHOR_SLACK = 0.1
MIN_IMAGES = 10  # fewer cannot tell how noisy they are


def objection(space: Space, candidate: Head, reference: Head, validation: Examples) -> str | None:
    """Why the candidate is worse than the reference, on the classes that they share, by more than noise, or None.

    The measure is the class-balanced Brier score, image by image: on a hundred images it is far steadier than
    accuracy. With too few validation images, anchors of the reference's classes stand in.
    """
    shared = [name for name in reference.classes if names.among(name, candidate.classes)]
    features, labels = validation.of(shared)
    if len(labels) < MIN_IMAGES:
        lost = float(lost_recall(space, candidate, reference).mean())
        return f"recall on anchors falls by {lost:.2f}" if lost > ANCHOR_SLACK else None

    def brier(head: Head) -> Array:
        voter = Voter(space, head)
        logits = voter.logits(features)[:, names.positions(shared, head.classes)]
        return ((softmax(logits * voter.calibration.sharpness) - np.eye(len(shared))[labels]) ** 2).sum(axis=1) / 2

    changes, shares = brier(candidate) - brier(reference), balanced_shares(labels)
    rise = float(shares @ changes)
    noise = float(np.sqrt(shares**2 @ (changes - rise) ** 2))
    if not rise <= SLACK + STANDARD_ERRORS * noise:
        return f"the Brier score on the validation data worsens by {rise:.3f}"
    return None
