"""Labelled features, and how well a head does on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head, Voter

ANCHORS = 400  # for each class


@dataclass(frozen=True)
class Examples:
    features: Array
    labels: Sequence[str]
    lesions: Sequence[str] = ()  # for each, a key that the images of one lesion or patient share; or none

    def __add__(self, other: "Examples") -> "Examples":
        if not other.labels:
            return self
        return Examples(np.concatenate([self.features, other.features]), [*self.labels, *other.labels])

    def lesions_of(self, classes: Sequence[str]) -> Array:
        """How many lesions of each class these are known to show."""
        pairs = set(zip(names.positions(self.labels, classes), self.lesions, strict=False))
        return np.bincount([label for label, _ in pairs if label >= 0], minlength=len(classes))

    def of(self, classes: Sequence[str]) -> tuple[Array, Array]:
        """The features of the examples that belong to these classes, and their class positions."""
        labels = np.array(names.positions(self.labels, classes), dtype=int)
        return self.features[labels >= 0], labels[labels >= 0]


def anchors(space: Space, head: Head, count: int, rng: np.random.Generator) -> Examples:
    """Features drawn from a head's statistics, as many for each class. They are nobody's own."""
    labels = np.arange(count) % len(head.classes)
    return Examples(head.means[labels] + _scatter(space, count, rng), [head.classes[label] for label in labels])


def _scatter(space: Space, count: int, rng: np.random.Generator) -> Array:
    return np.hstack([whitening.scatter(count, rng) for whitening in space])


def balanced_shares(labels: Array) -> Array:
    """Weights that sum to 1 and give each class the same say."""
    shares = 1 / np.bincount(labels)[labels]
    return shares / shares.sum()


def balanced_accuracy(space: Space, head: Head, examples: Examples) -> float:
    """Mean recall over the examples' classes; one that the head lacks scores 0."""
    classes = names.distinct([*head.classes, *examples.labels])
    features, labels = examples.of(classes)
    return float(balanced_shares(labels) @ (Voter(space, head).logits(features).argmax(axis=1) == labels))


def lost_recall(space: Space, head: Head, old: Head) -> Array:
    """For each class of `old`, how much worse `head` tells it from the others of `old`.

    It is measured on anchors of `old`, member by member: anchors lack the errors that real images give all members
    at once.
    """
    origin = old.means[0]
    scattered = origin + _scatter(space, ANCHORS, np.random.default_rng(0))

    def recalls(own: Head) -> Array:
        voter, columns = Voter(space, own), np.array(names.positions(old.classes, own.classes))
        shifts = np.array(voter.member_logits(scattered)) - np.array(voter.member_logits(origin))[:, None]
        centres = np.array(voter.member_logits(old.means))[..., columns] - np.where(columns < 0, np.inf, 0)
        shifts = shifts[..., columns]
        return np.array([((centres[:, [row]] + shifts).argmax(axis=-1) == row).mean() for row in range(len(columns))])

    return recalls(old) - recalls(head)
