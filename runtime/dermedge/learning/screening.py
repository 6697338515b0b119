"""Which images the lesion head answers for: those of an admitted modality that are not far from all it knows."""

from dataclasses import dataclass

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head, Voter

UNFAMILIAR, WRONG_MODALITY = "unfamiliar", "wrong modality"
# The head start of admitted modalities, in logits. Other dermoscopes than the training set's need it.
BENEFIT_OF_DOUBT = 0.3
# Features must also differ by this share of their length. Skin rarely does, and nothing else stays below it; without
# it, a training set with little variety would make every new clinic look far.
MIN_RELATIVE_DISTANCE = 0.25
MIN_FAR_CASES, ROOM = 3, 1.15


@dataclass(frozen=True)
class Scope:
    max_distance: float  # from the nearest class mean, in the fast member's whitened coordinates
    modality: Head | None = None
    modality_space: Space = ()  # whitened for the modalities, which scatter far more widely than lesions do
    admitted: tuple[str, ...] = ()
    reach: float = 1.0  # how much further an admitted camera's images may lie; a device's own, never in a bundle


def distance(space: Space, head: Head, features: Array) -> Array:
    """From each row to the nearest class mean."""
    width = len(space[0].centre)
    rows, means = (space[0].apply(own[:, :width]) for own in (features, head.means))
    squares = (rows**2).sum(axis=1)[:, None] - 2 * rows @ means.T + (means**2).sum(axis=1)
    return np.sqrt(squares.min(axis=1).clip(0))


class Screen:
    def __init__(self, space: Space, head: Head, scope: Scope, fast: bool = False) -> None:
        self._space, self._head, self.scope = space, head, scope
        self._means = head.means[:, : len(space[0].centre)]
        self._near = MIN_RELATIVE_DISTANCE * float(np.linalg.norm(self._means, axis=1).mean())
        self._voter = scope.modality and Voter(scope.modality_space, scope.modality, fast)
        self._admitted = (
            np.array(names.positions(scope.modality.classes if scope.modality else (), scope.admitted)) >= 0
        )

    def modality(self, features: Array) -> tuple[str | None, bool]:
        """The modality, if the bundle can tell, and whether it is admitted."""
        if not self._voter:
            return None, True
        best = (self._voter.logits(features) + BENEFIT_OF_DOUBT * self._admitted).argmax()
        return self._voter.head.classes[best], bool(self._admitted[best])

    def strangeness(self, features: Array) -> float:
        """Above 1 for an image that is far from every class."""
        offsets = self._means - features[: self._means.shape[1]]
        plain = float(np.einsum("ij,ij->i", offsets, offsets).min()) ** 0.5 / self._near
        if plain <= 1:
            return plain  # as nearly always, which spares the whitening
        return min(plain, float(distance(self._space, self._head, features[None])[0]) / self.scope.max_distance)

    def reach_for(self, features: Array) -> float:
        """How far images may lie for nearly all of these, the labelled cases of an admitted camera, to be answered."""
        far = [value for value in map(self.strangeness, features) if value > 1]
        return ROOM * float(np.quantile(far, 0.9)) if len(far) >= MIN_FAR_CASES else 1
