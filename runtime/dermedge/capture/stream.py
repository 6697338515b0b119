"""Reading a camera without pause, for as long as somebody watches the preview.

Meanwhile a capture chooses among the frames that were just shown, and so need not wait for a burst.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from dermedge.arrays import Array
from dermedge.capture.driver import Driver

WATCHED_SECONDS = 0.5  # after the last request for the preview
RECENT_SECONDS = 0.2


class Stream:
    def __init__(self, driver: Driver, burst: int) -> None:
        self._driver, self._burst = driver, burst
        self._frames: Iterator[Array] | None = None
        self._recent: deque[tuple[float, Array]] = deque(maxlen=burst)
        self._unseen = False
        self._until = self._due = 0.0

    @property
    def running(self) -> bool:
        if time.monotonic() > self._until:
            self.stop()
        return self._frames is not None

    @property
    def rest(self) -> float:
        """Seconds until the next frame is due."""
        return max(0, self._due - time.monotonic())

    def stop(self) -> None:
        self._frames, self._unseen = None, False
        self._recent.clear()

    def read(self) -> None:
        time.sleep(self.rest)
        self._due = max(self._due + self._driver.period, time.monotonic())
        self._frames = self._frames or self._driver.frames()
        frame = next(self._frames)
        self._recent.append((time.monotonic(), frame))
        self._unseen = True

    def next(self) -> Array:
        """The newest frame, and never the same one twice."""
        if not self.running or not self._unseen:
            self.read()
        self._until, self._unseen = time.monotonic() + WATCHED_SECONDS, False
        return self._recent[-1][1]

    def burst(self) -> Iterable[Array]:
        if recent := [frame for at, frame in self._recent if time.monotonic() - at < RECENT_SECONDS]:
            return recent
        self.stop()
        return islice(self._driver.frames(), self._burst)
