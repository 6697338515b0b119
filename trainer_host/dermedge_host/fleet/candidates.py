"""Making a candidate on one base, from the updates in its feature space and no others."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dermedge.errors import MessageError
from dermedge.fleet.comparison import Entrant
from dermedge.fleet.update import Update
from dermedge.learning.calibration import recalibrated
from dermedge.learning.examples import balanced_accuracy
from dermedge.store.database import Database
from dermedge_host.fleet import audit, gate
from dermedge_host.fleet.aggregation import AggregationConfig, Aggregator
from dermedge_host.fleet.history import Draft, Source, inherited_benign
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

MAX_SUSPECTS = 16  # trying an update on its own takes a whole fit


class Updates(Mapping[str, Update]):
    """By device. Each is read when it is asked for, so that memory does not grow with the fleet."""

    def __init__(self, db: Database, ids: Mapping[str, int]) -> None:
        self._db, self._ids = db, ids

    def __getitem__(self, device: str) -> Update:
        return Update.decode(self._db.one("SELECT data FROM payloads WHERE id = ?", self._ids[device]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)


class Maker:
    def __init__(self, state: HostState, config: AggregationConfig, base: str, weights_from: int) -> None:
        self._db, self._manifest, self._weights_from = state.db, base, weights_from
        self.base = bundle = state.bases.bundle(base)
        self._approved: Sequence[str] = state.approved
        if base == state.db.get("upcoming"):
            self._approved = classes = state.classes()
            benign = inherited_benign(state.base().head.benign, classes, bundle.head.classes)
            self.base = bundle = replace(
                bundle, head=replace(bundle.head, benign=(*dict.fromkeys([*bundle.head.benign, *benign]),))
            )
        self._aggregator = Aggregator(bundle, config)
        self.plain = Entrant(bundle.space, bundle.head, state.bases.validation(base, bundle.width))
        sql = """SELECT device, id, updates.sequence, sha256, patients FROM updates JOIN devices USING (device)
                 WHERE trunks = ? AND set_aside IS NULL AND confirmed ORDER BY device"""
        rows = self._db.query(sql, bundle.trunks)
        self._ids = {device: number for device, number, *_ in rows}
        self.sources = {
            device: Source(sequence, sha256, sum(json.loads(patients).values()))
            for device, _, sequence, sha256, patients in rows
        }

    def screen(self, released: Mapping[str, Source]) -> list[str]:
        """Leave out misshapen updates and outliers, and name the outliers."""
        for device, update in self._updates(self._new(released)).items():
            try:  # one that came before its base could not be measured then
                update.check_shapes(self.base.width, len(self.base.members))
            except MessageError as error:
                self._set_aside(device, str(error))
        outliers = self._aggregator.outliers(self._updates(self.sources), self._approved)
        known = dict(
            self._db.query("SELECT device, outlier FROM updates WHERE trunks = ? AND outlier NOTNULL", self.base.trunks)
        )
        self._db.query("UPDATE updates SET outlier = NULL WHERE trunks = ? AND outlier NOTNULL", self.base.trunks)
        for device, reason in outliers.items():
            self._db.query("UPDATE updates SET outlier = ? WHERE id = ?", reason, self._ids[device])
            self._leave_out(device, reason, quietly=device in known)
        return list(outliers)

    def make(self, released: Mapping[str, Source]) -> tuple[Entrant, str | None]:
        """The candidate, and how it is worse than the base even without new updates that do harm on their own."""
        candidate, harm = self._try(self.sources)
        if harm and len(suspects := self._new(released)) <= MAX_SUSPECTS:
            for device in suspects:
                if own := self._try([device])[1]:
                    self._set_aside(device, f"with it, {own}")
            candidate, harm = self._try(self.sources)
        return candidate, harm

    def store(self, candidate: Entrant) -> Draft:
        manifest = self._db.put_bundle(replace(self.base, head=candidate.head))
        accuracy = (
            balanced_accuracy(candidate.space, candidate.head, candidate.cases) if candidate.cases.labels else None
        )
        return Draft(manifest, self._manifest, dict(self.sources), accuracy)

    def _new(self, released: Mapping[str, Source]) -> list[str]:
        return [device for device, own in self.sources.items() if released.get(device) != own]

    def _updates(self, devices: Iterable[str]) -> Updates:
        return Updates(self._db, {device: self._ids[device] for device in devices})

    def _try(self, devices: Iterable[str]) -> tuple[Entrant, str | None]:
        head = self._aggregator.aggregate(self._updates(devices), self._approved, self._weights_from)
        if head is self.base.head:
            return self.plain, None
        candidate = replace(self.plain, head=recalibrated(self.base.space, head, self.plain.cases))
        return candidate, gate.harm(candidate, self.plain)

    def _set_aside(self, device: str, reason: str) -> None:
        sql = "UPDATE updates SET set_aside = ?, outlier = NULL WHERE id = ?"
        self._db.query(sql, f"update set aside: {reason}", self._ids[device])
        self._leave_out(device, reason)

    def _leave_out(self, device: str, reason: str, quietly: bool = False) -> None:
        source = self.sources.pop(device)
        if not quietly:
            log.warning("the update of %s is set aside: %s", device, reason)
            audit.note(self._db, "set aside", device=device, update=source.sequence, reason=reason)
