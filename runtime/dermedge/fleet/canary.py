"""The cases on which a canary compares a candidate with the release that it serves.

Only counts leave the device. They cover one held-back case of each patient, in whole multiples of the group size, so
no report, and no step from one to the next as labels come in, is about fewer patients than a group holds.
"""

from dermedge import names
from dermedge.device import Device
from dermedge.fleet.comparison import Entrant, tallies
from dermedge.fleet.messages import Tally
from dermedge.learning.examples import Examples
from dermedge.learning.groups import waiting
from dermedge.serving import Model

MAX_PATIENTS = 200  # of a class, or one group if that is more


def jury(device: Device, model: Model) -> dict[int, str]:
    """Case numbers, with their class. None under differential privacy, whose budget does not cover counts."""
    head, privacy = model.bundle.head, device.config.privacy
    held_back = [case for case in device.labelled(model) if case.held_back and not case.provisional]
    positions = names.positions((head.resolve(case.label) for case in held_back), head.classes)
    labels = {case.number: head.classes[at] for case, at in zip(held_back, positions, strict=True) if at >= 0}
    if privacy.epsilon or len(labels) < privacy.group_size:
        return {}
    chosen: dict[int, str] = {}
    for label, (fresh, returning) in waiting(device.groups.kin(labels)).items():
        patients = sorted(map(min, fresh + returning))[: max(MAX_PATIENTS, privacy.group_size)]
        chosen |= dict.fromkeys(patients[: len(patients) - len(patients) % privacy.group_size], label)
    return chosen


def compare(device: Device, candidate: Model, serving: Model) -> list[Tally]:
    """The two as the host made them, without this device's own tuning."""
    with device.db.transaction():
        cases = jury(device, serving)
        embedded = {case.number for case in device.cases.labelled(candidate.bundle.trunks)}
        incomplete = {label for number, label in cases.items() if number not in embedded}
        cases = {number: label for number, label in cases.items() if label not in incomplete}
        entrants = [
            Entrant(own.space, own.head, Examples(device.cases.features([*cases], own), [*cases.values()]))
            for own in (candidate.bundle, serving.bundle)
        ]
    return tallies(*entrants)
