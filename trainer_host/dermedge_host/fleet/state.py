"""The host's durable state: its key, the bases, each device's latest updates, and the releases.

`serve` and the operator's commands may use it at once. Whatever should lead to a round raises `changes`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dermedge import names
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import digest
from dermedge.fleet.messages import Release
from dermedge.fleet.update import Update
from dermedge.learning.examples import Examples
from dermedge.store.database import Database
from dermedge_host.errors import FleetError
from dermedge_host.fleet import keys
from dermedge_host.fleet.bases import Bases
from dermedge_host.fleet.registry import Registry


class HostState:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.db = db = Database(folder / "host.sqlite", Path(__file__).with_name("schemas"))
        self.bases, self.registry = Bases(db), Registry(db)
        with db.transaction():  # what schema 2 wants from a payload, and SQL cannot read
            for (number,) in db.query("SELECT id FROM updates WHERE trunks IS NULL"):
                payload = db.one("SELECT data FROM payloads WHERE id = ?", number)
                found = Update.decode(payload).trunks, digest(payload)
                db.query("UPDATE updates SET trunks = ?, sha256 = ? WHERE id = ?", *found, number)

    def close(self) -> None:
        self.db.close()

    @property
    def keyring(self) -> keys.Keyring:
        """Read each time, since another process may have rotated it."""
        return keys.load(self.folder, may_create=not self.release)

    @property
    def key(self) -> Ed25519PrivateKey:
        return self.keyring.key

    @property
    def public_key(self) -> str:
        return self.keyring.public

    @property
    def release(self) -> Release | None:
        stored = self.db.get("release")
        return msgspec.json.decode(stored, type=Release) if stored else None

    @property
    def on_trial(self) -> str | None:
        """The manifest of the candidate that canaries are trying."""
        return None if self.db.get("restart") else self.db.one("SELECT manifest FROM candidates WHERE stage = 'trial'")

    @property
    def round_is_due(self) -> bool:
        db = self.db
        changed = db.get("changes", 0) != db.get("changes_settled", 0)
        return changed and bool(db.get("base")) and not db.get("restored") and not self.on_trial

    def note_change(self, restart: bool = False) -> None:
        """`restart`: all releases so far, and all weights tuned against them, hold something that must go."""
        self.db.increment("changes")
        if restart:
            self.db.set(restart=True)
            self.db.query("UPDATE releases SET kept = 0 WHERE kept")

    def set_base(self, bundle: Bundle, validation: Examples) -> None:
        """At once and unchecked: for the first bundle, or the same one with other validation images."""
        with self.db.transaction():
            self.db.set(base=self.bases.put(bundle, validation), upcoming=None)
            self.db.query("UPDATE updates SET set_aside = NULL")
            self.db.query("DELETE FROM candidates")
            self.note_change()

    def base(self) -> Bundle:
        if not self.db.get("base"):
            raise FleetError("nothing is published yet; run `dermedge-host publish BUNDLE`")
        return self.bases.bundle(self.db.get("base"))

    @property
    def aliases(self) -> Mapping[str, str]:
        return self.bases.aliases

    @property
    def approved(self) -> list[str]:
        return [name for (name,) in self.db.query("SELECT name FROM approved_classes ORDER BY rowid")]

    def released_classes(self) -> tuple[str, ...]:
        released = json.loads(self.db.one("SELECT classes FROM releases ORDER BY number DESC LIMIT 1") or "[]")
        aliases = self.aliases
        return names.distinct(names.resolve(name, aliases) for name in released)

    def classes(self) -> tuple[str, ...]:
        """Those of the latest release, and those approved since."""
        aliases = self.aliases
        return names.distinct([*self.released_classes(), *(names.resolve(name, aliases) for name in self.approved)])

    def current_classes(self) -> tuple[str, ...]:
        """Those of the latest release, and approved ones that it lacks only until some update counts again."""
        released, sent = self.released_classes(), self._sent_classes()
        return tuple(name for name in self.classes() if names.among(name, [*released, *sent]))

    def proposed(self) -> list[str]:
        """Class names that devices have sent, and that wait for the operator."""
        known = self.classes()
        return list(names.distinct([*known, *self._sent_classes()])[len(known) :])

    def _sent_classes(self) -> tuple[str, ...]:
        aliases, found = self.aliases, self.db.query("SELECT patients FROM updates ORDER BY device")
        return names.distinct(names.resolve(name, aliases) for (counts,) in found for name in json.loads(counts))

    def devices(self) -> list[dict[str, Any]]:
        """`update` and `patients` are those in the feature space that serves."""
        sql = """SELECT device, online = 1, release, updates.sequence, patients, drift,
                    CASE WHEN revoked THEN 'revoked' WHEN enrolled THEN 'enrolled' WHEN key NOTNULL THEN 'pinned'
                         ELSE 'unsigned' END,
                    coalesce(conflict, 'update set aside: ' || outlier, set_aside, problem, CASE
                        WHEN NOT confirmed THEN 'not heard since the host was restored, so its update is left out'
                        WHEN updates.id IS NULL AND device IN (SELECT device FROM updates)
                        THEN 'its update is for other trunks; the device sends another once it has the release' END)
                 FROM (SELECT device FROM devices UNION SELECT device FROM statuses)
                 LEFT JOIN devices USING (device) LEFT JOIN statuses USING (device)
                 LEFT JOIN (SELECT * FROM updates WHERE trunks = coalesce(?, trunks)) AS updates USING (device)
                 ORDER BY device"""
        keys = ("device", "online", "release", "update", "patients", "drift", "identity", "problem")
        found = self.db.query(sql, self.bases.trunks(self.db.get("base")))
        rows = (dict(zip(keys, row, strict=True)) for row in found)
        return [{**row, "online": bool(row["online"]), "patients": json.loads(row["patients"] or "{}")} for row in rows]

    def releases(self, limit: int, up_to: int = 2**53) -> list[dict[str, Any]]:
        keys = (
            "number",
            "made_at",
            "classes",
            "updates",
            "balanced_accuracy",
            "manifest",
            "base",
            "reason",
            "kept",
            "sources",
        )
        sql = f"SELECT {', '.join(keys)} FROM releases WHERE number <= ? ORDER BY number DESC LIMIT ?"
        rows = [dict(zip(keys, row, strict=True)) for row in self.db.query(sql, max(0, min(up_to, 2**53)), limit)]
        return [
            {
                **row,
                "kept": bool(row["kept"]),
                **{key: json.loads(row[key]) for key in ("classes", "updates", "sources")},
            }
            for row in rows
        ]

    def candidate(self) -> dict[str, Any] | None:
        """What waits to be released, with each canary's report or None."""
        keys = ("manifest", "base", "stage", "reason", "balanced_accuracy")
        for row in self.db.query(f"SELECT {', '.join(keys)} FROM candidates"):
            reports = self.db.query("SELECT device, report FROM canaries ORDER BY device")
            canaries = {device: report and json.loads(report) for device, report in reports}
            return {**dict(zip(keys, row, strict=True)), "canaries": canaries}
        return None

    def upcoming(self) -> dict[str, Any] | None:
        """The published bundle that does not serve yet: why not, and who has sent an update for it."""
        if not (manifest := self.db.get("upcoming")):
            return None
        ready = self.db.query(
            "SELECT device FROM updates WHERE trunks = ? ORDER BY device", self.bases.trunks(manifest)
        )
        return {
            "manifest": manifest,
            "missing": json.loads(self.db.get("upcoming_missing", "[]")),
            "objection": self.db.get("upcoming_objection"),
            "ready": [device for (device,) in ready],
        }
