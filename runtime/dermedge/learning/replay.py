"""The default strategy: replay of the device's memory beside class statistics.

The release's classes, and the cases that the memory has no room for, are replayed from their counts and means. The
fit is convex and starts afresh, so the order in which labels came does not matter.
"""

from collections.abc import Iterator, Sequence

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
    examples, evicted = lesson.examples, lesson.evicted
    labels = np.array(names.positions([*examples.labels, *evicted], classes), int)
    counts = np.array([1] * len(examples.labels) + [count for count, _ in evicted.values()]) * (labels >= 0)
    # No old class may grow by more than all do together. Else a new camera's many cases of a class that the release
    # has few of would drown out what that class looks like through the old one.
    old = len(released.classes)
    totals = np.bincount(labels.clip(0), counts, len(classes))[:old]
    room = max(MIN_GROWTH, totals.sum() / released.counts.sum()) * released.counts
    factors = np.pad(strength * np.minimum(1, room / totals.clip(1)), (0, len(classes) - old), constant_values=1)
    if not len(kept := np.flatnonzero(counts := counts * factors[labels])):
        return released
    # Rows are gathered once: each copy of a full memory would take 35 MB.
    rows, first = [*examples.features, *(mean for _, mean in evicted.values())], released.clouds
    points = Points(
        np.array([*first.features, *(rows[at] for at in kept)], np.float32),
        np.append(first.labels, labels[kept]),
        np.append(first.counts, counts[kept]),
        np.append(first.spread, kept >= len(examples.labels)),
    )
    correction = np.pad(released.correction(space), ((0, len(classes) - old), (0, 0)))
    penalty = PENALTY * max(0.25, released.counts.sum() / points.counts.sum())  # more cases need less restraint
    return released.refitted(classes, points, fit(space, points, penalty=penalty) + correction)
