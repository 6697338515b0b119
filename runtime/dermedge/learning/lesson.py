"""What a strategy learns from, and the interface that all strategies share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Protocol

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.examples import Examples
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head


@dataclass(frozen=True)
class Lesson:
    space: Space
    released: Head
    new: Examples  # labelled since the serving head was tuned
    memory: Examples  # labelled before
    evicted: dict[str, tuple[int, Array]] = field(default_factory=dict)  # by class: count and mean of all the others

    @property
    def examples(self) -> Examples:
        return self.memory + self.new

    def classes(self, head: Head) -> tuple[str, ...]:
        """The head's classes, and then those that only the lesson has."""
        return names.distinct([*head.classes, *self.memory.labels, *self.new.labels])[: names.MAX_CLASSES]


class Strategy(Protocol):
    def __call__(self, lesson: Lesson, serving: Head) -> Iterator[Head]:
        """Heads that could replace the serving one, boldest first. All that must outlive a restart is in the head."""


def remember(cases: Sequence[tuple[int, str]], capacity: int) -> list[int]:
    """Choose from (number, label) pairs: classes take turns, each giving its newest case."""
    by_class = defaultdict(list)
    for number, label in sorted(cases, reverse=True):
        by_class[label].append(number)
    turns = chain.from_iterable(zip_longest(*by_class.values()))
    return sorted(islice((number for number in turns if number is not None), capacity))
