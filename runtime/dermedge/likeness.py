"""The confirmed cases on this device that look most like another."""

import numpy as np

from dermedge import names
from dermedge.device import Device
from dermedge.store.case import Case

COMPARED = 1200  # the newest confirmed cases, shared evenly among the classes


def most_similar(device: Device, number: int, count: int) -> list[Case]:
    """One case a lesion, and none of the case's own lesion. A case without features is like no other."""
    bundle, cases = device.require_model().bundle, device.cases
    first = bundle.space[0]
    with device.db.transaction():
        chosen = [cases.get(number)]
        labels = cases.labels_in_use()
        if not labels or not cases.has_features(number, bundle.trunks):
            return []
        own, width = cases.features([number], bundle), len(first.centre)
        each = COMPARED // len(labels)
        found = [row for label in labels for row in device.search.confirmed(label, bundle.trunks, width, each)]
        stored = np.frombuffer(b"".join(data for _, data in found), "<f2").reshape(-1, width)
        rows, target = stored - first.centre, (own[0, :width] - first.centre) / first.scale
        rows /= first.scale
        for row in np.argsort(-(rows @ target) / (np.sqrt(np.einsum("ij,ij->i", rows, rows)) + 1e-9)):
            case = cases.get(found[row][0])
            if not any(_same_lesion(case, other) for other in chosen):
                chosen.append(case)
            if len(chosen) > count:
                break
    return chosen[1:]


def _same_lesion(one: Case, other: Case) -> bool:
    first, second = ([names.identity(text or "") for text in (own.patient, own.lesion)] for own in (one, other))
    return one.number == other.number or (bool(one.lesion) and first == second)
