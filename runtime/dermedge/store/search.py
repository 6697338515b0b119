"""Finding and counting cases, quickly however many there are. No filter tells anything of a hidden verdict."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from dermedge import names
from dermedge.store.case import Case
from dermedge.store.cases import CaseStore
from dermedge.store.database import LISTED, Database

Text = Annotated[str, Meta(max_length=200)]
Number = Annotated[int, Meta(ge=1, le=2**62)]

_ONLY = {
    "unlabelled": "label IS NULL",
    "labelled": "label IS NOT NULL AND NOT provisional",
    "referred": "json_extract(verdict, '$.refer') AND NOT hidden",
    "corrected": "corrected AND NOT provisional",
    "histopathology": "basis = 'histopathology'",
}
_SEARCHED = ("patient", "lesion", "file", "note", "labeller")


class Filter(msgspec.Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1_000_000)] = 100
    before: Number = 2**62
    only: (
        Literal["unlabelled", "labelled", "referred", "corrected", "histopathology", "worth-labelling", "suspect"]
        | None
    ) = None
    label: Text | None = None
    examination: Number | None = None
    search: Text | None = None


class Tally(NamedTuple):
    """Of cases that have both a verdict and a person's label."""

    day: str
    release: int | None
    basis: str | None
    cases: int
    agreed: int
    blind: int


class Search:
    def __init__(self, db: Database, cases: CaseStore) -> None:
        self._db, self._cases = db, cases

    def find(self, wanted: Filter, spellings: Sequence[str] = ()) -> list[Case]:
        """Newest first. `spellings` are the stored labels that count as the wanted one."""
        clauses = ["number < ?", *([_ONLY[wanted.only]] if wanted.only else [])]
        values: list[object] = [wanted.before]
        if wanted.examination:
            clauses.append("examination = ?")
            values.append(wanted.examination)
        if wanted.label:
            clauses.append(f"label IN ({', '.join('?' * len(spellings))})")
            values += spellings
        if text := names.tidy(wanted.search or ""):
            rough, exact = _patterns(text)
            either = [f"{column} LIKE ? AND {column} GLOB ?" for column in _SEARCHED]
            clauses.append(f"(number = ? OR {' OR '.join(either)})")
            values += [text, *(f"%{rough}%", f"*{exact}*") * len(_SEARCHED)]
        return self._cases.select(f"WHERE {' AND '.join(clauses)} ORDER BY number DESC LIMIT ?", *values, wanted.limit)

    def lesion(self, patient: str | None, lesion: str) -> list[Case]:
        """The cases with these two references, oldest first."""
        same = "lesion LIKE ? AND lesion GLOB ? AND ifnull(patient, '') LIKE ? AND ifnull(patient, '') GLOB ?"
        numbers = f"SELECT number FROM cases INDEXED BY cases_by_lesion WHERE {same}"
        patterns = *_patterns(lesion), *_patterns(patient or "")
        return self._cases.select(f"WHERE number IN ({numbers}) ORDER BY number", *patterns)

    def confirmed(self, label: str, trunks: str, width: int, limit: int) -> list[tuple[int, bytes]]:
        """The newest cases that a person gave this label, with their first `width` features."""
        sql = """SELECT cases.number, substr(data, 1, ?) FROM cases CROSS JOIN features USING (number)
                 WHERE label = ? AND provisional = 0 AND trunks = ? ORDER BY cases.number DESC LIMIT ?"""
        return self._db.query(sql, 2 * width, label, trunks, limit)

    def around(self, numbers: list[int]) -> list[int]:
        """These cases, and those that tie one of them directly to a patient."""
        given = f"FROM cases WHERE number IN {LISTED}"
        sql = f"""SELECT number FROM cases WHERE examination IN (SELECT examination {given})
                  UNION SELECT number FROM cases WHERE fingerprint IN (SELECT fingerprint {given})
                  UNION SELECT min(number) FROM cases
                  WHERE lesion COLLATE NOCASE IN (SELECT lesion {given} AND patient IS NULL) AND patient IS NOT NULL
                  GROUP BY lesion COLLATE NOCASE"""
        return [number for (number,) in self._db.query(sql, json.dumps(numbers))]

    def tallies(self) -> list[Tally]:
        sql = """SELECT substr(captured_at, 1, 10), release, basis, count(*), sum(NOT corrected), count(blind_label)
                 FROM cases INDEXED BY cases_judged WHERE label IS NOT NULL AND NOT provisional AND status = 'ok'
                 GROUP BY 1, 2, 3"""
        return list(map(Tally._make, self._db.query(sql)))


def _patterns(text: str) -> tuple[str, str]:
    """For LIKE, which is quick but folds only ASCII and so lets too much pass, and for GLOB, which decides."""
    rough = "".join(letter if letter.isascii() and letter != "%" else "_" for letter in text)
    forms = ({form for form in (letter, letter.lower(), letter.upper()) if len(form) == 1} for letter in text)
    return rough, "".join(f"[{''.join(own)}]" if len(own) > 1 or own & set("*?[") else min(own) for own in forms)
