"""Choosing, within the memory's bounds, the cases that the next tuning learns from and is checked on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dermedge.arrays import Array
from dermedge.device import Device
from dermedge.learning.examples import Examples
from dermedge.learning.lesson import Lesson, remember
from dermedge.serving import Model
from dermedge.store.features import Labelled

MAX_CUMULATIVE = 20_000
EVICTED = 4  # times the memory: so many more cases count by their class's mean


def gather(device: Device, model: Model, learned_to: int) -> tuple[Lesson, Examples, int]:
    """The lesson, the held-back examples, and the last label in the lesson; 0 if it is empty."""
    settings, head, cases = device.config.learning, model.bundle.head, device.labelled(model)
    capacity = MAX_CUMULATIVE if settings.strategy == "cumulative" else settings.memory

    def choose(own: Sequence[Labelled], count: int = capacity) -> list[Labelled]:
        chosen = set(remember([(case.number, head.resolve(case.label)) for case in own], count))
        return [case for case in own if case.number in chosen]

    # A provisional label is the device's own guess, so it can judge nothing.
    held_back = choose([case for case in cases if case.held_back and not case.provisional])
    usable = [case for case in cases if not case.held_back]
    evicted: dict[str, tuple[int, Array]] = {}
    if settings.strategy == "default":  # it starts afresh, so nothing is new or old to it
        new, memory = [], choose(usable)
        by_class = defaultdict(list)
        for case in choose(sorted(set(usable) - set(memory)), EVICTED * capacity):
            by_class[head.resolve(case.label)].append(case.number)
        for label, numbers in by_class.items():
            total = reduce(np.add, (device.cases.features([number], model.bundle)[0] for number in numbers))
            evicted[label] = len(numbers), total / np.float32(len(numbers))
    else:
        new = choose([case for case in usable if case.label_order > learned_to])
        memory = choose([case for case in usable if case.label_order <= learned_to])
    lesson = Lesson(model.bundle.space, head, device.examples(model, new), device.examples(model, memory), evicted)
    return lesson, device.examples(model, held_back), usable[-1].label_order if usable else 0
