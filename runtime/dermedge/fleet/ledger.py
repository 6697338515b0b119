"""What a device leaves with the host, to learn after a restore what it had taken back since the backup.

The ledger lists the groups that stand, and the images that were sent and then erased. It travels with each update,
encrypted with a key that only the device has.
"""

import hashlib
import logging
import secrets
from collections import defaultdict
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from dermedge import private_sums
from dermedge.device import Device
from dermedge.fleet.messages import Standing
from dermedge.store.database import Database

log = logging.getLogger(__name__)

MAX_GROUPS, MAX_ERASED = 4000, 4500  # a group that is left off is withdrawn by a restore, which is the safe side
NONCE_BYTES = 12


class _Ledger(msgspec.Struct, array_like=True):
    groups: list[bytes]
    erased: list[bytes]


def write(db: Database, key: Ed25519PrivateKey) -> bytes:
    sql = "SELECT fingerprint FROM sent_images WHERE fingerprint NOT IN (SELECT fingerprint FROM cases) LIMIT ?"
    erased = [bytes.fromhex(mark) for (mark,) in db.query(sql, MAX_ERASED)]
    ledger, nonce = _Ledger([*_groups(db).values()][:MAX_GROUPS], erased), secrets.token_bytes(NONCE_BYTES)
    return nonce + _cipher(key).encrypt(nonce, msgspec.msgpack.encode(ledger), None)


def reconcile(device: Device, standing: Standing, key: Ed25519PrivateKey) -> None:
    """Catch up with the host, which has heard more from this case store than the store remembers."""
    db, ledger = device.db, _Ledger([], [])
    with suppress(InvalidTag, ValueError):
        text = _cipher(key).decrypt(standing.ledger[:NONCE_BYTES], standing.ledger[NONCE_BYTES:], None)
        ledger = msgspec.msgpack.decode(text, type=_Ledger)
    with db.transaction():
        withdrawn = standing.withdrawals > device.groups.withdrawals
        gone = [number for number, mark in _groups(db).items() if withdrawn and mark not in ledger.groups]
        for number in gone:
            device.groups.dissolve(number)
        # Any of these may have been sent since the backup, and sealing them anew would show them by difference.
        db.query(
            "INSERT OR IGNORE INTO sent_images SELECT fingerprint FROM cases WHERE label NOTNULL AND NOT held_back"
        )
        cases = []
        for mark in map(bytes.hex, ledger.erased):
            db.query("INSERT OR IGNORE INTO sent_images VALUES (?)", mark)
            cases += [number for (number,) in db.query("SELECT number FROM cases WHERE fingerprint = ?", mark)]
        for number in cases:
            device.erase(number)
        # Groups sealed since the backup are lost with it, so the host must treat the next update as a withdrawal.
        withdrawals = max(standing.withdrawals, device.groups.withdrawals) + 1
        db.set(sequence=max(standing.sequence, device.outbox.sequence), withdrawals=withdrawals, restored=None)
        db.increment("group_revision")
        private_sums.forfeit(db, device.config.privacy)
        device.outbox.clear()
    log.warning(
        "caught up with the host after a restore: erased %d cases again, withdrew %d groups", len(cases), len(gone)
    )


def _groups(db: Database) -> dict[int, bytes]:
    """A mark of each group's label and images, since a restored store gives out the same numbers again."""
    members = defaultdict(list)
    sql = """SELECT sealed_group, sealed_groups.label, fingerprint
             FROM cases JOIN sealed_groups ON sealed_group = sealed_groups.number ORDER BY sealed_group, fingerprint"""
    for number, label, fingerprint in db.query(sql):
        members[number].append(label + fingerprint)
    return {number: hashlib.sha256(" ".join(own).encode()).digest()[:8] for number, own in members.items()}


def _cipher(key: Ed25519PrivateKey) -> ChaCha20Poly1305:
    secret = key.private_bytes(Encoding.Raw, PrivateFormat.Raw, NoEncryption())
    return ChaCha20Poly1305(hashlib.sha256(b"dermedge/v1/ledger\n" + secret).digest())
