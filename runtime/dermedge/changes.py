"""A count of changes that a request can wait on, so that an open page costs nothing between them."""

import threading
import time

MAX_WAITING = 6  # each holds one of the server's threads


class Changes:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting, self._closed = 0, False
        self.revision = time.time_ns() // 10**6  # so that a restart is a change too

    def note(self) -> None:
        with self._changed:
            self.revision += 1
            self._changed.notify_all()

    def wait(self, after: int, seconds: float) -> None:
        """Returns at once if too many wait already."""
        with self._changed:
            if self._waiting < MAX_WAITING:
                self._waiting += 1
                self._changed.wait_for(lambda: self._closed or self.revision != after, seconds)
                self._waiting -= 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
