"""Whether a candidate is worse than a reference by more than noise, on the classes that they share. No I/O."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.fleet.comparison import Entrant, tallies
from dermedge.fleet.messages import Tally
from dermedge.learning.examples import balanced_shares, lost_recall
from dermedge.learning.fitting import softmax

SLACK = 0.01
STANDARD_ERRORS = 2
COUNT_ERRORS = 2.5  # more, because every class is tested: seven cases lost and none gained is the least that shows
ANCHOR_SLACK = 0.1
MIN_IMAGES = 10  # fewer cannot tell how noisy they are


def objection(candidate: Entrant, reference: Entrant) -> str | None:
    """The whole gate: each class's recall, referral sensitivity, and the Brier score."""
    found = tallies(candidate, reference)
    return _recall_falls(found) or _referral_falls(found) or harm(candidate, reference)


def harm(candidate: Entrant, reference: Entrant) -> str | None:
    """By the class-balanced Brier score, image by image: on a hundred images it is far steadier than accuracy.

    With too few validation images, anchors of the reference's classes stand in, if both heads have one space.
    """
    shared = reference.shared_with(candidate)
    _, labels = reference.cases.of(shared)
    if len(labels) < MIN_IMAGES:
        if candidate.space is not reference.space:
            return None
        lost = float(lost_recall(reference.space, candidate.head, reference.head).mean())
        return f"recall on anchors falls by {lost:.2f}" if lost > ANCHOR_SLACK else None

    def brier(own: Entrant) -> Array:
        logits = own.voter.logits(own.cases.of(shared)[0])[:, names.positions(shared, own.head.classes)]
        probabilities = softmax(logits * own.voter.calibration.sharpness)
        return ((probabilities - np.eye(len(shared))[labels]) ** 2).sum(axis=1) / 2

    changes, shares = brier(candidate) - brier(reference), balanced_shares(labels)
    rise = float(shares @ changes)
    noise = float(np.sqrt(shares**2 @ (changes - rise) ** 2))
    if not rise <= SLACK + STANDARD_ERRORS * noise:
        return f"the Brier score on the validation data worsens by {rise:.3f}"
    return None


def unseen(own: Entrant) -> list[str]:
    """The classes that the host has too few images of to judge."""
    return [name for name in own.head.classes if len(own.cases.of([name])[1]) < MIN_IMAGES]


def canaries_object(reported: Iterable[Tally], unseen: Collection[str]) -> str | None:
    """On all canaries' counts together: each class that the host could not judge, referral, and mean recall."""
    totals: dict[str, Array] = {}
    for own in reported:
        totals[own.label] = totals.get(own.label, 0) + np.array(
            [own.cases, own.lost, own.gained, own.missed, own.caught]
        )
    pooled = [Tally(label, *counts.tolist()) for label, counts in totals.items() if counts[0]]
    fall = sum((own.lost - own.gained) / own.cases for own in pooled)
    noise = math.sqrt(sum((own.lost + own.gained) / own.cases**2 for own in pooled))
    overall = (
        f"mean recall falls by {fall / len(pooled):.2f}" if fall > SLACK * len(pooled) + COUNT_ERRORS * noise else None
    )
    return (
        _recall_falls([own for own in pooled if names.among(own.label, unseen)]) or _referral_falls(pooled) or overall
    )


def _recall_falls(found: Sequence[Tally]) -> str | None:
    for own in found:
        if _beyond_noise(own.lost, own.gained, SLACK * own.cases):
            return f"the recall of {own.label} falls: of {own.cases} cases, {own.lost} are lost and {own.gained} gained"
    return None


def _referral_falls(found: Sequence[Tally]) -> str | None:
    missed, caught = sum(own.missed for own in found), sum(own.caught for own in found)
    if _beyond_noise(missed, caught):
        return f"referral sensitivity falls: {missed} cases are no longer referred, and {caught} newly are"
    return None


def _beyond_noise(worse: int, better: int, slack: float = 0) -> bool:
    """McNemar's test: only cases on which the two differ say anything."""
    return worse - better > slack + COUNT_ERRORS * math.sqrt(worse + better)
