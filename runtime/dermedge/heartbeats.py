"""Which threads are in the middle of a turn, and when each last made progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeats:
    def __init__(self) -> None:
        self._turns: dict[int, tuple[str, float]] = {}

    @contextmanager
    def turn(self, part: str) -> Iterator[None]:
        """Turns may nest; the start and the end of an inner one count as progress."""
        thread = threading.get_ident()
        outer = self._turns.get(thread)
        self._turns[thread] = part, time.monotonic()
        try:
            yield
        finally:
            if outer:
                self._turns[thread] = outer[0], time.monotonic()
            else:
                del self._turns[thread]

    def beat(self) -> None:
        """Say that this thread's turn, however long, is getting on."""
        if turn := self._turns.get(thread := threading.get_ident()):
            self._turns[thread] = turn[0], time.monotonic()

    def silent_for(self, seconds: float) -> list[str]:
        return sorted({part for part, last in self._turns.copy().values() if time.monotonic() - last > seconds})


class Stop(threading.Event):
    """Tells loops to end. A long turn looks at it at every step, and each look is a heartbeat."""

    def __init__(self, heartbeats: Heartbeats) -> None:
        super().__init__()
        self._heartbeats = heartbeats

    def is_set(self) -> bool:
        self._heartbeats.beat()
        return super().is_set()
