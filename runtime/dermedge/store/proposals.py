"""The pool of doubtful and corrected cases, and the proposals that are made from it."""

from collections.abc import Sequence

import msgspec

from dermedge.errors import LabelError
from dermedge.store.database import Database

MAX_POOL = 1000  # the newest are clustered

_POOL = "NOT reviewed AND CASE WHEN label IS NULL THEN doubtful AND NOT hidden ELSE corrected AND NOT provisional END"


class Proposal(msgspec.Struct):
    number: int
    kind: str
    known_as: str | None
    provisional_label: str | None
    cases: list[int]  # the most typical first
    labelled: list[int]  # those of them that have a person's label, which stands


class ProposalStore:
    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def fresh(self) -> int:
        """How many cases have come into the pool since it was last clustered."""
        return self._db.one(f"SELECT count(*) FROM cases WHERE typicality IS NULL AND {_POOL}")

    def pool(self, trunks: str) -> list[tuple[int, str | None]]:
        sql = f"SELECT number, label FROM cases JOIN features USING (number) WHERE trunks = ? AND {_POOL}"
        return self._db.query(f"{sql} ORDER BY number DESC LIMIT ?", trunks, MAX_POOL)

    def replace(self, clusters: Sequence[tuple[Sequence[int], str | None]]) -> list[int]:
        """New proposals take the place of the open ones. No number is reused, so a late answer cannot go astray."""
        db, numbers = self._db, []
        with db.transaction():
            db.query("DELETE FROM proposals WHERE provisional_label IS NULL")
            db.query(f"UPDATE cases SET typicality = 0 WHERE typicality IS NULL AND {_POOL}")
            for cases, known_as in clusters:
                numbers.append(db.insert("proposals", known_as=known_as))
                for rank, case in enumerate(cases):
                    sql = "UPDATE cases SET proposal = ?, typicality = ? WHERE number = ? AND NOT reviewed"
                    db.query(sql, numbers[-1], 1 - rank / len(cases), case)
        return numbers

    def open(self) -> list[Proposal]:
        with self._db.transaction():
            found = (self.get(number) for (number,) in self._db.query("SELECT number FROM proposals"))
            return [proposal for proposal in found if proposal.cases]

    def get(self, number: int) -> Proposal:
        sql = "SELECT known_as, provisional_label FROM proposals WHERE number = ?"
        for known_as, provisional in self._db.query(sql, number if abs(number) < 2**63 else 0):
            shown = """SELECT number, label NOTNULL AND NOT provisional FROM cases
                       WHERE proposal = ? AND NOT hidden ORDER BY typicality DESC"""
            cases = dict(self._db.query(shown, number))
            kind = "known class, changed look" if known_as else "likely new class"
            return Proposal(number, kind, known_as, provisional, list(cases), [case for case in cases if cases[case]])
        raise LabelError(f"there is no open proposal {number}; `dermedge proposals` lists the current ones")

    def mark_provisional(self, number: int, label: str) -> None:
        self._db.query("UPDATE proposals SET provisional_label = ? WHERE number = ?", label, number)

    def close(self, number: int, left_out: Sequence[int] = ()) -> None:
        """Its cases leave the pool for good, but for those left out."""
        with self._db.transaction():
            for case in set(self.get(number).cases) - set(left_out):
                self._db.query("UPDATE cases SET reviewed = 1 WHERE number = ?", case)
            self._db.query("DELETE FROM proposals WHERE number = ?", number)
