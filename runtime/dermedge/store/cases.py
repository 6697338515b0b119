"""Cases with their images and labels.

Taking back a label, by correcting or erasing it, dissolves the case's sealed group and empties the outbox in the
same transaction. The verdict of a hidden case is masked here, so that nothing that shows a case can give it away.
"""

import json
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from dermedge import names
from dermedge.bundle.manifest import digest
from dermedge.errors import LabelError, UnknownCaseError
from dermedge.inference.classifier import Verdict
from dermedge.learning.groups import is_held_back
from dermedge.learning.screening import UNFAMILIAR
from dermedge.store.case import HIDDEN, Basis, Case, FormerLabel
from dermedge.store.database import Database
from dermedge.store.features import PAGE, FeatureStore
from dermedge.store.groups import GroupStore
from dermedge.store.outbox import Outbox

SURE_FROM = 0.6  # a verdict with a lower probability is doubtful

_SELECT = f"SELECT {', '.join(Case.__struct_fields__)} FROM cases"


def open_database(state: Path) -> Database:
    return Database(state / "device.sqlite", Path(__file__).with_name("schemas"))


def fingerprint(image: bytes) -> str:
    return digest(image)[:16]


class CaseStore(FeatureStore):
    def set_blind(self, blind: bool) -> None:
        """Turning it on hides the verdict of every case that has no label; turning it off shows them all."""
        with self._db.transaction():
            if blind != self._db.get("blind", 0):
                self._db.set(blind=blind)
                self._db.query("UPDATE cases SET hidden = ?, unseen = 0 WHERE label IS NULL", blind)

    def is_of_this_patient(self, number: int) -> bool:
        return self.get(number).examination == self._db.get("examination")

    def add(
        self,
        image: bytes,
        *,
        verdict: Verdict,
        release: int | None,
        examination: int,
        file: str | None = None,
        patient: str | None = None,
        lesion: str | None = None,
        head: str | None = None,
    ) -> Case:
        mark = fingerprint(image)
        with self._db.transaction():
            self._db.require_room(len(image))
            blind = self._db.get("blind", 0)
            number = self._db.insert(
                "cases",
                captured_at=_now(),
                file=file,
                examination=examination,
                patient=patient,
                lesion=lesion,
                verdict=msgspec.json.encode(verdict).decode(),
                release=release,
                status=verdict.status,
                modality=verdict.modality,
                doubtful=_is_doubtful(verdict),
                held_back=_held_back(patient, lesion, mark),
                fingerprint=mark,
                head=head,
                hidden=blind,
                unseen=blind,
            )
            self._db.insert("images", number=number, data=image)
            return self.get(number)

    def get(self, number: int) -> Case:
        for case in self.select("WHERE number = ?", number if abs(number) < 2**63 else 0):
            return case
        raise UnknownCaseError(f"there is no case {number}")

    def newest(self, limit: int, before: int = 2**62, unlabelled: bool = False) -> list[Case]:
        only = "AND label IS NULL" if unlabelled else ""
        return self.select(f"WHERE number < ? {only} ORDER BY number DESC LIMIT ?", before, limit)

    def every(self) -> Iterator[Case]:
        """Oldest first."""
        after = 0
        while page := self.select(f"WHERE number > ? ORDER BY number LIMIT {PAGE}", after):
            yield from page
            after = page[-1].number

    def has_image(self, image: bytes) -> bool:
        return self._db.one("SELECT 1 FROM cases WHERE fingerprint = ?", fingerprint(image)) is not None

    def image(self, number: int) -> bytes:
        with self._db.transaction():
            return self._db.one("SELECT data FROM images WHERE number = ?", self.get(number).number)

    def thumbnail(self, number: int) -> bytes | None:
        return self._db.one("SELECT data FROM thumbnails WHERE number = ?", self.get(number).number)

    def put_thumbnail(self, number: int, data: bytes) -> None:
        """Does nothing if the case has been erased meanwhile."""
        self._db.query("INSERT OR REPLACE INTO thumbnails SELECT number, ? FROM cases WHERE number = ?", data, number)

    def amend(
        self,
        number: int,
        label: str | None,
        patient: str | None,
        lesion: str | None,
        provisional: bool = False,
        basis: Basis | None = None,
        labeller: str | None = None,
    ) -> Case:
        with self._db.transaction():
            case = self.get(number)
            self._set_label(case, label, patient, lesion, provisional)
            if (label, provisional, basis) != (case.label, case.provisional, case.basis):
                self._set(number, basis=basis, labeller=labeller, labelled_at=label and _now())
                if not provisional:
                    self._remember(case)
            if case.hidden and label:
                sql = "UPDATE cases SET blind_label = CASE WHEN unseen THEN ? ELSE blind_label END, unseen = 0"
                self._db.query(f"{sql} WHERE number = ?", label if basis == "opinion" else None, number)
            return self.get(number)

    def history(self, number: int) -> list[FormerLabel]:
        """What each label replaced, oldest first."""
        sql = f"SELECT {', '.join(FormerLabel.__struct_fields__)} FROM former_labels WHERE number = ? ORDER BY step"
        return [FormerLabel(*row) for row in self._db.query(sql, self.get(number).number)]

    def undo(self, number: int) -> Case:
        """Put back what the last label replaced."""
        with self._db.transaction():
            case, history = self.get(number), self.history(number)
            if not history:
                raise LabelError(f"case {number} has no change of label to undo")
            self._set_label(case, history[-1].label, case.patient, case.lesion, provisional=False)
            self._set(number, **msgspec.structs.asdict(history[-1]))
            last = "SELECT max(step) FROM former_labels WHERE number = ?"
            self._db.query(f"DELETE FROM former_labels WHERE step = ({last})", number)
            return self.get(number)

    def annotate(self, number: int, note: str | None) -> None:
        self._set(self.get(number).number, note=note)

    def erase(self, number: int) -> Case:
        with self._db.transaction():
            self._retract(case := self.get(number))
            self._db.query("DELETE FROM cases WHERE number = ?", number)
            return case

    @property
    def retractions(self) -> int:
        """Rises whenever a label is taken back: what was learned under a lower number may rest on that label."""
        return self._db.get("retractions", 0)

    def label_counts(self) -> dict[str | None, int]:
        return dict(self._db.query("SELECT label, count(*) FROM cases GROUP BY label"))

    def labels_in_use(self) -> list[str]:
        """Provisional ones are left out: such a name has had nobody's confirmation."""
        sql = "SELECT DISTINCT label FROM cases WHERE label IS NOT NULL AND NOT provisional"
        return [label for (label,) in self._db.query(sql)]

    def corrections(self, limit: int) -> list[bool]:
        """For the newest cases with a verdict and a person's label, whether the two differ."""
        sql = "SELECT corrected FROM cases WHERE label IS NOT NULL AND NOT provisional AND status = 'ok'"
        return [bool(flag) for (flag,) in self._db.query(f"{sql} ORDER BY number DESC LIMIT ?", limit)]

    def _set_label(
        self, case: Case, label: str | None, patient: str | None, lesion: str | None, provisional: bool
    ) -> None:
        """The part of a change that bears on learning."""
        if (label, patient, lesion, provisional) != (case.label, case.patient, case.lesion, case.provisional):
            self._retract(case)
            sql = "SELECT fingerprint, json_extract(verdict, '$.label') FROM cases WHERE number = ?"
            ((mark, guess),) = self._db.query(sql, case.number)
            self._set(
                case.number,
                label=label,
                hidden=not label and self._db.get("blind", 0),
                label_order=self._db.increment("labels"),
                provisional=provisional,
                corrected=bool(label and guess and names.identity(label) != names.identity(guess)),
                patient=patient,
                lesion=lesion,
                held_back=_held_back(patient, lesion, mark),
            )

    def _remember(self, case: Case) -> None:
        # The device's own guess is never brought back as a label.
        former = {} if case.provisional else {name: getattr(case, name) for name in FormerLabel.__struct_fields__}
        self._db.insert("former_labels", number=case.number, **former)

    def _set(self, number: int, **columns: object) -> None:
        settings = ", ".join(f"{name} = ?" for name in columns)
        self._db.query(f"UPDATE cases SET {settings} WHERE number = ?", *columns.values(), number)

    def _retract(self, case: Case) -> None:
        if case.label:
            self._db.increment("retractions")
        if case.sealed_group:
            GroupStore(self._db).dissolve(case.sealed_group)
            Outbox(self._db).clear()

    def select(self, clause: str, *values: object) -> list[Case]:
        cases = [Case(*row) for row in self._db.query(f"{_SELECT} {clause}", *values)]
        for case in cases:
            case.verdict = json.loads(str(case.verdict))
            case.provisional, case.held_back, case.hidden = map(bool, (case.provisional, case.held_back, case.hidden))
            # That a frame must be taken again says nothing about the lesion.
            if case.hidden and case.verdict["status"] in ("ok", UNFAMILIAR):
                case.verdict = msgspec.structs.asdict(Verdict(HIDDEN))
        return cases


def _is_doubtful(verdict: Verdict) -> bool:
    if not verdict.probabilities:
        return verdict.status == UNFAMILIAR
    return verdict.agreement != 1 or max(verdict.probabilities.values()) < SURE_FROM


def _held_back(patient: str | None, lesion: str | None, mark: str) -> bool:
    return is_held_back(f"patient_id={patient}" if patient else f"lesion_id={lesion}" if lesion else mark)


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
