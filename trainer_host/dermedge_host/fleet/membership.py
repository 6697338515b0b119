"""The operator's word on who is in the fleet. Whoever leaves takes their contribution with them."""

import re

from dermedge.fleet.config import TOPIC_LEVEL
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit
from dermedge_host.fleet.state import HostState


def enrol(state: HostState, device: str, public_key: str) -> None:
    if not re.fullmatch(TOPIC_LEVEL, device):
        raise FleetError(f"{device!r} is no device name: use up to 64 letters, digits, '.', '_' and '-'")
    with state.db.transaction():
        state.db.query("INSERT OR IGNORE INTO devices (device) VALUES (?)", device)
        state.registry.set(device, key=public_key, enrolled=True, revoked=False, conflict=None)
        state.db.set(enrolment=True)
        audit.note(state.db, "enrol", device=device, key=public_key)


def is_enrolled(state: HostState, device: str) -> bool:
    return bool(state.db.one("SELECT enrolled AND NOT revoked FROM devices WHERE device = ?", device))


def revoke(state: HostState, device: str) -> None:
    with state.db.transaction():
        _take_out(state, device, "revoke")
        state.db.query("INSERT OR IGNORE INTO devices (device) VALUES (?)", device)
        state.registry.set(device, revoked=True, conflict=None)


def forget(state: HostState, device: str) -> None:
    with state.db.transaction():
        _take_out(state, device, "forget")
        state.registry.release(device)


def _take_out(state: HostState, device: str, event: str) -> None:
    db = state.db
    if not state.registry.find("device", device) and not db.one("SELECT 1 FROM statuses WHERE device = ?", device):
        raise FleetError(f"there is no device {device!r}")
    db.query("REPLACE INTO forgotten SELECT store, sequence FROM devices WHERE device = ? AND sequence", device)
    contributed = bool(db.one("SELECT sequence AND NOT revoked FROM devices WHERE device = ?", device))
    for table in ("updates", "statuses", "canaries"):
        db.query(f"DELETE FROM {table} WHERE device = ?", device)
    audit.note(db, event, device=device)
    state.note_change(restart=contributed)
