"""Tuning of the device's own serving head.

The release's classes are replayed from their statistics, beside a bounded, class-balanced memory of this device's
cases. A tuned head serves only if it is no worse on held-back cases and on the release's classes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest

import numpy as np

from dermedge import names
from dermedge.learning.examples import Examples, balanced_accuracy, lost_recall
from dermedge.learning.fitting import Points, Space, fit
from dermedge.learning.head import Head

STRENGTHS = (1, 0.3, 0.1)  # the weight of a case, in each try
# Anchors come from another clinic's statistics, so any real adaptation moves their recall a little.
MEAN_RECALL_SLACK = 0.02
CLASS_RECALL_SLACK = 0.10


def remember(cases: Sequence[tuple[int, str]], capacity: int) -> list[int]:
    """Choose from (number, label) pairs: classes take turns, each giving its newest case."""
    by_class = defaultdict(list)
    for number, label in sorted(cases, reverse=True):
        by_class[names.identity(label)].append(number)
    turns = chain.from_iterable(zip_longest(*by_class.values()))
    return sorted(islice((number for number in turns if number is not None), capacity))


def forgets(space: Space, head: Head, old: Head) -> bool:
    """Whether `head` is worse than `old` on the classes of `old`."""
    lost = lost_recall(space, head, old)
    return bool(lost.mean() > MEAN_RECALL_SLACK or lost.max() > CLASS_RECALL_SLACK)


class Tuner:
    def __init__(self, space: Space, released: Head, memory: Examples) -> None:
        self._space, self._released, self._memory = space, released, memory
        self._correction = released.correction(space)
        self._local = names.distinct([*released.classes, *memory.labels])[len(released.classes) : names.MAX_CLASSES]

    def restart(self, previous: Sequence[str]) -> Head:
        """The release's head, with those classes of the previous serving head that only this device knows."""
        found = names.positions(self._local, previous)
        return self._tune([name for name, position in zip(self._local, found, strict=True) if position >= 0], 0)

    def improve(self, serving: Head, held_back: Examples) -> Head | None:
        """The boldest tuned head that is no worse than the serving one, if any is."""
        bar = balanced_accuracy(self._space, serving, held_back) if held_back.labels else None
        for head in self._candidates(serving):
            holds = bar is None or balanced_accuracy(self._space, head, held_back) >= bar - 1e-9
            if holds and not forgets(self._space, head, self._released):
                return head
        return None

    def _candidates(self, serving: Head) -> Iterator[Head]:
        if self._memory.labels:
            yield from (self._tune(self._local, strength) for strength in STRENGTHS)
        if -1 in names.positions(self._local, serving.classes):
            yield self._tune(self._local, 0)

    def _tune(self, local: Sequence[str], strength: float) -> Head:
        """Add the classes `local`; cases of the release's own classes count `strength` each."""
        released = self._released
        classes = (*released.classes, *local)
        features, labels = self._memory.of(classes)
        counts = np.where(labels < len(released.classes), strength, 1.0)
        used = counts > 0
        if not used.any():
            return released
        points = released.clouds + Points.cases(features[used], labels[used], counts[used])
        correction = np.pad(self._correction, ((0, len(local)), (0, 0)))
        return released.refitted(classes, points, fit(self._space, points) + correction)
