"""The open examination: the patient and lesion that captures belong to, from whichever button they come.

The references are kept in memory alone, and lapse with the examination.
"""

import time
from typing import NamedTuple

import msgspec

from dermedge import names
from dermedge.store.database import Database


class Who(msgspec.Struct, forbid_unknown_fields=True):
    """Whom a capture is of. None of this leaves the device."""

    patient: str | None = None
    lesion: str | None = None
    next_patient: bool = False


class Subject(NamedTuple):
    examination: int | None
    patient: str | None = None
    lesion: str | None = None


class Examination:
    """Calls belong inside a transaction."""

    def __init__(self, db: Database, gap: float) -> None:
        self._db, self._gap = db, gap
        self._named = Subject(None)

    @property
    def subject(self) -> Subject:
        number = self._open()
        return self._named if number == self._named.examination else Subject(number)

    def name(self, who: Who) -> None:
        """Say whom the next captures are of. Another patient's reference begins another examination."""
        patient, lesion = reference(who.patient), reference(who.lesion)
        fresh = who.next_patient or (self._is_other(patient) and not self._is_being_typed(patient))
        self._named = Subject(self._enter(patient, fresh), patient, lesion)

    def admit(self, who: Who) -> Subject:
        """The subject of a capture. What `who` leaves open is as it was named."""
        patient, lesion = reference(who.patient), reference(who.lesion)
        number = self._enter(patient, who.next_patient or bool(patient and self._is_other(patient)))
        named = self._named if number == self._named.examination else Subject(number)
        return Subject(number, patient or named.patient, lesion or named.lesion)

    def _open(self) -> int | None:
        pause = abs(time.time() - self._db.get("captured_at", 0))  # a clock that steps back also ends it
        return self._db.get("examination") if pause < self._gap else None

    def _enter(self, patient: str | None, fresh: bool) -> int:
        """The examination that a capture belongs to: the open one, unless something says that the patient changed."""
        db, number = self._db, self._open()
        named = self._captured(number)
        if fresh or not number or (patient and named and not names.among(patient, named)):
            number = db.increment("examination")
        db.set(captured_at=time.time())
        return number

    def _captured(self, number: int | None) -> list[str]:
        """The patient references of this examination's cases."""
        recent = "SELECT examination, patient FROM cases ORDER BY number DESC LIMIT 100"
        return [name for own, name in self._db.query(recent) if name and own == number]

    def _is_being_typed(self, patient: str | None) -> bool:
        """Whether it only lengthens or shortens a reference that no capture has taken."""
        number, named, _ = self.subject
        shorter, longer = sorted((names.identity(own or "") for own in (patient, named)), key=len)
        return longer.startswith(shorter) and not self._captured(number)

    def _is_other(self, patient: str | None) -> bool:
        named = self.subject.patient
        return named is not None and not names.among(patient or "", [named])


def reference(text: str | None, what: str = "a patient or lesion reference") -> str | None:
    return names.checked(text, what) if text and text.strip() else None
