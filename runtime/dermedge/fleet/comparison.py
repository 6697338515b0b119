"""Two heads on the same cases, as the host's gate and the canaries both compare them. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.fleet.messages import Tally
from dermedge.learning.examples import Examples
from dermedge.learning.fitting import Space
from dermedge.learning.head import Head, Voter


@dataclass(frozen=True)
class Entrant:
    """A head, with the cases in its own feature space."""

    space: Space
    head: Head
    cases: Examples

    @cached_property
    def voter(self) -> Voter:
        return Voter(self.space, self.head)

    def shared_with(self, other: "Entrant") -> list[str]:
        return [name for name in self.head.classes if names.among(name, other.head.classes)]

    def outcomes(self, label: str, among: Sequence[str]) -> tuple[Array, Array]:
        """For each case of a class, whether that is the likeliest of `among`, and whether the case is referred.

        Other classes do not compete, since a new one always takes some cases from the old.
        """
        rows = self.voter.probabilities(self.cases.of([label])[0])
        right = rows[:, names.positions(among, self.head.classes)].argmax(axis=1) == among.index(label)
        return right, np.array([*map(self.voter.refer, rows, rows.argmax(axis=1))], bool)


def tallies(candidate: Entrant, reference: Entrant) -> list[Tally]:
    """One for each class that both have, and that there are cases of."""
    found, shared = [], reference.shared_with(candidate)
    for label in shared:
        if names.among(label, reference.cases.labels):
            (right, referred), (was_right, was_referred) = (
                own.outcomes(label, shared) for own in (candidate, reference)
            )
            benign = names.among(label, [*candidate.head.benign, *reference.head.benign])
            referrals = (0, 0) if benign else _differences(referred, was_referred)
            found.append(Tally(label, len(right), *_differences(right, was_right), *referrals))
    return found


def _differences(now: Array, before: Array) -> tuple[int, int]:
    return int((before & ~now).sum()), int((now & ~before).sum())
