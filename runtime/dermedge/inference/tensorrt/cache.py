"""Plans on disk. Loading a plan runs native code, so none is returned unless this device sealed it under that name."""

import hmac
import logging
import os
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dermedge.bundle.manifest import digest
from dermedge.files import locked, write_atomically

log = logging.getLogger(__name__)

RECIPE = 1  # raise this when a graph would be built differently
SEAL_BYTES = 32
SPARE_PLANS = 6  # beside those in use, so that a rollback needs no build


def plan_name(graph: bytes, precision: str, platform: str) -> str:
    return digest(f"{RECIPE} {digest(graph)} {precision} {platform}".encode()) + ".plan"


class PlanCache:
    def __init__(self, state: Path) -> None:
        # The secret lies outside the folder, so that copying the folder from another device does not bring it along.
        self._folder, self._secret = state / "engines", state / "engines.secret"

    def get(self, name: str) -> bytes | None:
        try:
            data = (self._folder / name).read_bytes()
            seal, plan = data[:SEAL_BYTES], data[SEAL_BYTES:]
            if hmac.compare_digest(seal, self._seal(name, plan)):
                return plan
        except OSError:
            return None
        log.warning("the cached engine %s is damaged or from another device, and is built again", name[:12])
        return None

    def put(self, name: str, plan: bytes) -> None:
        try:
            write_atomically(self._folder / name, self._seal(name, plan) + plan, 0o600)
        except OSError as error:
            log.warning("cannot keep an engine in %s, so the next start builds it again: %s", self._folder, error)

    def prune(self, in_use: Collection[str]) -> None:
        with suppress(OSError):
            others = [path for path in self._folder.glob("*.plan*") if path.name not in in_use]
            for path in sorted(others, key=lambda path: path.stat().st_mtime, reverse=True)[SPARE_PLANS:]:
                path.unlink()
            for name in in_use:
                os.utime(self._folder / name)

    def _seal(self, name: str, plan: bytes) -> bytes:
        with locked(self._secret.with_suffix(".lock")):
            if not self._secret.exists() or self._secret.stat().st_size != SEAL_BYTES:
                write_atomically(self._secret, secrets.token_bytes(SEAL_BYTES), 0o600)
            return hmac.digest(self._secret.read_bytes(), name.encode() + plan, "sha256")
