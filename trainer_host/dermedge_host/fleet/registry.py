"""Who may speak under a name.

- A name has one key: the enrolled one, or else the first that is seen. Once any device is enrolled, no name is new.
- A name has one case store. Another takes over only if the first has contributed nothing, or the operator forgets it.
- Every check comes before any write, so that a refusal leaves nothing behind in a transaction that goes on.
"""

import json
from typing import NamedTuple

from dermedge.errors import MessageError
from dermedge.fleet.messages import Hello
from dermedge.store.database import Database

MAX_DEVICES = 100_000
KEPT_INSTANCES = 4
TWINS = "two running devices have this name and key; give one of them its own, and an empty state folder"


class NameTakenError(MessageError):
    """Another device, or an earlier card of this one, has the name."""


class Record(NamedTuple):
    device: str
    key: str | None = None
    enrolled: bool = False
    revoked: bool = False
    store: str | None = None
    sequence: int = 0
    withdrawals: int = 0
    confirmed: bool = True


class Registry:
    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, column: str, value: str) -> Record | None:
        rows = self._db.query(f"SELECT {', '.join(Record._fields)} FROM devices WHERE {column} = ?", value)
        return Record(*rows[0]) if rows else None

    def admit(self, device: str) -> Record:
        """What is known of a name that may take part."""
        if record := self.find("device", device):
            if record.revoked:
                raise MessageError("this device is revoked")
            return record
        if self._db.get("enrolment"):
            raise MessageError(f"this device is not enrolled; the operator must run `dermedge-host enrol {device}`")
        return Record(device)

    def authenticate(self, device: str, key: str | None) -> Record:
        record = self.admit(device)
        if record.key and not key:
            raise MessageError("this device's messages must be signed")
        if record.key and record.key != key:
            cure = f"give it the file from `dermedge-host enrol {device}`" if record.enrolled else _cure(device)
            raise NameTakenError(f"a device with another key has this name; {cure}")
        return record

    def check(self, device: str, key: str | None, store: str) -> Record:
        """The record of this case store, which may be under a former name, or a blank one."""
        own = self.authenticate(device, key)
        if own.store == store:
            return own
        if self._db.one("SELECT 1 FROM updates WHERE device = ?", device):
            raise NameTakenError(f"another case store has contributed under this name; {_cure(device)}")
        if former := self.find("store", store):
            if former.revoked:
                raise MessageError("this device is revoked")
            if former.key not in (None, key):
                name = former.device
                raise MessageError(f"this case store is known as {name}; the operator must first `forget {name}`")
            return former
        if not own.key and self._db.one("SELECT count(*) FROM devices") >= MAX_DEVICES:
            raise MessageError(f"the fleet already has {MAX_DEVICES:,} devices")
        forgotten = self._db.one("SELECT sequence FROM forgotten WHERE store = ?", store)
        return Record(device, store=store, sequence=forgotten or 0)

    def bind(self, device: str, key: str | None, record: Record) -> None:
        """Give the name this key and this case store."""
        self._db.query("INSERT OR IGNORE INTO devices (device) VALUES (?)", device)
        self.set(device, key=key, store=record.store, sequence=record.sequence, withdrawals=record.withdrawals)

    def release(self, device: str) -> None:
        """Free a name of its case store and updates, and of a key that was only pinned."""
        self._db.query("DELETE FROM updates WHERE device = ?", device)
        self._db.query("DELETE FROM devices WHERE device = ? AND NOT enrolled AND NOT revoked", device)
        self.set(device, store=None, sequence=0, withdrawals=0, confirmed=True, conflict=None, ledger=b"")

    def note_instance(self, device: str, hello: Hello) -> None:
        """Two daemons that have heard of each other are both alive. A late hello from before a restart shows less."""
        known = json.loads(self._db.one("SELECT instances FROM devices WHERE device = ?", device))
        self.set(device, missed_trials=0)
        if hello.instance not in known:
            self.set(device, conflict=None)
        elif hello.count <= known.pop(hello.instance)["count"]:
            return
        if known.get(hello.beside, {}).get("beside") == hello.instance:
            self.set(device, conflict=TWINS)
        known[hello.instance] = {"count": hello.count, "beside": hello.beside}
        self.set(device, instances=json.dumps(dict([*known.items()][-KEPT_INSTANCES:])))

    def set(self, device: str, **columns: object) -> None:
        settings = ", ".join(f"{name} = ?" for name in columns)
        self._db.query(f"UPDATE devices SET {settings} WHERE device = ?", *columns.values(), device)


def _cure(device: str) -> str:
    return f"rename this device, or, if it replaces the other, have the operator run `dermedge-host forget {device}`"
