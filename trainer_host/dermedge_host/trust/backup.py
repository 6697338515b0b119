"""What a backup of the host holds, and what a restore must not turn back."""

from contextlib import closing, suppress
from pathlib import Path

from dermedge.errors import StoreError
from dermedge.store.backup import ACCESS_FILES, Layout
from dermedge_host.errors import FleetError
from dermedge_host.fleet import keys, membership
from dermedge_host.fleet.state import HostState
from dermedge_host.trust.authority import Authority

HOST = Layout("host", "host.sqlite", rf"signing-key\.pem|host\.toml|authority/\w[\w.-]{{0,99}}|{ACCESS_FILES}")


def prepare(state: Path, staged: Path) -> None:
    """Make an unpacked backup fit to take the place of `state`. Revocations and rotations since then stand."""
    present, restored = Authority(state), Authority(staged)
    if present.exists and restored.exists:
        with suppress(StoreError, OSError):  # what is damaged is not worth keeping
            if present.certificate("ca").read_bytes() == restored.certificate("ca").read_bytes():
                restored.catch_up(present.register)
    with suppress(StoreError, OSError):
        keys.catch_up(staged, state)
    with closing(HostState(staged)) as host:
        for device in restored.register.shut_out if restored.exists else ():
            with suppress(FleetError):  # it was enrolled after the backup
                membership.revoke(host, device)
        host.db.set(restored=True)
