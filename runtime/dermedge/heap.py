"""Keeping a long-lived process small. glibc holds on to freed memory unless it is told otherwise."""

import ctypes
import sys
import threading

TRIM_SECONDS = 3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def share_among_threads() -> None:
    """Else each of the server's threads keeps the memory of the largest frames that it has handled: 350 MB at 1080p."""
    if _libc:
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Give the free pages back to the kernel."""
    if _libc:
        _libc.malloc_trim(0)


def keep_trimmed(stop: threading.Event) -> None:
    while not stop.wait(TRIM_SECONDS):
        trim()
