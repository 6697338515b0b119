"""From sealed groups to the update in the outbox. Only groups' means are read here, never a case."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.device import Device
from dermedge.fleet.update import Update
from dermedge.learning.fitting import Points
from dermedge.learning.sharing import shared_weights
from dermedge.serving import Model

MAX_TUNING_GROUPS = 100  # the newest of each class; the sums cover all


def refresh_outbox(device: Device, model: Model) -> bool:
    """Put a new update in the outbox if the groups have changed or the host asks for fresh weights."""
    groups, outbox, bundle, release, fleet = (
        device.groups,
        device.outbox,
        model.bundle,
        device.release,
        device.config.fleet,
    )
    revision = groups.revision
    if not fleet or not revision:
        return False
    basis = f"{fleet.host_key} {fleet.device} {bundle.trunks} {revision} {release.tune_from if release else 0}"
    if basis == outbox.basis:
        return False
    sums, weights = summarise(groups.means(bundle.trunks), bundle, tune=release is not None)
    with device.db.transaction():
        if groups.revision != revision:
            return False  # a withdrawal came meanwhile, and has asked for another pass
        sequence, started_from = outbox.sequence + 1, release.number if release else 0
        update = Update(outbox.store_id, sequence, groups.withdrawals, bundle.trunks, started_from, sums, weights)
        outbox.put(sequence, update.encode(), basis)
    return True


def summarise(
    groups: Iterable[tuple[str, int, Array]], bundle: Bundle, tune: bool
) -> tuple[dict[str, tuple[int, Array]], dict[str, Array]]:
    """Class sums and shared weights from (label, patients, mean) of each group, newest first."""
    classes = bundle.head.classes
    counts: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    totals: dict[str, Array] = {}
    recent = []
    spellings: dict[str, str] = {}
    for stored, patients, mean in groups:
        label = spellings.setdefault(names.identity(name := bundle.head.resolve(stored)), name)
        counts[label] += patients
        totals[label] = totals.get(label, 0) + patients * mean.astype(np.float64)
        seen[label] += 1
        if seen[label] <= MAX_TUNING_GROUPS and (position := names.positions([label], classes)[0]) >= 0:
            recent.append((mean, position, patients))
    sums = {label: (counts[label], totals[label] / counts[label]) for label in sorted(counts)}
    if not tune or not recent:
        return sums, {}
    points = Points.clouds(*map(np.array, zip(*recent, strict=True)))
    return sums, dict(zip(classes, shared_weights(bundle.space, bundle.head, points), strict=True))
