"""The outbox. It holds one update, since each replaces the one before, until the host's signed receipt for it."""

import secrets

from dermedge.store.database import Database


class Outbox:
    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def store_id(self) -> str:
        """Random, and made once. It tells this store's sequence numbers from those of another under the same name."""
        with self._db.transaction():
            if not self._db.get("store_id"):
                self._db.set(store_id=secrets.token_hex(8))
            return self._db.get("store_id")

    @property
    def sequence(self) -> int:
        return self._db.get("sequence", 0)

    @property
    def payload(self) -> bytes | None:
        return self._db.get("outbox")

    @property
    def basis(self) -> str | None:
        """What the latest update was made from; a new one is due when that has changed."""
        return self._db.get("outbox_basis")

    @property
    def refusal(self) -> str | None:
        return self._db.get("outbox_refusal")

    def put(self, sequence: int, payload: bytes, basis: str) -> None:
        self._db.set(sequence=sequence, outbox=payload, outbox_basis=basis, outbox_refusal=None)

    def answer(self, sequence: int, refusal: str | None) -> None:
        """Take the host's receipt. A refused update stays, to be offered again."""
        with self._db.transaction():
            if sequence == self.sequence and self.payload:
                self._db.set(outbox_refusal=refusal, outbox=self.payload if refusal else None)

    def clear(self) -> None:
        self._db.set(outbox=None, outbox_basis=None, outbox_refusal=None)
