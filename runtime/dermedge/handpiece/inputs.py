"""What the serial port and the input devices share: they come and go, and their contacts bounce."""

import errno
import math
import threading
from collections.abc import Callable, Generator
from contextlib import closing

from dermedge.errors import DermedgeError
from dermedge.problems import Problems

POLL_SECONDS = 0.2
RETRY_SECONDS = 1
BOUNCE_SECONDS = 0.2

# Serves a device until it fails. At least every POLL_SECONDS, it yields whether the device is known to work.
Connection = Generator[bool, None, None]


class HandpieceError(DermedgeError):
    """A handpiece, a pedal or a button cannot be used."""


class Debouncer:
    def __init__(self) -> None:
        self._last = -math.inf

    def settled(self, now: float) -> bool:
        """Note a movement of the contact, and say whether it was still until then."""
        before, self._last = self._last, now
        return abs(now - before) >= BOUNCE_SECONDS  # a key's times follow the wall clock, which can step back


def keep_connected(part: str, connect: Callable[[], Connection], problems: Problems, stop: threading.Event) -> None:
    while not stop.is_set():
        # Closed before the next try: a dead port that is held open gets another name when it is plugged in again.
        with problems.watch(part), closing(connect()) as connection:
            for working in connection:
                if stop.is_set():
                    return
                if working:
                    problems.clear(part)
        stop.wait(RETRY_SECONDS)


def explain(error: Exception, path: object, group: str) -> HandpieceError:
    number = error.args[0] if error.args else None
    if number in (errno.EACCES, errno.EPERM):
        return HandpieceError(f"no permission to use {path}; add this user to the group {group}")
    if number in (errno.EBUSY, errno.EAGAIN):
        return HandpieceError(f"another program is using {path}")
    if number in (errno.ENOENT, errno.ENODEV, errno.ENXIO):
        return HandpieceError(f"nothing at {path}; plug it in")
    return HandpieceError(f"cannot use {path}: {error}")
