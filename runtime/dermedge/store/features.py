"""Cases as learning sees them: their features under each set of trunks, and their labels."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.errors import UnknownCaseError
from dermedge.inference.quality import FLAWS
from dermedge.learning.screening import WRONG_MODALITY
from dermedge.store.database import LISTED, Database

PAGE = 500  # rows of a long list that are read at a time, so that a capture gets its turn at the store

_EXACT = (
    "NOT EXISTS (SELECT 1 FROM rough_features AS r WHERE r.number = features.number AND r.trunks = features.trunks)"
)
_WAITING = "AND sealed_group IS NULL AND NOT held_back"


class Labelled(NamedTuple):
    number: int
    label: str
    label_order: int
    provisional: bool
    held_back: bool
    status: str
    modality: str | None


class FeatureStore:
    def __init__(self, db: Database) -> None:
        self._db = db

    def labelled(self, trunks: str, waiting: bool = False) -> list[Labelled]:
        """The cases with a label and exact features, in the order of labelling; or those that wait for a group."""
        index, only = ("cases_waiting", _WAITING) if waiting else ("cases_in_label_order", "")
        clause, found = f"{only} AND label_order > ? ORDER BY label_order LIMIT {PAGE}", list[Labelled]()
        while page := self._labelled(index, trunks, clause, found[-1].label_order if found else 0):
            found += page
        return found

    def last_labelled(self, trunks: str, limit: int) -> list[Labelled]:
        clause = "AND NOT provisional ORDER BY label_order DESC LIMIT ?"
        return self._labelled("cases_in_label_order", trunks, clause, limit)

    def _labelled(self, index: str, trunks: str, clause: str, value: int) -> list[Labelled]:
        sql = f"""SELECT {", ".join(Labelled._fields)} FROM cases INDEXED BY {index} CROSS JOIN features USING (number)
                  WHERE label IS NOT NULL AND trunks = ? AND {_EXACT} {clause}"""
        return list(map(Labelled._make, self._db.query(sql, trunks, value)))

    def embedded(self, trunks: str, limit: int, askable: bool = False) -> list[int]:
        """The newest cases that have features; if `askable`, only lesion images that no person has labelled."""
        only = f"AND (label IS NULL OR provisional) AND status != '{WRONG_MODALITY}'" if askable else ""
        sql = f"SELECT number FROM cases CROSS JOIN features USING (number) WHERE trunks = ? {only}"
        return [number for (number,) in self._db.query(f"{sql} ORDER BY number DESC LIMIT ?", trunks, limit)]

    def lacking_features(self, trunks: str) -> list[int]:
        known = f"SELECT number FROM features WHERE trunks = ? AND {_EXACT}"
        sql = f"SELECT number FROM cases WHERE label IS NOT NULL AND status NOT IN {FLAWS} AND number NOT IN ({known})"
        return [number for (number,) in self._db.query(sql, trunks)]

    def subjects(self, numbers: Sequence[int]) -> list[str]:
        """For each case, a key that those of one patient share; else of one lesion; else of one examination."""
        key = "coalesce('patient ' || patient, 'lesion ' || lesion, 'examination ' || examination)"
        sql = f"SELECT number, {key} FROM cases WHERE number IN {LISTED}"
        keys = dict(self._db.query(sql, json.dumps(numbers)))
        return [names.identity(keys.get(number, "")) for number in numbers]

    def has_features(self, number: int, trunks: str) -> bool:
        return bool(self._db.one("SELECT 1 FROM features WHERE number = ? AND trunks = ?", number, trunks))

    def put_features(self, number: int, trunks: str, features: Array, rough: bool = False) -> None:
        """Does nothing if the case has been erased meanwhile."""
        sql = "INSERT OR REPLACE INTO features SELECT number, ?, ? FROM cases WHERE number = ?"
        with self._db.transaction():
            self._db.query(sql, trunks, features.astype("<f2").tobytes(), number)  # the old row takes its mark along
            if rough:
                self._db.query(
                    "INSERT INTO rough_features SELECT number, ? FROM cases WHERE number = ?", trunks, number
                )

    def features(self, numbers: Sequence[int], bundle: Bundle, dtype: type = np.float32) -> Array:
        rows: Array = np.empty((len(numbers), bundle.width), dtype)
        trunks = bundle.trunks
        for row, number in zip(rows, numbers, strict=True):
            data = self._db.one("SELECT data FROM features WHERE number = ? AND trunks = ?", number, trunks)
            if data is None:
                raise UnknownCaseError(f"case {number} has been erased")
            row[:] = np.frombuffer(data, "<f2")
        return rows

    def keep_features(self, trunks: str) -> None:
        with self._db.transaction():
            for table in ("features", "group_means"):
                self._db.query(f"DELETE FROM {table} WHERE trunks != ?", trunks)
