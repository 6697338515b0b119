"""Disk space held in a file of its own, and lent to transactions when the disk is full.

Whatever fills the disk, a label or an erasure then still commits. What is bulky and can wait is refused instead.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dermedge.errors import DiskFullError

RESERVE_BYTES = 4 * 2**20  # beyond the largest thing stored, which has to fit in the journal to be erased


class Reserve:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lent = False

    def require_room(self, size: int) -> None:
        held = self._held()
        wanted = max(held, RESERVE_BYTES + size)
        if self._lent or self._free() < wanted - held + size + RESERVE_BYTES:
            raise DiskFullError(
                f"the disk that holds {self.path.parent} is full, so this was not stored; free some space."
                " Labels and erasures still work"
            )
        if wanted > held:
            self._hold(wanted)

    @contextmanager
    def lent_if_needed(self) -> Iterator[None]:
        held = self._held()
        self._lent = bool(held) and self._free() < held
        if self._lent:
            os.truncate(self.path, 0)
        try:
            yield
        finally:
            self._lent = False
            # Also what a kill left lent: only a capture would refill it, and a full disk refuses those.
            if self.path.exists() and self._held() < (wanted := max(held, RESERVE_BYTES)):
                self._hold(min(wanted, self._held() + self._free()))

    def _held(self) -> int:
        with suppress(FileNotFoundError):
            return self.path.stat().st_size
        return 0

    def _free(self) -> int:
        return shutil.disk_usage(self.path.parent).free

    def _hold(self, size: int) -> None:
        if sys.platform == "linux":
            with suppress(OSError):  # another program took the room; the next capture tries again
                self.path.touch(mode=0o600)
                with self.path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
