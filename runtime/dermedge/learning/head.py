"""A head: classes, their statistics, and the weights that turn every member's features into a vote."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec
import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.fitting import Points, Space, fit, members, softmax

UNPROVEN_WEIGHT = 1.5  # of an unproven class's probability toward referral; the threshold is set without it


class Calibration(msgspec.Struct, frozen=True):
    sharpness: Annotated[float, msgspec.Meta(gt=0, le=1000)] = 1.0  # multiplies logits: 1 / temperature
    refer_from: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0  # probability outside the benign classes


@dataclass(frozen=True)
class Head:
    classes: tuple[str, ...]
    counts: Array  # (classes,), in patients or lesions
    means: Array  # (classes, features)
    weights: Array  # (classes, features + members), in whitened coordinates
    benign: tuple[str, ...]
    fast: Calibration
    ensemble: Calibration
    aliases: dict[str, str] = field(default_factory=dict)  # from the identity of a former name to its class
    importance: Array | None = None  # of each weight, for EWC
    unproven: tuple[str, ...] = ()  # classes with too few held-back lesions to support the referral threshold

    def resolve(self, name: str) -> str:
        return names.resolve(name, self.aliases)

    @property
    def clouds(self) -> Points:
        """All that the head was trained on, as far as class statistics can replay it."""
        return Points.clouds(self.means, np.arange(len(self.classes)), self.counts)

    @property
    def referred(self) -> Array:
        """For each class, whether it counts toward referral: all do that nobody has marked benign."""
        return np.array(names.positions(self.classes, self.benign)) < 0

    @property
    def unproven_classes(self) -> Array:
        return np.array(names.positions(self.classes, [*map(self.resolve, self.unproven)])) >= 0

    @property
    def unproven_referred(self) -> Array:
        return self.referred & self.unproven_classes

    def correction(self, space: Space) -> Array:
        """What the weights know beyond the statistics head, the one fitted on counts and means alone."""
        return self.weights - fit(space, self.clouds)

    def refitted(self, classes: tuple[str, ...], points: Points, weights: Array) -> "Head":
        merged = points.merged()
        means, weights = merged.features.astype(np.float32), weights.astype(np.float32)
        unproven = (*self.unproven, *(name for name in classes if not names.among(name, self.classes)))
        return replace(self, classes=classes, counts=merged.counts, means=means, weights=weights, unproven=unproven)


class Voter:
    """A head made ready to score features, of all members or of the first alone."""

    def __init__(self, space: Space, head: Head, fast: bool = False) -> None:
        self.head = head
        self.calibration = head.fast if fast else head.ensemble
        self._referred = head.referred
        self._risks = np.where(head.unproven_referred, UNPROVEN_WEIGHT, self._referred)
        self.members = [
            (features, whitening.centre, *whitening.fold(head.weights[:, weights]))
            for whitening, features, weights in members(space[:1] if fast else space)
        ]

    def member_logits(self, features: Array) -> list[Array]:
        return [(features[..., columns] - centre) @ matrix + bias for columns, centre, matrix, bias in self.members]

    def logits(self, features: Array) -> Array:
        return np.add.reduce(self.member_logits(features), dtype=np.float64) / len(self.members)

    def probabilities(self, features: Array) -> Array:
        return softmax(self.logits(features) * self.calibration.sharpness)

    def vote(self, features: Array, majority: bool) -> tuple[Array, int, float]:
        """For one frame: the probabilities, the winning class, and the share of members that chose it.

        The soft vote averages members' logits. It also breaks ties in a majority vote.
        """
        logits = np.array(self.member_logits(features), np.float64)
        probabilities = softmax(logits.sum(axis=0) * (self.calibration.sharpness / len(logits)))
        votes = np.bincount(logits.argmax(axis=1), minlength=len(probabilities))
        winner = int((probabilities + 2 * votes if majority else probabilities).argmax())
        return probabilities, winner, int(votes[winner]) / len(logits)

    def is_close_call(self, probabilities: Array, ratio: float) -> bool:
        """Whether the runner-up is within this ratio of the leading class, or the risk of its threshold."""
        second, first = np.sort(probabilities)[-2:]
        risk, threshold = probabilities @ self._risks, self.calibration.refer_from
        return bool(second > ratio * first or ratio * threshold < risk < threshold / ratio)

    def refer(self, probabilities: Array, winner: int) -> bool:
        return bool(self._referred[winner] or probabilities @ self._risks >= self.calibration.refer_from)
