"""What an export says about a case."""

import hmac
import json
from typing import NamedTuple

from dermedge import names
from dermedge.store.case import Case


class Record(NamedTuple):
    """The fields are the columns of the list. The three identifiers are pseudonyms that no other device gives."""

    label: str | None
    basis: str | None
    case: int
    patient_id: str | None
    lesion_id: str | None
    group: str  # the examination, which keeps an unnamed patient's images together
    patient: str | None = None  # from here on, only in an identified export
    lesion: str | None = None
    captured_at: str | None = None
    labeller: str | None = None
    note: str | None = None


def record(case: Case, secret: bytes, identified: bool) -> Record:
    patient, lesion = (name and names.identity(name) for name in (case.patient, case.lesion))
    label = None if case.provisional else case.label
    about = Record(
        label=label,
        basis=case.basis if label else None,
        case=case.number,
        patient_id=patient and pseudonym(secret, "P", patient),
        lesion_id=lesion and pseudonym(secret, "L", patient, lesion),  # many patients have a "left arm"
        group=pseudonym(secret, "X", case.examination),
    )
    if not identified:
        return about
    return about._replace(
        patient=case.patient, lesion=case.lesion, captured_at=case.captured_at, labeller=case.labeller, note=case.note
    )


def pseudonym(secret: bytes, letter: str, *of: object) -> str:
    """Keyed, since hospital numbers are few enough to try them all. The letter keeps it text in a spreadsheet."""
    return letter + hmac.digest(secret, json.dumps([letter, *of]).encode(), "sha256").hex()[:16]
