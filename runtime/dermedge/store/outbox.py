"""The outbox. It holds one update, since each replaces the one before, until the host's signed receipt for it.

While the fleet changes trunks there is a second, `upcoming`, for the same groups in the new feature space. The two
share their sequence numbers.
"""

import secrets

from dermedge.store.database import Database


class Outbox:
    def __init__(self, db: Database, name: str = "outbox") -> None:
        self._db, self._name = db, name

    @property
    def upcoming(self) -> "Outbox":
        return Outbox(self._db, "upcoming_outbox")

    @property
    def store_id(self) -> str:
        """Random, and made once. It tells this store's sequence numbers from those of another under the same name."""
        with self._db.transaction():
            if not self._db.get("store_id"):
                self._db.set(store_id=secrets.token_hex(8))
            return self._db.get("store_id")

    @property
    def sequence(self) -> int:
        """The last that was given out, by either outbox."""
        return self._db.get("sequence", 0)

    @property
    def own_sequence(self) -> int:
        return self._db.get(f"{self._name}_sequence", self.sequence)

    @property
    def payload(self) -> bytes | None:
        return self._db.get(self._name)

    @property
    def basis(self) -> str | None:
        """What the latest update was made from; a new one is due when that has changed."""
        return self._db.get(f"{self._name}_basis")

    @property
    def refusal(self) -> str | None:
        return self._db.get(f"{self._name}_refusal")

    def put(self, sequence: int, payload: bytes, basis: str) -> None:
        with self._db.transaction():
            self._db.set(outbox_sequence=Outbox(self._db).own_sequence, sequence=sequence)  # schema 1 had only one
            self._set(payload, sequence=sequence, basis=basis, refusal=None)

    def answer(self, sequence: int, refusal: str | None) -> None:
        """Take the host's receipt. A refused update stays, to be offered again."""
        with self._db.transaction():
            if sequence == self.own_sequence and (payload := self.payload):
                self._set(payload if refusal else None, refusal=refusal)

    def discard(self) -> None:
        """So that the next pass of learning makes an update afresh."""
        self._set(None, basis=None, refusal=None)

    def clear(self) -> None:
        """Both, after a withdrawal."""
        with self._db.transaction():
            self.discard()
            self.upcoming.discard()

    def _set(self, payload: bytes | None, **values: object) -> None:
        self._db.set(**{self._name: payload}, **{f"{self._name}_{key}": value for key, value in values.items()})
