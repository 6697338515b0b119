"""Sealed groups. Once sealed, a group never changes: it stands whole, or is dissolved."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from dermedge.arrays import Array
from dermedge.learning import groups
from dermedge.store.database import LISTED, Database

PAGE = 500  # cases read at once, so that a capture never waits long for the store


class GroupStore:
    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def revision(self) -> int:
        """Rises with every group that is sealed or dissolved."""
        return self._db.get("group_revision", 0)

    @property
    def withdrawals(self) -> int:
        return self._db.get("withdrawals", 0)

    def __len__(self) -> int:
        return self._db.one("SELECT count(*) FROM sealed_groups")

    def kin(self, shareable: Mapping[int, str], among: Sequence[int] | None = None) -> list[groups.Kin]:
        """Every case, since any can tie two others to one patient; only `shareable` ones wait for a group."""
        only = "" if among is None else f"AND number IN {LISTED}"
        sql = f"""SELECT number, patient, lesion, examination, fingerprint,
                         CASE WHEN sealed_group IS NULL THEN label END,
                         fingerprint IN sent_images
                  FROM cases WHERE number > ?2 {only} ORDER BY number LIMIT {PAGE}"""
        cases: list[groups.Kin] = []
        while rows := self._db.query(sql, json.dumps(among), cases[-1].number if cases else 0):
            page = map(groups.Kin._make, rows)
            cases += [
                case._replace(waiting_as=shareable.get(case.number) if case.waiting_as else None) for case in page
            ]
        return cases

    def seal(self, shareable: Mapping[int, str], size: int, valid: Callable[[], bool] = lambda: True) -> None:
        """Groups are chosen without holding the store, and sealed only if `valid` finds that no case has changed."""
        if max(Counter(shareable.values()).values(), default=0) < size:
            return
        db, chosen = self._db, groups.seal(self.kin(shareable), size)
        with db.transaction():
            for group in chosen if valid() else ():
                number = db.insert("sealed_groups", label=group.label, patients=len(group.patients))
                for cases in group.patients:
                    share = 1 / (len(group.patients) * len(cases))
                    for case in cases:
                        db.query("UPDATE cases SET sealed_group = ?, share = ? WHERE number = ?", number, share, case)
                db.query(
                    "INSERT OR IGNORE INTO sent_images SELECT fingerprint FROM cases WHERE sealed_group = ?", number
                )
                db.increment("group_revision")

    def dissolve(self, number: int) -> None:
        with self._db.transaction():
            self._db.query("DELETE FROM sealed_groups WHERE number = ?", number)
            self._db.increment("group_revision")
            self.note_withdrawal()

    def note_withdrawal(self) -> None:
        self._db.increment("withdrawals")

    def means(self, trunks: str) -> Iterator[tuple[str, int, Array]]:
        """Label, patients and mean of each group, newest first.

        A group is passed over if any of its cases lacks features: the mean of the rest would reveal that case.
        """
        for number, label, patients in self._db.query("SELECT * FROM sealed_groups ORDER BY number DESC"):
            data = self._db.one("SELECT data FROM group_means WHERE number = ? AND trunks = ?", number, trunks)
            if data := data or self._compute_mean(number, trunks):
                yield label, patients, np.frombuffer(data, "<f4")

    def _compute_mean(self, number: int, trunks: str) -> bytes | None:
        sql = """SELECT share, data FROM cases LEFT JOIN features ON features.number = cases.number AND trunks = ?
                 WHERE sealed_group = ?"""
        with self._db.transaction():
            rows = self._db.query(sql, trunks, number)
            if not rows or any(data is None for _, data in rows):
                return None
            terms = [share * np.frombuffer(data, "<f2").astype(np.float64) for share, data in rows]
            mean = np.add.reduce(terms).astype("<f4").tobytes()
            self._db.insert("group_means", number=number, trunks=trunks, data=mean)
            return mean
