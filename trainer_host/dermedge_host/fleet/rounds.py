"""A round: aggregate the latest updates, check the result, and record a release if it differs from the last.

- A candidate must be no worse than the base, nor than the last release. If it is, new updates that do harm on
  their own are set aside. If it still is, the last release stays.
- After a withdrawal, the last release cannot stay and is no yardstick. All weights are dropped, and the base is
  the last resort.
- Devices are asked for fresh weights only when class counts have moved, so rounds stop soon after labels do.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

import msgspec

from dermedge.bundle import Bundle
from dermedge.errors import MessageError
from dermedge.fleet.messages import Release
from dermedge.learning.calibration import recalibrated
from dermedge.learning.examples import balanced_accuracy
from dermedge.learning.head import Head
from dermedge_host.fleet import gate
from dermedge_host.fleet.aggregation import Aggregator
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

RETUNE_AFTER_GROWTH = 1.2  # of any class's count


def close_round(state: HostState) -> Release | None:
    """The new release, if there is one. One transaction, so no update or withdrawal can slip in halfway."""
    with state.db.transaction():
        if not state.round_is_due:
            return None
        release = _Round(state).close()
        state.db.set(changes_settled=state.db.get("changes"), restart=False)
    if release:
        log.info("release %d", release.number)
    return release


class _Round:
    def __init__(self, state: HostState) -> None:
        self._state, self._db = state, state.db
        self._base = base = state.base()
        self._aggregator, self._validation = Aggregator(base), state.validation(base)
        self._last = state.release
        self._number = self._last.number + 1 if self._last else 1
        self._restart = bool(self._db.get("restart")) or not self._last
        self._weights_from = self._number if self._restart else self._db.get("weights_from")
        self._references = [base.head]
        if self._last and not self._restart:
            self._references.append(self._db.bundle(self._last.manifest).head)

    def close(self) -> Release | None:
        self._set_aside_misshapen()
        head, objection = self._try(devices := self._devices(), self._references)
        if objection:
            self._set_aside_harmful()
            head, objection = self._try(devices := self._devices(), self._references)
        self._db.set(objection=objection)
        if objection:
            log.warning("the round's candidate is refused: %s", objection)
            if not self._restart:
                return None
            head, devices = self._base.head, []
        return self._record(replace(self._base, head=head), devices)

    def _devices(self, condition: str = "1") -> list[str]:
        sql = f"SELECT device FROM updates WHERE set_aside IS NULL AND {condition} ORDER BY device"
        return [device for (device,) in self._db.query(sql)]

    def _try(self, devices: Sequence[str], references: Sequence[Head]) -> tuple[Head, str | None]:
        space, validation = self._base.space, self._validation
        head = self._aggregator.aggregate(self._state.updates(devices), self._state.approved, self._weights_from)
        if head is not self._base.head:
            head = recalibrated(space, head, validation)
        objections = (gate.objection(space, head, reference, validation) for reference in references)
        return head, next(filter(None, objections), None)

    def _set_aside_misshapen(self) -> None:
        """An update that came before its base could not be measured then."""
        for device, update in zip(
            devices := self._devices("NOT in_release"), self._state.updates(devices), strict=True
        ):
            try:
                self._state.check_shapes(update)
                if update.trunks != self._base.trunks:
                    raise MessageError("it is for other trunks; the device sends another once it has the release")
            except MessageError as error:
                self._set_aside(device, str(error))

    def _set_aside_harmful(self) -> None:
        for device in self._devices("1" if self._restart else "NOT in_release"):
            if objection := self._try([device], [self._base.head])[1]:
                self._set_aside(device, f"with it, {objection}")

    def _set_aside(self, device: str, reason: str) -> None:
        log.warning("the update of %s is set aside: %s", device, reason)
        self._db.query("UPDATE updates SET set_aside = ? WHERE device = ?", f"update set aside: {reason}", device)

    def _record(self, bundle: Bundle, devices: Sequence[str]) -> Release | None:
        db, head, last = self._db, bundle.head, self._last
        manifest = db.put_bundle(bundle)
        db.query("UPDATE updates SET in_release = (? AND set_aside IS NULL)", bool(devices))
        if last and last.manifest == manifest:
            return None
        counts = dict(zip(head.classes, head.counts.tolist(), strict=True))
        tuned_for = json.loads(db.get("tuned_for", "{}"))
        tune_from = last.tune_from if last else 0
        if self._restart or any(count > RETUNE_AFTER_GROWTH * tuned_for.get(name, 0) for name, count in counts.items()):
            # Weights from the previous call stay good until the next; older ones expire.
            db.set(tuned_for=json.dumps(counts), weights_from=max(self._weights_from, tune_from))
            tune_from = self._number
        release = Release(self._number, manifest, len(db.part(manifest) or b""), tune_from)
        validation = self._validation
        db.insert(
            "releases",
            number=release.number,
            made_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            manifest=manifest,
            classes=json.dumps(head.classes),
            updates=json.dumps(dict(db.query("SELECT device, sequence FROM updates WHERE in_release"))),
            balanced_accuracy=balanced_accuracy(bundle.space, head, validation) if validation.labels else None,
        )
        db.set(release=msgspec.json.encode(release))
        db.keep_bundles(db.get("base"), manifest)
        return release
