"""Who belongs together, who is held back, and which cases may be sealed into a group.

The privacy rule:
- A group holds at least k patients of one class who bring only images that were never sent.
- Cases that share a patient, a lesion, an examination or an image count as one patient.
- A case that was sent before returns only inside such a group, on top of those k.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from dermedge import names

HELD_BACK_PERCENT = 10


class Kin(NamedTuple):
    """What sealing needs to know of a case."""

    number: int
    patient: str | None
    lesion: str | None
    examination: int
    fingerprint: str
    waiting_as: str | None  # its label, if it is labelled, not held back and in no group
    sent: bool


class Group(NamedTuple):
    label: str
    patients: list[list[int]]  # case numbers


def is_held_back(key: str) -> bool:
    digest = hashlib.sha256(names.identity(key).encode()).digest()
    return int.from_bytes(digest[:8], "big") % 100 < HELD_BACK_PERCENT


def link(keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """For each item, the position of the first item that a chain of shared keys ties it to."""
    parents = list(range(len(keys)))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    holders: dict[Hashable, int] = {}
    for item, own in enumerate(keys):
        for key in own:
            first, second = sorted((root(item), root(holders.setdefault(key, item))))
            parents[second] = first
    return [root(item) for item in range(len(keys))]


def _patients(cases: Sequence[Kin]) -> list[int]:
    # Two named patients stay two, even if both have a lesion "left arm" or were seen minutes apart. A case with no
    # name goes with the first named patient of its lesion and of its examination.
    owners: dict[Hashable, str] = {}
    keys = []
    for case in cases:
        loose: list[Hashable] = [("examination", case.examination)]
        if case.lesion:
            loose.append(("lesion", names.identity(case.lesion)))
        if case.patient:
            patient = names.identity(case.patient)
            loose = [("patient", patient), *(key for key in loose if owners.setdefault(key, patient) == patient)]
        keys.append([("image", case.fingerprint), *loose])
    return link(keys)


def waiting(cases: Sequence[Kin]) -> dict[str, tuple[list[list[int]], list[list[int]]]]:
    """For each class, the waiting cases by patient: those with only unsent images, and those who return."""
    by_class: dict[str, dict[int, list[Kin]]] = defaultdict(lambda: defaultdict(list))
    for case, patient in zip(cases, _patients(cases), strict=True):
        if case.waiting_as:
            by_class[case.waiting_as][patient].append(case)
    result: dict[str, tuple[list[list[int]], list[list[int]]]] = {label: ([], []) for label in by_class}
    for label, patients in by_class.items():
        for own in patients.values():
            result[label][any(case.sent for case in own)].append([case.number for case in own])
    return result


def seal(cases: Sequence[Kin], size: int) -> list[Group]:
    """As many groups of at least `size` fresh patients as the waiting cases allow; none is left over beside them."""
    groups = []
    taken: set[str] = set()
    fingerprints = {case.number: case.fingerprint for case in cases}
    for label, (fresh, returning) in waiting(cases).items():
        # One image under two labels is fresh only for the first.
        for patient in [own for own in fresh if any(fingerprints[number] in taken for number in own)]:
            fresh.remove(patient)
            returning.append(patient)
        if count := len(fresh) // size:
            groups += [Group(label, fresh[start::count] + returning[start::count]) for start in range(count)]
            taken.update(fingerprints[number] for own in fresh + returning for number in own)
    return groups
