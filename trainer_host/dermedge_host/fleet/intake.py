"""Taking in what devices send. Repeated, late and reordered updates change nothing."""

import json

from dermedge.bundle.manifest import digest
from dermedge.errors import MessageError
from dermedge.fleet.messages import Status
from dermedge.fleet.signing import Signer
from dermedge.fleet.update import Update
from dermedge_host.fleet import audit
from dermedge_host.fleet.registry import MAX_DEVICES
from dermedge_host.fleet.state import HostState

UNSIGNED = Signer()


def receive(state: HostState, device: str, update: Update, payload: bytes, signer: Signer = UNSIGNED) -> None:
    """Keep an update, unless it is a repeat or out of date. Once that is on disk, it may be confirmed."""
    db = state.db
    with db.transaction():
        record, shapes = state.registry.check(device, signer.key, update.store), state.bases.shapes()
        if update.trunks in shapes:
            update.check_shapes(*shapes[update.trunks])
        held = dict(db.query("SELECT trunks, sequence FROM updates WHERE device = ?", record.device))
        forgotten = db.one("SELECT sequence FROM forgotten WHERE store = ?", update.store) or 0
        if update.withdrawals < record.withdrawals and update.sequence > record.sequence:
            raise MessageError("it lacks withdrawals that the host has had; was the device restored from a backup?")
        if update.withdrawals < record.withdrawals or update.sequence <= max(forgotten, held.get(update.trunks, 0)):
            return
        if renamed := record.device != device:  # it must not count twice
            if update.sequence <= record.sequence:
                return
            state.registry.release(record.device)
        withdrawn = bool(held) and update.withdrawals > record.withdrawals
        for trunks in held:
            if withdrawn or trunks == update.trunks or trunks not in shapes:
                db.query("DELETE FROM updates WHERE device = ? AND trunks = ?", device, trunks)
        sequence = max(update.sequence, record.sequence)
        state.registry.bind(device, signer.key, record._replace(sequence=sequence, withdrawals=update.withdrawals))
        if update.sequence > record.sequence:
            state.registry.set(device, ledger=signer.ledger)
        if not signer.key:  # it cannot answer a call
            state.registry.set(device, confirmed=True)
        number = db.insert(
            "updates",
            device=device,
            trunks=update.trunks,
            sha256=digest(payload),
            sequence=update.sequence,
            patients=json.dumps({label: count for label, (count, _) in update.sums.items()}),
        )
        db.insert("payloads", id=number, data=payload)
        if withdrawn:
            audit.note(db, "withdrawal", device=device, update=update.sequence)
        state.note_change(restart=withdrawn or (renamed and bool(held)))


def note_status(state: HostState, device: str, status: Status) -> None:
    with state.db.transaction():
        state.registry.admit(device)
        last = state.db.query("SELECT release FROM statuses WHERE device = ?", device)
        if last or state.db.one("SELECT count(*) FROM statuses") < MAX_DEVICES:
            state.db.insert(
                "statuses",
                device=device,
                online=status.online,
                release=status.release if status.online or not last else last[0][0],
                problem=status.problem,
                drift=" and ".join(status.drift) or None,
                judges=None if status.judges is None else json.dumps(status.judges),
            )
