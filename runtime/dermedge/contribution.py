"""From sealed groups, or noisy sums, to the update in the outbox. No case is read here."""

from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np

from dermedge import names, private_sums
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import digest
from dermedge.device import Device
from dermedge.fleet.update import Update
from dermedge.learning.fitting import Points
from dermedge.learning.sharing import shared_weights
from dermedge.serving import Model
from dermedge.store.outbox import Outbox

MAX_TUNING_GROUPS = 100  # the newest of each class; the sums cover all


def refresh_outbox(device: Device, model: Model, outbox: Outbox | None = None) -> bool:
    """Put a new update in the outbox if the groups have changed or the host asks for fresh weights."""
    groups, outbox, bundle, fleet = device.groups, outbox or device.outbox, model.bundle, device.config.fleet
    if not fleet:
        return False
    release, revision, retractions = model.release and device.release, groups.revision, device.cases.retractions
    if draw := private_sums.current(device, model) if device.config.privacy.epsilon else None:
        content = digest(msgspec.msgpack.encode(draw.sums))
    else:
        content = f"{revision} {release.tune_from if release else 0}"
    basis = f"{fleet.host_key} {fleet.device} {bundle.trunks} {content}"
    if basis == outbox.basis or not (revision or private_sums.spent(device)):
        return False
    if draw and not draw.sums and not outbox.sequence:
        return False  # there is nothing to replace, and even an empty update would tell that a group was sealed
    sums, weights = (draw.means, {}) if draw else summarise(groups.means(bundle.trunks), bundle, release is not None)
    with device.db.transaction():
        if (device.cases.retractions != retractions) if draw else (groups.revision != revision):
            return False  # a withdrawal came meanwhile, and has asked for another pass
        sequence, started_from = outbox.sequence + 1, release.number if release else 0
        update = Update(outbox.store_id, sequence, groups.withdrawals, bundle.trunks, started_from, sums, weights)
        outbox.put(sequence, update.encode(fleet.weight_bits, fleet.weight_share), basis)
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
