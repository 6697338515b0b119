"""Reading a camera without pause, for as long as somebody watches the preview.

Meanwhile a capture chooses among the frames that were just shown, and so need not wait for a burst.
"""

import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from dermedge.arrays import Array
from dermedge.capture.driver import Driver

WATCHED_SECONDS = 0.5  # after the last request for the preview
RECENT_SECONDS = 0.2


def sharpness(frame: Array) -> float:
    """Variance of the Laplacian in the middle of the frame, clear of any vignette. Binning keeps noise from winning."""
    down, across = (side // 4 for side in frame.shape[:2])
    green = frame[down : 3 * down, across : 3 * across, 1].astype(np.float32)
    binned = green[::2, ::2] + green[1::2, ::2] + green[::2, 1::2] + green[1::2, 1::2]
    edges = 4 * binned[1:-1, 1:-1] - binned[:-2, 1:-1] - binned[2:, 1:-1] - binned[1:-1, :-2] - binned[1:-1, 2:]
    return float(edges.var()) if edges.size else 0.0


class _Shown(NamedTuple):
    number: int
    at: float
    sharpness: float
    frame: Array


class Stream:
    def __init__(self, driver: Driver, burst: int) -> None:
        self._driver, self._burst = driver, burst
        self._frames: Iterator[Array] | None = None
        self._recent: list[
            _Shown
        ] = []  # of the last `burst`, those with no sharper one after them: the rest cannot win
        self._count = 0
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
        self._count += 1
        self._recent = [own for own in self._recent if self._count - own.number < self._burst]
        score = sharpness(frame := next(self._frames))
        self._recent = [own for own in self._recent if own.sharpness > score]
        self._recent.append(_Shown(self._count, time.monotonic(), score, frame))
        self._unseen = True

    def next(self) -> Array:
        """The newest frame, and never the same one twice."""
        if not self.running or not self._unseen:
            self.read()
        self._until, self._unseen = time.monotonic() + WATCHED_SECONDS, False
        return self._recent[-1].frame

    def sharpest(self) -> Array:
        for own in self._recent:
            if time.monotonic() - own.at < RECENT_SECONDS:
                return own.frame
        self.stop()
        return max(islice(self._driver.frames(), self._burst), key=sharpness)
