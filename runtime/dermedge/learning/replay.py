"""The default strategy: replay of the device's memory beside class statistics.

The release's classes, and the cases that the memory has no room for, are replayed from their counts and means. The
fit is convex and starts afresh, so the order in which labels came does not matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dermedge import names
from dermedge.learning.fitting import PENALTY, Points, fit
from dermedge.learning.head import Head
from dermedge.learning.lesson import Lesson

STRENGTHS = (1, 0.5, 0.2)  # of the cases of the release's classes, in each try
MIN_GROWTH = 0.2


def replay_with_statistics(lesson: Lesson, serving: Head) -> Iterator[Head]:
    classes = lesson.classes(lesson.released)
    yield from (_tune(lesson, classes, strength) for strength in STRENGTHS)
    if -1 in names.positions(classes, serving.classes):
        yield _tune(lesson, classes, 0)


def restart(lesson: Lesson, previous: Sequence[str]) -> Head:
    """The release's head, with those classes of the previous serving head that only this device knows."""
    old = lesson.released.classes
    local = lesson.classes(lesson.released)[len(old) :]
    return _tune(lesson, (*old, *(name for name in local if names.among(name, previous))), 0)


def _tune(lesson: Lesson, classes: tuple[str, ...], strength: float) -> Head:
    space, released = lesson.space, lesson.released
    features, labels = lesson.examples.of(classes)
    own = Points.cases(features, labels, np.ones(len(labels)))
    for position, (count, mean) in zip(names.positions(lesson.evicted, classes), lesson.evicted.values(), strict=True):
        if position >= 0:
            own += Points.clouds(mean[None].astype(np.float32), np.array([position]), np.array([count]))
    # No old class may grow by more than all do together. Else a new camera's many cases of a class that the release
    # has few of would drown out what that class looks like through the old one.
    old = len(released.classes)
    totals = np.bincount(own.labels, own.counts, len(classes))[:old]
    room = max(MIN_GROWTH, totals.sum() / released.counts.sum()) * released.counts
    factors = np.pad(strength * np.minimum(1, room / totals.clip(1)), (0, len(classes) - old), constant_values=1)
    own = replace(own, counts=own.counts * factors[own.labels])
    if not own.counts.any():
        return released
    points = released.clouds + own[own.counts > 0]
    correction = np.pad(released.correction(space), ((0, len(classes) - old), (0, 0)))
    penalty = PENALTY * max(0.25, released.counts.sum() / points.counts.sum())  # more cases need less restraint
    return released.refitted(classes, points, fit(space, points, penalty=penalty) + correction)
