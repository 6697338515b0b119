"""What a device with `[privacy] epsilon` shares, and when.

- The budget is the device's, so it holds for every lesion, however often that is captured, relabelled or erased.
- Noise is drawn once, and is on disk with its cost before anything is sent. Updates repeat it for free.
- When to draw depends on how many cases have labels, not on what the labels or the images are.
- If a case in the sums is erased or relabelled, all of them are withdrawn: to take out one would reveal it.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.device import Device
from dermedge.fleet.config import PrivacyConfig
from dermedge.learning import groups, noise
from dermedge.serving import Model
from dermedge.store.database import Database
from dermedge.store.features import Labelled


class Draw(msgspec.Struct):
    """The latest noisy sums in one feature space."""

    next_from: int = 0  # labelled cases
    labels: dict[int, str] = {}  # by case, as they were then
    sums: dict[str, tuple[int, bytes]] = {}

    @property
    def means(self) -> dict[str, tuple[int, Array]]:
        return {label: (count, np.frombuffer(mean, "<f4")) for label, (count, mean) in self.sums.items()}


def updates_left(device: Device) -> int | None:
    settings = device.config.privacy
    return max(0, settings.private_updates - len(spent(device))) if settings.epsilon else None


def current(device: Device, model: Model) -> Draw:
    """What may be sent now. Withdraws the stored sums, or draws new ones, if that is due."""
    db, settings, bundle, key = device.db, device.config.privacy, model.bundle, f"private_sums {model.bundle.trunks}"
    draw = msgspec.msgpack.decode(stored, type=Draw) if (stored := db.get(key)) else Draw()
    with db.transaction():
        cases = [case for case in device.cases.labelled(bundle.trunks) if not case.provisional]
        if not draw.labels.items() <= {(case.number, case.label) for case in cases}:
            draw = Draw(min(draw.next_from, len(cases) + settings.private_cases))
            db.set(**{key: msgspec.msgpack.encode(draw)})
            device.groups.note_withdrawal()
    if not (left := updates_left(device)) or len(cases) < max(draw.next_from, settings.private_cases):
        return draw
    assert settings.epsilon
    if not (scale := noise.next_scale(spent(device), left, settings.epsilon, settings.delta)):
        return draw
    exact = noise.table(bundle.space, bundle.head, _patients(device, model, cases))
    sums = noise.noisy_sums(bundle.space, bundle.head, exact, scale)
    packed = {label: (count, mean.astype("<f4").tobytes()) for label, (count, mean) in sums.items()}
    draw = Draw(2 * len(cases), {case.number: case.label for case in cases if not case.held_back}, packed)
    db.set(privacy_spent=msgspec.json.encode([*spent(device), scale]), **{key: msgspec.msgpack.encode(draw)})
    return draw


def forfeit(db: Database, settings: PrivacyConfig) -> None:
    """For a restored store, which cannot know what was spent after its backup. Its stored sums stay good."""
    if settings.epsilon:
        db.set(privacy_spent=msgspec.json.encode([noise.SCALES[0]] * settings.private_updates))


def spent(device: Device) -> list[float]:
    """The scale of the noise in each draw so far."""
    return msgspec.json.decode(device.db.get("privacy_spent", "[]"), type=list[float])


def _patients(device: Device, model: Model, cases: Sequence[Labelled]) -> Iterator[noise.Patient]:
    shareable, numbers = device.shareable(model), {case.number for case in cases}
    positions = dict(zip(shareable, names.positions(shareable.values(), model.bundle.head.classes), strict=True))
    kin = [case._replace(waiting_as="any" if case.number in numbers else None) for case in device.groups.kin({})]
    for side in groups.waiting(kin).get("any", ()):
        for own in side:
            with device.db.transaction():
                present = [number for number in own if device.cases.has_features(number, model.bundle.trunks)]
                shared = [number for number in present if positions.get(number, -1) >= 0]
                features = device.cases.features(shared, model.bundle)
            yield noise.Patient(features, np.array([positions[number] for number in shared], int), len(own))
