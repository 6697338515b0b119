"""The classic strategies, as minibatch gradient descent on the serving head: naive, EWC, A-GEM, replay, cumulative.

A device has none of the host's images, so anchors drawn from the release's statistics stand for that first task.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dermedge.arrays import Array
from dermedge.learning.examples import anchors
from dermedge.learning.fitting import Points, members, softmax, whiten
from dermedge.learning.head import Head
from dermedge.learning.lesson import Lesson

EPOCHS, BATCH, RATE = 10, 32, 5e-4
EWC_LAMBDA = 100.0
REFERENCE_BATCH = 128  # for A-GEM
ANCHORS = 500


@dataclass(frozen=True)
class Task:
    rows: Array  # whitened
    labels: Array
    members: Sequence[slice]

    def gradient(self, weights: Array, batch: Array) -> Array:
        """Of the mean cross-entropy, summed over members."""
        rows, truth = self.rows[batch], np.eye(len(weights), dtype=np.float32)[self.labels[batch]]
        parts = [(softmax(rows[:, own] @ weights[:, own].T) - truth).T @ rows[:, own] for own in self.members]
        return np.hstack(parts) / len(batch)

    def batches(self, rng: np.random.Generator, epochs: int = EPOCHS) -> Iterator[Array]:
        for _ in range(epochs):
            yield from np.split(rng.permutation(len(self.labels)), range(BATCH, len(self.labels), BATCH))

    def sample(self, rng: np.random.Generator, size: int) -> Array:
        return rng.permutation(len(self.labels))[:size]

    def importance(self, weights: Array, batches: Iterable[Array]) -> Array:
        """The mean squared minibatch gradient: Avalanche's estimate of the Fisher information."""
        total, count = np.zeros_like(weights), 0
        for batch in batches:
            total, count = total + self.gradient(weights, batch) ** 2, count + 1
        return total / count


Rule = Callable[[Array, Array], Array]  # from the weights and a batch's gradient to the step's gradient


def descend(task: Task, weights: Array, batches: Iterable[Array], rule: Rule | None = None) -> Array:
    for batch in batches:
        gradient = task.gradient(weights, batch)
        weights = weights - RATE * (rule(weights, gradient) if rule else gradient)
    return weights


def elastic(anchor: Array, importance: Array) -> Rule:
    # Capped where one step would overshoot the anchor, beyond which descent diverges.
    stiffness = np.minimum(2 * EWC_LAMBDA * importance, 1 / RATE)
    return lambda weights, gradient: gradient + stiffness * (weights - anchor)


def projected(old: Task, sample: Callable[[], Array]) -> Rule:
    def rule(weights: Array, gradient: Array) -> Array:
        reference = old.gradient(weights, sample())
        agreement = np.vdot(gradient, reference)
        return gradient if agreement >= 0 else gradient - agreement / np.vdot(reference, reference) * reference

    return rule


class Descent:
    """One of the strategies in this module, by name."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self._name, self._seed = name, seed

    def __call__(self, lesson: Lesson, serving: Head) -> Iterator[Head]:
        rng, classes, space = np.random.default_rng(self._seed), lesson.classes(serving), lesson.space
        features, labels = lesson.new.of(classes)
        if not len(labels):
            return

        def task(features: Array, labels: Array) -> Task:
            # Scaled so that descent works on the calibrated logits.
            rows = whiten(space, features) * np.float32(serving.ensemble.sharpness)
            return Task(rows, labels, [columns for _, _, columns in members(space)])

        def grown(matrix: Array) -> Array:
            return np.pad(matrix, ((0, len(classes) - len(matrix)), (0, 0)))

        past = anchors(space, lesson.released, ANCHORS, rng) + lesson.memory
        new, old, weights = task(features, labels), task(*past.of(classes)), grown(serving.weights)
        rule: Rule | None = None
        importance = None
        if self._name == "ewc":
            known = serving.importance
            importance = old.importance(weights, old.batches(rng, 1)) if known is None else grown(known)
            rule = elastic(weights, importance)
        elif self._name == "agem":
            rule = projected(old, lambda: old.sample(rng, REFERENCE_BATCH))
        elif self._name == "replay":
            rule = lambda at, gradient: (gradient + old.gradient(at, old.sample(rng, BATCH))) / 2  # noqa: E731
        elif self._name == "cumulative":
            new = task(*(past + lesson.new).of(classes))
        weights = descend(new, weights, new.batches(rng), rule)
        if importance is not None:
            importance = (importance + new.importance(weights, new.batches(rng, 1))).astype(np.float32)
        points = serving.clouds + Points.cases(features, labels, np.ones(len(labels)))
        if len(points.merged().labels) < len(classes):  # a class that is only in the memory
            points += Points.cases(*(found := lesson.memory.of(classes)), np.ones(len(found[1])))
        yield replace(serving.refitted(classes, points, weights), importance=importance)
