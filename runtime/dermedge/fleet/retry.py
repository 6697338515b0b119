"""When to repeat a message that may have been lost."""

import time


class Retry:
    """Due at once, and then after waits that double."""

    def __init__(self, longest: float = 120) -> None:
        self._longest = longest
        self.reset()

    def reset(self, wait: float = 0) -> None:
        self._next, self._wait = time.monotonic() + wait, 2.0

    @property
    def unanswered(self) -> bool:
        """For half a minute or so."""
        return self._wait > 30

    def due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next, self._wait = time.monotonic() + self._wait, min(2 * self._wait, self._longest)
        return True
