"""The host's durable state: its key, the base, each device's latest update, and the releases.

`serve` and the operator's commands may use it at once. Whatever should lead to a round raises `changes`.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dermedge import names
from dermedge.bundle import Bundle
from dermedge.errors import MessageError, StoreError
from dermedge.files import locked, write_atomically
from dermedge.fleet.messages import Release, Status
from dermedge.fleet.update import Update
from dermedge.learning.examples import Examples
from dermedge.store.database import Database
from dermedge_host.errors import FleetError
from dermedge_host.fleet.renaming import renamed

MAX_DEVICES = 100_000


class HostState:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.db = Database(folder / "host.sqlite", Path(__file__).with_name("schemas"))

    def close(self) -> None:
        self.db.close()

    @cached_property
    def key(self) -> Ed25519PrivateKey:
        path = self.folder / "signing-key.pem"
        with locked(self.folder / "key.lock"):
            if not path.exists():
                if self.release:
                    raise StoreError(f"{path} is missing, and devices trust no other key: restore it from a backup")
                form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
                write_atomically(path, Ed25519PrivateKey.generate().private_bytes(*form), mode=0o600)
        try:
            if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), Ed25519PrivateKey):
                return key
        except (ValueError, TypeError):
            pass
        raise StoreError(f"{path} is not an unencrypted Ed25519 key in PEM form")

    @property
    def public_key(self) -> str:
        return self.key.public_key().public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw).hex()

    @property
    def release(self) -> Release | None:
        stored = self.db.get("release")
        return msgspec.json.decode(stored, type=Release) if stored else None

    @property
    def round_is_due(self) -> bool:
        return bool(self.db.get("base")) and self.db.get("changes", 0) != self.db.get("changes_settled", 0)

    def set_base(self, bundle: Bundle, validation: Examples) -> None:
        with self.db.transaction():
            self.db.set(
                base=self.db.put_bundle(bundle),
                base_shape=json.dumps([bundle.trunks, bundle.width, len(bundle.members)]),
                validation_labels=json.dumps(validation.labels),
                validation_features=validation.features.astype("<f4").tobytes(),
            )
            self.db.query("UPDATE updates SET set_aside = NULL, in_release = 0")
            self.note_change(restart=True)

    def base(self) -> Bundle:
        """The published bundle, with the operator's names and admissions."""
        if not self.db.get("base"):
            raise FleetError("nothing is published yet; run `dermedge-host publish BUNDLE`")
        bundle = self.db.bundle(self.db.get("base"))
        more = [name for (name,) in self.db.query("SELECT name FROM admitted_modalities ORDER BY name")]
        scope = replace(bundle.scope, admitted=names.distinct([*bundle.scope.admitted, *more]))
        head = renamed(bundle.space, bundle.head, self.aliases)
        if len(head.classes) < 2:
            raise FleetError("that would merge all of the bundle's classes into one")
        return replace(bundle, head=head, scope=scope)

    def validation(self, base: Bundle) -> Examples:
        features = np.frombuffer(self.db.get("validation_features"), "<f4").reshape(-1, base.width)
        return Examples(features, [base.head.resolve(label) for label in json.loads(self.db.get("validation_labels"))])

    def receive(self, device: str, update: Update, payload: bytes) -> None:
        """Keep an update, unless it is a repeat or out of date. Once this returns, it may be confirmed."""
        db = self.db
        with db.transaction():
            self.check_shapes(update)
            if update.sequence <= (db.one("SELECT sequence FROM forgotten WHERE store = ?", update.store) or 0):
                return
            rows = db.query("SELECT store, sequence, withdrawals FROM updates WHERE device = ?", device)
            store, sequence, withdrawals = rows[0] if rows else (update.store, 0, update.withdrawals)
            if store != update.store:
                hint = f"rename this device, or have the operator run `dermedge-host forget {device}`"
                raise MessageError(f"another case store has contributed under this name; {hint}")
            if update.sequence <= sequence:
                return
            if not rows and db.one("SELECT count(*) FROM updates") >= MAX_DEVICES:
                raise MessageError(f"the fleet already has {MAX_DEVICES:,} devices")
            # A renamed device must not count twice.
            before = db.one("SELECT sequence FROM updates WHERE store = ? AND device != ?", store, device)
            if before and before >= update.sequence:
                return
            db.query("DELETE FROM updates WHERE store = ?", store)
            db.insert(
                "updates",
                device=device,
                store=store,
                sequence=update.sequence,
                withdrawals=update.withdrawals,
                patients=json.dumps({label: count for label, (count, _) in update.sums.items()}),
                payload=payload,
            )
            self.note_change(restart=bool(before) or update.withdrawals != withdrawals)

    def check_shapes(self, update: Update) -> None:
        trunks, features, members = json.loads(self.db.get("base_shape", "[null, 0, 0]"))
        if update.trunks == trunks:
            update.check_shapes(features, members)

    def updates(self, devices: Iterable[str]) -> Iterator[Update]:
        """One at a time, so that memory does not grow with the fleet."""
        for device in devices:
            yield Update.decode(self.db.one("SELECT payload FROM updates WHERE device = ?", device))

    def note_status(self, device: str, status: Status) -> None:
        with self.db.transaction():
            last = self.db.one("SELECT release FROM statuses WHERE device = ?", device)
            if last is not None or self.db.one("SELECT count(*) FROM statuses") < MAX_DEVICES:
                release = status.release if status.online else last
                self.db.insert(
                    "statuses",
                    device=device,
                    online=status.online,
                    release=release,
                    problem=status.problem,
                    drift=" and ".join(status.drift) or None,
                )

    def forget(self, device: str) -> None:
        with self.db.transaction():
            if device not in [entry["device"] for entry in self.devices()]:
                raise FleetError(f"there is no device {device!r}")
            self.db.query("REPLACE INTO forgotten SELECT store, sequence FROM updates WHERE device = ?", device)
            for table in ("updates", "statuses"):
                self.db.query(f"DELETE FROM {table} WHERE device = ?", device)
            self.note_change(restart=True)

    @property
    def aliases(self) -> dict[str, str]:
        return dict(self.db.query("SELECT identity, name FROM aliases ORDER BY identity"))

    @property
    def approved(self) -> list[str]:
        return [name for (name,) in self.db.query("SELECT name FROM approved_classes ORDER BY rowid")]

    def classes(self) -> tuple[str, ...]:
        """Those of the latest release, and those approved since."""
        released = json.loads(self.db.one("SELECT classes FROM releases ORDER BY number DESC LIMIT 1") or "[]")
        aliases = self.aliases
        return names.distinct(names.resolve(name, aliases) for name in [*released, *self.approved])

    def proposed(self) -> list[str]:
        """Class names that devices have sent, and that wait for the operator."""
        known, aliases = self.classes(), self.aliases
        sent = (name for (counts,) in self.db.query("SELECT patients FROM updates") for name in json.loads(counts))
        return list(names.distinct([*known, *(names.resolve(name, aliases) for name in sent)])[len(known) :])

    def note_change(self, restart: bool = False) -> None:
        """`restart`: the serving release, and all weights tuned against it, hold something that must go."""
        self.db.increment("changes")
        if restart:
            self.db.set(restart=True)

    def devices(self) -> list[dict[str, Any]]:
        sql = """SELECT device, online = 1, release, sequence, patients, coalesce(set_aside, problem), drift
                 FROM (SELECT device FROM updates UNION SELECT device FROM statuses)
                 LEFT JOIN updates USING (device) LEFT JOIN statuses USING (device) ORDER BY device"""
        keys = ("device", "online", "release", "update", "patients", "problem", "drift")
        rows = (dict(zip(keys, row, strict=True)) for row in self.db.query(sql))
        return [{**row, "online": bool(row["online"]), "patients": json.loads(row["patients"] or "{}")} for row in rows]

    def releases(self, limit: int) -> list[dict[str, Any]]:
        keys = ("number", "made_at", "classes", "updates", "balanced_accuracy")
        found = self.db.query(f"SELECT {', '.join(keys)} FROM releases ORDER BY number DESC LIMIT ?", limit)
        rows = (dict(zip(keys, row, strict=True)) for row in found)
        return [{**row, "classes": json.loads(row["classes"]), "updates": json.loads(row["updates"])} for row in rows]
