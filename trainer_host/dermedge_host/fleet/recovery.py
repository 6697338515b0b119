"""Hellos, and what a host restored from a backup does with them.

The backup may hold updates that were withdrawn since, and knows nothing of later releases. So an update counts again
only once its device has answered a fresh call, and release numbers go on above any that a device can show.
"""

import logging
import secrets
from contextlib import suppress

from dermedge.errors import MessageError
from dermedge.fleet.messages import Hello, Release, Standing
from dermedge.fleet.signing import verify
from dermedge_host.fleet import audit, history
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

BEGUN = "calling"  # `restored` is true after a restore, then this, then nothing


def greet(state: HostState, device: str, key: str, hello: Hello, host_key: str) -> Standing:
    db, registry = state.db, state.registry
    record = registry.check(device, key, hello.store)
    if record.device == device:  # a renamed one moves with its next update
        registry.bind(device, key, record)
        registry.note_instance(device, hello)
    with suppress(MessageError):  # none, or one from before a rotation
        _note_release(state, verify(hello.release.encode(), Release, host_key))
    if not record.confirmed and hello.call == db.get("call"):
        if hello.withdrawals > record.withdrawals:
            db.query("DELETE FROM updates WHERE device = ?", record.device)
            registry.set(record.device, withdrawals=hello.withdrawals)
        registry.set(record.device, confirmed=True)
        state.note_change()
    ledger = db.one("SELECT ledger FROM devices WHERE store = ?", hello.store) or b""
    return Standing(hello.instance, record.sequence, record.withdrawals, ledger)


def begin(state: HostState) -> None:
    db = state.db
    with db.transaction():
        if db.get("restored") not in (None, False, BEGUN):
            log.warning("this host was restored: it releases nothing until its devices have answered")
            db.query("UPDATE devices SET confirmed = 0 WHERE NOT revoked AND store NOTNULL")
            highest = history.next_number(state) - 1
            db.set(restored=BEGUN, call=secrets.token_hex(8), highest_seen=highest)
            history.drop_candidate(state)
            state.note_change(restart=True)
            audit.note(db, "restore", release=highest)


def unheard(state: HostState) -> list[str]:
    """Those that have not answered since the restore, and those online that the backup did not know."""
    sql = """SELECT device FROM devices WHERE NOT confirmed AND NOT revoked
             UNION SELECT device FROM statuses LEFT JOIN devices USING (device) WHERE online AND store IS NULL"""
    return [device for (device,) in state.db.query(sql)]


def _note_release(state: HostState, seen: Release) -> None:
    own = state.release
    same = own and (seen.number, seen.manifest) == (own.number, own.manifest) and seen.revision <= own.revision
    if not own or same or seen.number < own.number:
        return
    db = state.db
    db.set(highest_seen=max(seen.number, db.get("highest_seen", 0)))
    if not db.get("call"):  # files put back by hand
        db.set(restored=True)
    elif not db.get("restored") and not db.get("restart"):  # else the next round numbers its release higher
        state.note_change()
        history.record(state, history.draft_of(state, own.number), f"a device has release {seen.number}", retune=True)
